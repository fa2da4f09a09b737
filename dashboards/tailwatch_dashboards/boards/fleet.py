"""Where the GPU time went, and which parts to replace."""

from tailwatch_dashboards import panels
from tailwatch_dashboards.boards import common
from tailwatch_dashboards.boards.common import COUNT, LOST, RATIO
from tailwatch_dashboards.layout import dashboard
from tailwatch_dashboards.queries import Column, Json, Query, text

FIGURES = (
    (Column("goodput", "Goodput", unit=RATIO), "Productive GPU time over allocated GPU time."),
    (Column("previous_goodput", "The period before", unit=RATIO), "Goodput in as long a period just before."),
    (Column("allocated_gpu_hours", "GPU-hours allocated", unit=COUNT), "What the jobs held."),
    (LOST, "Slowdowns, stalls, unsaved work and restarts, as corrected by feedback."),
    (
        Column("unobserved_gpu_hours", "GPU-hours unobserved", unit=COUNT),
        "Allocated with no sign of the job's progress. It counts as neither productive nor lost.",
    ),
    (Column("lost_cost", "Money lost", unit=COUNT), "In `incidents.currency`. It needs `incidents.gpu_hour_price`."),
)


def build() -> Json:
    losses = [
        panels.bars(
            f"GPU-hours lost by {by}",
            f"The 20 largest losses of the time range, by {by}.",
            Query("goodput-losses", {"by": by}),
            text("name", by.title()),
            LOST,
        )
        for by in ("cause", "part", "job")
    ]
    caveats = panels.table(
        "What these figures lack",
        "A part that was not checked is not known to be sound.",
        Query("caveats"),
        [text("report", "Report", width=100), text("note", "Note")],
    )
    figures = [panels.number(about, Query("goodput"), column) for column, about in FIGURES]
    return dashboard(
        "fleet",
        "Parts and goodput",
        "Where the allocated GPU time went, and which links, optics, GPUs and hosts to replace, reset or watch.",
        [figures, losses, [_parts()], [_repairs(), caveats]],
        annotations=(),
        since="now-30d",
        refresh="15m",
    )


def _parts() -> Json:
    columns = [
        text("action", "Action", colours={"replace": "red", "reset": "orange", "watch": "text"}, width=90),
        text("kind", "Kind", width=80),
        text("name", "Part", link=("This device's counters", common.link("fabric", device="device"))),
        Column("since", "Since", "timestamp"),
        text("reason", "Why"),
        LOST,
        text("commands", "To take it out"),
        text("jobs", "Jobs on it", width=120),
        text("device", "device", hidden=True),
    ]
    about = "Worst first, from the last `parts.days` of data whatever the time range. Tailwatch runs no command."
    none = "None among the parts that were checked"
    return panels.table("Parts to replace, reset or watch", about, Query("parts"), columns, height=12, no_rows=none)


def _repairs() -> Json:
    columns = [
        text("name", "Part"),
        Column("replaced", "Replaced", "timestamp"),
        text("outcome", "Outcome", colours={"worked": "green", "failed": "red", "unknown": "orange"}, width=100),
        text("summary", "Since then"),
    ]
    return panels.table("Repairs", "Whether replacing a faulty part worked.", Query("repairs"), columns)
