"""Which ports and hosts have sent samples, up to what time, and how far that time can be believed."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tailwatch.store.database import Database, Session
from tailwatch.store.recent import EPOCH, INSTANT, micros, micros_of
from tailwatch_pipelines.history import NAMES_SCHEMA
from tailwatch_pipelines.records import SAMPLE_RECORDS, TEXT, TIME, RecordName
from tailwatch_pipelines.signals.clocks import ClockStep

# Ordinary clock offsets are seconds. A sample from further in the future is stored, but moves nothing.
CLOCK_TOLERANCE = timedelta(seconds=30)
# When most of this many sources or more are ahead, the clock that is wrong is ours.
QUORUM = 3
# Unless a source has also sent a believable time this lately: then its rows from the future were a slip.
SLIP = timedelta(minutes=2)

# A series is a port or a host. Rows that name no host are known by their job.
_KEY = ("device", "port", "job")
_TIMES = ("latest", "latest_believed", "last_arrival")
_NEVER = np.iinfo(np.int64).min

_NO_TEXT = pl.Series([None], dtype=TEXT)

Indexes = NDArray[np.intp]


@dataclass(frozen=True)
class Source:
    record: RecordName
    # A switch or host; for rows that name no host, their job.
    device: str
    last_time: datetime
    last_arrival: datetime


class _Series:
    """One record's series, in arrays: every commit consults them, and a frame operation costs a millisecond."""

    def __init__(self, record: RecordName, known: pl.DataFrame) -> None:
        hashes = known[_key_columns(record)].hash_rows()
        known = known[hashes.arg_sort()]
        self.keys = known.select(_KEY)
        self.hashes = hashes.sort().to_numpy()
        self.latest, self.believed, self.arrival = (
            known[name].to_physical().fill_null(_NEVER).to_numpy(writable=True) for name in _TIMES
        )

    def find(self, hashes: NDArray[np.uint64]) -> Indexes:
        """Each hash's place, or -1."""
        if not len(self.hashes):
            return np.full(len(hashes), -1)
        places = np.minimum(np.searchsorted(self.hashes, hashes), len(self.hashes) - 1)
        return np.where(self.hashes[places] == hashes, places, -1)

    def frame(self) -> pl.DataFrame:
        times = pl.DataFrame(
            dict(zip(_TIMES, (self.latest.copy(), self.believed.copy(), self.arrival.copy()), strict=True))
        )
        return self.keys.hstack(times.select(pl.all().replace(_NEVER, None).cast(TIME)))


class Sources:
    """`save` need only precede sealing, since unsealed rows are read again at the start. Writers hold the lock."""

    def __init__(self, database: Database, now: datetime) -> None:
        self._database = database
        self._series: dict[RecordName, _Series] = {}
        with database.snapshot() as session:
            for record in SAMPLE_RECORDS:
                saved = session.frame("SELECT * EXCLUDE (record) FROM sources WHERE record = ?", record)
                known = pl.concat([saved, _in_table(session, record, now)]).group_by(_KEY).max()
                self._series[record] = _Series(record, known.with_columns(pl.col("last_arrival").fill_null(now)))
        self._devices: pl.DataFrame | None = None
        self._names: pl.DataFrame | None = None
        self.allow_for([])
        # Changes when series are added or forgotten.
        self.version = 0

    def __len__(self) -> int:
        return sum(series.keys.height for series in self._series.values())

    def admit(self, record: RecordName, rows: pl.DataFrame, most: int) -> Indexes:
        """Each row's series, which is added if it is new. It is -1 where that would make more than `most`."""
        keys, series = _keys(record, rows), self._series[record]
        hashes = keys.hash_rows().to_numpy()
        places = series.find(hashes)
        if (places < 0).any() and len(self) < most:
            added = keys.filter(places < 0).unique(maintain_order=True).head(most - len(self))
            self._replace(record, pl.concat([series.frame(), added], how="diagonal"))
            places = self._series[record].find(hashes)
        return places

    def heard(self, record: RecordName, rows: pl.DataFrame, now: datetime) -> NDArray[np.bool_]:
        """Note rows. Returns which are no later than their series' latest: only those can be repeats."""
        places = self.admit(record, rows, sys.maxsize)
        series, times = self._series[record], micros_of(rows["time"])
        doubtful: NDArray[np.bool_] = times <= series.latest[places]
        np.maximum.at(series.latest, places, times)
        np.maximum.at(series.believed, places, np.where(times <= micros(now + CLOCK_TOLERANCE), times, _NEVER))
        series.arrival[places] = micros(now)
        self._devices = None
        return doubtful

    def names(self) -> pl.DataFrame:
        if (names := self._names) is None:
            with self._database.write_lock:
                names = self._names = self._all_series().select(list(NAMES_SCHEMA)).drop_nulls("device")
        return names

    def allow_for(self, steps: Sequence[ClockStep]) -> None:
        """Measured offsets, which the watermark leaves out of their devices' times."""
        ahead = {(step.record, step.device): step.ahead for step in sorted(steps)}
        schema = {"record": TEXT, "device": TEXT, "ahead": pl.Duration("us")}
        self._ahead = pl.DataFrame([(*key, lead) for key, lead in ahead.items() if lead], schema, orient="row")

    def in_true_time(self) -> pl.DataFrame:
        """`frame`, with each device's measured offset taken off its times."""
        sources = self.frame().join(self._ahead, on=["record", "device"], how="left")
        return sources.with_columns(pl.col("latest", "latest_believed") - pl.col("ahead").fill_null(timedelta()))

    def watermark(self, now: datetime) -> datetime | None:
        """The latest data time, leaving out sources whose clocks run ahead."""
        with self._database.write_lock:
            newest = max(int(series.latest.max(initial=_NEVER)) for series in self._series.values())
        if newest <= micros(now + CLOCK_TOLERANCE) and self._ahead.is_empty():
            return None if newest == _NEVER else EPOCH + newest * INSTANT
        latest, arrival, sources = pl.col("latest"), pl.col("last_arrival"), self.in_true_time()
        # A source that has since fallen silent says nothing of our clock now.
        heard = sources.filter(arrival >= arrival.max() - SLIP).group_by("device").agg(latest.max())
        limit = now
        if heard.height >= QUORUM:
            limit = max(now, heard["latest"].sort()[(heard.height - 1) // 2])
        believed = pl.when(latest <= limit + CLOCK_TOLERANCE).then(latest).otherwise("latest_believed")
        watermark: datetime | None = sources.select(believed.max()).item()
        return watermark

    def oldest_arrival(self) -> datetime | None:
        """When the series that has been silent longest was last heard."""
        heard = [int(series.arrival.min()) for series in self._series.values() if len(series.arrival)]
        return EPOCH + max(min(heard), 0) * INSTANT if heard else None

    def save(self, session: Session) -> None:
        session.run("DELETE FROM sources")
        session.insert("sources", self._all_series())

    def absorb(self, saved: pl.DataFrame) -> None:
        """Take in the series of sealed files that come from another store, as its `save` wrote them."""
        with self._database.write_lock:
            for record, series in self._series.items():
                theirs = saved.filter(record=record).drop("record")
                self._replace(record, pl.concat([series.frame(), theirs]).group_by(_KEY).max())

    def forget(self, silent_since: datetime) -> None:
        """Drop the series whose samples have all expired, so that short-lived names do not pile up."""
        with self._database.write_lock:
            for record, series in self._series.items():
                if (series.arrival < micros(silent_since)).any():
                    self._replace(record, series.frame().filter(pl.col("last_arrival") >= silent_since))

    def list(self) -> list[Source]:
        rows = self.frame().select("record", "device", "latest", "last_arrival").sort("record", "device")
        return [Source(*row) for row in rows.iter_rows()]

    def _replace(self, record: RecordName, known: pl.DataFrame) -> None:
        self._series[record] = _Series(record, known)
        self._names = self._devices = None
        self.version += 1

    def frame(self) -> pl.DataFrame:
        """One row a record and device. `furthest` is its latest time even where that was a slip."""
        with self._database.write_lock:
            if self._devices is None:
                devices = self._all_series().group_by("record", pl.coalesce("device", "job")).agg(pl.col(_TIMES).max())
                latest, believed, arrival = map(pl.col, _TIMES)
                slipped = (latest > arrival + SLIP) & (believed >= arrival - SLIP)
                current = pl.when(slipped).then(believed).otherwise(latest).alias("latest")
                self._devices = devices.with_columns(current, furthest=latest).drop_nulls("latest")
            return self._devices

    def _all_series(self) -> pl.DataFrame:
        return pl.concat(
            series.frame().select(pl.lit(record).alias("record"), pl.all()) for record, series in self._series.items()
        )


def _key_columns(record: RecordName) -> list[str]:
    return ["device", "port" if record == "ports" else "job"]


def _keys(record: RecordName, rows: pl.DataFrame) -> pl.DataFrame:
    if record == "ports":
        return rows[_key_columns(record)]
    hosts, nothing = rows["host"], _NO_TEXT.new_from_index(0, rows.height)
    jobs = rows["job"].zip_with(hosts.is_null(), nothing) if hosts.has_nulls() else nothing
    return hosts.to_frame("device").hstack([jobs.alias("job")])


def _in_table(session: Session, record: RecordName, now: datetime) -> pl.DataFrame:
    key = "host AS device, NULL::TEXT AS port, CASE WHEN host IS NULL THEN job END AS job"
    return session.frame(
        f"""SELECT {"device, port, NULL::TEXT AS job" if record == "ports" else key}, max(time) AS latest,
            max(time) FILTER (time <= ?) AS latest_believed, NULL::TIMESTAMPTZ AS last_arrival
            FROM {record} GROUP BY 1, 2, 3""",
        now + CLOCK_TOLERANCE,
    )
