"""Labelled shifts, replayed through the service in data time: how soon the right culprit is named, how many confident
accusations are withdrawn, whether the end agrees with one pass, and the calibration of the confidence.
`shifts=FOLDER` takes a folder of shifts, each with Parquet records and a `truth.json`; the default is ../shared/shifts.
`shifts=FOLDER,SECONDS` also sets the data time between two turns."""

import json
import statistics
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl

from benchmarks.measure import require, row, table
from tailwatch.config import Settings
from tailwatch.offline import scratch_service
from tailwatch.store.batch import Batch
from tailwatch_pipelines.incidents.results import Incident
from tailwatch_pipelines.records import RECORDS, SAMPLE_RECORDS

SHIFTS = Path(__file__).parents[2] / "shared" / "shifts"
CONFIDENT = 0.5
SLACK = timedelta(minutes=3)
BANDS = ((0.5, 0.7), (0.7, 0.85), (0.85, 0.95), (0.95, 1.01))


def records_of(shift):
    return {path.stem: RECORDS[path.stem].conform(pl.read_parquet(path)) for path in shift.glob("*.parquet")}


def arrivals(records, start):
    """Each row with the time at which it is known: a call when it ends, and a placement's end when it comes."""
    known = {}
    for name, rows in records.items():
        took = pl.col("duration_us").cast(pl.Duration("us")) if "duration_us" in rows.columns else timedelta()
        if name == "placements":
            opened = rows.with_columns(end=pl.lit(None, rows["end"].dtype), due="start")
            rows = pl.concat([opened, rows.drop_nulls("end").with_columns(due="end")])
        else:
            rows = rows.with_columns(due=(pl.col("time") + took).fill_null(start))
        known[name] = rows.sort("due")
    return known


def turn(service, records):
    service.store.append([Batch({name: rows for name, rows in records.items() if rows.height})])
    service.monitor.catch_up(only=["derive", "incidents"])
    return service.store.results.overlapping("incidents", Incident)


def replay(records, start, step):
    """Gives each turn's time and incidents."""
    known, done = arrivals(records, start), dict.fromkeys(records, 0)
    time, last = start, max(known[name]["due"].max() for name in SAMPLE_RECORDS if name in known)
    with scratch_service(Settings()) as service:
        while time <= last:
            time += step
            upto = {
                name: rows["due"].search_sorted(time) if time <= last else rows.height for name, rows in known.items()
            }
            yield time, turn(service, {name: known[name][done[name] : upto[name]].drop("due") for name in known})
            done = upto


def accusation(incident):
    """Whom a confident incident accuses: the device, with the port, of both ends of its link."""
    if incident.cause == "unexplained" or incident.confidence < CONFIDENT:
        return None
    if not incident.culprits:
        return frozenset([("change", None)]) if incident.cause == "change" else None
    first = incident.culprits[0]
    return frozenset([(first.device, first.port), (first.peer_device, first.peer_port)]) - {(None, None)}


def is_right(incident, fault):
    start, end = (datetime.fromisoformat(fault[key]) for key in ("start", "end"))
    if not (incident.start < end and incident.last_seen > start and set(incident.jobs) & set(fault["jobs"])):
        return False
    if not incident.culprits:
        return incident.cause == fault["cause"] == "change"
    first = incident.culprits[0]
    named = any(first.device == one["device"] and one["port"] in (None, first.port) for one in fault["culprits"])
    return named and incident.cause in fault["causes"]


def outline(incidents):
    return [(one.cause, accusation(one), one.jobs, one.start, one.end, one.lost_gpu_seconds) for one in incidents]


def agree(live, once):
    """The same causes, culprits and jobs, within half a minute and 2% of the cost."""

    def same(a, b):
        times = all(
            x == y or (x and y and abs(x - y) <= timedelta(seconds=30)) for x, y in zip(a[3:5], b[3:5], strict=True)
        )
        return a[:3] == b[:3] and times and abs(a[5] - b[5]) <= 0.02 * b[5]

    return sum(any(same(a, b) for a in outline(live)) for b in outline(once)), max(len(live), len(once))


def run(folder: Path, argument: str = str(SHIFTS)) -> None:
    source, _, seconds = argument.partition(",")
    shifts = sorted(path.parent for path in Path(source).glob("*/truth.json"))
    require(bool(shifts), f"{source} holds no shifts")
    delays, answers, accused, withdrawn = [], [], 0, 0
    table("shift", "seconds from onset to the right culprit", "accusations", "withdrawn", "incidents as in one pass")
    for shift in shifts:
        truth, records = json.loads((shift / "truth.json").read_text()), records_of(shift)
        owed = [fault for fault in truth["faults"] if fault["visible"] and fault["identifiable"]]
        named, said, incidents = {}, {}, []
        for time, incidents in replay(
            records, datetime.fromisoformat(truth["start"]), timedelta(seconds=float(seconds or 30))
        ):
            for incident in filter(accusation, incidents):
                said.setdefault((incident.id, accusation(incident)), incident)
                for index, fault in enumerate(owed):
                    if is_right(incident, fault):
                        named.setdefault(index, (time - datetime.fromisoformat(fault["start"])).total_seconds())
        # An accusation stands if the last word, under any id, blames the same place for the same time.
        gone = [
            first
            for first in said.values()
            if not any(
                (accusation(last) or set()) & accusation(first)
                and last.start - SLACK < first.last_seen
                and first.start < last.last_seen + SLACK
                for last in incidents
            )
        ]
        with scratch_service(Settings()) as service:
            same, count = agree(incidents, turn(service, records))
        own = [named.get(index, float("inf")) for index in range(len(owed))]
        delays, accused, withdrawn = delays + own, accused + len(said), withdrawn + len(gone)
        for when, group in (("first", said.values()), ("last", filter(accusation, incidents))):
            answers += [(when, one.confidence, any(is_right(one, fault) for fault in truth["faults"])) for one in group]
        notes = "".join(f"; {one.start:%H:%M} {one.summary} at {one.confidence}" for one in gone)
        row(
            shift.name,
            ", ".join(f"{delay:.0f}" for delay in own),
            len(said),
            f"{len(gone)}{notes}",
            f"{same} of {count}",
        )
    table("median seconds to the right culprit", "confident accusations", "withdrawn")
    row(f"{statistics.median(delays or [0]):.0f}", accused, f"{withdrawn} ({withdrawn / max(accused, 1):.1%})")
    table("confidence", "right when first given", "right at the end")
    for low, high in BANDS:
        bands = [
            [right for one, value, right in answers if one == when and low <= value < high]
            for when in ("first", "last")
        ]
        row(f"{low} to {min(high, 1)}", *(f"{sum(band)} of {len(band)}" for band in bands))
