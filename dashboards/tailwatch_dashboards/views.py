"""Panels that show one of the service's series routes."""

from collections.abc import Sequence
from typing import Any

from tailwatch_dashboards import panels
from tailwatch_dashboards.queries import SERIES, TIME, Column, Json, Query

SERIES_NAME = "${__field.labels.series}"


def lines(title: str, description: str, query: Query, *values: Column, **style: Any) -> Json:
    """One line a value."""
    target = query.target([TIME, *values], "timeseries")
    return panels.time_series(title, description, [target], values[0].unit, limits=values[0].limits, **style)


def lines_by_series(title: str, description: str, query: Query, *values: Column, **style: Any) -> Json:
    """One line for each value of each of the route's series."""
    target = query.target([TIME, SERIES, *values], "timeseries")
    name = SERIES_NAME if len(values) == 1 else f"{SERIES_NAME} ${{__field.name}}"
    return panels.time_series(title, description, [target], values[0].unit, name=name, limits=values[0].limits, **style)


def number(description: str, query: Query, value: Column, no_value: str = panels.NO_VALUE) -> Json:
    return panels.stat(value.title, description, query.target([value]), value.unit, value.limits, no_value)


def bars(title: str, description: str, query: Query, by: Column, *values: Column, no_value: str = "none") -> Json:
    return panels.bars(title, description, query.target([by, *values]), by.title, values[0].unit, no_value)


def heat_map(title: str, description: str, query: Query, value: Column) -> Json:
    target = query.target([TIME, SERIES, value], "timeseries")
    return panels.heat_map(title, description, target, value.unit, SERIES_NAME)


def table(title: str, description: str, query: Query, columns: Sequence[Column], height: int = 9) -> Json:
    return panels.table(title, description, query.target(columns), columns, height)
