"""Which messages can be decoded together, found without running detection on each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

from tailwatch.transports.kafka.messages import Headers, Message
from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import HEAD_BYTES, Format
from tailwatch_pipelines.formats.compression import is_compressed
from tailwatch_pipelines.formats.jobs.step_logs import slurm_job
from tailwatch_pipelines.formats.text import plain_text, wide_encoding

# A message's shape is its start without decimal and hex digits: its keys and punctuation, but not its times and ids.
SHAPE_BYTES = 160
_DIGITS = b"0123456789abcdef"
# A fleet has a few hundred shapes. Random text near the start of each message makes endless ones.
MAX_SHAPES = 50_000
MAX_HEADER_CHARACTERS = 1024


@dataclass(frozen=True)
class Origin:
    """What a message's headers say."""

    job: str | None = None
    device: str | None = None
    # That of the file which the message was read from. It stands in for a job that nothing else names.
    folder: str = ""
    # The file's own name, only where it names a job: messages of one origin are decoded together.
    file: str = "message"

    @classmethod
    def of(cls, headers: Headers) -> "Origin":
        texts = {name.lower(): (value or b"").decode(errors="replace").strip() for name, value in headers}
        job, device, path = (texts.get(name, "")[:MAX_HEADER_CHARACTERS] for name in ("job", "device", "path"))
        file = PurePath(path).name if slurm_job(path) else "message"
        return cls(job or None, device or None, PurePath(path).parent.name, file)


class Sorter:
    def __init__(self) -> None:
        # Only shapes that can be joined are kept, so one damaged message cannot slow down its like.
        self._formats: dict[bytes, Format] = {}

    def groups(self, messages: Sequence[Message]) -> Iterator[tuple[Origin, Format | None, list[Message]]]:
        """Messages by origin and line-based format, in order. Those with no format are to be decoded one by one."""
        for origin, same_origin in _by_origin([message for message in messages if message.value]).items():
            for format, group in self._by_format(same_origin):
                yield origin, format, group

    def _by_format(self, messages: list[Message]) -> list[tuple[Format | None, list[Message]]]:
        if len(self._formats) > MAX_SHAPES:
            self._formats.clear()
        formats = self._formats
        shapes = [(message.value or b"")[:SHAPE_BYTES].translate(None, _DIGITS) for message in messages]
        distinct = set(shapes)
        if distinct <= formats.keys() and len({formats[shape].name for shape in distinct}) == 1:
            return [(formats[shapes[0]], messages)]
        groups: dict[str | None, list[Message]] = defaultdict(list)
        for shape, message in zip(shapes, messages, strict=True):
            format = formats.get(shape) or self._learn(shape, message.value or b"")
            groups[format.name if format else None].append(message)
        return [(registry.named(name) if name else None, group) for name, group in groups.items()]

    def _learn(self, shape: bytes, value: bytes) -> Format | None:
        head = value[:HEAD_BYTES]
        if is_compressed(head) or wide_encoding(head):
            return None
        # Whatever goes wrong here goes wrong again when the message is decoded alone, and is reported then.
        with suppress(Exception):
            format = registry.detect(head)
            if format and not format.binary and format.line_by_line(plain_text(head)):
                self._formats[shape] = format
        return self._formats.get(shape)


def _by_origin(messages: list[Message]) -> dict[Origin, list[Message]]:
    origins = {headers: Origin.of(headers) for headers in {message.headers for message in messages}}
    groups: dict[Origin, list[Message]] = {origin: [] for origin in origins.values()}
    if len(groups) == 1:
        return dict.fromkeys(groups, messages)
    lists = {headers: groups[origin] for headers, origin in origins.items()}
    for message in messages:
        lists[message.headers].append(message)
    return groups
