"""Which cable was where at a given time."""

from datetime import datetime

import polars as pl

from tailwatch_pipelines.history import EARLIEST

END_COLUMNS = ("device", "port", "kind", "guid")


def both_ends(links: pl.DataFrame) -> pl.DataFrame:
    """Each link twice, once from each end: `device`, `port`, `kind`, `guid` and the same with `peer_`."""
    views = [
        links.rename({f"{near}_{c}": c for c in END_COLUMNS} | {f"{far}_{c}": f"peer_{c}" for c in END_COLUMNS})
        for near, far in (("a", "b"), ("b", "a"))
    ]
    return pl.concat(views, how="diagonal")


def cabling_at(links: pl.DataFrame, time: datetime) -> pl.DataFrame:
    """The links in force at `time`, as `both_ends` gives them, one row a port.

    A link holds until a later one uses either of its ports. Cabling that was seen overrules a plan, which still
    supplies what discovery cannot know, such as the rail, the GPU and the rack.
    """
    pair = ["device", "port", "peer_device", "peer_port"]
    ends = (
        both_ends(links.filter(pl.col("time").is_null() | (pl.col("time") <= time)))
        .sort((pl.col("origin") == "seen").fill_null(False), pl.col("time").fill_null(EARLIEST), *pair)
        .with_row_index("precedence")
    )
    merged = ends.group_by(pair).agg(pl.all().drop_nulls().last())
    latest = merged.sort("precedence").unique(["device", "port"], keep="last").drop("precedence")
    return latest.join(latest, left_on=pair, right_on=pair[2:] + pair[:2], how="semi").sort("device", "port")
