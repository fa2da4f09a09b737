"""A command's output from many hosts, as `pdsh` and `clush` print it: each line led by its host."""

import re
from dataclasses import replace

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import HEAD_BYTES, Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cabling import gpu_topology, lldp
from tailwatch_pipelines.formats.counters import column_tables, host_tools, infiniband_tools
from tailwatch_pipelines.formats.jobs import nvidia_smi

# The commands whose output does not say where it ran.
_COMMANDS = (
    nvidia_smi.FORMAT,
    gpu_topology.FORMAT,
    lldp.FORMAT,
    column_tables.DCGMI_DMON,
    column_tables.NVIDIA_SMI_DMON,
    column_tables.SONIC_PFC,
    infiniband_tools.IBSTAT,
    host_tools.PERFQUERY,
    host_tools.ETHTOOL,
    host_tools.IBDEV2NETDEV,
)
# clush leads its own complaints with its name.
_PREFIXED = re.compile(rb"(?!clush:)([A-Za-z\d][\w.-]{0,200}):(?: (.*))?")
_LINES_SAMPLED = 20

# A host's lines, by their numbers in the whole.
_Output = dict[int, bytes]


def _split(data: bytes) -> tuple[dict[str, _Output], int]:
    """Each host's output, and how many lines name no host."""
    hosts: dict[str, _Output] = {}
    others = 0
    for number, line in enumerate(data.split(b"\n"), 1):
        if found := _PREFIXED.fullmatch(line):
            hosts.setdefault(found[1].decode(), {})[number] = found[2] or b""
        else:
            others += bool(line.strip())
    return hosts, others


def _text(output: _Output) -> bytes:
    return b"\n".join(output.values()) + b"\n"


def _command(text: bytes) -> Format | None:
    return next((format for format in _COMMANDS if format.detect(text[:HEAD_BYTES])), None)


def _detect(head: bytes) -> bool:
    lines = [line for line in head[:4_096].split(b"\n", _LINES_SAMPLED)[:_LINES_SAMPLED] if line.strip()]
    if 2 * sum(bool(_PREFIXED.fullmatch(line)) for line in lines) <= len(lines):
        return False
    return any(_command(_text(output)) for output in list(_split(head)[0].values())[:_LINES_SAMPLED])


def _decode(data: bytes, context: Context) -> Decoded:
    hosts, others = _split(data)
    notes, parts = Decoded(), []
    notes.skip("a line that names no host", others)
    for host, output in hosts.items():
        numbers, text = list(output), _text(output)
        try:
            if (command := _command(text)) is None:
                raise InputError(f"printed no known output: {text.decode().strip()[:100]!r}")
            part = command.decode(text, replace(context, device=host, line_offset=0))
        except InputError as error:
            notes.reject(context, numbers[0], f"{host}: {error}", text)
            continue
        for reject in part.rejects:
            notes.reject(context, reject.line and numbers[reject.line - 1], f"{host}: {reject.reason}", reject.raw)
        parts.append(replace(part, rejects=[]))
    return combine([notes, *parts])


FORMAT = Format("pdsh", "a host's command, run on many by pdsh or clush", _detect, _decode)
