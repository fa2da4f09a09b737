"""Small frames of records."""

from datetime import UTC, datetime, timedelta

import polars as pl

from tailwatch_pipelines.records import RECORDS

START = datetime(2026, 11, 2, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def frame(record, rows):
    return RECORDS[record].conform(pl.DataFrame(rows, infer_schema_length=None))


def ports(seconds, device="leaf1", port="swp1"):
    """A port that sends 1,000 bytes a second."""
    return frame("ports", [{"time": at(s), "device": device, "port": port, "tx_bytes": 1000 * s} for s in seconds])


def collectives(seconds, job="train", duration_us=1000.0):
    shape = {"job": job, "op": "AllReduce", "bytes": 2**20, "comm": "c", "nranks": 2, "duration_us": duration_us}
    rows = [{"time": at(s), "seq": s, "rank": rank, "host": f"node{rank}", **shape} for s in seconds for rank in (0, 1)]
    return frame("collectives", rows)


def ordered(rows):
    return rows.sort(rows.columns)
