"""Finds the deaths that new dumps, messages and samples bear on."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import polars as pl

from tailwatch.monitor.events import EVENTS
from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.conditions.telemetry import Telemetry
from tailwatch_pipelines.history import INSTANT, Span, extent_of, merge_spans
from tailwatch_pipelines.incidents.deaths.course import REACH
from tailwatch_pipelines.incidents.deaths.diagnosis import diagnose
from tailwatch_pipelines.incidents.deaths.gathering import SAME_DEATH, ActivityOf, gather
from tailwatch_pipelines.incidents.deaths.remains import Remains
from tailwatch_pipelines.incidents.results import Diagnosis, Event
from tailwatch_pipelines.records import ARRIVAL, NO_YEAR, TEXT
from tailwatch_pipelines.signals.clocks import ClockStep


def reviewed(
    tick: Tick,
    changed: Sequence[Span],
    telemetry: Telemetry,
    stored_in: Callable[[Span], list[Diagnosis]],
    activity_of: ActivityOf,
) -> tuple[list[Diagnosis], list[Diagnosis]]:
    """The stored deaths that may be out of date, and those to take their place. `changed` is for other records."""

    def deaths_in(spans: Sequence[Span], before: timedelta) -> dict[str, Diagnosis]:
        wide = merge_spans(span.widened(before, SAME_DEATH) for span in spans)
        return {one.id: one for span in wide for one in stored_in(span) if one.death}

    def has_restarted(one: Diagnosis) -> bool:
        is_unknown = one.death is not None and one.death.restart_seconds is None
        after = (span.within(Span(one.last_seen, one.last_seen + REACH)) for span in changed if is_unknown)
        return any(span and activity_of(one.job, span) for span in after)

    def events_in(span: Span) -> list[Event]:
        return tick.store.results.overlapping(EVENTS, Event, span)

    if not (tick.store.extent("messages") or tick.store.extent("dumps")):
        return [], []
    due = [*tick.changed.get("messages", []), *tick.changed.get("dumps", [])]
    deaths = deaths_in(changed, REACH).values()
    due += [Span(*one.examined) for one in deaths if Span(*one.examined).overlaps(*changed) or has_restarted(one)]
    for span in tick.changed.get("placements", []):
        # A log without a year or times is moved to where the scheduler says that its job ran.
        jobs = tick.store.read("placements", span).filter(pl.col("gpu").is_null())["job"].unique().to_list()
        if jobs:
            undated = tick.store.read("messages", where={"job": jobs, "time_basis": [NO_YEAR, ARRIVAL]})
            due += filter(None, [extent_of(undated["time"])])
    if not (due := merge_spans(due, SAME_DEATH)):
        return [], []
    remains = list(gather(tick.history, due, activity_of, _host_clocks(tick)))
    near = [span.widened(SAME_DEATH, SAME_DEATH) for span in due]
    remains = [one for one in remains if one.span.overlaps(*near) or one.sent.overlaps(*near)]
    limits = tick.settings.incidents
    found = filter(None, (diagnose(one, telemetry, activity_of, events_in, limits) for one in remains))
    spans = [span.widened(SAME_DEATH, SAME_DEATH) for one in remains for span in (one.span, one.sent)]
    before = [one for one in deaths_in(spans, SAME_DEATH).values() if _was_made_from(one, remains)]
    return before, list(found)


def _host_clocks(tick: Tick) -> list[ClockStep]:
    """As measured by collectives, under the hosts' usual names."""
    steps = [step for step in tick.store.clock_steps if step.record == "collectives"]
    names = tick.history.renamed(pl.DataFrame({"device": [step.device for step in steps]}, {"device": TEXT}))
    return [step._replace(device=name) for step, name in zip(steps, names["device"], strict=True)]


def _was_made_from(death: Diagnosis, remains: Sequence[Remains]) -> bool:
    """Whatever job those are now known to be of."""
    span = Span(death.start, death.last_seen + INSTANT)
    return any(death.job in one.names and span.overlaps(one.span, one.sent) for one in remains)
