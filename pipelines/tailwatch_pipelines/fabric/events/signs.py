"""The few minutes of a port or GPU that can begin, prolong or end an event."""

from collections.abc import Mapping
from math import inf

import polars as pl

from tailwatch_pipelines.fabric.events.kinds import Kind
from tailwatch_pipelines.fabric.rates import LONGEST_GAP_SECONDS
from tailwatch_pipelines.records import INTEGER, REAL, TEXT, TIME

SUBJECT = ("device", "port", "queue", "gpu")
SIGN_SCHEMA = {
    "time": TIME,
    **dict.fromkeys(("device", "port", "queue"), TEXT),
    "gpu": INTEGER,
    "kind": TEXT,
    # The minute's mean, and its worst single reading. For a fall: its last reading, and its lowest.
    "value": REAL,
    "worst": REAL,
    # The siblings' median, or infinity for a minute that counts as the past of a surge but cannot begin one.
    # For a fall: the level that the gauge should have.
    "usual": REAL,
    # When the condition first and last showed. For a fall, `last` is when the gauge last rose.
    "first": TIME,
    "last": TIME,
}
# The kind of a row that says only that its subject was heard again after a gap, or for the first time.
APPEARED = "appeared"
# A minute with less of it observed cannot show that a condition is over.
WHOLE_MINUTE_SECONDS = 45
# Unless the condition has not shown for longer than this, which outlasts the gap between bursts in every minute.
QUIET = pl.duration(seconds=60)
# A few readings of a queue or of marks are too much a matter of chance to begin a surge.
SURGE_SECONDS = 30
EVER = pl.lit(True)
# A level is remembered, and an event goes on, down to this share of the floor.
HOLD_SHARE = 0.5
MINUTE = pl.duration(minutes=1)


def no_signs() -> pl.DataFrame:
    return pl.DataFrame(schema=SIGN_SCHEMA)


def stacked(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat([no_signs(), *frames], how="diagonal_relaxed").select(*SIGN_SCHEMA).cast(pl.Schema(SIGN_SCHEMA))


def follows_on() -> pl.Expr:
    """Whether the row before is the same series' previous sample, with no long gap between."""
    return (pl.col("series").diff() == 0) & (pl.col("time").diff() <= pl.duration(seconds=LONGEST_GAP_SECONDS))


def timed(samples: pl.DataFrame) -> pl.DataFrame:
    """Give samples, which are sorted by `series` and time, their `minute` and the time `since` which they count."""
    return samples.with_columns(
        minute=pl.col("time").dt.truncate("1m"), since=pl.when(follows_on()).then(pl.col("time").shift())
    )


def heard_minutes(samples: pl.DataFrame) -> pl.DataFrame:
    """Whether each series' minute was observed `whole`, whether the one before was, and `until` when."""
    seconds = (pl.col("time") - pl.col("since")).dt.total_milliseconds() / 1e3
    minutes = (
        samples.with_columns(seconds=seconds)
        .group_by("series", time="minute")
        .agg(pl.col("seconds").sum(), until=pl.col("time").max())
    )
    minutes = minutes.sort("series", "time").with_columns(whole=pl.col("seconds") >= WHOLE_MINUTE_SECONDS)
    adjacent = (pl.col("series").diff() == 0) & (pl.col("time").diff() == MINUTE)
    return minutes.with_columns(after_whole=(adjacent & pl.col("whole").shift()).fill_null(False))


def level_signs(
    minutes: pl.DataFrame, readings: pl.LazyFrame, name: str, kind: Kind, matters: pl.Expr = EVER
) -> pl.DataFrame:
    """Both frames have the column `name`: one for each heard minute, the other for each timed sample. A surge
    begins only in a minute that `matters`."""
    value = pl.col(name)
    raised = minutes.filter(value >= HOLD_SHARE * kind.floor)
    if raised.is_empty():
        return no_signs()
    usual: pl.Expr = pl.lit(None, REAL)
    if kind.rule == "surge":
        same_device = minutes.drop_nulls(name).join(raised, on=["time", "device"], how="semi")
        # The lower median leaves a port out of its own comparison, even where it has only one sibling.
        siblings = same_device.group_by("time", "device", "queue").agg(
            usual=pl.when(pl.len() > 1).then(value.quantile(0.5, "lower"))
        )
        raised = raised.join(siblings, on=["time", "device", "queue"], nulls_equal=True)
        raised = raised.filter(value > 1.5 * pl.col("usual").fill_null(0), pl.col("whole") | pl.col("after_whole"))
        usual = pl.when(matters, pl.col("seconds") >= SURGE_SECONDS).then("usual").otherwise(inf)
    raised = raised.select("time", "until", "series", *SUBJECT, kind=pl.lit(name), value=value, usual=usual)
    own = readings.filter(pl.col("series").is_in(raised["series"].implode())).select(
        "series", "minute", "time", "since", name
    )
    marked = value >= value.max() / 4
    times = own.group_by("series", "minute").agg(
        worst=value.max(),
        first=pl.coalesce("since", "time").filter(marked).min(),
        last=pl.col("time").filter(marked).max(),
    )
    return raised.join(
        times.collect(), left_on=["series", "time"], right_on=["series", "minute"], how="left"
    ).with_columns(
        pl.col("first").fill_null(pl.col("time")),
        pl.col("last").fill_null(pl.col("until")),
        pl.col("worst").fill_null(pl.col("value")),
    )


def appearances(heard: pl.DataFrame) -> pl.DataFrame:
    return heard.filter("whole", ~pl.col("after_whole")).select("time", *SUBJECT, kind=pl.lit(APPEARED))


def with_clear_minutes(
    signs: pl.DataFrame, earlier: pl.DataFrame, minutes: pl.DataFrame, kinds: Mapping[str, Kind]
) -> pl.DataFrame:
    """Add a row of value 0 for each minute that follows a raised one, is not raised itself, and was heard enough.

    `earlier` holds the signs of the minute before `minutes` begin. A counter that is absent or stuck clears nothing.
    """
    levels = [name for name, kind in kinds.items() if kind.rule != "fall" and name in minutes.columns]
    raised = pl.concat([earlier, signs]).filter(pl.col("kind").is_in(levels), pl.col("value") > 0)
    key = ["time", *SUBJECT]
    following = raised.select(pl.col("time") + MINUTE, *SUBJECT, "kind", "last").join(
        signs, on=[*key, "kind"], how="anti", nulls_equal=True
    )
    if following.is_empty():
        return signs
    quiet = pl.col("after_whole") & (pl.col("seconds") > 0) & (pl.col("until") - pl.col("last") > QUIET)
    measured = pl.any_horizontal((pl.col("kind") == name) & pl.col(name).is_not_null() for name in levels)
    clear = following.join(minutes, on=key, nulls_equal=True).filter(measured, pl.col("whole") | quiet)
    return stacked([signs, clear.select(*key, "kind", value=0.0)])
