"""When each job ran. Requeues and reused ids are told apart by the gaps between them."""

from datetime import timedelta

import polars as pl

from tailwatch_pipelines.fabric.placement import HANDOVER, STAY
from tailwatch_pipelines.history import INSTANT, LATEST, MINUTE
from tailwatch_pipelines.records import TEXT, TIME
from tailwatch_pipelines.reports.job.results import Attempt
from tailwatch_pipelines.signals.pace import RESTART_SECONDS

# A stretch, of about a minute, in which a job has step times or collectives.
PROGRESS_SCHEMA = {"job": TEXT, "start": TIME, "end": TIME}
# With no placement, a silence of this many of a job's usual gaps, and at least RESTART_SECONDS, ends an attempt.
SILENT_GAPS = 10
_START, _END = pl.col("start"), pl.col("end")


def attempts_of(stays: pl.DataFrame, progress: pl.DataFrame) -> list[Attempt]:
    """Oldest first. `stays` are tenancies. Progress that none of them covers makes an attempt too."""
    stays = _by_the_scheduler(stays)
    following = _START.shift(-1).over(STAY)
    missed_scrape = pl.col("gpu").is_not_null() & (following - _END <= HANDOVER * 1.5)
    stays = stays.sort("start").with_columns(end=pl.when(missed_scrape).then(following + INSTANT).otherwise(_END))
    placed = _joined(stays.with_columns(reach=_END, timed=False))

    steps = progress.sort("end").join_asof(
        placed.select("job", began="start", left="end").sort("began"),
        left_on="end",
        right_on="began",
        by="job",
        check_sortedness=False,
    )
    # Clocks differ by seconds, so a step may end just after its allocation.
    inside = (pl.col("left") + MINUTE > _START).fill_null(False)
    usual_gap = _START.diff().median().over("job")
    silence = pl.max_horizontal(usual_gap * SILENT_GAPS, pl.lit(timedelta(seconds=RESTART_SECONDS)))
    loose = _joined(steps.with_columns(reach=_END + silence, timed=True).filter(~inside))
    timed = steps.filter(inside).select("job", start="began", end="left", timed=True).unique()

    parts = [
        *(part.with_columns(reach=_END) for part in (placed, timed)),
        # Steps that go on through a hole in the placements bridge it.
        loose.with_columns(reach=_END + 2 * MINUTE, lead=_START - 2 * MINUTE),
    ]
    whole = pl.concat(parts, how="diagonal").with_columns(pl.col("lead").fill_null(_START))
    numbered = _joined(whole, "lead").with_columns(
        attempt=_START.rank("ordinal").over("job"), end=pl.when(_END < LATEST).then(_END)
    )
    return [Attempt(**row) for row in numbered.sort("start", "job").iter_rows(named=True)]


def _by_the_scheduler(stays: pl.DataFrame) -> pl.DataFrame:
    """Without the GPUs' stays on a host that is placed whole. A label outlasts its job, and would hide a requeue."""
    stays = stays.with_row_index("stay")
    echoes = (
        stays.drop_nulls("gpu")
        .join(stays.filter(pl.col("gpu").is_null()), on=["job", "host"], suffix="_host")
        .filter(pl.col("start_host") < _END, pl.col("end_host") > _START)
    )
    return stays.join(echoes, on="stay", how="anti")


def _joined(spans: pl.DataFrame, begins: str = "start") -> pl.DataFrame:
    """One row for each of a job's stretches in which every span begins within the `reach` of an earlier one."""
    is_new = (pl.col(begins) >= pl.col("reach").cum_max().shift()).fill_null(True)
    numbered = spans.sort(begins).with_columns(stretch=is_new.cum_sum().over("job"))
    return numbered.group_by("job", "stretch").agg(_START.min(), _END.max(), pl.col("timed").any()).drop("stretch")
