"""GPUs with failing memory, recurring hardware XIDs or lasting throttling."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from typing import Any

import polars as pl

from tailwatch_pipelines.conditions.events import Event
from tailwatch_pipelines.conditions.gpu_faults import HARDWARE_XIDS
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import GPU_MEMORY
from tailwatch_pipelines.reports.parts.lives import Lives, Replacement
from tailwatch_pipelines.reports.parts.recurrence import WEEK, beyond_chance, day_text, goes_on, occasions
from tailwatch_pipelines.reports.parts.results import Action, Fault, Part
from tailwatch_pipelines.reports.parts.thresholds import PartThresholds
from tailwatch_pipelines.wording import counted, duration_text, listed

WATCHED_THROTTLE = timedelta(minutes=30)
# An exporter shows an XID this soon after the kernel logs it.
SHOWN_WITHIN = timedelta(minutes=15)
# A GPU goes by its PCI address only where nothing gives its index.
_GPU = ("device", "gpu", "pci")
_XID = pl.col("xid")
# The gauge holds its last code for ever, so only a new code is news.
_IS_NEWS = (
    _XID.is_in(HARDWARE_XIDS) & (_XID.ne_missing(_XID.forward_fill().shift().over(_GPU)) | pl.col("is_logged"))
).fill_null(False)

Row = dict[str, Any]


def with_logged(states: pl.DataFrame, logged: pl.DataFrame, incidents: Iterable[Incident]) -> pl.DataFrame:
    """Adds the kernel's XIDs (time, device, gpu, pci, xid).

    An address gets the index of the GPU whose gauge showed its code, or that a job died of, at about that time.
    """
    time, gpu = pl.col("time"), pl.col("gpu")
    logged = logged.filter(pl.col("xid").is_in(HARDWARE_XIDS))

    def matched(others: pl.DataFrame, *keys: str) -> pl.DataFrame:
        both = logged.join(others.select(*keys, index="gpu", then="time").drop_nulls(), on=keys)
        return both.filter((pl.col("then") - time).abs() <= SHOWN_WITHIN).select("device", "pci", "index")

    fatal = [
        (one.start, who.device, who.gpu)
        for one in incidents
        for who in one.culprits[:1]
        if any(death.blame == "gpu" for death in one.deaths)
    ]
    died = pl.DataFrame(fatal, states.select("time", "device", "gpu").schema, orient="row")
    shown = states.filter(pl.col("xid").is_in(HARDWARE_XIDS)).unique(["device", "gpu", "xid"], keep="first")
    pairs = matched(shown, "device", "xid")
    indexes = pl.concat([pairs, matched(died, "device")]).unique()
    indexes = indexes.filter(pl.len().over("device", "pci") == 1, pl.len().over("device", "index") == 1)
    logged = logged.join(indexes, on=["device", "pci"], how="left").with_columns(gpu=pl.coalesce(gpu, "index"))
    # Where several failed at once there is no telling which is which, and their gauges speak for them.
    logged = pl.concat(
        [logged.drop_nulls("gpu"), logged.filter(gpu.is_null()).join(pairs, on=["device", "pci"], how="anti")]
    )
    logged = logged.select("time", "device", "gpu", "xid", pci=pl.when(gpu.is_null()).then("pci"), is_logged=True)
    return pl.concat([states, logged], how="diagonal").sort("time", maintain_order=True)


def struck_gpus(states: pl.DataFrame, incidents: Iterable[Incident]) -> dict[str, Part]:
    """By incident, for deaths by a GPU of unknown index: that host's one GPU with an XID at about that time."""
    news = states.filter(_IS_NEWS)

    def struck(incident: Incident) -> Part | None:
        deaths = [death for death in incident.deaths if death.blame == "gpu"]
        if not deaths or not incident.culprits or incident.culprits[0].gpu is not None:
            return None
        then = Span(deaths[0].start, deaths[-1].end).widened(SHOWN_WITHIN, SHOWN_WITHIN)
        own = news.filter(then.holds(), pl.col("device").eq_missing(incident.culprits[0].device))
        found = own.select("device", "pci", "gpu").unique()
        return Part("gpu", *found.row(0)) if found.height == 1 else None

    return {incident.id: part for incident in incidents if (part := struck(incident))}


def new_gpus(states: pl.DataFrame) -> list[Replacement]:
    """A UUID that is new to its host. The others only change numbers when one of them drops out."""
    firsts = states.drop_nulls("uuid").with_columns(began=pl.col("time").first().over(_GPU))
    firsts = firsts.unique(["device", "uuid"], keep="first", maintain_order=True).filter(
        pl.col("time") > pl.col("began")
    )
    return [
        Replacement(Part("gpu", device, gpu=gpu), time, f"New UUID {uuid}")
        for time, device, gpu, uuid in firsts.select("time", "device", "gpu", "uuid").iter_rows()
    ]


def state_faults(
    states: pl.DataFrame, lives: Lives, heard: Mapping[str, datetime], limits: PartThresholds
) -> Iterator[Fault]:
    """`states` are as `with_logged` gives them."""
    xid, hour, which = pl.col("xid"), pl.col("time").dt.truncate("1h"), pl.struct("gpu", "pci")
    is_suspect = (pl.any_horizontal(pl.col(GPU_MEMORY) > 0) | xid.is_in(HARDWARE_XIDS)).any().over(_GPU)
    rows = states.with_columns(is_news=_IS_NEWS, of=which.n_unique().over("device"))
    struck = rows.filter("is_news").group_by(_GPU).agg(hour.n_unique())["time"]
    needed = beyond_chance(struck, rows.select(_GPU).n_unique(), limits.recurrences)
    together = which.filter("is_news").n_unique().over("device", hour)
    rows = rows.filter(is_suspect).with_columns(is_shared=together > (pl.col("of") / 2).clip(1))
    records: defaultdict[tuple[Part, bool], list[Row]] = defaultdict(list)
    for row in rows.iter_rows(named=True):
        part, time = Part("gpu", row["device"], row["pci"], row["gpu"]), row["time"]
        # The first reading of a new GPU is at the very time of its replacement.
        is_new = part in lives.latest and time >= lives.latest[part].time
        if is_new or (is_past := lives.is_past(part, time, time)) is not None:
            records[part, not is_new and bool(is_past)].append(row)
        host = Part("host", row["device"])
        if row["is_news"] and row["is_shared"] and (is_past := lives.is_past(host, time, time)) is not None:
            records[host, is_past].append(row)
    for (part, is_past), own in records.items():
        now = own[-1]["time"] if is_past else heard.get(part.device, own[-1]["time"])
        found = [*(_memory(own, limits) if part.kind == "gpu" else ()), *_xids(part, own, now, needed)]
        for action, signal, since, reason in found:
            yield Fault(part, action, signal, since, reason, is_past=is_past, recurs=signal in ("xid", "ecc"))


def _memory(rows: list[Row], limits: PartThresholds) -> Iterator[tuple[Action, str, datetime, str]]:
    read = {name: [(row["time"], row[name]) for row in rows if row[name] is not None] for name in GPU_MEMORY}
    if since := _raised_since(read["remap_failed"]):
        yield "replace", "remap_failed", since, "row remapping failed; confirm with NVIDIA's field diagnostic"
    if since := _raised_since(read["remap_pending"]):
        yield "reset", "remap_pending", since, "a row remapping is pending, and takes effect only at a reset"
    # The count starts from zero at each reset.
    errors = read["ecc_uncorrected"]
    steps = [(time, was, now) for (_, was), (time, now) in zip([(None, 0), *errors], errors, strict=False)]
    if rises := [(time, now - was if now > was else now) for time, was, now in steps if now and now != was]:
        returns = sum(bool(now) and (not was or now < was) for _, was, now in steps) - 1
        action: Action = "replace" if returns + 1 >= limits.recurrences else "reset" if errors[-1][1] else "watch"
        reason = counted(sum(count for _, count in rises), "uncorrectable memory error")
        yield action, "ecc", rises[0][0], reason + (f", back after {counted(returns, 'reset')}" if returns else "")
    if (remapped := read["remapped_rows"]) and (grown := [one for one in remapped if one[1] > remapped[0][1]]):
        reason = f"rows remapped after uncorrectable errors grew from {remapped[0][1]} to {grown[-1][1]}"
        yield "watch", "remapped_rows", grown[0][0], reason


def _raised_since(flags: list[tuple[datetime, int]]) -> datetime | None:
    since = None
    for time, raised in flags:
        since = (since or time) if raised else None
    return since


def _xids(part: Part, rows: list[Row], now: datetime, needed: int) -> Iterator[tuple[Action, str, datetime, str]]:
    """One that most of a host's GPUs report at once is the host's."""
    if not (news := [row for row in rows if row["is_news"] and row["is_shared"] == (part.kind == "host")]):
        return
    seen = occasions(row["time"] for row in news)
    still_shown = next(row["xid"] for row in reversed(rows) if row["xid"] is not None) in HARDWARE_XIDS
    # A reset need not clear the gauge, so an old code is no call for another.
    action: Action = "reset" if still_shown and part.kind == "gpu" and now - seen[-1].end <= WEEK else "watch"
    action = "replace" if len(seen) >= needed and goes_on(seen, now) else action
    codes, whose = listed(str(row["xid"]) for row in news), "most of its GPUs " * (part.kind == "host")
    whose += f"the GPU at PCI {part.port} " * bool(part.port)
    reason = f"{whose}reported XID {codes} on {counted(len(seen), 'occasion')}, last at {day_text(seen[-1].end)}"
    yield action, "xid", seen[0].start, reason


def throttle_faults(
    events: Iterable[Event],
    period: Span,
    gpus: Mapping[str, int],
    lives: Lives,
    heard: Mapping[str, datetime],
    limits: PartThresholds,
) -> Iterator[Fault]:
    """`gpus` is each host's number of GPUs. Where most are throttled, its cooling or power is at fault."""
    spans: defaultdict[tuple[Part, bool], list[Span]] = defaultdict(list)
    for event in events:
        part = Part("gpu", event.device, gpu=event.gpu)
        whole = Span(event.start, event.end or heard.get(event.device, event.start))
        cut = [lives.latest[part].time] if part in lives.latest else []
        for piece in filter(None, map(whole.within, map(Span, [period.start, *cut], [*cut, period.end]))):
            is_past = bool(cut) and piece.end <= cut[0]
            spans[part, is_past].append(piece)
    lasted = {key: sum(span.seconds for span in own) for key, own in spans.items()}
    hot: defaultdict[tuple[str, bool], list[Part]] = defaultdict(list)
    for (part, is_past), seconds in lasted.items():
        hot[part.device, is_past] += [part] * (seconds >= WATCHED_THROTTLE.total_seconds())
    for (host, is_past), parts in hot.items():
        worst = max((lasted[part, is_past] for part in parts), default=0)
        alike = [part for part in parts if lasted[part, is_past] >= worst / 4]
        if len(alike) > max(gpus.get(host, 0) / 2, 1):
            since = min(spans[part, is_past][0].start for part in alike)
            reason = (
                f"{len(alike)} of its GPUs were throttled for up to {duration_text(worst)}; check cooling and power"
            )
            yield Fault(Part("host", host), "watch", "throttled", since, reason, is_past=is_past)
            continue
        for part in parts:
            own, seconds = spans[part, is_past], lasted[part, is_past]
            is_failing = seconds >= 3600 * limits.throttled_hours and period.end - own[-1].end <= WEEK
            reason = f"was throttled by heat or power for {duration_text(seconds)}, last at {day_text(own[-1].end)}"
            yield Fault(part, "replace" if is_failing else "watch", "throttled", own[0].start, reason, None, is_past)
