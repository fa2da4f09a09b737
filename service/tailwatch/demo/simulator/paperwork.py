"""The records that describe the cluster: placements, settings and changes. `due` is when each is reported."""

from collections.abc import Iterator, Sequence

import polars as pl

from tailwatch.demo.simulator.scenario import NEVER, Job, Rollout
from tailwatch.demo.simulator.wiring import Wiring
from tailwatch_pipelines.records import RecordName

Paper = tuple[RecordName, pl.DataFrame]

FIRST_VERSIONS = {"firmware": "28.39.2048", "driver": "570.124.06", "nccl": "2.27.5"}


def first_settings(wiring: Wiring) -> Iterator[Paper]:
    for key, value in FIRST_VERSIONS.items():
        yield _settings(wiring.host_names, 0.0, key, value)
    if wiring.fabric.transport == "roce":
        yield _settings(wiring.ports["device"].unique(maintain_order=True), 0.0, "pfc_priorities", "3")


def placements(job: Job, wiring: Wiring) -> Iterator[Paper]:
    """Like a scheduler: an open placement when the job starts, and the same with its end when it ends."""
    rows = pl.DataFrame({"host": wiring.host_names.gather(list(job.hosts))}).with_columns(
        job=pl.lit(job.name), start=pl.lit(float(job.start))
    )
    yield "placements", rows.with_columns(due="start")
    if job.end != NEVER:
        yield "placements", rows.with_columns(end=pl.lit(float(job.end)), due=pl.lit(float(job.end)))


def rollout_records(rollout: Rollout, wiring: Wiring) -> Iterator[Paper]:
    hosts: Sequence[int] = range(wiring.fabric.hosts) if rollout.hosts is None else rollout.hosts
    names = wiring.host_names.gather(list(hosts))
    scope = "*" if rollout.hosts is None else " ".join(names)
    for time, old, new in ((rollout.start, rollout.old, rollout.new), (rollout.end, rollout.new, rollout.old)):
        if time != NEVER and rollout.in_settings:
            yield _settings(names, time, rollout.kind, new)
        if time != NEVER and rollout.announced:
            row = {
                "time": float(time),
                "due": float(time),
                "kind": rollout.kind,
                "scope": scope,
                "from": old,
                "to": new,
            }
            yield "changes", pl.DataFrame([row])


def _settings(devices: pl.Series, time: float, key: str, value: str) -> Paper:
    when = pl.lit(float(time))
    return "settings", devices.to_frame("device").with_columns(
        time=when, due=when, key=pl.lit(key), value=pl.lit(value)
    )
