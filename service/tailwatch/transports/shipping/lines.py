"""Makes any stretch of a growing file readable by itself, with as little knowledge of the formats as that takes."""

import json
import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["unknown", "lines", "inspector", "table", "steps", "document"]

_DATA_LINE = re.compile(
    rb'\[?\{\s*"'  # JSON
    rb"|# (?:HELP|TYPE) |[A-Za-z_:][\w:]*\{.*\} \S"  # Prometheus
    rb"|[\w./:-]+(?:,\S+=\S+ \S+=|\s\S+=\S+ \d{10,19}\s*$)"  # line protocol
)
_INSPECTOR = re.compile(rb'"(?:coll_perf|p2p_perf|dump_stats)"')
_MEGATRON_STEP = b"elapsed time per iteration"
_TITAN_STEP = re.compile(rb"(?<!validate )step:\s*(\d{1,12})\s+loss:")
_START = re.compile(rb"Training starts at step|before the start of training step")
_TITAN_WORK = re.compile(rb"global batch size \d{1,9},.{0,80}?sequence length \d{1,9}")
_PAUSE = re.compile(
    rb"(?:saving checkpoint|successfully saved checkpoint|scheduled an async checkpoint save|validation loss)"
    rb" (?:at|from) iteration\s+\d+"
    rb"|(?:Saving|Staging) (?:the|a full) checkpoint"
    rb"|Finished (?:saving|staging) the checkpoint.{0,60}?in [\d.]+ seconds"
    rb"|validate step:\s*\d+"
)
_SENT_BEFORE = b" (sent before)"
_STAMP = re.compile(rb"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d)?")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[A-Za-z]")
_TELLING_COLUMNS = {b"time", b"timestamp", b"start", b"a_device", b"jobid"}
_WHOLE_FILE_STARTS = (b"PAR1", b"ARROW1", b"\xff\xfe", b"\xfe\xff")
_TELLING_KEY = re.compile(rb'"(?:%s|traceEvents)"\s*:' % b"|".join(sorted(_TELLING_COLUMNS)))
_INDENTED_JSON = re.compile(rb'\s*(?:\[\s*\n\s*\{|\[?\{\s*\n\s*")')
_BOM = b"\xef\xbb\xbf"
_LINES_SAMPLED = 20
# A rank that prints a step this far behind the others is late; one further behind has restarted.
_LATE_STEPS = 2


@dataclass(frozen=True)
class Reading:
    """What is known of a file from its lines so far."""

    kind: Kind = "unknown"
    # What later lines need before them: a table's header, Inspector's last marker, or the last step. As Latin-1.
    lead: str = ""


def is_document(head: bytes) -> bool:
    """Whether a file can be read only as a whole: Parquet, Arrow, UTF-16, or telemetry as indented JSON."""
    is_indented = _INDENTED_JSON.match(head.removeprefix(_BOM))
    return head.startswith(_WHOLE_FILE_STARTS) or bool(is_indented and _TELLING_KEY.search(head))


def is_foreign(head: bytes) -> bool:
    """Whether a file is binary and no telemetry, like a checkpoint. Zeros at the start are a hole in a log."""
    return b"\0" in head.lstrip(b"\0")[:512] and not head.startswith(_WHOLE_FILE_STARTS)


def is_whole_json(line: bytes) -> bool:
    try:
        return isinstance(json.loads(line), dict | list)
    except (ValueError, RecursionError):
        return False


def standalone(reading: Reading, text: bytes, at_start: bool) -> tuple[bytes, int, Reading]:
    """What to send for some whole lines (maybe nothing), how many lines were put before them, and the new reading."""
    kind, lead = reading.kind, reading.lead.encode("latin-1")
    if kind == "unknown" and at_start and (header := _header(text)):
        return text, 0, Reading("table", header.decode("latin-1"))
    if kind in ("unknown", "lines"):
        kind = _kind_of(text) or kind
    if kind == "table":
        data, next_lead = lead + text, lead
    elif kind == "inspector":
        data, next_lead = lead + text, _last_marker(text) or lead
    elif kind == "lines":
        data, lead, next_lead = text, b"", b""
    else:
        data, next_lead = _steps_only(lead, text)
    return data if text.strip() else b"", lead.count(b"\n"), Reading(kind, next_lead.decode("latin-1"))


def _kind_of(text: bytes) -> Kind | None:
    if _has_steps(_COLOUR.sub(b"", text)):
        return "steps"
    if _INSPECTOR.search(text):
        return "inspector"
    lines = [line for line in text.removeprefix(_BOM).split(b"\n", _LINES_SAMPLED)[:_LINES_SAMPLED] if line.strip()]
    return "lines" if lines and 2 * sum(bool(_DATA_LINE.match(line[:4096])) for line in lines) >= len(lines) else None


def _header(text: bytes) -> bytes | None:
    for line in text.removeprefix(_BOM).split(b"\n", _LINES_SAMPLED)[:_LINES_SAMPLED]:
        cells = {cell.strip(b' "\r').lower() for cell in re.split(rb"[,;\t|]", line)}
        if len(cells) > 2 and cells & _TELLING_COLUMNS and not _DATA_LINE.match(line[:4096]):
            return line + b"\n"
    return None


def _last_marker(text: bytes) -> bytes | None:
    """From version 4.3, Inspector names the communicator and rank only in the first line of each dump."""
    if (at := text.rfind(b'"dump_stats"')) < 0:
        return None
    return text[text.rfind(b"\n", 0, at) + 1 :].partition(b"\n")[0] + b"\n"


def _has_steps(text: bytes) -> bool:
    return _MEGATRON_STEP in text or (b"loss:" in text and bool(_TITAN_STEP.search(text)))


def _steps_only(lead: bytes, text: bytes) -> tuple[bytes, bytes]:
    """A training log may hold anything, so of its other lines only their times and some set phrases leave the host."""
    text = _COLOUR.sub(b"", text)
    lines = [_essence(line) for line in (lead + text).splitlines()]
    has_news = _has_steps(text) or (_has_steps(lead) and _PAUSE.search(text))
    return b"\n".join(lines) + b"\n" if has_news else b"", _lead_after(lines)


def _essence(line: bytes) -> bytes:
    if _has_steps(line):
        return line
    return b" ".join(found[0] for pattern in (_STAMP, _START, _TITAN_WORK, _PAUSE) if (found := pattern.search(line)))


def _lead_after(lines: list[bytes]) -> bytes:
    """The last step and the pauses since, which later lines are timed against, and torchtitan's batch size.

    Megatron's next step may also take its time from the line before it.
    """
    work, stamp, last_step = b"", b"", None
    since: list[bytes] = []
    for line in filter(None, lines):
        if _MEGATRON_STEP in line:
            own = _STAMP.search(line)
            repeated = line.removesuffix(_SENT_BEFORE) + _SENT_BEFORE
            since = [repeated] if own else [stamp, repeated] if stamp else []
            stamp, last_step = b"", None
        elif step := _TITAN_STEP.search(line):
            if last_step is None or not 0 <= last_step - int(step[1]) <= _LATE_STEPS:
                since, stamp, last_step = [line], b"", int(step[1])
        else:
            work = found[0] if (found := _TITAN_WORK.search(line)) else work
            if _START.search(line):
                since, last_step = [], None
            elif since and _PAUSE.search(line):
                since.append(line)
            if last_step is None and (found := _STAMP.search(line)):
                stamp = found[0]
    return b"".join(line + b"\n" for line in (work, *since, stamp) if line)
