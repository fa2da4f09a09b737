"""A cabling plan as Graphviz, as the Prescriptive Topology Manager reads it: `"leaf1":"swp1" -- "spine1":"swp1"`."""

import itertools
import re

from tailwatch_pipelines.formats.base import Context, Decoded, Format, NoTelemetryError, combine
from tailwatch_pipelines.formats.cells import LINE, parse_dicts
from tailwatch_pipelines.records import LINKS

_QUOTED = r'"(?:[^"\\\n]|\\.)*+"'
_NAME = rf"(?:{_QUOTED}|\w(?:[\w./]|-(?![->]))*+)"
_END = rf"({_NAME})(?:\s*:\s*({_NAME}))?+"
_GRAPH = re.compile(rf"^[ \t]*(?:strict\s+)?(?:di)?graph\s*{_NAME}?\s*\{{", re.M | re.I)
_COMMENT = re.compile(rf"({_QUOTED})|//[^\n]*|#[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_STATEMENT = re.compile(rf"(?P<ends>{_END}(?:\s*-[->]\s*{_END})*+)(?:\s*\[(?P<attributes>(?:{_QUOTED}|[^\]])*+)\]?)?")
_ATTRIBUTE = re.compile(rf"\b(\w++)\s*=\s*({_NAME})")
_KINDS = {"host": "host", **dict.fromkeys(("leaf", "spine", "superspine", "exit", "oob-switch"), "switch")}
_LINK_ATTRIBUTES = ("speed_gbps", "rail", "plane", "gpu", "cable", "optic", "rack")


def _unquoted(name: str) -> str:
    return name[1:-1].replace('\\"', '"') if name.startswith('"') else name


def _decode(data: bytes, context: Context) -> Decoded:
    # Comments give way to their line ends, so that lines keep their numbers.
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), data.decode())
    notes = Decoded(understood={"edges": "links (planned)"})
    rows: list[dict[str, object]] = []
    kinds: dict[object, str | None] = {}
    line, counted = 1, 0
    for statement in _STATEMENT.finditer(text):
        line, counted = line + text.count("\n", counted, statement.start()), statement.start()
        ends = [(_unquoted(device), _unquoted(port)) for device, port in re.findall(_END, statement["ends"])]
        attributes = {key: _unquoted(value) for key, value in _ATTRIBUTE.findall(statement["attributes"] or "")}
        if len(ends) == 1 and "function" in attributes:
            kinds[ends[0][0]] = _KINDS.get(attributes["function"])
        for (a_device, a_port), (b_device, b_port) in itertools.pairwise(ends):
            if a_port and b_port:
                link = {"a_device": a_device, "a_port": a_port, "b_device": b_device, "b_port": b_port}
                rows.append({**link, LINE: line, **{key: attributes.get(key) for key in _LINK_ATTRIBUTES}})
            else:
                reason = 'the edge names no port; write "device":"port" at both ends'
                notes.reject(context, line, reason, f"graph {{\n{statement[0]}\n}}\n".encode())
    if not rows:
        raise NoTelemetryError('the graph has no edge between two ports, as in "leaf1":"swp1" -- "spine1":"swp1"')
    for row in rows:
        row |= {"origin": "planned", "a_kind": kinds.get(row["a_device"]), "b_kind": kinds.get(row["b_device"])}
    return combine([notes, parse_dicts(LINKS, rows, context)])


def _detect(head: bytes) -> bool:
    return b"graph" in head.lower() and bool(_GRAPH.search(head.decode(errors="replace")))


FORMAT = Format("dot", "A cabling plan as Graphviz (PTM's topology.dot)", _detect, _decode)
