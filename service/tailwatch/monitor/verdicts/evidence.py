"""Reads the samples of the selected cohorts and hours and judges them, for changes and for comparisons on request."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice

import polars as pl

from tailwatch.monitor.verdicts import replicas, summaries
from tailwatch.store.store import Store
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.fabric.scopes import Names
from tailwatch_pipelines.history import EARLIEST, MINUTE, Span, floor_to, merge_spans
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.job_states import COMPLETED
from tailwatch_pipelines.records import TEXT, TIME
from tailwatch_pipelines.regressions import differences, failures, samples
from tailwatch_pipelines.regressions.combinations import in_force, judge_crossed_runs, with_conditions
from tailwatch_pipelines.regressions.fleet import Fleet, cohorts_of
from tailwatch_pipelines.regressions.judge import Finding, judge
from tailwatch_pipelines.regressions.matching import Matched, match
from tailwatch_pipelines.regressions.results import Difference, Group, Outcome, Verdict
from tailwatch_pipelines.regressions.thresholds import RegressionThresholds
from tailwatch_pipelines.regressions.windows import WINDOWS, Selection, warming_up
from tailwatch_pipelines.regressions.wording import PRECEDENCE, conclude
from tailwatch_pipelines.regressions.workloads import Workload, describe, with_attempts
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.signals.pauses import is_pause

SIDES = ("before", "after")
# Past this many rows in memory, slots are made twice as long.
MAX_ROWS = 1_000_000
# Counter rates are read from this much of each side, on this many hosts and as many of their switches.
RATE_SPAN = timedelta(minutes=5)
RATE_DEVICES = 16
# A restart shows as a gap in a job's samples, so they are looked at from this far back.
LONGEST_REBOOT = timedelta(hours=1)
DAY = timedelta(days=1)

Runs = tuple[pl.DataFrame, pl.DataFrame]


def rate_spans(selection: Selection) -> list[Span]:
    """The end of the earlier side, and the start of the later one, without faults."""
    ends, starts = map(selection.changed, SIDES)
    if not ends or not starts:
        return []
    old, new = min(ends, key=lambda w: w.end).span, max(starts, key=lambda w: w.start).span
    faults = [span for _, span in selection.left_out]
    earlier, later = (old.without(faults) or [old])[-1], (new.without(faults) or [new])[0]
    return [
        Span(max(earlier.start, earlier.end - RATE_SPAN), earlier.end),
        Span(later.start, min(later.end, later.start + RATE_SPAN)),
    ]


@dataclass
class Evidence:
    store: Store
    history: JoinedHistory
    thresholds: RegressionThresholds
    _fleets: dict[tuple[Span, Fabric], Fleet] = field(default_factory=dict)

    @cached_property
    def settings(self) -> pl.DataFrame:
        return self.history.read("settings")

    def fleet(self, span: Span, cabled_at: datetime) -> Fleet:
        """The cohorts of whole days, so that one day's changes share them."""
        days, fabric = Span(floor_to(span.start, DAY), floor_to(span.end, DAY) + DAY), self.history.fabric(cabled_at)
        if (days, fabric) not in self._fleets:
            cohorts = cohorts_of(summaries.cohorts_in(self.store, days), self.history.tenancies(days))
            fleet = Fleet(cohorts, fabric, set(self.history.names()["device"]), self.history.aliases(days))
            self._fleets = {(days, fabric): fleet}
        return self._fleets[days, fabric]

    def known_names(self, time: datetime, *, aliases: bool = True) -> Names:
        """Every device, and the jobs within `reach_hours` of the time."""
        reach = timedelta(hours=self.thresholds.reach_hours)
        near, history, fabric = Span(time - reach, time + reach), self.history, self.history.fabric(time)
        devices = history.names()["device"], self.settings["device"], fabric.cabling["device"]
        jobs = history.tenancies(near)["job"], summaries.cohorts_in(self.store, near)["job"]
        known = history.hosts.known | fabric.hosts | set(pl.concat(devices).unique())
        return Names(known, pl.concat(jobs).unique(), history.aliases(near) if aliases else ())

    def workloads(self, jobs: Collection[str], span: Span) -> dict[str, Workload]:
        sizes = summaries.job_sizes(self.store, span)
        return describe(jobs, sizes, self.history.tenancies(span), self.thresholds.workloads)

    def incidents(self, span: Span) -> list[Incident]:
        return self.store.results.overlapping("incidents", Incident, span)

    def work(self, span: Span, fleet: Fleet, since: datetime) -> list[failures.Work]:
        """What ran in the span and how it ended. Empty where nothing failed `since`."""
        stays = self.history.tenancies(span)
        deaths = [death for incident in self.incidents(span) for death in incident.deaths]
        if not failures.any_failure(stays, deaths, since):
            return []
        ran, cohorts = summaries.cohort_spans(self.store, span), fleet.cohorts
        sampled = [failures.Work(cohorts[number], ran[number]) for number in ran.keys() & cohorts.keys()]
        return failures.work_of(failures.so_far(stays, self.store.watermark() or self.store.clock()), deaths, sampled)

    def still_placed(self, span: Span) -> dict[str, datetime]:
        """Since when each job has held its hosts at the span's end. A label that stopped with its host still holds."""
        senders = self.history.renamed(self.store.sources.frame().filter(record="gpus"))
        heard = senders.group_by(host="device").agg(pl.col("latest").max())
        stays, end = self.history.tenancies(span).join(heard, on="host", how="left"), pl.col("end")
        holds = (end >= span.end) | (pl.col("sampled") & (pl.col("latest") < end))
        held = stays.filter(holds, pl.col("state").ne_missing(COMPLETED))
        return dict(held.group_by("job").agg(pl.col("start").min()).iter_rows())

    def runs(self, span: Span) -> pl.DataFrame:
        return self.store.summaries.read(summaries.RUNS, summaries.RUNS_SCHEMA, span)

    def run_hosts(self, runs: pl.DataFrame) -> pl.DataFrame:
        placed = self.history.read("placements", columns=["run", "host"], where={"run": runs["run"].unique().to_list()})
        return placed.unique()

    def weigh(
        self,
        selection: Selection,
        fleet: Fleet,
        runs: Runs,
        *,
        looks: int = 1,
        any_job: bool = False,
        notes: Sequence[str] = (),
        changed: Mapping[str, str] | None = None,
        wanted: Collection[Outcome] = PRECEDENCE,
        failed: Seen | None = None,
        silent: Seen | None = None,
    ) -> Verdict:
        """Listing what else differs means reading counters, so only the `wanted` outcomes get that."""
        findings, found = [], []
        if hull := selection.hull():
            rows = with_attempts(self.read_samples(selection), self.history.tenancies(hull))
            own, known = rows.filter(role="changed"), self.workloads(set(rows["job"].unique()), hull)
            controls = self._matched(rows.filter(role="control"), known).pairs if own.height < rows.height else []
            matched = self._matched(own, known, any_job=any_job)
            finding = judge(matched, self.thresholds, controls=controls, looks=looks, rolling=selection.rolling)
            served = replicas.finding(self.store, self.history, selection, self.thresholds, looks)
            ongoing = [one.id for one in selection.confounders if one.ongoing]
            for one in [finding] if served is None else [finding, served] if own.height else [served]:
                one = self._doubted(self._with_conditions(one, selection, fleet), selection, own)
                findings.append(
                    one.withheld([f"Incident {id} began after the change, and is not over." for id in ongoing])
                )
            if any(one.outcome in wanted for one in findings):
                found += self._differences(selection, fleet, own)
        if runs[0].height and runs[1].height:
            old, new = (self.settings.join(side, on="run", how="semi") for side in runs)
            findings.append(judge_crossed_runs(runs, (old, new), self.thresholds))
            found += differences.setting_differences(old, new) + differences.algorithm_differences(*runs)
            found += differences.placement_differences(*(self.run_hosts(side)["host"].to_list() for side in runs))
        findings = failures.withheld(findings, silent, failures.silent_text)
        findings = failures.withheld(findings, failed, failures.failed_text)
        verdict = conclude(findings, found, [*notes, *(one.summary for one in selection.confounders)], changed)
        if verdict.verdict == "regression":
            tangled = (one.summary for one in selection.confounders if not one.separated)
            verdict.summary = " ".join([verdict.summary, *islice(tangled, 1)])
        return verdict.model_copy(update={"confounders": selection.confounders})

    def _matched(self, rows: pl.DataFrame, known: Mapping[str, Workload], *, any_job: bool = False) -> Matched:
        before, after = (samples.observations(rows.filter(side=side)) for side in SIDES)
        return match(before, after, samples.BIN_WIDTH / 2, any_job=any_job, workloads=known, thresholds=self.thresholds)

    def read_samples(self, selection: Selection) -> pl.DataFrame:
        """Rows of SAMPLES with `side` and `role` in place of `cohort`."""
        windows = pl.DataFrame(selection.windows, schema=WINDOWS, orient="row")
        spans = merge_spans((window.span for window in selection.windows), gap=MINUTE)
        key = ["time", "side", "role", "job", "op", "bytes", "nranks", "algo", "bin"]
        rows = pl.DataFrame(schema={**samples.SAMPLES, "side": TEXT, "role": TEXT}).drop("cohort")
        slot_seconds = samples.SLOT_SECONDS
        for piece, busy in (piece for span in spans for piece in summaries.read_pieces(self.store, span)):
            rows = pl.concat([rows, self._piece(piece, busy, windows, selection).select(rows.columns)])
            while True:
                slot = pl.col("time").dt.truncate(timedelta(seconds=slot_seconds))
                rows = (
                    rows.lazy().with_columns(slot).group_by(key).agg(pl.col("count").sum(), *samples.MERGED).collect()
                )
                if rows.height <= MAX_ROWS or rows["time"].n_unique() < 64:
                    break
                slot_seconds *= 2
        return rows.filter(~is_pause("op", self.thresholds.ignored_timings))

    def _piece(self, span: Span, busy_minutes: int, windows: pl.DataFrame, selection: Selection) -> pl.DataFrame:
        slots = self.store.summaries.read(summaries.SAMPLES, samples.SAMPLES, span)
        covered = slots["time"].dt.truncate("1m").unique()
        around = span.widened(LONGEST_REBOOT, MINUTE + timedelta(seconds=2 * self.thresholds.warmup_seconds))
        ran = self.store.summaries.read(summaries.SLOT_LEVELS, {"job": TEXT, "time": TIME}, around)
        cold = warming_up(ran, self.thresholds.warmup_seconds)
        warm = slots.lazy().join(cold, on=["job", "time"], how="anti").join(windows.lazy().drop("job"), on="cohort")
        parts = [_inside(warm, timedelta(seconds=samples.SLOT_SECONDS), selection)]
        if busy_minutes > len(covered):
            minutes = summaries.rolled_up(self.store, span, covered).join(_whole_jobs(windows), on="job")
            parts.append(_inside(minutes.lazy(), MINUTE, selection))
        return pl.concat(parts, how="diagonal").collect()

    def _settings_at(self, time: datetime, devices: Collection[str]) -> pl.DataFrame:
        known = pl.col("run").is_null(), Span(EARLIEST, time).holds(), pl.col("device").is_in(list(devices))
        return in_force(self.settings.filter(known))

    def _with_conditions(self, finding: Finding, selection: Selection, fleet: Fleet) -> Finding:
        after = selection.span("after")
        if finding.outcome != "regression" or not after:
            return finding
        cohorts = (fleet.cohorts[window.cohort] for window in selection.changed("after"))
        placed = {(cohort.job, host) for cohort in cohorts for host in cohort.hosts}
        job_hosts = pl.DataFrame(list(placed), schema={"job": TEXT, "host": TEXT}, orient="row")
        return with_conditions(finding, job_hosts, self._settings_at(after.end, {host for _, host in placed}))

    def _doubted(self, finding: Finding, selection: Selection, own: pl.DataFrame) -> Finding:
        """A regression that shows only in jobs with a fault of their own is no accusation.

        A straggler only makes the other ranks wait, so it does not explain a slower transfer.
        """
        slowed = [group for group in finding.groups if group.verdict == "regression" and group.role == "changed"]
        for group in slowed:
            causes = {cause for job, cause in selection.faulty_jobs if job in group.jobs}
            if not {job for job, _ in selection.faulty_jobs}.issuperset(group.jobs) or (
                causes == {"straggler"} and _transfer_slowed(own, group, self.thresholds.min_median_effect)
            ):
                return finding
        if not slowed:
            return finding
        groups = [g.model_copy(update={"verdict": "inconclusive"}) if g in slowed else g for g in finding.groups]
        note = "Jobs got slower, but a fault began in them at the same time. Clear it, then compare again."
        return replace(finding, outcome="inconclusive", groups=groups, notes=[note, *finding.notes], conditions={})

    def rates(self, span: Span, hosts: Collection[str], fleet: Fleet) -> dict[str, float]:
        devices = [*sorted(hosts)[:RATE_DEVICES], *sorted(fleet.leaves(hosts) or fleet.switches)[:RATE_DEVICES]]
        if not devices:
            return {}
        columns = ["time", "device", "port", "queue", *differences.RATE_NAMES]
        return differences.counter_rates(self.history.read("ports", span, columns=columns, where={"device": devices}))

    def _differences(self, selection: Selection, fleet: Fleet, own: pl.DataFrame) -> list[Difference]:
        spans = rate_spans(selection)
        if not spans:
            return []
        ends = min(w.end for w in selection.changed("before")), max(w.end for w in selection.changed("after"))
        hosts, settings, rates = [], [], []
        for side, sampled, end in zip(SIDES, spans, ends, strict=True):
            hosts.append({host for window in selection.changed(side) for host in fleet.cohorts[window.cohort].hosts})
            settings.append(self._settings_at(end, hosts[-1] | fleet.crossed(frozenset(hosts[-1]))))
            rates.append(self.rates(sampled, hosts[-1], fleet))
        return [
            *differences.setting_differences(*settings),
            *differences.algorithm_differences(*(own.filter(side=side) for side in SIDES)),
            *differences.placement_differences(*hosts),
            *differences.rate_differences(*rates),
        ]


def _transfer_slowed(rows: pl.DataFrame, group: Group, min_effect: float) -> bool:
    """By the lower quartile: where the straggler's own record was lost, waiting passes for transfer."""
    own = rows.filter(pl.col("job").is_in(group.jobs), pl.col("bytes").eq_missing(group.bytes), op=group.op)
    before, after = (own.filter(side=side)["transfer_us"].quantile(0.25) for side in SIDES)
    return bool(before and after and after / before >= max(min_effect, math.sqrt(group.p50_ratio or 1)))


def _inside(rows: pl.LazyFrame, length: timedelta, selection: Selection) -> pl.LazyFrame:
    """The slots that lie wholly in their window, and that no fault spoilt."""
    start, end = pl.col("time"), pl.col("time") + length
    spoilt = [(pl.col("job") == job) & (start < span.end) & (end > span.start) for job, span in selection.left_out]
    return rows.filter(start >= pl.col("start"), end <= pl.col("end"), ~pl.any_horizontal(*spoilt, pl.lit(False)))


def _whole_jobs(windows: pl.DataFrame) -> pl.DataFrame:
    """Rollups do not tell a job's cohorts apart: a job has changed if any has, for the time that holds for them all."""
    changed = pl.col("role") == "changed"
    own = windows.filter(changed | ~changed.any().over("job"))
    stretch = pl.col("start").rank("dense").over("cohort", "side")
    shared = own.group_by("job", "role", "side", stretch.alias("stretch")).agg(
        pl.col("start").max(), pl.col("end").min()
    )
    return shared.drop("stretch")
