"""Collective traces, benchmarks, step logs and GPU queries. Formats are tried in this order."""

from tailwatch_pipelines.formats.base import Format
from tailwatch_pipelines.formats.jobs import inspector, nccl_tests, nccl_tests_json

# Logs whose first telling line may come after the first 64 KiB.
LOG_FORMATS: tuple[Format, ...] = (nccl_tests.FORMAT,)
FORMATS: tuple[Format, ...] = (inspector.FORMAT, nccl_tests_json.FORMAT, *LOG_FORMATS)
