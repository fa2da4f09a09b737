"""Keeps one placement for each stay of a job on a GPU, however many scrapes have vouched for it."""

import polars as pl

from tailwatch.store.journal import Place
from tailwatch.store.store import Store
from tailwatch_pipelines.fabric.placement import joined_up


def fold_placements(store: Store, analysed: Place) -> None:
    """Placements that an analysis has yet to read stay as they are, since it finds them by their start."""
    with store.database.write_lock:
        held = store.read("placements")
        with store.database.reading() as session:
            sql = "SELECT DISTINCT minute FROM journal WHERE record = 'placements' AND serial > ?"
            unread = session.frame(sql, analysed.serial)["minute"]
        is_unread = pl.col("start").dt.truncate("1m").is_in(unread.implode())
        folded = pl.concat([joined_up(held.filter(~is_unread)), held.filter(is_unread)])
        if folded.height < held.height:
            store.replace_descriptions("placements", folded)
