"""Tells a dashboard as Tailwatch saved it from one that was edited since.

A tag records the content's digest and the version that the save made. The dashboard is untouched if either still
holds: Grafana may fill in defaults without a new version, and a move or a restore makes one without an edit.
"""

import hashlib
import json
import re

from tailwatch_dashboards.queries import Json

STAMP = re.compile(r"build-(?P<digest>[0-9a-f]{10})-v(?P<version>\d+)")


def stamped(board: Json, version: int) -> Json:
    return board | {"tags": [*board["tags"], f"build-{_digest(board)}-v{version}"]}


def is_edited(stored: Json) -> bool:
    stamp = _stamp(stored)
    return not stamp or (stamp["digest"] != _digest(stored) and int(stamp["version"]) != stored.get("version"))


def is_current(stored: Json, wanted: Json) -> bool:
    if _digest(stored) == _digest(wanted):
        return True
    stamp = _stamp(stored)
    return stamp is not None and stamp["digest"] == _digest(wanted) and not is_edited(stored)


def _stamp(board: Json) -> re.Match[str] | None:
    return next(filter(None, map(STAMP.fullmatch, board.get("tags") or [])), None)


def _digest(board: Json) -> str:
    content = {key: value for key, value in board.items() if key not in ("id", "version")}
    content["tags"] = [tag for tag in board.get("tags") or [] if not STAMP.fullmatch(tag)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]
