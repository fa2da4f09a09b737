"""`iblinkinfo`, by node or, with `-l`, one link a line."""

import re
from dataclasses import dataclass

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.cabling.infiniband import LANE_GBPS, Cable, End, guid, link_records

_GUID = r"0x([0-9a-fA-F]{1,16})"
_PORT = r"(\d{1,5})\s+(\d{1,3})\[[ \d]*\]"
_NODE = re.compile(rf"\s*(?:Switch:? {_GUID}|CA:) ?(.*):\s*$")
_NEAR = re.compile(rf'\s*(?:{_GUID}\s+(?:"(.*)"\s+)?)?{_PORT}\s*$')
_FAR = re.compile(rf'\s*(\d\d?)X\s+(\d{{1,3}}(?:\.\d+)?) Gbps[^=]*==>\s*(?:{_GUID}\s+)?{_PORT}\s*"(.*)"')
_SIGN = re.compile(rb"\] ==\([^=\n]{0,80}\)==>")
_SWITCH_DESCRIPTION = re.compile(r"^MF\d+;|switch|quantum|infiniscale", re.I)


@dataclass(frozen=True)
class _Port:
    guid: str | None
    lid: int
    number: int
    description: str


def _nominal(lane_gbps: float) -> float:
    """The tool prints the signalling rate: 25.78125 for a 25 Gb/s lane, and 53.125 for a 50 Gb/s one."""
    return max((rate for rate in LANE_GBPS.values() if rate <= lane_gbps), default=lane_gbps)


def _decode(data: bytes, context: Context) -> Decoded:
    account, links, switch_lids = Decoded(), [], set()
    node: re.Match[str] | None = None
    for number, line in enumerate(data.decode().split("\n"), 1):
        left, found, right = line.partition("==(")
        if not found:
            node = _NODE.match(line) or node
        elif (near := _NEAR.match(left)) and (far := _FAR.match(right)):
            own_guid, description = near[1] or (node and node[1]), near[2] or (node[2] if node else "")
            ends = (
                _Port(own_guid, int(near[3]), int(near[4]), description),
                _Port(far[3], int(far[4]), int(far[5]), far[6]),
            )
            links.append((number, ends, int(far[1]), _nominal(float(far[2]))))
            switch_lids |= {ends[0].lid} if node and node[1] else set()
        elif re.search(r'\[ *\] ""', right):
            account.skip("ports without a link")
        else:
            account.reject(context, number, "the port line is damaged", f"{node[0] if node else ''}\n{line}\n".encode())
    ports = [port for _, ends, _, _ in links for port in ends]
    # A peer is given by its LID, and its GUID is where the peer itself is listed.
    guids = {(port.lid, port.description): guid(port.guid) for port in ports if port.guid}
    switch_lids |= {port.lid for port in ports if port.number > 2 or _SWITCH_DESCRIPTION.search(port.description)}

    def end(port: _Port) -> End:
        key = guids.get((port.lid, port.description), f"lid-{port.lid}")
        return End(key, port.number, port.lid in switch_lids, port.description)

    cables = [Cable(number, end(near), end(far), width, rate) for number, (near, far), width, rate in links]
    return link_records(cables, None, context, account)


def _detect(head: bytes) -> bool:
    """ibqueryerrors prints the same lines among its counters."""
    return bool(_SIGN.search(head)) and b"Link info:" not in head


FORMAT = Format("iblinkinfo", "iblinkinfo", _detect, _decode)
