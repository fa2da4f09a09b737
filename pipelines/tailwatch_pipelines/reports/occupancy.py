"""Which jobs are on which GPUs."""

import polars as pl

from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import RecordName
from tailwatch_pipelines.reports.windows import read_in_steps

SEAT = ["job", "host", "gpu"]
_SEATED: tuple[RecordName, ...] = ("collectives", "gpus")


def seats(history: JoinedHistory, span: Span) -> pl.DataFrame:
    """Each (job, host, gpu) that placements or samples show in `span`. `gpu` is null only if none of them says."""
    found = [history.tenancies(span).select(SEAT)]
    for record in _SEATED:
        found += [rows.unique() for rows in read_in_steps(history, record, span, SEAT)]
    known = pl.concat(found).drop_nulls(["job", "host"]).unique()
    return known.filter(pl.col("gpu").is_not_null() | pl.col("gpu").is_null().all().over("job", "host"))
