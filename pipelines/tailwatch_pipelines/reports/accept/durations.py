"""Percentiles, jitter, bus bandwidth and scaling, of collectives and of timings."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import polars as pl

from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.reports.accept.criteria import CollectiveLimits, Durations, ScalingLimits, Shapes, TimingLimits
from tailwatch_pipelines.reports.accept.results import Outcome, Section, judged, unmeasured
from tailwatch_pipelines.reports.windows import read_in_steps
from tailwatch_pipelines.signals.collectives import RANK_COLUMNS, bus_bandwidth_gbs, whole_collectives
from tailwatch_pipelines.wording import counted, shape_text, size_text

# Benchmarks round a size to fit the rank count, so sizes within a quarter of an octave are one.
SIZE_CLASS = (pl.col("bytes").clip(1).log(2) * 4).round().alias("size_class")
# The fewest samples of which at least one lies beyond the percentile.
FEWEST = {"p95_us": 20, "p99_us": 100, "jitter": 100}
# Of what `with_usual` gives: the ranks' time in collectives, over their usual time.
SLOWDOWN = (pl.col("mean_us") * pl.col("ranks_seen")).sum() / (pl.col("usual_us") * pl.col("ranks_seen")).sum()


def read_collectives(history: JoinedHistory, span: Span) -> pl.DataFrame:
    """One row a collective. Of a benchmark's two measurements of a size, the out-of-place one."""
    steps = read_in_steps(history, "collectives", span, [*RANK_COLUMNS, "variant"])
    first = pl.col("variant").is_null() | pl.col("variant").is_not_null().all().over("run")
    return pl.concat(whole_collectives(rows.filter(first)) for rows in steps)


def named(frame: pl.DataFrame, column: str, globs: str) -> pl.DataFrame:
    """The rows whose `column` is `globs`, or matches one of them."""
    patterns = [globs, *globs.split()]
    names = [name for name in frame[column].unique() if name == globs or any(fnmatchcase(name, p) for p in patterns)]
    return frame.filter(pl.col(column).is_in(names))


def _percentiles(duration: pl.Expr, has_tail: pl.Expr) -> dict[str, pl.Expr]:
    tail = duration.filter(has_tail)

    def enough(name: str, value: pl.Expr) -> pl.Expr:
        return pl.when(tail.len() >= FEWEST[name]).then(value)

    return {
        "count": pl.len(),
        "p50_us": duration.median(),
        "p95_us": enough("p95_us", tail.quantile(0.95, "higher")),
        "p99_us": enough("p99_us", tail.quantile(0.99, "higher")),
        "jitter": enough("jitter", pl.when(tail.median() > 0).then(tail.quantile(0.99, "higher") / tail.median())),
    }


def sizes(whole: pl.DataFrame, by_job: bool = True) -> pl.DataFrame:
    """Percentiles are of the ranks' mean duration; bus bandwidth is of the transfer, which leaves waiting out."""
    shape = [*(["job"] if by_job else []), "op", "nranks"]
    return (
        whole.group_by(*shape, SIZE_CLASS)
        .agg(
            pl.col("bytes").quantile(0.5, "higher").cast(pl.Int64),
            **_percentiles(pl.col("mean_us"), pl.col("run").is_null()),
            busbw_gbs=bus_bandwidth_gbs(pl.col("transfer_us")).median(),
            benchmark=pl.col("run").is_not_null().all(),
        )
        .sort(*shape, "size_class")
    )


def _shaped(whole: pl.DataFrame, wanted: Shapes) -> pl.DataFrame:
    rows = named(whole, "job", wanted.job).filter(pl.col("op") == wanted.op if wanted.op else True)
    if wanted.model_fields_set.isdisjoint(wanted.SELECTORS):
        return rows
    # A size that a benchmark rounded down to fit its ranks is still the size that was asked for.
    return rows.filter(pl.col("bytes").is_between(wanted.min_bytes * 0.999, wanted.max_bytes))


def _shape_text(row: Mapping[str, Any]) -> str:
    return shape_text(row.get("job"), row["op"], size_text(row["bytes"]), row["nranks"])


def _against(section: Section, subject: str, row: Mapping[str, Any], wanted: Durations) -> Iterator[Outcome]:
    for criterion, limit in wanted.limits().items():
        figure, detail = criterion[4:], counted(row["count"], "sample")
        if row[figure] is None and figure not in FEWEST:
            detail = "bus bandwidth needs the operation, size and rank count"
        elif row[figure] is None:
            detail = (
                "a benchmark's means have no tail" if row.get("benchmark") else f"{detail}; it needs {FEWEST[figure]}"
            )
        yield judged(section, subject, criterion, limit, row[figure], detail)


def collective_outcomes(whole: pl.DataFrame, wanted: CollectiveLimits) -> list[Outcome]:
    rows = sizes(_shaped(whole, wanted).filter(pl.col("nranks") == wanted.nranks if wanted.nranks else True))
    found = [o for row in rows.iter_rows(named=True) for o in _against("collectives", _shape_text(row), row, wanted)]
    return found or unmeasured(
        "collectives", f"{wanted.job} {wanted.op or ''}".strip(), wanted.limits(), "no collective matches"
    )


def _timings(history: JoinedHistory, span: Span, name: str, jobs: str) -> pl.DataFrame:
    """A step that several ranks report counts once, at its slowest."""
    columns = ["job", "seq", "rank", "duration_us"]
    one = pl.when(pl.col("seq").is_null() | pl.col("rank").is_null() | (name != "step")).then(pl.int_range(pl.len()))
    parts = [
        named(rows, "job", jobs)
        .group_by("job", "seq", one.alias("row"))
        .agg(pl.col("duration_us").max())
        .drop("seq", "row")
        for rows in read_in_steps(history, "timings", span, columns, {"name": [name]})
    ]
    duration = pl.col("duration_us")
    return pl.concat(parts).group_by("job").agg(**_percentiles(duration, duration.is_not_null())).sort("job")


def timing_outcomes(history: JoinedHistory, span: Span, wanted: TimingLimits) -> list[Outcome]:
    rows = _timings(history, span, wanted.name, wanted.job).iter_rows(named=True)
    found = [o for row in rows for o in _against("timings", f"{row['job']} {wanted.name}", row, wanted)]
    return found or unmeasured("timings", f"{wanted.job} {wanted.name}", wanted.limits(), "no timing matches")


def scaling_outcomes(history: JoinedHistory, span: Span, whole: pl.DataFrame, wanted: ScalingLimits) -> list[Outcome]:
    """Each group size against the smallest: of bus bandwidth, or of a timing whose work for each GPU is fixed."""
    if wanted.timing:
        widths = whole.group_by("job").agg(pl.col("nranks").max())
        rows = _timings(history, span, wanted.timing, wanted.job).join(widths, on="job")
        rows = rows.with_columns(op=pl.lit(wanted.timing), bytes=None, size_class=0, speed=1 / pl.col("p50_us"))
    else:
        rows = sizes(_shaped(whole, wanted), by_job=False).with_columns(speed="busbw_gbs")
    like = ("op", "size_class")
    rows = (
        rows.filter(pl.col("speed") > 0, pl.col("speed").is_finite(), pl.col("nranks").is_not_null())
        .sort(*like, "nranks", "speed")
        .with_columns(
            smallest=pl.col("nranks").first().over(like),
            efficiency=pl.col("speed") / pl.col("speed").first().over(like),
        )
        .filter(pl.col("nranks") > pl.col("smallest"))
    )
    found = [
        judged("scaling", _shape_text(row), criterion, limit, row["efficiency"], f"against {row['smallest']} ranks")
        for row in rows.iter_rows(named=True)
        for criterion, limit in wanted.limits().items()
    ]
    subject = wanted.op or wanted.timing or wanted.job
    return found or unmeasured("scaling", subject, wanted.limits(), "it needs the same work at two group sizes")


def with_usual(baseline: pl.DataFrame, whole: pl.DataFrame) -> pl.DataFrame:
    """Give each collective `usual_us`, the baseline's mean for its shape; those of other shapes are left out."""
    shape = ["job", "op", "nranks", "size_class"]
    usual = baseline.with_columns(SIZE_CLASS).group_by(shape).agg(usual_us=pl.col("mean_us").mean())
    return whole.with_columns(SIZE_CLASS).join(usual, on=shape, nulls_equal=True).filter(pl.col("usual_us") > 0)
