"""Lost telemetry: sources that fell silent, Kafka messages that expired unread, and faults of the service itself."""

import io
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import polars as pl
from pydantic import AwareDatetime, BaseModel

from tailwatch.alerts.groups import Grouping, Member
from tailwatch.offsets import LOST_PREFIX
from tailwatch.options import AlertOptions
from tailwatch.store.damage import Loss
from tailwatch.store.state import State
from tailwatch_pipelines.records import FLAG, INTEGER, REAL, TEXT, TIME
from tailwatch_pipelines.wording import listed, moment

# A part is restarted after a failure, and most work again at once.
LASTING_FAILURE = timedelta(minutes=5)

STREAMS_KEY = "alerts/streams"
# Expired messages are a past event, so their alert fires only for long enough to be seen.
KAFKA_LOSS_FIRES = timedelta(hours=1)

# A source streams once it has brought newer data this many times, over this long. Loading files does neither.
STEADY_ARRIVALS, STEADY_SECONDS = 4, 60
MISSED_PERIODS = 3

KEY = ["record", "device"]
STREAMS_SCHEMA = {
    **dict.fromkeys(KEY, TEXT),
    "first_arrival": TIME,
    "arrivals": INTEGER,
    # Seconds between arrivals, once it streams.
    "period": REAL,
    # Its latest sample when it was last counted, or when it fell silent.
    "reached": TIME,
    "lost": FLAG,
}
RECORD_NAMES = {"ports": "port counters", "gpus": "GPU samples"}
SILENT_RUNBOOK = (
    "Check the device, its collector and the way to Tailwatch. Until it is back nothing on it can be seen, and "
    "its open alerts stay open. Silence it if it was taken out of service."
)
KAFKA_RUNBOOK = "Those messages are gone. Raise the topic's retention above the longest outage, or add consumers."


class Streams:
    """Which sources stream, and which of those are lost. It is saved only when that changes."""

    def __init__(self, state: State, started: datetime) -> None:
        saved = state.get(STREAMS_KEY)
        self._known = pl.read_parquet(saved) if saved else pl.DataFrame(schema=STREAMS_SCHEMA)
        # Nobody could be heard while the service was down.
        self._started = started

    def falling_silent(self, sources: pl.DataFrame, now: datetime, options: AlertOptions) -> pl.DataFrame:
        """The streaming sources that are overdue and not yet lost, with their `latest` sample."""
        waited = (now - pl.max_horizontal("last_arrival", pl.lit(self._started, TIME))).dt.total_seconds()
        patience = (pl.col("period") * MISSED_PERIODS).clip(lower_bound=options.silent_seconds)
        return self._known.filter(~pl.col("lost")).join(sources, on=KEY).filter(waited > patience)

    def update(
        self, state: State, sources: pl.DataFrame, silent: pl.DataFrame, finished: pl.DataFrame, options: AlertOptions
    ) -> None:
        """Those of `silent` that have `finished` must prove to be streaming anew."""
        rows = (
            sources.join(self._known.join(finished, on=KEY, how="anti"), on=KEY, how="left")
            .join(silent.join(finished, on=KEY, how="anti").select(*KEY, silent=True), on=KEY, how="left")
            .with_columns(pl.col("silent", "lost").fill_null(False))
        )
        known = _counted(rows, options).sort(KEY)
        if not known.equals(self._known):
            known.write_parquet(buffer := io.BytesIO())
            state.put(STREAMS_KEY, buffer.getvalue())
            self._known = known

    def all_stream(self, sources: pl.DataFrame) -> bool:
        """Then `update` changes nothing until a source is new or silent."""
        known = self._known
        return known.height == sources.height and not known["period"].has_nulls() and not known["lost"].any()

    def lost(self) -> list[Member]:
        rows = self._known.filter("lost").select(*KEY, "reached").iter_rows()
        return [
            Member(
                id=f"{record}/{device}",
                cause="silent",
                start=reached,
                name=device,
                line=f"{device} has sent no {RECORD_NAMES.get(record, record)} since {moment(reached)}",
                places=((device,),),
                fix=SILENT_RUNBOOK,
            )
            for record, device, reached in rows
        ]


def _counted(rows: pl.DataFrame, options: AlertOptions) -> pl.DataFrame:
    latest, arrival, streams = pl.col("latest"), pl.col("last_arrival"), pl.col("period").is_not_null()
    is_current = (arrival - latest).dt.total_seconds() <= options.fresh_seconds
    # Only a newer sample ends a loss: after a crash the store dates every source's last arrival anew.
    advanced = (latest > pl.col("reached")).fill_null(True)
    counts = ~streams & advanced & is_current
    arrivals = pl.col("arrivals").fill_null(0) + counts.cast(INTEGER)
    first = pl.coalesce("first_arrival", arrival)
    lasted = (arrival - first).dt.total_seconds()
    steady = counts & (arrivals >= STEADY_ARRIVALS) & (lasted >= STEADY_SECONDS)
    return rows.select(
        *KEY,
        first_arrival=first,
        arrivals=arrivals,
        period=pl.when(steady).then(lasted / (arrivals - 1)).otherwise("period"),
        reached=pl.when(counts | pl.col("silent")).then(latest).otherwise("reached"),
        lost=pl.col("silent") | (pl.col("lost") & ~advanced),
    ).filter(pl.col("arrivals") > 0)


def finished(silent: pl.DataFrame, sources: pl.DataFrame, tenancies: pl.DataFrame, slack: timedelta) -> pl.DataFrame:
    """The silent sources that may have stopped because their job did.

    A job's own records are missed only while it is placed on the host and its other hosts go on. GPU samples are
    missed unless they stopped with a job, which a label that stops with them does not show. Port counters
    never depend on one.
    """
    stopped, placed = pl.col("latest"), tenancies.rename({"host": "device"})
    of_jobs = pl.col("record").is_in(["collectives", "timings", "latencies"])
    held = silent.join(placed, on="device").filter(pl.col("start") <= stopped, pl.col("end") >= stopped - slack)
    outlasting = held.filter(pl.col("end") > stopped + slack)
    running = placed.join(sources.filter(of_jobs), on="device").filter(stopped <= pl.col("end"))
    progress = running.group_by("job").agg(progress=stopped.max())
    missed = outlasting.join(progress, on="job").filter(pl.col("progress") > stopped + slack)
    job_stops = sources.filter(of_jobs).select("device", job_stopped=stopped)
    with_records = silent.join(job_stops, on="device").filter((pl.col("job_stopped") - stopped).abs() <= slack)
    with_a_job = pl.concat([held.filter(pl.col("end") <= stopped + slack).select(KEY), with_records.select(KEY)])
    excused = pl.concat([silent.filter(of_jobs).select(KEY), with_a_job.filter(record="gpus")])
    still_labelled = held.filter("sampled", pl.col("end") > stopped, record="gpus")
    return excused.join(missed, on=KEY, how="anti").join(still_labelled, on=KEY, how="anti").unique()


class KafkaLoss(BaseModel):
    topic: str
    partition: int
    messages: int
    time: AwareDatetime


def kafka_losses(state: State, now: datetime) -> list[Member]:
    losses = {key: KafkaLoss.model_validate_json(value) for key, value in state.under(LOST_PREFIX).items()}
    return [
        Member(
            id=f"{key}@{loss.time.isoformat()}",
            cause="kafka_retention",
            start=loss.time,
            name=loss.topic,
            line=f"{loss.messages:,} messages of {loss.topic} partition {loss.partition} expired before they were read",
            fix=KAFKA_RUNBOOK,
        )
        for key, loss in losses.items()
        if now - loss.time < KAFKA_LOSS_FIRES
    ]


def store_losses(losses: Sequence[Loss]) -> list[Member]:
    return [
        Member(id=loss.what, cause="store_damage", start=loss.found, name=loss.part, line=loss.what, fix=loss.way_on)
        for loss in losses
    ]


def failures(problems: Mapping[str, str], since: Mapping[str, datetime], now: datetime) -> list[Member]:
    """The cause stays in the status, since it may quote an address or input that a receiver should not see."""
    fix = "Read why in /api/v1/status and the log. Until it works, no news is not good news."
    return [
        Member(id=part, cause="failing_part", start=since[part], name=part, line=f"{part} keeps failing", fix=fix)
        for part in sorted(problems)
        if now - since[part] >= LASTING_FAILURE
    ]


def _names(members: Sequence[Member]) -> str:
    return listed(member.name for member in members)


SILENT_SOURCES = Grouping(
    "telemetry",
    ["silent"],
    lambda members: f"No telemetry from {_names(members)}",
    "Its sources are back, or were silent for as long as samples are kept.",
)
KAFKA_LOSSES = Grouping(
    "telemetry",
    ["kafka_retention"],
    lambda members: f"Kafka deleted unread messages of {_names(members)}",
    "The loss is an hour old. Its messages stay lost.",
)
FAILURES = Grouping(
    "telemetry",
    ["failing_part"],
    lambda members: f"Part of Tailwatch keeps failing: {_names(members)}",
    "It works again.",
)
STORE_LOSSES = Grouping(
    "telemetry",
    ["store_damage"],
    lambda members: f"Tailwatch's store has lost data: {listed(dict.fromkeys(member.name for member in members))}",
    "The damage was mended or accepted, or its data has expired.",
)
