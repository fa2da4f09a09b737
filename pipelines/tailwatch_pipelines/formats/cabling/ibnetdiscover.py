"""`ibnetdiscover`, as a topology file and as the port list of `-p`."""

import re
from contextlib import suppress
from datetime import datetime

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.cabling.infiniband import LANE_GBPS, Cable, End, guid, link_records
from tailwatch_pipelines.formats.times import parse_time

# Blanks are optional throughout: terminal logs lose tabs.
_NODE = re.compile(r'\s*(?:Switch|Ca|Hca|Rt)\s*\d+\s*"([SHR])-([0-9a-fA-F]{1,16})"\s*(?:#\s*"(.*)")?')
_PORT_NUMBER = r"\[(\d{1,3})\](?:\[ext \d+\])?(?:\([0-9a-fA-F]+\))?"
_PORT = re.compile(rf'\s*{_PORT_NUMBER}\s*"([SHR])-([0-9a-fA-F]{{1,16}})"{_PORT_NUMBER}(?:[^"]*"(.*)")?([^"]*)$')
_RATE = re.compile(r"\b(\d\d?)x ?([A-Z]DR(?:10)?)\b")
_GENERATED = re.compile(r"Topology file: generated on (.{10,40})")

_LISTED_END = r"(CA|SW|RT)\s+\d+\s+(\d{1,3})\s+0x([0-9a-fA-F]{1,16})"
_LISTED_PORT = re.compile(rf"\s*{_LISTED_END}\s+(\S+\s+\S+)\s+(?:-\s+{_LISTED_END}\s+\(\s*'(.*?)'\s+-\s+'(.*)'\s*\)|')")


def _rate(text: str) -> tuple[int | None, float | None]:
    rate = _RATE.search(text)
    return (int(rate[1]), LANE_GBPS.get(rate[2])) if rate else (None, None)


def _generated_at(text: str, context: Context) -> datetime | None:
    if generated := _GENERATED.search(text):
        with suppress(InputError):
            return parse_time(generated[1], context.read)
    return None


def _decode_topology(data: bytes, context: Context) -> Decoded:
    text, account, cables = data.decode(), Decoded(), []
    node: re.Match[str] | None = None
    for number, line in enumerate(text.split("\n"), 1):
        if node and (port := _PORT.match(line)):
            near = End(guid(node[2]), int(port[1]), node[1] == "S", node[3] or "")
            far = End(guid(port[3]), int(port[4]), port[2] == "S", port[5] or "")
            cables.append(Cable(number, near, far, *_rate(port[6])))
        elif re.match(r"\s*\[\d", line):
            reason = "the port line is damaged" if node else "the port line has no Switch or Ca line above it"
            account.reject(context, number, reason, f"{node[0] if node else ''}\n{line}\n".encode())
        elif re.match(r"\s*(?:Switch|Ca|Hca|Rt|vendid)", line):
            node = _NODE.match(line)
    return link_records(cables, _generated_at(text, context), context, account)


def _decode_ports(data: bytes, context: Context) -> Decoded:
    account, cables = Decoded(), []
    for number, line in enumerate(data.decode().split("\n"), 1):
        port = _LISTED_PORT.match(line)
        if port and port[5]:
            near = End(guid(port[3]), int(port[2]), port[1] == "SW", port[8])
            far = End(guid(port[7]), int(port[6]), port[5] == "SW", port[9])
            cables.append(Cable(number, near, far, *_rate(" ".join(port[4].split()))))
        elif port:
            account.skip("ports without a cable")
        elif line.lstrip().startswith(("CA ", "SW ", "RT ")):
            account.reject(context, number, "the port line is damaged", line.encode())
    return link_records(cables, None, context, account)


def _has_line(pattern: re.Pattern[str], head: bytes) -> bool:
    return any(pattern.match(line) for line in head[:8_192].decode(errors="replace").split("\n"))


TOPOLOGY = Format(
    "ibnetdiscover", "ibnetdiscover's topology file", lambda head: _has_line(_NODE, head), _decode_topology
)
PORTS = Format("ibnetdiscover-ports", "ibnetdiscover -p", lambda head: _has_line(_LISTED_PORT, head), _decode_ports)
