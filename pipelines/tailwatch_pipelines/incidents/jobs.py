"""One job's raw rows round an episode."""

from datetime import timedelta
from functools import cached_property

import polars as pl

from tailwatch_pipelines.fabric.model import Worker
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents import idling, ranks, steps
from tailwatch_pipelines.incidents.cases import LEAST_WINDOW_SECONDS, STEPS_TO_COMPARE
from tailwatch_pipelines.incidents.episodes import Episode
from tailwatch_pipelines.incidents.pace import COLLECTIVES, STEP, bucket_of
from tailwatch_pipelines.incidents.results import Culprit
from tailwatch_pipelines.incidents.scene import Scene

# A large job says as much in a short time, so its windows are cut to about this many rows.
ROWS_A_WINDOW = 300_000
# Ranks of one collective enter it, by their own clocks, at most this far apart.
RANK_SPREAD = timedelta(seconds=5)


class JobRows:
    def __init__(self, episode: Episode, scene: Scene, before: Span, during: Span) -> None:
        self._episode, self._scene = episode, scene
        least = max(LEAST_WINDOW_SECONDS, STEPS_TO_COMPARE * episode.spacing_seconds)
        length = timedelta(seconds=max(least, ROWS_A_WINDOW / max(episode.rows_per_second, 1)))
        self.before = Span(max(before.start, before.end - length), before.end)
        self.during = Span(during.start, min(during.end, during.start + length))
        self._spans = [self.during] if episode.kind == "opening" else [self.before, self.during]
        self._wide_spans = [during] if episode.kind == "opening" else [before, during]

    @cached_property
    def collectives(self) -> pl.DataFrame:
        spans = [span.widened(RANK_SPREAD, RANK_SPREAD) for span in self._spans]
        rows = ranks.worker_rows(
            self._scene.read("collectives", spans, ranks.RANK_COLUMNS, {"job": [self._episode.job]})
        )
        return rows.filter(Span(self._spans[0].start, self.during.end).holds())

    @cached_property
    def timings(self) -> pl.DataFrame:
        name = STEP if self._episode.source == COLLECTIVES else self._episode.source
        rows = self._scene.read("timings", self._spans, steps.STEP_COLUMNS, {"job": [self._episode.job]})
        return steps.step_rows(rows, name)

    @cached_property
    def workers(self) -> list[Worker]:
        """From its collectives, else its placement, else its timings."""
        placed = self._scene.placements(self._episode.job, self.during.start)
        for rows in (self.collectives, placed.filter((pl.col("end") > self.before.end).fill_null(True)), self.timings):
            found = rows.select("host", "gpu").drop_nulls("host").unique().sort("host", "gpu")
            if found.height:
                return list(found.iter_rows())
        return []

    @cached_property
    def gpus(self) -> pl.DataFrame:
        return self._scene.gpu_rows(self._episode.job, self.workers, self._wide_spans)

    @property
    def hosts(self) -> set[str]:
        return {host for host, _ in self.workers} or set(self.gpus["host"].unique())

    @property
    def gpu_count(self) -> int:
        """0 if nothing says."""
        ranked = self.timings.drop_nulls("rank")["worker"].n_unique()
        widest = self.collectives["nranks"].drop_nulls().to_numpy().max(initial=0)
        named = sum(gpu is not None for _, gpu in self.workers)
        sampled = self.gpus.select("host", "gpu").unique().height
        return max(ranked, int(widest), named, sampled, self.collectives["worker"].n_unique())

    def profile(self) -> ranks.Profile:
        """Collectives say where the transfers slowed. Compute times, if any, say better who is late: a pipeline's
        later stages arrive late too, but only the straggler computes for longer."""
        limits = self._scene.limits
        timed = steps.timing_profile(self.timings, self.before, self.during, limits)
        traced = ranks.collective_profile(self.collectives, self.before, self.during, limits)
        if not traced.groups:
            workers = frozenset(self.workers or ((host, None) for host in self.hosts))
            timed.groups = [ranks.Group(self._episode.job, workers)]
            return timed
        if timed.stragglers and {one.who.host for one in timed.stragglers} != {
            one.who.host for one in traced.stragglers
        }:
            traced.stragglers, traced.network_share = timed.stragglers, timed.network_share
        elif traced.network_share is None:
            traced.network_share = timed.network_share
        if self._episode.source != COLLECTIVES:
            traced.ranks = timed.ranks
            traced.network_share = traced.network_share if timed.network_share is None else timed.network_share
        return traced

    def idleness(self, profile: ranks.Profile) -> list[idling.Idleness]:
        """Each source that is there. The last is the most direct."""
        spacing = self._episode.spacing_seconds
        reporting = round(self.gpu_count * profile.coverage)
        sources = [
            idling.waiting_share(self.collectives, reporting, spacing) if self.collectives.height else None,
            idling.breakdown_share(self.timings, spacing),
            idling.inactivity(self.gpus, self._wide_spans[0]),
        ]
        return [source for source in sources if source]

    def slowness(self) -> pl.DataFrame:
        """By bucket: the mean duration, and its `value` over that of the same shapes before."""
        traced = self._episode.source == COLLECTIVES
        rows, shape = (self.collectives, ranks.SHAPE) if traced else (self.timings, ("name",))
        took = pl.col("duration_us")
        usual = rows.filter(self.before.holds()).group_by(shape).agg(usual_us=took.mean())
        buckets = rows.join(usual, on=shape, maintain_order="left").group_by(bucket_of())
        return buckets.agg(mean_us=took.mean(), value=took.sum() / pl.col("usual_us").sum()).sort("time")

    def name_ranks(self, culprits: list[Culprit]) -> None:
        """Give a culprit NIC the rank that uses it, where only one does."""
        known = list(ranks.ranks_of(self.collectives).values())
        for culprit in culprits:
            if culprit.rank is None and culprit.host and culprit.port:
                users = [one for one in known if one.host == culprit.host and culprit.gpu in (None, one.gpu)]
                if len(users) == 1:
                    culprit.rank, culprit.gpu = users[0].rank, users[0].gpu
