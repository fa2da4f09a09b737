"""The output of `ibqueryerrors`, for a whole fabric, and of `ibstat`, for one host's adapters."""

import re

from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cabling.infiniband import End, guid, port_names
from tailwatch_pipelines.formats.cells import LINE, parse_dicts
from tailwatch_pipelines.formats.counters.json_messages import JSON_TAGS
from tailwatch_pipelines.formats.counters.places import adapter_port
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import NO_TIME, SampleList, labels_text
from tailwatch_pipelines.formats.counters.spans import Lines
from tailwatch_pipelines.records import PORTS, SETTINGS

# Only a switch's heading has a GUID.
_NODE = re.compile(r'(?:Errors|Data Counters) for (?P<switch>0x[0-9a-fA-F]+ )?"(?P<description>.*)"')
_PORT = re.compile(r"GUID 0x([0-9a-fA-F]{1,16}) port (\d{1,3}|ALL):(.*)")
_COUNTER = re.compile(r"\[(\w+) == (\d+)[ \]]")
_IBQUERYERRORS = re.compile(rb"GUID 0x[0-9a-fA-F]+ port \w+: \[\w+ == ")

_ADAPTER = re.compile(r"CA '(\S+)'")
_ADAPTER_PORT = re.compile(r"Port (\d{1,3}):")
_IBSTAT = re.compile(rb"^\s*CA '\S+'\s+CA type:", re.MULTILINE)


def decode_ibqueryerrors(data: bytes, context: Context) -> Decoded:
    """Ports get the names that cabling gives them. A counter that is not listed is not reported, rather than zero."""
    decoded, lines, node = Decoded(), Lines(data), None
    ports: list[tuple[End, str, int]] = []
    for number in range(len(lines.ends)):
        line = lines[number].decode().strip()
        if heading := _NODE.fullmatch(line):
            node = heading
        elif not (port := _PORT.fullmatch(line)):
            decoded.skip("a line that holds no counters", bool(line))
        elif port[2] == "ALL":
            decoded.skip("a sum over all ports")
        else:
            end = End(guid(port[1]), int(port[2]), bool(node and node["switch"]), node["description"] if node else "")
            ports.append((end, port[3], number))
    found, names = SampleList(), port_names(end for end, _, _ in ports)
    for end, counters, number in ports:
        labels = labels_text(dict(zip(("source", "port"), names[end.guid, end.port], strict=True)))
        for name, value in _COUNTER.findall(counters):
            found.add(name, labels, NO_TIME, value, number)
    return read_samples(found.finish(), JSON_TAGS, lines.locate, context, decoded)


def decode_ibstat(data: bytes, context: Context) -> Decoded:
    ports: list[dict[str, object]] = []
    settings: list[dict[str, object]] = []
    adapter, firmware, port = None, None, None
    for number, line in enumerate(map(str.strip, data.decode(errors="replace").split("\n")), 1):
        key, _, value = (part.strip() for part in line.partition(":"))
        if found := _ADAPTER.fullmatch(line):
            adapter, firmware, port = found[1], None, None
        elif key == "Firmware version":
            firmware = value
        elif adapter and (found := _ADAPTER_PORT.fullmatch(line)):
            port = {"port": adapter_port(adapter, found[1]), LINE: number}
            settings += [port | {"key": "firmware", "value": firmware}] if firmware else []
        elif port and key == "State":
            port["link_up"] = int(value == "Active")
            ports.append(port)
        elif port and key == "Rate" and port.get("link_up"):
            # A port that is down shows a default rate.
            port["speed_gbps"] = value.partition(" ")[0]
    decoded = combine([parse_dicts(PORTS, ports, context), parse_dicts(SETTINGS, settings, context)])
    decoded.understood = {
        "State": "link_up (Active is up)",
        "Rate": "speed_gbps",
        "Firmware version": "setting firmware",
    }
    return decoded


IBQUERYERRORS = Format(
    "ibqueryerrors", "the output of ibqueryerrors", lambda head: bool(_IBQUERYERRORS.search(head)), decode_ibqueryerrors
)
IBSTAT = Format(
    "ibstat", "the output of ibstat", lambda head: b"CA '" in head and bool(_IBSTAT.search(head)), decode_ibstat
)
