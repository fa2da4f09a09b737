"""Whether a job that fell silent is gone. Its incident ends on that evidence, never because its data stopped."""

from datetime import datetime, timedelta

import polars as pl

from tailwatch_pipelines.fabric.model import Worker
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.episodes import Episode, moment
from tailwatch_pipelines.incidents.following import FORGET_SECONDS
from tailwatch_pipelines.incidents.hangs import IDLE_UTIL
from tailwatch_pipelines.incidents.jobs import JobRows
from tailwatch_pipelines.incidents.pace import bucket_of, production
from tailwatch_pipelines.incidents.scene import INSTANT, MINUTE, Scene

# A job is gone when this share of its GPUs is idle or works for another. A few hosts are enough to tell.
RELEASED_SHARE, HOSTS_TO_WATCH = 0.9, 8
HOUR = timedelta(hours=1)


def released_at(episode: Episode, scene: Scene, silent_since: datetime, search_from: datetime) -> datetime | None:
    """When a silent job was seen to be gone: its placement ended, or its GPUs went idle or to another job."""
    ends = scene.placements(episode.job, silent_since)["end"]
    last_end = ends.max() if not ends.has_nulls() else None
    placed_until = (
        max(last_end, silent_since) if isinstance(last_end, datetime) and last_end <= scene.watermark else None
    )
    recent = Span(silent_since - timedelta(seconds=max(30, 3 * episode.spacing_seconds)), silent_since + INSTANT)
    workers = JobRows(episode, scene, recent, recent).workers
    hosts = sorted({host for host, _ in workers})[:HOSTS_TO_WATCH]
    watched = [worker for worker in workers if worker[0] in hosts]
    start, step = max(search_from, silent_since + INSTANT), HOUR
    last = moment(episode.end) if episode.end else placed_until or scene.watermark
    while watched and start <= last:
        span = Span(start, min((start + step).replace(second=0, microsecond=0), last + MINUTE))
        found, heard = _first_release(episode.job, watched, scene, span, silent_since)
        if found:
            return min(max(found, silent_since), placed_until or found)
        start, step = span.end, HOUR if heard else 2 * step
    return placed_until


def _first_release(
    job: str, workers: list[Worker], scene: Scene, span: Span, silent_since: datetime
) -> tuple[datetime | None, bool]:
    gone = (pl.coalesce("util", "sm_active") <= IDLE_UTIL) | (pl.col("job") != job).fill_null(False)
    hosts = sorted({host for host, _ in workers})
    named = pl.DataFrame(workers, {"host": pl.String, "used": pl.Int64}, orient="row")
    same_gpu = (pl.col("used") == pl.col("gpu")).fill_null(pl.col("used").is_null())
    gpus = scene.read("gpus", [span], ["time", "host", "gpu", "job", "util", "sm_active"], {"host": hosts})
    minutes = (
        gpus.join(named, on="host")
        .filter(same_gpu)
        .group_by(bucket_of(60).alias("minute"))
        .agg(pl.col("time").min(), share=gone.mean(), hosts=pl.col("host").n_unique())
    )
    # The rank that never arrived is idle all along, so one host's word is not enough.
    idle = minutes.filter(pl.col("share") >= RELEASED_SHARE, 2 * pl.col("hosts") > len(hosts))["time"]
    columns = ["time", "host", "gpu", "job", "run", "time_guessed"]
    calls = production(scene.read("collectives", [span], columns, {"host": hosts[:1]})).join(named, on="host")
    successors = calls.filter(pl.col("job") != job, pl.col("used") == pl.col("gpu"))["time"]
    # A job that comes back after it was forgotten begins a new life.
    steps = (
        scene.read("timings", [span], ["time"], {"job": [job]})["time"]
        if not calls.height
        else calls.filter(job=job)["time"]
    )
    revived = steps.filter(steps > silent_since + timedelta(seconds=FORGET_SECONDS))
    first = pl.concat([idle, successors, revived]).min()
    return first if isinstance(first, datetime) else None, bool(gpus.height or calls.height or steps.len())
