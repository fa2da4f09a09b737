"""Sends a dashboard's queries as Grafana and Infinity would, and holds the answers to what Infinity needs."""

import re
from datetime import datetime

from tailwatch_dashboards.queries import INFINITY

JSON_TYPES = {"string": (str,), "number": (int, float), "timestamp": (str,)}


def targets(board):
    """Each Infinity query, by the name of its variable, annotation or panel."""
    found = [(f"${one['name']}", one["query"]["infinityQuery"]) for one in board["templating"]["list"] if _is_ours(one)]
    found += [(f"@{one['name']}", one["target"]) for one in board["annotations"]["list"] if _is_ours(one)]
    return found + [(one["title"], target) for one in board["panels"] if _is_ours(one) for target in one["targets"]]


def _is_ours(part):
    return part.get("datasource") == INFINITY


def first_values(board):
    return {variable["name"]: variable.get("current", {}).get("value") for variable in board["templating"]["list"]}


def interpolated(target, values, span):
    """An undefined variable is a KeyError."""
    known = values | {"__timeFrom": int(span.start.timestamp() * 1000), "__timeTo": int(span.end.timestamp() * 1000)}
    return {
        param["key"]: re.sub(r"\$\{(\w+)\}", lambda match: str(known[match[1]]), param["value"])
        for param in target["url_options"]["params"]
    }


def replay(client, target, values, span):
    """The rows by column title."""
    answer = client.request(target["url_options"]["method"], target["url"], params=interpolated(target, values, span))
    assert answer.status_code == 200, (target["url"], answer.text)
    rows = answer.json(parse_constant=_refuse)[target["root_selector"]]
    for column in target["columns"]:
        cells = [row[column["selector"]] for row in rows]
        _check_cells(column, [cell for cell in cells if cell is not None])
        if target["format"] == "timeseries" and column["type"] != "number":
            assert None not in cells, "a null time or label stops Infinity from splitting series"
            if column["type"] == "timestamp":
                times = list(map(datetime.fromisoformat, cells))
                assert times == sorted(times), "Infinity splits only rows that are sorted by time"
    if target["format"] == "timeseries":
        assert len({(row["time"], row.get("series")) for row in rows}) == len(rows), "one point would hide another"
    return [{column["text"]: row[column["selector"]] for column in target["columns"]} for row in rows]


def _check_cells(column, cells):
    assert all(type(cell) in JSON_TYPES[column["type"]] for cell in cells), column
    if column["type"] == "timestamp":
        assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", cell) for cell in cells), column


def _refuse(constant):
    raise AssertionError(f"Infinity cannot parse {constant}")
