"""SONiC's counters as JSON: a dump of COUNTERS_DB, or the value of one of its gNMI paths."""

import re
from typing import Any

import msgspec

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_messages import JSON_TAGS, json_start, read_messages
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import NO_TIME, SampleList, labels_text

_DECODER = msgspec.json.Decoder(dict[str, Any])
_NAME_MAPS = ("COUNTERS_PORT_NAME_MAP", "COUNTERS_QUEUE_NAME_MAP", "COUNTERS_PG_NAME_MAP")
# What each table's fields are called in the table of names. Only the periodic watermarks are cleared at each poll.
_PREFIXES = {
    "COUNTERS": "",
    "USER_WATERMARKS": "user/",
    "PERIODIC_WATERMARKS": "periodic/",
    "PORT_TABLE": "PORT_TABLE/",
}
_SIGNS = re.compile(rb'"(?:SAI_[A-Z_]+_STAT_|PFC_WD_QUEUE_STATS_|COUNTERS:oid:|COUNTERS_PORT_NAME_MAP)')


def decode_sonic(data: bytes, context: Context) -> Decoded:
    decoded, found = Decoded(), SampleList()
    for document in read_messages(data, _DECODER, lambda document: [document], context, decoded)[0]:
        hashes = {key: _fields(value) for key, value in document.items() if isinstance(value, dict)}
        # The value of a path that ends in one port does not say which.
        hashes[""] = {key: value for key, value in document.items() if not isinstance(value, dict)}
        names = {str(oid): name for table in _NAME_MAPS for name, oid in hashes.get(table, {}).items()}
        for key, fields in hashes.items():
            if key not in _NAME_MAPS:
                _add_hash(found, key, fields, names, decoded)
    return read_samples(found.finish(), JSON_TAGS, lambda message: (None, b""), context, decoded)


def _fields(value: dict[str, Any]) -> dict[str, Any]:
    """`sonic-db-dump` wraps each hash in a note of its type and expiry."""
    inner = value.get("value")
    return inner if value.get("type") == "hash" and isinstance(inner, dict) else value


def _add_hash(found: SampleList, key: str, fields: dict[str, Any], names: dict[str, str], decoded: Decoded) -> None:
    table, _, member = key.partition(":")
    if table in _PREFIXES and member:
        prefix, name = _PREFIXES[table], names.get(member) if member.startswith("oid:") else member
        if name is None:
            decoded.skip("a counter of something that the port, queue and priority group maps do not name", len(fields))
            return
    elif (table.isupper() and "_" in table) or "oid:" in member or table == "CRM":
        decoded.skip("a field of a table that holds no counters of use", len(fields))
        return
    else:
        prefix, name = "periodic/" if key.endswith(":periodic") else "", key.removesuffix(":periodic")
    port, _, queue = name.partition(":")
    labels = labels_text({"port": port, "queue": queue})
    for field, value in fields.items():
        found.add(prefix + field, labels, NO_TIME, str(value), 0)


SONIC = Format(
    "sonic", "SONiC's COUNTERS_DB and gNMI values", lambda head: bool(_SIGNS.search(json_start(head))), decode_sonic
)
