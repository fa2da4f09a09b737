"""Everything that the checks look at, and the form of what they find."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from tailwatch_pipelines.fabric.cabling import PAIR, SEEN, End, Port, cabling_at, vanished
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.history import EARLIEST
from tailwatch_pipelines.reports.audit.port_states import is_down
from tailwatch_pipelines.reports.results import Check, Finding
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.wording import natural, stable_id


@dataclass(frozen=True)
class Facts:
    thresholds: ReportThresholds
    fabric: Fabric
    # The link rows that have begun, as they were sent.
    links: pl.DataFrame
    planned: Mapping[Port, End]
    seen: Mapping[Port, End]
    # Devices that listed their own links. That a neighbour saw one link of another says nothing about the rest.
    discovered: frozenset[str]
    speeds_gbps: Mapping[Port, float]
    mtus: Mapping[Port, int]
    down: frozenset[Port]
    # The latest value by (device, port, key). A device's own settings have no port.
    settings: Mapping[tuple[str, str | None, str], str]

    def speed(self, end: End) -> float | None:
        """What the link runs at: the slower of its ends, or else what the cabling says."""
        near, far = self.speeds_gbps.get(end[:2]), self.speeds_gbps.get(end[2:4])
        return min(near, far) if near and far else near or far or end.speed_gbps

    def is_up(self, end: End) -> bool:
        return end[:2] not in self.down and end[2:4] not in self.down


def present_cabling(links: pl.DataFrame, time: datetime) -> pl.DataFrame:
    return cabling_at(links, time).join(vanished(links, time), on=PAIR, how="anti")


def gather(history: JoinedHistory, states: pl.DataFrame, time: datetime, thresholds: ReportThresholds) -> Facts:
    links = history.read("links").filter((pl.col("time").fill_null(EARLIEST) <= time) | SEEN)
    present = present_cabling(links, time)
    seen = links.filter(SEEN)
    plan = links.filter(~SEEN.fill_null(False))
    settings = (
        history.read("settings")
        .filter(pl.col("run").is_null())
        .with_columns(pl.col("key").str.to_lowercase(), pl.col("value").str.strip_chars())
        .sort("time", "value")
        .unique(["device", "port", "key"], keep="last")
    )
    return Facts(
        thresholds,
        history.fabric_of(present),
        links,
        planned=_by_port(cabling_at(plan, time) if seen.height else present),
        seen=_by_port(present_cabling(seen, time)),
        discovered=frozenset({*seen["a_device"], *seen.drop_nulls("b_guid")["b_device"]}),
        speeds_gbps={(d, p): v for d, p, v in states.select("device", "port", "speed_gbps").drop_nulls().iter_rows()},
        mtus={(d, p): v for d, p, v in states.select("device", "port", "mtu").drop_nulls().iter_rows()},
        down=frozenset(states.filter(is_down(thresholds.down_seconds)).select("device", "port").iter_rows()),
        settings={(d, p, k): v for d, p, k, v in settings.select("device", "port", "key", "value").iter_rows()},
    )


def _by_port(cabling: pl.DataFrame) -> dict[Port, End]:
    return {row[:2]: End._make(row) for row in cabling.select(End._fields).iter_rows()}


def flipped(end: End) -> End:
    return end._replace(device=end.peer_device, port=end.peer_port, peer_device=end.device, peer_port=end.port)


def near(end: End) -> str:
    return f"{end.device} {end.port}"


def far(end: End) -> str:
    return f"{end.peer_device} {end.peer_port}"


def link_finding(check: Check, title: str, end: End, message: str, fix: str, brief: str | None = None) -> Finding:
    details = {"rack": end.rack, "cable": end.cable, "optic": end.optic}
    known = ", ".join(f"{name} {value}" for name, value in details.items() if value)
    return Finding(
        id=stable_id(check, title, end.device, end.port),
        check=check,
        title=title,
        brief=brief or near(end),
        message=f"{message} ({known})" if known else message,
        fix=fix,
        **place_of(end),
    )


def place_of(end: End) -> dict[str, Any]:
    return {name: getattr(end, name) for name in (*PAIR, "rack", "cable", "optic")}


def device_finding(
    check: Check, title: str, devices: Iterable[str], message: str, fix: str, brief: str, subject: str | None = None
) -> Finding:
    """A finding about several devices names its `subject`, so that it keeps its id as they come and go."""
    names = sorted(devices, key=natural)
    return Finding(
        id=stable_id(check, title, subject or names[0], ""),
        check=check,
        title=title,
        brief=brief,
        device=names[0],
        port=None,
        message=message,
        fix=fix,
        devices=names if len(names) > 1 else [],
    )
