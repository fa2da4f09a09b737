"""Records written by hand, with times as seconds."""

from datetime import UTC, datetime, timedelta

import polars as pl

from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import FrameHistory
from tailwatch_pipelines.records import RECORDS

T0 = datetime(2026, 3, 1, tzinfo=UTC)


def at(seconds):
    return T0 + timedelta(seconds=seconds)


def frame(record, rows):
    timed = [
        {k: at(v) if k in ("time", "start", "end") and isinstance(v, int | float) else v for k, v in row.items()}
        for row in rows
    ]
    return pl.DataFrame(timed, schema=dict(RECORDS[record].schema))


def history(**records):
    return FrameHistory({name: frame(name, rows) for name, rows in records.items()})


def joined(**records):
    return JoinedHistory(history(**records), IdentityOptions())


def link(a_device, a_port, b_device, b_port, **more):
    return {"a_device": a_device, "a_port": a_port, "b_device": b_device, "b_port": b_port, **more}


def sample(device, port, time=0, **metrics):
    return {"time": time, "device": device, "port": port, **(metrics or {"tx_bytes": 1})}


def setting(device, key, value, port=None, time=0, **more):
    return {"time": time, "device": device, "key": key, "value": str(value), "port": port, **more}


def collective(host, time=0, job="train", op="AllReduce", duration_us=1000.0, **more):
    return {"time": time, "host": host, "job": job, "op": op, "duration_us": duration_us, **more}
