"""What the InfiniBand discovery tools share: nodes known by GUID, their names, and link rates."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from tailwatch_pipelines.formats.base import Context, Decoded, NoTelemetryError, combine
from tailwatch_pipelines.formats.cells import LINE, parse_dicts
from tailwatch_pipelines.records import LINKS

# The nominal rate of one lane, as adapters and switches are sold and as sysfs reports it.
LANE_GBPS = {"SDR": 2.5, "DDR": 5, "QDR": 10, "FDR10": 10, "FDR": 14, "EDR": 25, "HDR": 50, "NDR": 100, "XDR": 200}
_MANAGED_SWITCH = re.compile(r"MF\d+;([^:]+):[^/]*(/.*)?")
_ADAPTER = re.compile(r"(\S+) +(HCA-\d+|[a-z][a-z0-9_]*\d\w*)")
_FACTORY_NAME = re.compile(r"Mellanox Technologies|^localhost\b|^$")


@dataclass(frozen=True)
class End:
    guid: str
    port: int
    is_switch: bool
    description: str

    @property
    def kind(self) -> str:
        """An aggregation node is the part of a switch that computes SHARP reductions."""
        return "switch" if self.is_switch else "aggregation" if "Aggregation Node" in self.description else "host"


@dataclass(frozen=True)
class Cable:
    line: int
    near: End
    far: End
    width: int | None
    lane_gbps: float | None


def guid(digits: str) -> str:
    return f"0x{int(digits, 16):016x}"


def link_records(cables: Sequence[Cable], time: datetime | None, context: Context, account: Decoded) -> Decoded:
    """One link for each cable, though it is listed from both ends. A host is always the `a` end."""
    if not (cables or account.rejected):
        raise NoTelemetryError(f"{context.source}: lists no cabled ports")
    names = _names(end for cable in cables for end in (cable.near, cable.far))
    rows: dict[frozenset[tuple[str, int]], dict[str, object]] = {}
    for cable in cables:
        ends = sorted((cable.near, cable.far), key=lambda end: (end.is_switch, names[end.guid, end.port]))
        speed = cable.width * cable.lane_gbps if cable.width and cable.lane_gbps else None
        row: dict[str, object] = {
            "time": time or context.now,
            "origin": "seen",
            "width": cable.width,
            "speed_gbps": speed,
        }
        for side, end in zip("ab", ends, strict=True):
            row[f"{side}_device"], row[f"{side}_port"] = names[end.guid, end.port]
            row |= {f"{side}_kind": end.kind, f"{side}_guid": end.guid if end.guid.startswith("0x") else None}
        rows.setdefault(frozenset((end.guid, end.port) for end in ends), row | {LINE: cable.line})
    decoded = combine([account, parse_dicts(LINKS, list(rows.values()), context)])
    decoded.stamped = time is None
    decoded.understood["width and rate"] = "speed_gbps (lanes times the nominal rate of a lane)"
    if nameless := len({key for (key, _), (device, _) in names.items() if device == key} - _aggregation_nodes(cables)):
        decoded.warnings.append(f"{nameless} nodes have no name of their own and go by GUID; set their descriptions")
    return decoded


def _aggregation_nodes(cables: Sequence[Cable]) -> set[str]:
    return {end.guid for cable in cables for end in (cable.near, cable.far) if end.kind == "aggregation"}


def _names(ends: Iterable[End]) -> dict[tuple[str, int], tuple[str, str]]:
    """Device and port by GUID and port number. Descriptions are not unique, and nodes that share one go by GUID."""
    wanted = {(end.guid, end.port): (end, *_described(end)) for end in ends}
    claims = {(end.guid, device, None if end.is_switch else port) for end, device, port in wanted.values()}
    claimants = Counter((device, port) for _, device, port in claims)
    names = {}
    for key, (end, device, port) in wanted.items():
        is_own = device is not None and claimants[device, None if end.is_switch else port] == 1
        names[key] = (device, port) if device and is_own else (end.guid, str(end.port))
    return names


def _described(end: End) -> tuple[str | None, str]:
    description = end.description.strip()
    if _FACTORY_NAME.search(description):
        return None, str(end.port)
    if managed := _MANAGED_SWITCH.fullmatch(description):
        # A director's boards and chips share the name of its chassis.
        return managed[1] + (managed[2] if managed[2] not in (None, "/U1") else ""), str(end.port)
    if not end.is_switch and (adapter := _ADAPTER.fullmatch(description)):
        return adapter[1], adapter[2] if end.port == 1 else f"{adapter[2]}/{end.port}"
    return description, str(end.port)
