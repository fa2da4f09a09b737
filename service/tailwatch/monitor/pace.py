"""Keeps each job's pace, and follows it from the last checkpoint before whatever changed."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

import polars as pl

from tailwatch.monitor.pieces import HOUR, INSTANT, MINUTE, floor_to, pieces
from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.history import LATEST, Span, merge_spans
from tailwatch_pipelines.incidents import pace
from tailwatch_pipelines.incidents.episodes import Episode
from tailwatch_pipelines.incidents.following import episodes_of, follow_jobs
from tailwatch_pipelines.records import FLAG, INTEGER, TEXT, TIME, RecordName

PACE: dict[RecordName, str] = {"collectives": "collective_pace", "timings": "timing_pace"}
CHECKPOINTS, PLACED = "pace_checkpoints", "pace_placements"
CHECKPOINT_SCHEMA = {"time": TIME, "job": TEXT, "state": pl.Binary()}
PLACED_SCHEMA = {"time": TIME, "job": TEXT, "end": TIME, "places": INTEGER}
# There is a checkpoint at each full hour at which some job is followed, and these near the present.
CHECKPOINT_EVERY = timedelta(minutes=5)
# The watermark at the end of the last turn, and a mark that checkpoints were written in a turn that did not finish.
FOLLOWED_UNTIL, REPLAYING = "incidents/followed_until", "incidents/replaying"


@dataclass(frozen=True)
class Stretch:
    span: Span
    # Those that ended in it, and those under way at its end.
    episodes: list[Episode]
    # The jobs that are still followed at its end, and whether their state there is what it was before.
    followed: frozenset[str]
    as_before: bool


def keep_for(tick: Tick) -> timedelta:
    return timedelta(days=tick.settings.store.raw_days)


def replaced_spans(tick: Tick) -> list[Span]:
    """When the placements that arrived can give rows another job. A placement that only ends changes little."""
    spans = []
    for changed in tick.changed.get("placements", []):
        known = tick.store.summaries.read(PLACED, PLACED_SCHEMA, changed)
        new = _placed(tick, changed).join(known, on=["time", "job", "end", "places"], how="anti", nulls_equal=True)
        both = new.join(known, on=["time", "job", "places"], how="left").with_columns(
            pl.col("end", "end_right").fill_null(LATEST)
        )
        only_ended = {*new.join(known, on=["time", "job", "places"], how="semi")["job"]}
        for start, job, end, old_end in both.select("time", "job", "end", "end_right").iter_rows():
            first, last = (min(end, old_end), max(end, old_end)) if job in only_ended else (start, end)
            spans.append(Span(floor_to(first, MINUTE) - MINUTE, min(last, tick.watermark) + MINUTE))
    return merge_spans(span for span in spans if span.start < span.end)


def _placed(tick: Tick, span: Span) -> pl.DataFrame:
    rows = tick.history.read("placements", span).group_by(pl.col("start").alias("time"), "job")
    return rows.agg(pl.col("end").max(), places=pl.struct("host", "gpu").n_unique().cast(INTEGER))


def summarise(tick: Tick, replaced: list[Span]) -> list[Span]:
    """Bring the pace up to date, and give the stretches in which it may have changed."""
    relabelled = [*replaced, *(span.widened(MINUTE, MINUTE) for span in tick.changed.get("gpus", []))]
    done = []
    for record, name in PACE.items():
        function, columns = (
            (pace.collective_pace, pace.COLLECTIVE_COLUMNS)
            if record == "collectives"
            else (pace.timing_pace, pace.TIMING_COLUMNS)
        )
        for span in pieces(tick, record, [*tick.changed.get(record, []), *_guessed(tick, name, relabelled)]):
            rows = tick.executor.by_key(function, tick.history.read(record, span, columns=columns), "job")
            tick.store.summaries.replace(name, span, rows.sort("time"), keep_for(tick))
            done.append(span)
    return merge_spans(done)


def _guessed(tick: Tick, name: str, spans: list[Span]) -> Iterator[Span]:
    for span in merge_spans(spans):
        rows = tick.store.summaries.read(name, {"time": TIME, "job_guessed": FLAG}, span).filter("job_guessed")
        yield from (Span(minute, minute + MINUTE) for minute in rows["time"].dt.truncate("1m").unique())


def follow(tick: Tick, changed: list[Span]) -> Iterator[Stretch]:
    """Replay each change until the jobs' state is what it was before, or until the watermark."""
    state = tick.store.state
    last = state.get(FOLLOWED_UNTIL)
    resume = min(datetime.fromisoformat(last.decode()), tick.watermark) if last else tick.watermark
    todo = merge_spans([*changed, Span(resume, resume + INSTANT), Span(tick.watermark, tick.watermark + INSTANT)])
    # After a crash the checkpoints of an unfinished replay would pass for agreement.
    interrupted = marked = state.get(REPLAYING) is not None
    while todo:
        time, states = _checkpoint_before(tick, todo[0].start)
        while True:
            end = _next_stop(time, tick.watermark)
            followed = _follow(tick, Span(time, end), states)
            states = followed.drop_nulls("state").select("job", "state").sort("job")
            latest = end > tick.watermark
            agreed = not latest and states.equals(_checkpoint_at(tick, end)) and not (interrupted and states.height)
            yield Stretch(Span(time, end), episodes_of(followed), frozenset(states["job"]), agreed)
            todo = [Span(max(span.start, end), span.end) for span in todo if span.end > end]
            if latest:
                return
            if not agreed and not marked:
                state.put(REPLAYING, b"yes")
                marked = True
            checkpoint = states.with_columns(time=pl.lit(end, TIME))
            tick.store.summaries.replace(CHECKPOINTS, Span(time + INSTANT, end + INSTANT), checkpoint, keep_for(tick))
            time = end
            if agreed and todo[0].start >= floor_to(end, HOUR) + HOUR:
                break


def finish(tick: Tick) -> None:
    """Call this once all that follows from the turn's stretches is stored."""
    for changed in tick.changed.get("placements", []):
        tick.store.summaries.replace(PLACED, changed, _placed(tick, changed))
    tick.store.state.put(FOLLOWED_UNTIL, tick.watermark.isoformat().encode())
    if tick.store.state.get(REPLAYING):
        tick.store.state.delete(REPLAYING)


def _next_stop(time: datetime, watermark: datetime) -> datetime:
    """The newest minute still fills up, so no checkpoint is made in it."""
    stop = min(floor_to(time, HOUR) + HOUR, floor_to(watermark - MINUTE, CHECKPOINT_EVERY))
    if stop <= time:
        stop = floor_to(time, HOUR) + HOUR
    return stop if stop <= watermark else watermark + INSTANT


def _checkpoint_before(tick: Tick, time: datetime) -> tuple[datetime, pl.DataFrame]:
    hour = floor_to(time, HOUR)
    latest = tick.store.summaries.read(CHECKPOINTS, {"time": TIME}, Span(hour, time + INSTANT))["time"].max()
    start = latest if isinstance(latest, datetime) else hour
    return start, _checkpoint_at(tick, start)


def _checkpoint_at(tick: Tick, time: datetime) -> pl.DataFrame:
    return (
        tick.store.summaries.read(CHECKPOINTS, CHECKPOINT_SCHEMA, Span(time, time + INSTANT)).drop("time").sort("job")
    )


def buckets(tick: Tick, span: Span) -> pl.DataFrame:
    return pl.concat(tick.store.summaries.read(name, pace.PACE_SCHEMA, span) for name in PACE.values())


def _follow(tick: Tick, span: Span, states: pl.DataFrame) -> pl.DataFrame:
    function = partial(follow_jobs, until=min(span.end, tick.watermark).timestamp(), limits=tick.settings.incidents)
    return tick.executor.by_key(function, pl.concat([buckets(tick, span), states], how="diagonal"), "job")
