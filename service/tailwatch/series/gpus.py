"""How idle each job's GPUs are."""

from datetime import timedelta

import polars as pl

from tailwatch.series import sampling
from tailwatch.series.grid import MAX_SERIES, Answer, Grid, with_gaps
from tailwatch.series.relations import where
from tailwatch.service import Service
from tailwatch_pipelines.history import Span

ACTIVITY = ("util", "sm_active", "tensor_active")
NO_JOB = "(no job)"
# Exporters are usually scraped every 10 to 30 s.
SHORTEST_BUCKET_SECONDS, SHORTEST_WINDOW = 10, timedelta(seconds=30)


def activity(service: Service, grid: Grid, job: str | None) -> Answer:
    """Means over each job's GPUs, for the jobs with the most samples."""
    history = service.history()

    def by_job(span: Span, grid: Grid) -> pl.DataFrame:
        rows = history.read("gpus", span, columns=["time", "job", *ACTIVITY], where=where({"job": job}))
        series = pl.col("job").fill_null(NO_JOB).alias("series")
        return rows.group_by(grid.bucket(), series).agg(pl.col(ACTIVITY).mean(), samples=pl.len())

    grid = grid.at_least(SHORTEST_BUCKET_SECONDS)
    cells, grid, source = sampling.reduced(service, "gpus", grid, SHORTEST_WINDOW, by_job)
    jobs = cells.group_by("series").agg(pl.col("samples").sum()).sort("samples", "series", descending=[True, False])
    rows = cells.join(jobs.head(MAX_SERIES), on="series", how="semi").with_columns(sm_idle=1 - pl.col("sm_active"))
    return Answer(with_gaps(rows, grid), source, grid.seconds, jobs.height > MAX_SERIES)
