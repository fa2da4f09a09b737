"""What an incident's view draws besides its evidence: the tail of its collectives, and the fabric."""

from datetime import timedelta

import polars as pl
from pydantic import BaseModel

from tailwatch.web.fabric import FabricPicture, fabric_picture
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Incident, Series

# Every rank of a running job takes part in some collective within this long.
GLIMPSE = timedelta(seconds=15)
MOST_JOBS, MOST_POINTS = 3, 100
# Beyond this many rows, only the start of each point's interval is read.
MOST_ROWS = 1_000_000
# A percentile of fewer durations is mostly noise.
ROWS_A_POINT = 30
SHAPE = ["job", "op", "bytes"]


class Picture(BaseModel):
    # The p99 of each job's costliest kind of collective. It is empty once the samples have expired.
    tail: list[Series] = []
    fabric: FabricPicture | None = None


def picture_of(incident: Incident, history: JoinedHistory) -> Picture:
    onset = Span(incident.start - GLIMPSE, incident.start + GLIMPSE)
    glimpse = history.read("collectives", onset, columns=["host"], where={"job": incident.jobs})
    placed = history.tenancies(onset).filter(pl.col("job").is_in(incident.jobs))
    hosts = set(pl.concat([glimpse["host"], placed["host"]]).drop_nulls().unique())
    fabric = history.fabric(incident.start)
    return Picture(
        tail=_tail(incident, history, glimpse.height / onset.seconds),
        fabric=fabric_picture(incident, fabric, hosts) if fabric.ends else None,
    )


def _tail(incident: Incident, history: JoinedHistory, rows_a_second: float) -> list[Series]:
    times = [time for evidence in incident.evidence for series in evidence.series for time in series.times]
    if not times or not rows_a_second:
        return []
    # It goes on past the end to show the recovery, unless that would squeeze the onset out of sight.
    first, evidence = min(times), max(times) - min(times) + timedelta(seconds=1)
    span = Span(first, min(max(first + evidence, incident.end or first) + evidence / 8, first + 2 * evidence))
    step = max(timedelta(seconds=span.seconds // MOST_POINTS + 1), timedelta(seconds=2))
    share = MOST_ROWS / (rows_a_second * span.seconds)
    starts = (span.start + step * number for number in range(int(span.seconds / step.total_seconds()) + 1))
    pieces = [span] if share >= 1 else [Span(start, start + step * share) for start in starts]
    jobs = sorted(incident.jobs, key=lambda job: -incident.lost_gpu_seconds_by_job.get(job, 0))[:MOST_JOBS]
    columns = ["time", *SHAPE, "duration_us"]
    rows = pl.concat(history.read("collectives", piece, columns=columns, where={"job": jobs}) for piece in pieces)
    if rows.is_empty():
        return []
    # Durations of different sizes are not comparable, so each job is shown by one.
    shapes = rows.group_by(SHAPE).agg(pl.col("duration_us").sum()).sort("duration_us", *SHAPE, descending=True)
    costliest = shapes.unique("job", keep="first", maintain_order=True).select(SHAPE)
    return [_p99(rows.join(shape, on=SHAPE, nulls_equal=True), span, step) for shape in costliest.iter_slices(n_rows=1)]


def _p99(rows: pl.DataFrame, span: Span, step: timedelta) -> Series:
    job, op = rows.select("job", "op").row(0)
    covered_us = rows.select((pl.col("time").max() - pl.col("time").min()).dt.total_microseconds()).item()
    step_us = max(step.total_seconds() * 1e6, covered_us * ROWS_A_POINT / rows.height)
    point = ((pl.col("time") - span.start).dt.total_microseconds() // step_us).cast(pl.Int64)
    p99 = dict(rows.group_by(point).agg(pl.col("duration_us").quantile(0.99) / 1e6).iter_rows())
    # Where nothing finished there is a gap, not a line.
    points = range(min(p99), max(p99) + 1)
    times = [span.start + timedelta(microseconds=(point + 0.5) * step_us) for point in points]
    name = f"{job}: {op} p99 over its ranks"
    return Series(name=name, kind="collectives", unit="s", times=times, values=[p99.get(point) for point in points])
