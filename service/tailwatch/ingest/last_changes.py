"""Switches that stamp a counter with its last change, and so repeat an old stamp for as long as it rests."""

from datetime import datetime, timedelta

import polars as pl

from tailwatch.store.batch import Batch
from tailwatch_pipelines.formats.base import Decoded
from tailwatch_pipelines.history import EARLIEST
from tailwatch_pipelines.records import COUNTER, PORT_COUNTERS, PORT_KEY, PORTS, TEXT, TIME
from tailwatch_pipelines.signals.samples import LONGEST_GAP, reported

# What gNMI collectors send. Others repeat stamps for other reasons, as a pull from Prometheus does in its overlap.
FORMATS = ("gnmic-event", "gnmic-json", "line-protocol", "telegraf-json")
# A stamp is old after this long, and is believed to be a last change once it has been repeated for this long.
OLD = timedelta(seconds=30)
# A backlog's pieces overlap, and overtake each other, for less than this.
OVERTAKING = timedelta(seconds=5)
_CELL = (*PORT_KEY, "metric")
_SCHEMA = {**dict.fromkeys(_CELL, TEXT), "time": TIME, "value": COUNTER, "first": TIME, "heard": TIME}


class LastChanges:
    """When such a counter rises, its old value is added at the time it was last heard, so the rise is not spread back.

    A sender that merely tries again is told apart by what follows: the next stamp of its backlog lies before that time.
    For one thread at a time.
    """

    def __init__(self) -> None:
        # By device: an old stamp with when it was heard, and one that was heard at least OVERTAKING ago.
        self._heard: dict[str, tuple[datetime, datetime]] = {}
        self._passed: dict[str, datetime] = {}
        self._resting = pl.DataFrame(schema=_SCHEMA)

    def anchor(self, batch: Batch, decoded: Decoded, now: datetime) -> None:
        ports = batch.records.get("ports")
        if ports is None or decoded.format not in FORMATS:
            return
        earliest = ports["time"].min()
        if self._resting.height and (anchors := self._ended_by(ports, now)).height:
            batch.records["ports"] = PORTS.conform(anchors.pivot("metric", values="value")).vstack(ports)
            decoded.warn(
                f"{anchors['device'][0]} stamps counters with their last change; see ingest.last_change_devices"
            )
        if isinstance(earliest, datetime) and earliest < now - OLD:
            self._note_repeats(ports.filter(pl.col("time") < now - OLD), now)

    def _ended_by(self, ports: pl.DataFrame, now: datetime) -> pl.DataFrame:
        resting = self._resting.filter(pl.col("heard") > now - LONGEST_GAP)
        cells = _cells(ports.filter(pl.col("device").is_in(resting["device"].unique().implode())))
        moves = cells.join(resting, on=_CELL, nulls_equal=True, suffix="_old").filter(
            pl.col("time") > pl.col("time_old")
        )
        moves = moves.sort("time").unique(_CELL, keep="first")
        self._resting = resting.join(moves, on=_CELL, nulls_equal=True, how="anti")
        rested = moves.filter(pl.col("time") > pl.col("heard"), pl.col("heard") - pl.col("first") >= OLD)
        return rested.select(*_CELL, time="heard", value="value_old")

    def _note_repeats(self, old: pl.DataFrame, now: datetime) -> None:
        """A backlog moves on from batch to batch, so only its devices' newest times are looked at."""
        spans = old.group_by("device").agg(first=pl.col("time").min(), last=pl.col("time").max()).rows()
        for device, _, last in spans:
            stamp, heard = self._heard.setdefault(device, (last, now))
            if now - heard >= OVERTAKING:
                self._passed[device], self._heard[device] = stamp, (last, now)
        if repeating := [device for device, first, _ in spans if first <= self._passed.get(device, EARLIEST)]:
            cells = _cells(old.filter(pl.col("device").is_in(repeating))).with_columns(first=now, heard=now)
            both = pl.concat([self._resting, cells.select(pl.col(name).cast(kind) for name, kind in _SCHEMA.items())])
            latest = both.filter(pl.col("time") == pl.col("time").max().over(_CELL))
            self._resting = latest.group_by(*_CELL, "time").agg(
                pl.col("value").max(), pl.col("first").min(), pl.col("heard").max()
            )


def _cells(ports: pl.DataFrame) -> pl.DataFrame:
    counters = reported(ports, PORT_COUNTERS) or PORT_COUNTERS[:1]
    return ports.unpivot(counters, index=[*PORT_KEY, "time"], variable_name="metric").drop_nulls("value")
