"""The protobuf messages of Prometheus remote write, with only the fields that are read."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "bytes": _Field.TYPE_BYTES,
    "double": _Field.TYPE_DOUBLE,
    "int64": _Field.TYPE_INT64,
    "uint32": _Field.TYPE_UINT32,
}
# Each field is its number, name and type; a `*` marks a repeated one.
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


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="remote_write.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, field_name, spelling in fields:
            kind = spelling.removesuffix("*")
            label = _Field.LABEL_OPTIONAL if kind == spelling else _Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _MESSAGES}


_CLASSES = _classes()
Series1 = _CLASSES["Series1"]
REQUESTS = {1: _CLASSES["Request1"], 2: _CLASSES["Request2"]}
OUTLINES = {1: _CLASSES["Outline1"], 2: _CLASSES["Outline2"]}
