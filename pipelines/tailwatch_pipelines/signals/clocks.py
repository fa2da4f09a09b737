"""Hosts whose clocks are wrong, measured by when they saw the same collectives end, and their rows in true time."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import polars as pl

from tailwatch_pipelines.history import ALWAYS, EARLIEST, HOUR, LATEST, History, Span, Where, matching
from tailwatch_pipelines.records import RecordName
from tailwatch_pipelines.signals.collectives import COLLECTIVE

# No rank of these can finish before all have joined, so they end together.
END_TOGETHER = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll")
FEWEST_COLLECTIVES = 5
COLUMNS = ("time", *COLLECTIVE, "rank", "host", "duration_us", "time_guessed")
# Diagnosis allows for less than this by itself, and a clock that is further off than the second is not looked for.
LEAST_OFFSET, MOST_OFFSET = timedelta(seconds=10), HOUR
# In a look this long, a clock that is off by the least offset shows other collectives than its peers'.
PROBE = 2 * LEAST_OFFSET
# A clock that is wrong at its first collective was wrong while its counters' baseline was taken, too.
BEFORE_EVIDENCE = timedelta(minutes=10)

_STREAM = ["job", "comm", "op"]


class ClockStep(NamedTuple):
    """From the true time `since` until the device's next step, its rows of one record are stamped `ahead` too late."""

    record: RecordName
    # As it is sent.
    device: str
    since: datetime
    ahead: timedelta


class Suspect(NamedTuple):
    host: str
    job: str
    comm: str | None
    # Hosts of the same communicator that agree with most others.
    peers: list[str]


def ending_together(collectives: pl.DataFrame) -> pl.DataFrame:
    timed = collectives.filter(pl.col("op").is_in(END_TOGETHER), ~pl.col("time_guessed").fill_null(False))
    return timed.drop_nulls(["seq", "host"]).with_columns(end=pl.col("time").dt.epoch("us") + pl.col("duration_us"))


def sightings(probe: pl.DataFrame, at: datetime, earlier: pl.DataFrame | None) -> pl.DataFrame:
    """Which collectives each rank was at when it was last seen, given the PROBE of rows that starts `at`."""
    key, seq = [*_STREAM, "host", "rank"], pl.col("seq")
    seen = ending_together(probe).group_by(key).agg(first=seq.min(), last=seq.max(), at=pl.lit(at.timestamp()))
    if earlier is None:
        return seen
    recent = earlier.filter((pl.col("at") - at.timestamp()).abs() <= MOST_OFFSET.total_seconds())
    return pl.concat([recent, seen]).unique(key, keep="last")


def suspects(seen: pl.DataFrame) -> list[Suspect]:
    """The hosts that reached a collective at another time than most of their communicator.

    Of two hosts, nothing tells which is right. A rank on two hosts shows that several groups share the name.
    """
    at, first, last = pl.col("at"), pl.col("first"), pl.col("last")
    hosts = seen.group_by(*_STREAM, "host").agg(at.max(), first.max(), last.max())
    middle = (first + last) / 2
    ahead = (at >= at.median()) & (middle < first.median() - 1)
    behind = (at <= at.median()) & (middle > last.median() + 1)
    streams = hosts.with_columns(odd=(ahead | behind).over(_STREAM)).group_by(_STREAM)
    odd = streams.agg(odd=pl.col("host").filter("odd"), peers=pl.col("host").filter(~pl.col("odd")).sort())
    odd = odd.filter(pl.col("odd").list.len().is_between(1, pl.col("peers").list.len() - 1))
    if odd.is_empty():
        return []
    shared = seen.drop_nulls("rank").filter(pl.len().over(*_STREAM, "rank") > 1)
    found = odd.join(shared, on=_STREAM, how="anti", nulls_equal=True).explode("odd")
    widest = found.sort(pl.col("peers").list.len(), *_STREAM).unique("odd", keep="last").sort("odd")
    return [Suspect(*row) for row in widest.select("odd", "job", "comm", pl.col("peers").list.head(2)).iter_rows()]


def measure(own: pl.DataFrame, peers: pl.DataFrame) -> list[tuple[Span, timedelta]]:
    """Each stretch of true time in which a host's clock kept one offset, from its rows as sent and its peers'."""

    def ends(rows: pl.DataFrame) -> pl.DataFrame:
        # A job that restarts numbers its collectives again.
        once = ending_together(rows).filter(pl.len().over(*COLLECTIVE, "host", "rank") == 1)
        return once.group_by(COLLECTIVE).agg(pl.col("end").max(), pl.col("time").max())

    ahead, least_us = pl.col("ahead"), LEAST_OFFSET.total_seconds() * 1e6
    both = ends(peers).join(ends(own), on=COLLECTIVE, nulls_equal=True).sort("time")
    runs = (
        both.with_columns(ahead=pl.col("end_right") - pl.col("end"))
        .group_by(stretch=(ahead.diff().abs() > least_us / 2).fill_null(False).cum_sum(), maintain_order=True)
        .agg(ahead.median(), first=pl.col("time").min(), last=pl.col("time").max(), collectives=pl.len())
        .filter(pl.col("collectives") >= FEWEST_COLLECTIVES)
    )
    # Half of the least, so that an offset near it does not come and go.
    return [
        (Span(first, last), timedelta(microseconds=round(us) if abs(us) >= least_us / 2 else 0))
        for first, last, us in runs.select("first", "last", "ahead").iter_rows()
    ]


def revised(
    steps: Sequence[ClockStep], record: RecordName, device: str, measured: Sequence[tuple[Span, timedelta]]
) -> list[ClockStep]:
    """The steps, with a device's replaced during the time that was measured. Only real changes are kept."""
    start, end = measured[0][0].start - BEFORE_EVIDENCE - abs(measured[0][1]), measured[-1][0].end
    own = [step for step in steps if (step.record, step.device) == (record, device)]
    fresh = [ClockStep(record, device, span.start, ahead) for span, ahead in measured]
    fresh[0] = fresh[0]._replace(since=start)
    kept, ahead = [step for step in steps if step not in own], timedelta()
    for step in sorted([*fresh, *(step for step in own if not start <= step.since <= end)]):
        if abs(step.ahead - ahead) >= LEAST_OFFSET / 10:
            kept.append(step)
            ahead = step.ahead
    return sorted(kept)


def stamped_ahead(steps: Sequence[ClockStep], host: pl.Expr) -> pl.Expr:
    """How far ahead a row's `time` is, if the host's own clock stamped it. `steps` are of one record."""
    latest_first = sorted(steps, reverse=True)
    return pl.coalesce(
        *(pl.when(host == one.device, pl.col("time") >= one.since + one.ahead).then(one.ahead) for one in latest_first),
        timedelta(),
    )


class CorrectedHistory:
    """Rows in true time. Those that a clock stamped twice over, having been set back, are left out."""

    def __init__(self, history: History, steps: Sequence[ClockStep]) -> None:
        self._sent, self._steps = history, steps
        self.extent, self.names = history.extent, history.names

    def read(
        self,
        record: RecordName,
        span: Span = ALWAYS,
        *,
        columns: Sequence[str] | None = None,
        where: Where | None = None,
    ) -> pl.DataFrame:
        owner, near = "device" if record == "ports" else "host", span.within(Span(EARLIEST + HOUR, LATEST - HOUR))
        stamps = {device: list(self._stamps(record, device, near)) for device in self._devices(record)} if near else {}
        wrong = {device: own for device, own in stamps.items() if any(ahead for _, ahead in own)}
        if not wrong:
            return self._sent.read(record, span, columns=columns, where=where)
        needed = list(dict.fromkeys([*columns, "time", owner])) if columns else None
        others = self._sent.read(record, span, columns=needed, where=where)
        parts = [others.filter(~pl.col(owner).is_in(list(wrong)).fill_null(False))]
        for device, own in wrong.items():
            for stamped, ahead in own:
                rows = self._sent.read(record, stamped, columns=needed, where={**(where or {}), owner: [device]})
                parts.append(rows.with_columns(pl.col("time") - ahead))
        asked = matching({owner: where[owner]} if where and owner in where else None)
        return pl.concat(parts).filter(True, *asked).select(columns or pl.all())

    def _devices(self, record: RecordName) -> set[str]:
        return {step.device for step in self._steps if step.record == record}

    def _stamps(self, record: RecordName, device: str, span: Span) -> Iterator[tuple[Span, timedelta]]:
        """The times that a device put on its rows of `span`, and by how much each stretch of them is ahead."""
        steps = [step for step in self._steps if (step.record, step.device) == (record, device)]
        edges, offsets = [EARLIEST, *(step.since for step in steps), LATEST], [timedelta(), *(s.ahead for s in steps)]
        stamped = [Span(a + ahead, b + ahead) for a, b, ahead in zip(edges, edges[1:], offsets, strict=False)]
        for index, ahead in enumerate(offsets):
            if wanted := stamped[index].within(Span(span.start + ahead, span.end + ahead)):
                yield from ((part, ahead) for part in wanted.without(stamped[:index] + stamped[index + 1 :]))
