"""Carries a diagnosis's series on from the onset to the recovery. A turn reads only the minutes that are new."""

from bisect import bisect_left
from collections.abc import Callable
from datetime import datetime, timedelta

import polars as pl

from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents import idling, steps
from tailwatch_pipelines.incidents.cases import Diagnosis, Finding, Trail, windows
from tailwatch_pipelines.incidents.contrast import port_samples
from tailwatch_pipelines.incidents.episodes import Episode, moment
from tailwatch_pipelines.incidents.pace import COLLECTIVES, STEP, bucket_of
from tailwatch_pipelines.incidents.results import Series
from tailwatch_pipelines.incidents.scene import INSTANT, SAMPLE_GAP, Scene
from tailwatch_pipelines.records import PORT_KEY

# Every revision stores the series again, so they have to stop somewhere.
LONGEST_COURSE = timedelta(minutes=30)
AFTERMATH = timedelta(seconds=90)


def horizon(episode: Episode, end: datetime | None, watermark: datetime) -> datetime:
    """A whole minute, so that the series grow once a minute and not on every turn."""
    latest = min(watermark, moment(episode.start) + LONGEST_COURSE, end + AFTERMATH if end else watermark)
    return latest.replace(second=0, microsecond=0)


class Course:
    def __init__(self, episode: Episode, scene: Scene, pace: Callable[[Span], pl.DataFrame]) -> None:
        """`pace` gives every job's buckets in a span."""
        self._episode, self._scene, self._pace = episode, scene, pace

    def extend(self, diagnosis: Diagnosis, resume: datetime, until: datetime) -> Diagnosis:
        """A copy whose series end at `until`. Their points from `resume` on are worked out again."""
        diagnosis = diagnosis.model_copy(deep=True)
        owners: list[Diagnosis | Finding] = [diagnosis, *diagnosis.findings]
        for owner in owners:
            named = {series.name: series for evidence in owner.evidence for series in evidence.series}
            for trail in owner.trails:
                if series := named.get(trail.series):
                    self._carry_on(series, trail, resume, until)
        return diagnosis

    def _carry_on(self, series: Series, trail: Trail, resume: datetime, until: datetime) -> None:
        start = max(trail.since + INSTANT, min(resume, until) - timedelta(seconds=trail.bucket_seconds) + INSTANT)
        kept = bisect_left(series.times, start)
        del series.times[kept:], series.values[kept:]
        if start < until:
            values = self._values(trail, Span(start, until)).filter(pl.col("time") >= start)
            more = idling.series_of(values, series.name, series.kind, series.unit)
            series.times += more.times
            series.values += more.values

    def _values(self, trail: Trail, span: Span) -> pl.DataFrame:
        scene, job = self._scene, self._episode.job
        if trail.port:
            where = {"device": [trail.port[0]], "port": [trail.port[1]]}
            rows = scene.read("ports", [span.widened(SAMPLE_GAP)], ["time", *PORT_KEY, trail.column], where)
            return idling.signal_of(port_samples(rows), trail.port, trail.column)
        if trail.source == "activity":
            rows = scene.gpu_rows(job, trail.workers, [span]).drop_nulls(trail.column)
            return rows.group_by(bucket_of()).agg(value=1 - pl.col(trail.column).mean() / trail.scale)
        if trail.source == "steps":
            rows = scene.read("timings", [span], steps.STEP_COLUMNS, {"job": [job]})
            name = STEP if self._episode.source == COLLECTIVES else self._episode.source
            shares = idling.breakdown_share(steps.step_rows(rows, name), trail.bucket_seconds)
            return shares.values if shares else rows.clear().select("time", value=pl.lit(0.0))
        total = pl.col("total_us").sum()
        if trail.source == "waiting":
            buckets = self._buckets(COLLECTIVES, span).group_by(bucket_of(trail.bucket_seconds))
            return buckets.agg(value=total / 1e6 / trail.bucket_seconds / trail.scale)
        before, source = windows(self._episode, scene.limits)[0], self._episode.source
        usual = self._buckets(source, before).group_by("shape").agg(usual_us=total / pl.col("count").sum())
        known = self._buckets(source, span).join(usual, on="shape").sort("time", "shape")
        return known.group_by("time").agg(value=total / (pl.col("count") * pl.col("usual_us")).sum())

    def _buckets(self, source: str, span: Span) -> pl.DataFrame:
        return self._pace(span).filter(job=self._episode.job, source=source)
