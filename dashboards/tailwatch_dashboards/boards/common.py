"""What several dashboards show."""

from tailwatch_dashboards import panels
from tailwatch_dashboards.layout import uid
from tailwatch_dashboards.queries import Column, Json, Query, chosen, query_variable, text

JOB = query_variable("job", "Job", "The jobs that reported in the time range.")
VERDICT_COLOURS = {"regression": "red", "improvement": "green", "no_change": "text", "inconclusive": "orange"}
SLOWDOWN_LIMITS = (1.1, 1.5)
PAUSED_LIMITS = (0.02, 0.2)
# Grafana's names for units.
MICROSECONDS, RATIO, TIMES, PER_SECOND, GBPS = "µs", "percentunit", "suffix:x", "suffix:/s", "suffix: Gb/s"
P50, P95, P99 = (Column(f"{name}_us", name, unit=MICROSECONDS) for name in ("p50", "p95", "p99"))


def link(board: str, *, to_row_time: bool = False, **variables: str) -> str:
    """A link from a table's row. Each variable takes its value from the column of the given title."""
    time = "from=${__data.fields.from_ms}&to=${__data.fields.to_ms}" if to_row_time else "${__url_time_range}"
    values = "".join(f"&var-{name}=${{__data.fields.{title}:percentencode}}" for name, title in variables.items())
    return f"/d/{uid(board)}?{time}{values}"


ROW_TIME = (text("from_ms", "from_ms", hidden=True), text("to_ms", "to_ms", hidden=True))


def incidents_table() -> Json:
    columns = [
        text("state", "State", colours={"open": "red", "ended": "text"}),
        Column("start", "Start", "timestamp"),
        Column("end", "End", "timestamp"),
        text("cause", "Cause", link=("GPU idle time around this incident", link("idle", to_row_time=True))),
        text("device", "Device", link=("This device's counters", link("fabric", to_row_time=True, device="Device"))),
        text("port", "Port"),
        text("jobs", "Jobs", link=("Collectives around this incident", link("collectives", to_row_time=True))),
        Column("slowdown", "Slowdown", unit=TIMES, limits=SLOWDOWN_LIMITS),
        Column("lost_gpu_hours", "GPU-hours lost"),
        Column("confidence", "Confidence", unit=RATIO),
        Column("correlation", "Correlation with idle"),
        Column("lag_seconds", "Lag", unit="s"),
        text("summary", "Evidence"),
        *ROW_TIME,
    ]
    description = "Sustained slowdowns that touch the time range, open ones first. Device and port are the origin."
    return panels.table("Incidents", description, Query("incidents", chosen("job")), columns)


def events_table(*variables: str) -> Json:
    columns = [
        Column("start", "Start", "timestamp"),
        Column("end", "End", "timestamp"),
        text("kind", "Kind"),
        Column("harmful", "Harmful", unit="bool_yes_no", limits=(1, 1)),
        text("device", "Device", link=("This device's counters", link("fabric", to_row_time=True, device="Device"))),
        text("port", "Port"),
        text("summary", "What happened"),
        *ROW_TIME,
    ]
    description = "Conditions on ports and GPUs, whether or not a job suffered. Harmful ones come first."
    return panels.table("Events", description, Query("events", chosen(*variables)), columns)


def tail_by_job() -> Json:
    description = "The 99th percentile of collective duration, over all sizes. A collective counts once."
    query = Query("collectives", {"by": "job", **chosen("job")})
    return panels.lines_by_series("Collective p99 by job", description, query, P99)
