"""The output of `perfquery`: blocks of InfiniBand counters, each headed by a LID and a port."""

import re

from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.counters.json_messages import JSON_TAGS
from tailwatch_pipelines.formats.counters.readings import read_samples
from tailwatch_pipelines.formats.counters.samples import NO_TIME, SampleList, labels_text
from tailwatch_pipelines.formats.counters.spans import Lines

_HEADING = re.compile(r"# ?(Port[\w ]{0,60}): (?:Lid (\d+))?.{0,200}? ?port (\d+)")
_COUNTER = re.compile(r"(\w+):\.*(.*)")
_ALL_PORTS = "255"


def decode_perfquery(data: bytes, context: Context) -> Decoded:
    decoded, lines = Decoded(), Lines(data)
    # A port's basic and extended blocks repeat some counters, and the extended ones do not stick at 32 bits.
    best: dict[tuple[str, str, str], tuple[bool, list[tuple[str, int]]]] = {}
    heading, lids = None, set()
    for number in range(len(lines.ends)):
        line = lines[number].decode().strip()
        if line.startswith("#"):
            heading = _HEADING.match(line)
        elif heading and heading[3] == _ALL_PORTS and line:
            decoded.skip("a sum over all ports")
        elif heading and (counter := _COUNTER.fullmatch(line)):
            key, extended = (heading[2] or "", heading[3], counter[1]), "extended" in heading[1].lower()
            lids.add(key[0])
            if key not in best or extended > best[key][0]:
                best[key] = extended, []
            if extended == best[key][0]:
                best[key][1].append((counter[2], number))
        elif line:
            decoded.skip("a line that is no counter of a block")
    found, by_lid = SampleList(), len(lids) > 1 or not context.device
    for (lid, port, name), (_, readings) in best.items():
        labels = labels_text({"source": f"lid-{lid}" if by_lid and lid else None, "port": port})
        for value, number in readings:
            found.add(name, labels, NO_TIME, value, number)
    if by_lid and best:
        decoded.warnings.append("devices are named by their LID, which can change; give one at a time, with --device")
    return read_samples(found.finish(), JSON_TAGS, lines.locate, context, decoded)


def _detect(head: bytes) -> bool:
    return re.search(rb"^# ?Port[\w ]{0,60}: .{0,200}port \d+.*\n+\w+:\.", head, re.MULTILINE) is not None


PERFQUERY = Format("perfquery", "the output of perfquery", _detect, decode_perfquery)
