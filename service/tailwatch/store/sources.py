"""Who has sent samples, up to what time, and how far that time can be believed."""

from dataclasses import dataclass
from datetime import datetime, timedelta

import polars as pl

from tailwatch.store.database import Database, Session
from tailwatch_pipelines.history import NAMES_SCHEMA, name_columns
from tailwatch_pipelines.records import SAMPLE_RECORDS, TIME, RecordName

# Ordinary clock offsets are seconds. A sample from further in the future is stored, but moves nothing.
CLOCK_TOLERANCE = timedelta(seconds=30)
# When most of this many sources or more are ahead, the clock that is wrong is ours.
QUORUM = 3


@dataclass(frozen=True)
class Source:
    record: RecordName
    # A switch or host; for rows that name no host, their job.
    device: str
    last_time: datetime
    last_arrival: datetime


class Sources:
    """Held in memory, as every commit consults it. `save` need only precede sealing: unsealed rows are reread."""

    def __init__(self, database: Database, now: datetime) -> None:
        self._database = database
        with database.reading() as session:
            self.names = session.frame("SELECT * FROM names")
            saved = session.frame("SELECT * FROM sources")
            self._latest = {
                record: _merged(saved.filter(record=record).drop("record"), _in_table(session, record, now), now)
                for record in SAMPLE_RECORDS
            }
        self._name_hashes = self.names.hash_rows().sort()

    def not_later(self, record: RecordName, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows that are no later than their source's latest. Only those can be repeats."""
        latest = self._latest[record]
        limits = rows.select(_device(record)).join(latest, on="device", how="left", maintain_order="left")["latest"]
        return rows.filter(rows["time"] <= limits)

    def unknown_names(self, record: RecordName, rows: pl.DataFrame) -> pl.DataFrame:
        names = rows.select(*name_columns(record)).drop_nulls("device").unique(maintain_order=True)
        names = names.with_columns(record=pl.lit(record)).select(list(NAMES_SCHEMA))
        if names.is_empty() or self._name_hashes.is_empty():
            return names
        hashes = names.hash_rows()
        places = self._name_hashes.search_sorted(hashes).clip(upper_bound=len(self._name_hashes) - 1)
        return names.filter(self._name_hashes.gather(places) != hashes)

    def add_names(self, names: pl.DataFrame) -> None:
        if names.height:
            self.names = pl.concat([self.names, names], rechunk=True)
            self._name_hashes = pl.concat([self._name_hashes, names.hash_rows()]).sort()

    def heard(self, record: RecordName, rows: pl.DataFrame, now: datetime) -> None:
        time = pl.col("time")
        believed = pl.when(time <= now + CLOCK_TOLERANCE).then(time).max()
        seen = rows.group_by(_device(record)).agg(latest=time.max(), latest_believed=believed)
        self._latest[record] = _merged(self._latest[record], seen.with_columns(last_arrival=pl.lit(now, TIME)), now)

    def watermark(self, now: datetime) -> datetime | None:
        """The latest data time, leaving out sources whose clocks run ahead."""
        devices = pl.concat(self._latest.values()).group_by("device").max()
        limit = now
        if devices.height >= QUORUM:
            limit = max(now, devices["latest"].sort()[(devices.height - 1) // 2])
        latest = pl.col("latest")
        believed = pl.when(latest <= limit + CLOCK_TOLERANCE).then(latest).otherwise("latest_believed")
        watermark: datetime | None = devices.select(believed.max()).item()
        return watermark

    def frame(self) -> pl.DataFrame:
        parts = [frame.select(pl.lit(record).alias("record"), pl.all()) for record, frame in self._latest.items()]
        return pl.concat(parts)

    def save(self, session: Session) -> None:
        session.run("DELETE FROM sources")
        session.insert("sources", self.frame())

    def forget(self, silent_since: datetime) -> None:
        """Drop the sources whose samples have all expired, so that short-lived names do not pile up."""
        with self._database.write_lock:
            kept = {r: frame.filter(pl.col("last_arrival") >= silent_since) for r, frame in self._latest.items()}
            if all(kept[record].height == self._latest[record].height for record in kept):
                return
            self._latest = kept
            names = self.names.join(self.frame(), on=["record", "device"], how="semi")
            with self._database.writing() as session:
                session.run("DELETE FROM names")
                session.insert("names", names)
                self.save(session)
            self.names, self._name_hashes = names, names.hash_rows().sort()

    def list(self) -> list[Source]:
        rows = self.frame().select("record", "device", "latest", "last_arrival").sort("record", "device")
        return [Source(*row) for row in rows.iter_rows()]


def _device(record: RecordName) -> pl.Expr:
    return pl.col("device") if record == "ports" else pl.coalesce("host", "job").alias("device")


def _in_table(session: Session, record: RecordName, now: datetime) -> pl.DataFrame:
    device = "device" if record == "ports" else "coalesce(host, job)"
    return session.frame(
        f"""SELECT {device} AS device, max(time) AS latest, max(time) FILTER (time <= ?) AS latest_believed,
            NULL::TIMESTAMPTZ AS last_arrival FROM {record} GROUP BY ALL""",
        now + CLOCK_TOLERANCE,
    )


def _merged(known: pl.DataFrame, seen: pl.DataFrame, now: datetime) -> pl.DataFrame:
    return pl.concat([known, seen]).group_by("device").max().with_columns(pl.col("last_arrival").fill_null(now))
