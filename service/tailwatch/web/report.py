"""The page's views as one file that needs no service and no network."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import polars as pl
from pydantic import BaseModel, SerializeAsAny

from tailwatch.clock import utc_now
from tailwatch.web.assets import PLOTLY, asset, hash_source, security_policy
from tailwatch.web.picture import Picture, picture_of
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import FrameHistory
from tailwatch_pipelines.incidents.losses import Price
from tailwatch_pipelines.incidents.results import Event, Incident
from tailwatch_pipelines.incidents.runbooks import RUNBOOKS, Runbook
from tailwatch_pipelines.regressions.results import Verdict
from tailwatch_pipelines.reports.job.results import JobReport
from tailwatch_pipelines.seen import Seen, unseen
from tailwatch_pipelines.wording import CURRENCY

VERSION_KEYS = "firmware|driver|nccl|cuda|image|version|kernel"
_IMPORT = re.compile(r'^import [^;]+ from "\./([\w.]+)";\n', re.MULTILINE)

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Tailwatch report</title>
<style>{style}</style>
</head>
<body>
<main id="view" tabindex="-1"><noscript>This report needs JavaScript. It runs without a network.</noscript></main>
<script type="application/json" id="report">{data}</script>
<script>{plotly}</script>
<script type="module">{script}</script>
</body>
</html>
"""


class _Version(BaseModel):
    key: str
    value: str
    since: datetime
    devices: list[str]


class _Report(BaseModel):
    tailwatch: str
    written: datetime
    incidents: list[Incident]
    pictures: dict[str, Picture]
    runbooks: dict[str, Runbook]
    regressions: list[SerializeAsAny[Verdict]]
    events: list[Event]
    versions: list[_Version]
    job: JobReport | None
    price: Price
    # What keeps an empty report from being good news, in a sentence. Empty where all was seen.
    unseen: str


def write_report(
    path: Path,
    incidents: Sequence[Incident] = (),
    regressions: Sequence[Verdict] = (),
    events: Sequence[Event] = (),
    history: JoinedHistory | None = None,
    job: JobReport | None = None,
    gpu_hour_price: float | None = None,
    currency: str = CURRENCY,
    seen: Sequence[Seen] = (),
) -> None:
    """`history` adds the fabric, each incident's tail and slowed hosts, and the versions that the devices reported."""
    history = history or JoinedHistory(FrameHistory({}), IdentityOptions())
    report = _Report(
        tailwatch=version("tailwatch"),
        written=utc_now(),
        incidents=list(incidents),
        pictures={incident.id: picture_of(incident, history) for incident in incidents},
        runbooks={incident.cause: RUNBOOKS[incident.cause] for incident in incidents},
        regressions=list(regressions),
        events=list(events),
        versions=_versions(history.read("settings")),
        job=job and job.model_copy(update={"incidents": []}),
        price=Price(gpu_hour_price=gpu_hour_price, currency=currency),
        unseen=unseen(seen),
    )
    try:
        Path(path).write_text(_page(report), encoding="utf-8", newline="\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error


def _versions(settings: pl.DataFrame) -> list[_Version]:
    found = (
        settings.filter(pl.col("key").str.contains(VERSION_KEYS))
        .group_by("key", "value")
        .agg(since=pl.col("time").min(), devices=pl.col("device").unique().sort())
    )
    return [_Version(**row) for row in found.sort("key", "since", "value").iter_rows(named=True)]


def _page(report: _Report) -> str:
    # An HTML parser changes line ends and stops a script at its closing tag, before the policy's hash is taken.
    style, plotly, script = (
        re.sub(r"<(?=/script|!--)", r"\\x3c", text.replace("\r\n", "\n"), flags=re.IGNORECASE)
        for text in (asset("style.css").text, asset(PLOTLY).text, "".join(_modules("report.js", {}).values()))
    )
    policy = security_policy(f"{hash_source(plotly)} {hash_source(script)}", hash_source(style), "'none'")
    data = json.dumps(json.loads(report.model_dump_json()), separators=(",", ":")).replace("<", "\\u003c")
    return _PAGE.format(policy=policy, style=style, data=data, plotly=plotly, script=script)


def _modules(name: str, found: dict[str, str]) -> dict[str, str]:
    """A module after those that it imports, to be joined into one. They keep their top-level names distinct."""
    source = asset(name).text.replace("\r\n", "\n")
    for imported in _IMPORT.findall(source):
        if imported not in found:
            _modules(imported, found)
    found[name] = _IMPORT.sub("", source)
    return found
