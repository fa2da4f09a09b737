"""Building and reading the inputs of the counter formats."""

from datetime import UTC, datetime

import cramjam

from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import Context
from tailwatch_pipelines.formats.counters.write_request import REQUESTS
from tailwatch_pipelines.formats.options import CounterOptions

NOW = datetime(2026, 1, 1, 12, tzinfo=UTC)


def context(options=None, **known):
    return Context(NOW, counters=CounterOptions(**(options or {})), **known)


def read(data, format=None, options=None, **known):
    return registry.decode(data.encode() if isinstance(data, str) else data, context(options, **known), format)


def rows(decoded, record="ports", times=False):
    """A record's rows without their empty cells, in a fixed order."""
    frame = decoded.records.get(record)
    cells = [] if frame is None else frame.sort(frame.columns).to_dicts()
    return [
        {name: cell for name, cell in row.items() if cell is not None and (times or name != "time")} for row in cells
    ]


def write_request(series, version=1):
    """A remote write body from (labels, [(milliseconds, value)]) pairs."""
    request, symbols = REQUESTS[version](), {b"": 0}
    for labels, samples in series:
        one = request.timeseries.add()
        for name, value in sorted(labels.items()):
            if version == 1:
                one.labels.add(name=name.encode(), value=value.encode())
            else:
                one.labels_refs.extend(symbols.setdefault(text.encode(), len(symbols)) for text in (name, value))
        for time_ms, value in samples:
            one.samples.add(timestamp=time_ms, value=value)
    if version == 2:
        request.symbols.extend(symbols)
    return bytes(cramjam.snappy.compress_raw(request.SerializeToString()))
