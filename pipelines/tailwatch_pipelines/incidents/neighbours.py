"""Jobs that share links slow each other a little whenever one starts or changes its mix. That is no fault."""

from datetime import timedelta

import polars as pl

from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.baseline import NEW_MIX_SHARE
from tailwatch_pipelines.incidents.pace import production, size_bin
from tailwatch_pipelines.incidents.scene import Scene

HOSTS_TO_SAMPLE = 64
COLUMNS = ("job", "op", "bytes", "duration_us", "run", "time_guessed")


def newcomers(
    job: str, leaves: frozenset[str], topology: Fabric, scene: Scene, before: Span, during: Span
) -> list[str]:
    """The other jobs under these leaves that run collectives which they did not run before."""
    peers = (topology.peer(port) for leaf in leaves for port in topology.ports_of(leaf))
    hosts = sorted({peer[0] for peer in peers if peer and topology.is_host(peer[0])})
    if not hosts:
        return []
    # A stride would miss jobs that are placed on every other host.
    where = {"host": pl.Series(hosts).sample(min(len(hosts), HOSTS_TO_SAMPLE), seed=0).to_list()}
    # A new job's traffic is at its height only after its warm-up, so the past is taken from further back.
    past_span = Span(before.start, before.start).widened(
        timedelta(seconds=before.seconds / 3), timedelta(seconds=before.seconds / 3)
    )
    past, present = (
        production(scene.read("collectives", [span], COLUMNS, where)).with_columns(size_bin().fill_null(-1))
        for span in (past_span, during)
    )
    known = past.select("job", "op", "size", known=True).unique()
    took = pl.col("duration_us")
    shares = (
        present.join(known, on=["job", "op", "size"], how="left")
        .group_by("job")
        .agg(new=took.filter(pl.col("known").is_null()).sum() / took.sum())
    )
    changed = shares.filter(pl.col("new") > NEW_MIX_SHARE, pl.col("job") != job)["job"]
    # With no past at all, every job would pass for new.
    return sorted(changed) if past.height else []
