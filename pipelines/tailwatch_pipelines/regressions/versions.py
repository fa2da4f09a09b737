"""When each cohort ran a given version."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import groupby

import polars as pl

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.history import EARLIEST, LATEST, Span
from tailwatch_pipelines.regressions.changes import scope_names
from tailwatch_pipelines.regressions.fleet import Fleet

# For each device or job: the times from which a setting had each value.
Timelines = dict[str, list[tuple[datetime, str]]]


def wanted_versions(texts: Sequence[str], changes: pl.DataFrame, settings: pl.DataFrame) -> dict[str, str]:
    """Read `key=value`, or a bare value that only one key has ever had."""
    known = pl.concat(
        [settings.select("key", "value"), *(changes.select(key="kind", value=end) for end in ("from", "to"))]
    ).unique()
    wanted = {}
    for text in texts:
        key, named, value = text.partition("=")
        keys = known.filter(value=text)["key"].sort().to_list()
        if named and known.filter(key=key.strip(), value=value.strip()).height:
            wanted[key.strip()] = value.strip()
        elif len(keys) == 1:
            wanted[keys[0]] = text
        elif keys:
            raise InputError(f"{text!r} is a value of {' and '.join(keys)}; write it as {keys[0]}={text}")
        else:
            raise InputError(f"no setting or change has the version {text[:100]!r}; write it as nccl=2.21.5")
    return wanted


def timelines(key: str, changes: pl.DataFrame, settings: pl.DataFrame, fleet: Fleet) -> Timelines:
    """From settings, and from recorded changes, whose `from` holds for all the time before the first of them."""
    found: defaultdict[str, list[tuple[datetime, str]]] = defaultdict(list)
    seen = settings.filter(pl.col("run").is_null(), key=key).select("device", "time", "value").unique()
    for device, time, value in seen.iter_rows():
        found[device].append((time, value))
    everything = fleet.hosts | {cohort.job for cohort in fleet.cohorts.values() if not cohort.hosts}
    for time, scope, was, now in changes.filter(kind=key).sort("time").select("time", "scope", "from", "to").rows():
        for name in (
            name for glob in scope_names(scope) for name in (everything if glob == "*" else fleet.named(glob))
        ):
            if was and not any(since < time for since, _ in found[name]):
                found[name].append((EARLIEST, was))
            found[name].append((time, now or ""))
    return dict(found)


def running(version: str, lines: Timelines, fleet: Fleet, warmup: timedelta) -> dict[int, list[Span]]:
    """For each cohort, the spans in which all of its devices that report the setting had this version."""
    return {
        number: list(_agreeing(version, {name: lines[name] for name in names}, warmup))
        for number, names in fleet.reached_by(lines.keys()).items()
    }


def _agreeing(version: str, lines: Mapping[str, list[tuple[datetime, str]]], warmup: timedelta) -> Iterator[Span]:
    events = sorted((time, name, value) for name, line in lines.items() for time, value in line)
    dissenting: set[str] = set()
    since = None
    for time, together in groupby(events, key=lambda event: event[0]):
        for _, name, value in together:
            (dissenting.discard if value == version else dissenting.add)(name)
        if not dissenting and since is None:
            since = time + warmup
        elif dissenting and since is not None:
            yield Span(since, time)
            since = None
    if since is not None:
        yield Span(since, LATEST)


def in_both(first: Sequence[Span], second: Sequence[Span]) -> list[Span]:
    return [span for one in first for other in second if (span := one.within(other))]
