"""The protobuf messages of Prometheus remote write, with only the fields that are read."""

from tailwatch_pipelines.formats.counters.wire import message_classes

_MESSAGES = {
    "Label": [(1, "name", "bytes"), (2, "value", "bytes")],
    "Sample": [(1, "value", "double"), (2, "timestamp", "int64")],
    "Series1": [(1, "labels", "Label*"), (2, "samples", "Sample*"), (4, "histograms", "bytes*")],
    "Request1": [(1, "timeseries", "Series1*")],
    "Series2": [(1, "labels_refs", "uint32*"), (2, "samples", "Sample*"), (3, "histograms", "bytes*")],
    "Request2": [(4, "symbols", "bytes*"), (5, "timeseries", "Series2*")],
    # The same requests with their series left unparsed.
    "Outline1": [(1, "timeseries", "bytes*")],
    "Outline2": [(4, "symbols", "bytes*"), (5, "timeseries", "bytes*")],
}
_CLASSES = message_classes(_MESSAGES)
Series1 = _CLASSES["Series1"]
REQUESTS = {1: _CLASSES["Request1"], 2: _CLASSES["Request2"]}
OUTLINES = {1: _CLASSES["Outline1"], 2: _CLASSES["Outline2"]}
