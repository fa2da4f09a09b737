"""Tailwatch finds the port, rank or rollout that slows GPU training jobs.

The names in `__all__` are the whole public Python API. Every module is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tailwatch.analysis import Analysis
    from tailwatch.python_api import analyze, compare, read
    from tailwatch_pipelines.errors import InputError
    from tailwatch_pipelines.regressions.results import Verdict

__all__ = ["Analysis", "InputError", "Verdict", "analyze", "compare", "read"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that the command line starts without polars and DuckDB.
    if name in __all__:
        return getattr(importlib.import_module("tailwatch.python_api"), name)
    raise AttributeError(f"module 'tailwatch' has no attribute {name!r}")
