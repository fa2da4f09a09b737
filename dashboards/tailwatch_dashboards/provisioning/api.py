"""Provisioning through Grafana's HTTP API. A second run writes nothing."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import closing
from typing import Any

from tailwatch_dashboards.boards import dashboards
from tailwatch_dashboards.options import GrafanaOptions
from tailwatch_dashboards.provisioning.base import FOLDER_UID, NAME, Action, ProvisionError, Report, Step, datasource
from tailwatch_dashboards.provisioning.connection import Connection, RefusedError
from tailwatch_dashboards.queries import INFINITY, Json

# Older releases answer 412 where current ones answer 409.
CONFLICT = (409, 412)
FROM_FILES = "Grafana loads it from a provisioning file"
Outcome = tuple[Action, str | None]

# A tag that records a dashboard's digest and the version that its save made. The dashboard is unedited if either still
# holds: Grafana may fill in defaults without a new version, and a move or a restore makes a version without an edit.
STAMP = re.compile(r"build-(?P<digest>[0-9a-f]{10})-v(?P<version>\d+)")


def provision(options: GrafanaOptions, read_token: str | None = None, *, dry_run: bool = False) -> Report:
    """Blocks on the network. Any viewer can send requests with `read_token`, so it must not allow writes."""
    source = datasource(options.tailwatch_url, read_token) if options.plugins and options.datasource else None
    with closing(Connection(options, [read_token])) as grafana:
        installer = _Installer(grafana, dry_run)
        report = Report(dry_run=dry_run)
        if options.plugins:
            installer.require_plugin()
        if source:
            action, note = installer.datasource(source)
            report.steps.append(Step(kind="data source", name=NAME, action=action, note=note))
            if not dry_run and (problem := installer.datasource_problem()):
                report.warnings.append(
                    f"Grafana cannot read Tailwatch at {source['url']} ({problem}). Its server makes the call, so "
                    "--tailwatch-url must work from there; if Tailwatch has a token, set TAILWATCH_READ_TOKEN too."
                )
        report.steps.append(Step(kind="folder", name=options.folder, action=installer.folder(options.folder)))
        for board in dashboards(options.plugins):
            action, note = installer.dashboard(board, options.overwrite)
            report.steps.append(Step(kind="dashboard", name=board["title"], action=action, note=note))
    return report


class _Installer:
    def __init__(self, grafana: Connection, dry_run: bool) -> None:
        self._grafana, self._api, self._dry_run = grafana, grafana.api, dry_run

    def require_plugin(self) -> None:
        # A token may not be allowed to list plugins. The data source's health check then tells.
        plugins = self._grafana.find("list its plugins", self._api.plugin.list, absent=(403, 404))
        if isinstance(plugins, list) and INFINITY["type"] not in {plugin.get("id") for plugin in plugins}:
            raise ProvisionError(
                f"Grafana at {self._grafana.url} lacks the Infinity plugin. Run `grafana cli plugins install "
                f"{INFINITY['type']}` (in Docker, set GF_PLUGINS_PREINSTALL_SYNC to that name) and restart it, "
                "or use --no-plugins for the Prometheus dashboard alone."
            )

    def datasource(self, wanted: Json) -> Outcome:
        sources = self._api.datasource
        stored = self._grafana.find("read the data source", sources.get_datasource_by_uid, wanted["uid"])
        if stored is None:
            try:
                self._write("add the data source", sources.create_datasource, wanted)
            except RefusedError as error:
                if error.status in CONFLICT:
                    raise ProvisionError(f'another data source is named "{NAME}" in Grafana: rename it') from None
                raise
            return "created", None
        if stored.get("type") != wanted["type"]:
            raise ProvisionError(f'a data source of another type has the uid "{wanted["uid"]}" in Grafana: remove it')
        # Settings that an administrator added, such as a proxy or a certificate, stay.
        merged = stored | wanted | {"name": stored["name"], "jsonData": stored.get("jsonData", {}) | wanted["jsonData"]}
        same = all(stored.get(key) == merged[key] for key in ("url", "access", "jsonData"))
        # A token is never read back, so only a call with it shows whether it is still the right one.
        if same and not ("secureJsonData" in wanted and self.datasource_problem()):
            return "unchanged", None
        if stored.get("readOnly"):
            return "kept", FROM_FILES
        self._write("update the data source", sources.update_datasource_by_uid, wanted["uid"], merged)
        return "updated", None

    def datasource_problem(self) -> str | None:
        try:
            self._grafana.call("test the data source", self._api.datasource.health, INFINITY["uid"])
        except RefusedError as error:
            return error.reason
        except ProvisionError:
            return "its test gave no answer"
        return None

    def folder(self, title: str) -> Action:
        # Grafana tells an Editor 403 about a folder that does not exist.
        if self._grafana.find("read the folder", self._api.folder.get_folder, FOLDER_UID, absent=(403, 404)):
            return "unchanged"
        try:
            self._write("add the folder", self._api.folder.create_folder, title, FOLDER_UID)
        except RefusedError as error:
            if error.status not in CONFLICT:
                raise
            if self._grafana.find("read the folder", self._api.folder.get_folder, FOLDER_UID):
                return "unchanged"
            raise ProvisionError(f'Grafana has another folder named "{title}": choose a name with --folder') from None
        return "created"

    def dashboard(self, wanted: Json, overwrite: bool) -> Outcome:
        found = self._grafana.find("read a dashboard", self._api.dashboard.get_dashboard, wanted["uid"])
        stored, meta = (found["dashboard"], found.get("meta", {})) if found else ({}, {})
        if found and _is_current(stored, wanted):
            return "unchanged", None
        if meta.get("provisioned"):
            return "kept", FROM_FILES
        if found and _is_edited(stored) and not overwrite:
            return "kept", "it was edited in Grafana; --overwrite replaces it"
        version = stored.get("version", 0)
        body = {
            # With the version that was read, Grafana refuses the save if someone has edited it meanwhile.
            "dashboard": _stamped(wanted, version + 1) | {"version": version},
            "folderUid": meta.get("folderUid", FOLDER_UID),
            "overwrite": overwrite,
            "message": "Provisioned by Tailwatch",
        }
        try:
            self._write("save a dashboard", self._api.dashboard.update_dashboard, body)
        except RefusedError as error:
            if error.status in CONFLICT:
                return "kept", f"Grafana holds another version ({error.reason}); --overwrite replaces it"
            raise
        return "updated" if found else "created", None

    def _write(self, doing: str, request: Callable[..., Any], *arguments: Any) -> None:
        if not self._dry_run:
            self._grafana.call(doing, request, *arguments)


def _stamped(board: Json, version: int) -> Json:
    return board | {"tags": [*board["tags"], f"build-{_digest(board)}-v{version}"]}


def _is_edited(stored: Json) -> bool:
    stamp = _stamp(stored)
    return not stamp or (stamp["digest"] != _digest(stored) and int(stamp["version"]) != stored.get("version"))


def _is_current(stored: Json, wanted: Json) -> bool:
    if _digest(stored) == _digest(wanted):
        return True
    stamp = _stamp(stored)
    return stamp is not None and stamp["digest"] == _digest(wanted) and not _is_edited(stored)


def _stamp(board: Json) -> re.Match[str] | None:
    return next(filter(None, map(STAMP.fullmatch, board.get("tags") or [])), None)


def _digest(board: Json) -> str:
    content = {key: value for key, value in board.items() if key not in ("id", "version")}
    content["tags"] = [tag for tag in board.get("tags") or [] if not STAMP.fullmatch(tag)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:10]
