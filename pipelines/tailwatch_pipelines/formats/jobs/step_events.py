"""Step times from TensorBoard's event files."""

import itertools
import math
import struct
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from tailwatch_pipelines.formats.base import Context, Decoded, Format, NoTelemetryError, combine
from tailwatch_pipelines.formats.cells import parse_dicts
from tailwatch_pipelines.records import TIMINGS

# One step's seconds, from torchtitan, Megatron-LM, Megatron-DeepSpeed, GPT-NeoX and NeMo. The first present is read.
_DURATION_TAGS = (
    "time_metrics/end_to_end(s)",
    "iteration-time",
    "iteration-time/iteration-time",
    "runtime/iteration_time",
    "train_step_timing in s",
    "train_step_timing",
)
# Hugging Face's Trainer writes no duration, so its steps are timed by the gaps between these.
_CLOCK_TAG = "train/loss"
_TAGS = (*_DURATION_TAGS, _CLOCK_TAG)
# A record is its length, a checksum of that, the event, and a checksum of that.
_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")

# The step, the epoch seconds at which it was written, and the value.
_Point = tuple[int, float, float]


def _decode(data: bytes, context: Context) -> Decoded:
    account = Decoded()
    points: dict[str, list[_Point]] = {}
    for tag, point in _scalars(data, context, account):
        points.setdefault(tag, []).append(point)
    chosen = next((tag for tag in _TAGS if tag in points), None)
    if chosen is None:
        raise NoTelemetryError(
            f"is a TensorBoard file without step times; the tags that give them are {', '.join(_TAGS)}"
        )
    steps = points[chosen]
    if chosen == _CLOCK_TAG:
        account.understood[chosen] = "duration_us (the time between two points, over the steps between)"
        steps = [
            (step, end, (end - start) / (step - earlier))
            for (earlier, start, _), (step, end, _) in itertools.pairwise(steps)
            if step > earlier
        ]
    else:
        account.understood[chosen] = "duration_us (s x 1,000,000)"
    rows = [
        {
            "time": f"{end - seconds:.6f}",
            "name": "step",
            "seq": step,
            "duration_us": seconds * 1e6,
            "host": context.device,
        }
        for step, end, seconds in steps
        if math.isfinite(seconds)
    ]
    account.skip("steps whose time is not a number", len(steps) - len(rows))
    return combine([account, parse_dicts(TIMINGS, rows, context)])


def _scalars(data: bytes, context: Context, account: Decoded) -> Iterator[tuple[str, _Point]]:
    # Imported late, since it would add a tenth of a second to every command.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    tags, at = [tag.encode() for tag in _TAGS], 0
    while at + _HEADER.size <= len(data):
        start = at + _HEADER.size
        length, checksum = _HEADER.unpack_from(data, at)
        end = start + length
        if masked_crc32c(data[at : at + 8]) != checksum:
            account.reject(context, None, f"the file is damaged from byte {at:,} on", data[at:])
            return
        if end + _CHECKSUM.size > len(data):
            break
        record, at = data[start:end], end + _CHECKSUM.size
        if not any(tag in record for tag in tags):
            account.skip("events that are not step times")
        elif masked_crc32c(record) != _CHECKSUM.unpack_from(data, end)[0]:
            account.reject(context, None, f"the event at byte {start:,} is damaged", record)
        else:
            try:
                event = Event.FromString(record)
            except DecodeError:
                account.reject(context, None, f"the record at byte {start:,} is no event", record)
                continue
            for value in event.summary.value:
                numbers = [value.simple_value] if value.HasField("simple_value") else value.tensor.float_val
                if value.tag in _TAGS and numbers:
                    yield value.tag, (event.step, event.wall_time, numbers[0])
    account.skip("events that are still being written", at < len(data))


FORMAT = Format(
    "tensorboard",
    "TensorBoard event files with step times",
    # The first event gives the file's version.
    lambda head: b"brain.Event:" in head[12:48] and head[2:8] == bytes(6),
    _decode,
    binary=True,
)
