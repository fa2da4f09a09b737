"""Gathers every part's faults into one list, worst first, and says whether repairs worked."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from tailwatch_pipelines.conditions.events import Event
from tailwatch_pipelines.conditions.fading import FADING
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.losses import losses
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import GPU_MEMORY
from tailwatch_pipelines.reports.inventory import seats_at
from tailwatch_pipelines.reports.parts import culprits, gpus
from tailwatch_pipelines.reports.parts.advice import Advice
from tailwatch_pipelines.reports.parts.links import LinkLevels
from tailwatch_pipelines.reports.parts.lives import Lives, new_serials, recorded, serial_numbers
from tailwatch_pipelines.reports.parts.recurrence import WEEK
from tailwatch_pipelines.reports.parts.results import ACTIONS, DAY, Fault, Item, Part, Parts, Repair, link_at
from tailwatch_pipelines.reports.parts.spells import spell_faults
from tailwatch_pipelines.reports.parts.thresholds import PartThresholds
from tailwatch_pipelines.seen import Seen
from tailwatch_pipelines.wording import duration_text, port_name

THROTTLED = "gpu_throttled"
WEAR_EVENTS = (FADING, THROTTLED)
# A link that shows one of these and has also slowed a job is to be replaced.
WEAR = {"rx_light", "tx_light", "corrections", "fading", "flaps", "errors", "fec_bin", "raw_ber", "effective_ber"}


@dataclass(frozen=True)
class Evidence:
    """What outlives raw samples, over the period. Frames are in order of time."""

    period: Span
    levels: pl.DataFrame
    spells: pl.DataFrame
    gpu_states: pl.DataFrame
    # The kernel's XIDs: time, device, gpu, pci, xid. A log may lack the time or the device.
    logged_xids: pl.DataFrame
    # Of WEAR_EVENTS.
    events: Sequence[Event]
    incidents: Sequence[Incident]
    # Each device's latest sample.
    heard: Mapping[str, datetime]


def parts_report(found: Evidence, history: JoinedHistory, limits: PartThresholds, events: EventThresholds) -> Parts:
    return _Review(found, history, limits, events).report()


class _Review:
    def __init__(
        self, found: Evidence, history: JoinedHistory, limits: PartThresholds, events: EventThresholds
    ) -> None:
        self.found, self.history, self.limits, self.event_limits = found, history, limits, events
        self.now, self.fabric, self.links = found.period.end, history.fabric(found.period.end), history.read("links")
        self.tenancies = history.tenancies(found.period)
        self.stays = culprits.attempts(self.tenancies, found.period)
        lasts = found.levels.group_by("device", "port").agg(pl.col("until").max())
        self.ports_heard: dict[Port, datetime] = {(device, port): last for device, port, last in lasts.iter_rows()}
        self.states = gpus.with_logged(
            found.gpu_states, found.logged_xids.drop_nulls(["time", "device"]), found.incidents
        )
        self.gpu_counts, self.serials = self._gpu_counts(), serial_numbers(history)
        parts = self._all_parts()
        replacements = [
            *new_serials(self.serials, self.links, self.fabric, parts),
            *gpus.new_gpus(self.states),
            *recorded(history, self.now, self.fabric, parts),
        ]
        self.lives = Lives(replacements, self.now)
        self.blamed = culprits.blamed(
            found.incidents, self.fabric, self.lives, gpus.struck_gpus(self.states, found.incidents)
        )

    def _gpu_counts(self) -> dict[str, int]:
        """By the most that any source knows of."""
        cabled = self.fabric.cabling.filter(pl.col("device").is_in(self.fabric.hosts)).select("gpu", host="device")
        numbered = [self.found.gpu_states.select("gpu", host="device"), self.tenancies.select("gpu", "host"), cabled]
        counts = pl.concat(numbered).drop_nulls().group_by("host").agg(gpus=pl.col("gpu").n_unique().cast(pl.Int64))
        most = pl.concat([counts, self.tenancies.select("host", "gpus")]).group_by("host").max().fill_null(0)
        return dict.fromkeys(self.history.hosts.with_gpus | self.fabric.compute_hosts, 0) | dict(most.iter_rows())

    def _all_parts(self) -> set[Part]:
        ports = {*self.ports_heard, *self.fabric.by_port}
        named = {*self.states.select("device", "pci", "gpu").unique().iter_rows()}
        named |= {(event.device, None, event.gpu) for event in self.found.events if event.kind == THROTTLED}
        return {
            *(link_at(self.fabric, port) for port in ports),
            *(Part("nic", *port) for port in ports if self.fabric.is_host(port[0])),
            *(Part("gpu", *gpu) for gpu in named),
            *(Part("host", host) for host in self.gpu_counts),
            *filter(None, (culprits.part_blamed(incident, self.fabric) for incident in self.found.incidents)),
        }

    def _faults(self) -> Iterator[Fault]:
        found, fabric, lives, limits = self.found, self.fabric, self.lives, self.limits
        levels = LinkLevels(lives.of_links(found.levels, fabric), fabric, limits, self.event_limits)
        yield from levels.faults()
        yield from levels.unmended()
        yield from levels.lost_speed(self.links, lives)
        yield from spell_faults(
            lives.of_links(found.spells, fabric), self.ports_heard, fabric, limits, self.event_limits
        )
        for event in found.events:
            if event.kind == FADING and event.port and self.now - (event.end or self.now) <= DAY:
                at, part = (event.device, event.port), link_at(fabric, (event.device, event.port))
                if (is_past := lives.is_past(part, event.start, event.start)) is not None:
                    reason = event.summary.removeprefix(f"{event.device} {event.port} ")
                    yield Fault(part, "watch", "fading", event.start, reason, at, is_past)
        yield from gpus.state_faults(self.states, lives, found.heard, limits)
        throttled = [event for event in found.events if event.kind == THROTTLED]
        yield from gpus.throttle_faults(throttled, found.period, self.gpu_counts, lives, found.heard, limits)
        yield from culprits.culprit_faults(self.blamed, self.stays, self.now, limits)
        yield from culprits.death_faults(self.stays, found.incidents, fabric, lives, limits)

    def report(self) -> Parts:
        by_part: defaultdict[tuple[Part, bool], list[Fault]] = defaultdict(list)
        for fault in self._faults():
            by_part[fault.part, fault.is_past].append(fault)
        judged = {key: _gravest_first(faults) for key, faults in by_part.items()}
        present = {part: faults for (part, is_past), faults in judged.items() if not is_past}
        pulled = [part for part, faults in present.items() if faults[0].action != "watch"]
        advice = Advice(self.fabric, seats_at(self.history, self.now, self.now), self.gpu_counts, pulled)
        items = [self._item(faults, self._incidents(part, present), advice) for part, faults in present.items()]
        items.sort(key=lambda one: (ACTIONS.index(one.action), -one.lost_gpu_seconds, -len(one.signals), one.name))
        repairs = [
            self._repair(faults, present.get(part, []))
            for (part, is_past), faults in judged.items()
            if is_past and part in self.lives.latest
        ]
        seen = [one for one in self._seen() if one.expected]
        return Parts(
            start=self.found.period.start,
            end=self.now,
            items=items,
            repairs=sorted(repairs, key=lambda one: (one.replaced, one.name), reverse=True),
            capacity_left=advice.total_left(),
            seen=seen,
            not_checked=list(self._not_checked(seen)),
        )

    def _place(self, faults: Sequence[Fault]) -> dict[str, Any]:
        """A link is named by the end that shows its gravest fault. A laser that dims is that end's optic."""
        part, laser = faults[0].part, next((fault for fault in faults if fault.signal == "tx_light"), None)
        at = (laser or faults[0]).at
        device, port = at or (part.device, None)
        peer = (at and self.fabric.peer(at)) or (None, None)
        if part.kind == "gpu":
            serials = self.states.filter(pl.col("gpu").eq_missing(part.gpu), device=device)["uuid"].drop_nulls()
        else:
            serials = self.serials.filter(pl.col("port").eq_missing(port), device=device)["value"]
        return {
            "kind": "optic" if laser else part.kind, "device": device, "port": port, "gpu": part.gpu,
            "peer_device": peer[0], "peer_port": peer[1], "serial": serials.last() if part.kind != "nic" else None,
            "replaced": self.lives.latest[part].time if part in self.lives.latest else None,
        }  # fmt: skip

    def _item(self, faults: Sequence[Fault], own: Sequence[Incident], advice: Advice) -> Item:
        part, action, place = faults[0].part, faults[0].action, self._place(faults)
        signals, here = [fault.signal for fault in faults], (place["device"], place["port"])
        reasons = [(f"at {port_name(one.at)}, " if one.at and one.at != here else "") + one.reason for one in faults]
        return Item(
            **place,
            action=action,
            since=min(fault.since for fault in faults),
            reason="; ".join(reasons),
            signals=signals,
            lost_gpu_seconds=round(self._cost(own), 1),
            incidents=list(dict.fromkeys(incident.id for incident in own)),
            commands=advice.commands(part, action, signals),
            jobs=advice.jobs(part),
            capacity_left=advice.capacity_left(part),
        )

    def _cost(self, incidents: Sequence[Incident]) -> float:
        """A death costs the work since the last checkpoint and the restart too."""
        deaths = {(death.job, death.start): death for incident in incidents for death in incident.deaths}.values()
        besides = sum((one.lost_work_gpu_seconds or 0) + (one.restart_gpu_seconds or 0) for one in deaths)
        return besides + sum(loss.lost_gpu_seconds for loss in losses(incidents, self.found.period, None))

    def _incidents(self, part: Part, listed: Collection[Part]) -> list[Incident]:
        """A host bears the cost of those of its GPUs that are not listed themselves."""
        own = [part]
        if part.kind == "host":
            own += [one for one, _ in self.blamed if one[:2] == ("gpu", part.device) and one not in listed]
        return [incident for one in dict.fromkeys(own) for incident in self.blamed.get((one, False), ())]

    def _repair(self, before: Sequence[Fault], after: Sequence[Fault]) -> Repair:
        part, place = before[0].part, self._place(before)
        replacement, was = self.lives.latest[part], f"Before: {before[0].reason}."
        heard = self.ports_heard.get(before[0].at) if before[0].at else self.found.heard.get(part.device)
        watched = max((heard or replacement.time) - replacement.time, 0 * DAY)
        needed = WEEK if any(fault.recurs for fault in before) else DAY
        if after:
            outcome, now = "failed", after[0].reason
        elif watched >= needed:
            outcome, now = "worked", f"no fault in {duration_text(watched.total_seconds())}"
        else:
            seen, wanted = (duration_text(one.total_seconds()) for one in (watched, needed))
            outcome, now = "unknown", f"{seen} of data, and it takes {wanted} to tell"
        return Repair(**place, outcome=outcome, summary=f"{replacement.sign}. {was} Since: {now}.")

    def _seen(self) -> Iterator[Seen]:
        """Light and corrections count by the device, since copper has no light and an unused port has neither."""
        levels, states = self.found.levels, self.found.gpu_states
        links = {link_at(self.fabric, port) for port in self.fabric.by_port}
        fresh = {link_at(self.fabric, port) for port, last in self.ports_heard.items() if self.now - last <= DAY}
        yield Seen.among(
            "cabled links were heard from in the last day", [*map(_named, links)], [*map(_named, links - fresh)]
        )
        devices = {device for device, _ in self.ports_heard}
        for name, what in (("rx_power_dbm", "received light"), ("corrections", "FEC corrections")):
            told = levels["device"].filter(levels[name].is_not_null()).unique()
            yield Seen.among(f"devices report {what}", devices, devices.difference(told))
        told = states.filter(pl.any_horizontal(pl.col(GPU_MEMORY).is_not_null()))["device"].unique()
        hosts = set(self.gpu_counts)
        yield Seen.among("hosts report their GPUs' memory errors", hosts, hosts.difference(told))

    def _not_checked(self, seen: Iterable[Seen]) -> Iterator[str]:
        yield from (f"{'Only ' * bool(one.seen)}{one}" for one in seen if not one.whole)
        if not self.ports_heard:
            yield "Links: no port reported"
        if not self.gpu_counts:
            yield "GPUs: none reported"
        logged = self.found.logged_xids
        if unplaced := logged.height - logged.drop_nulls(["time", "device"]).height:
            yield f"XIDs: {unplaced:,} in kernel logs lack a host or a time; `journalctl -k` gives both"
        if not self.tenancies["state"].count():
            yield "Jobs that die: no placement has its job's final state; sacct gives it with `State` in `-o`"


def _named(link: Part) -> str:
    return f"{link.device} {link.port}"


def _gravest_first(faults: list[Fault]) -> list[Fault]:
    """One for each signal."""
    signals = {fault.signal for fault in faults}
    if "incidents" in signals and signals & WEAR:
        faults = [one._replace(action="replace") if one.signal in WEAR else one for one in faults]
    if signals & {"rx_light", "corrections"}:
        faults = [one for one in faults if one.signal != "fading"]
    gravest: dict[str, Fault] = {}
    for fault in sorted(faults, key=lambda one: (ACTIONS.index(one.action), one.signal == "incidents")):
        gravest.setdefault(fault.signal, fault)
    return list(gravest.values())
