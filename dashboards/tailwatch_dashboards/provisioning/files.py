"""The same data source, folder and dashboards, as files for Grafana's provisioning directory."""

import json
from pathlib import Path, PurePosixPath

import yaml

from tailwatch_dashboards.boards import dashboards
from tailwatch_dashboards.options import GrafanaOptions
from tailwatch_dashboards.provisioning.base import FOLDER_UID, Action, Report, Step, datasource

GRAFANA_PROVISIONING = "/etc/grafana/provisioning"
# Grafana fills this in from its own environment, so the token itself is in no file.
TOKEN_VARIABLE = "TAILWATCH_READ_TOKEN"


def write_files(
    out: Path,
    options: GrafanaOptions,
    *,
    needs_token: bool,
    mounted_at: str = GRAFANA_PROVISIONING,
    dry_run: bool = False,
) -> Report:
    """`mounted_at` is the path at which Grafana will find `out`."""
    report = Report(dry_run=dry_run)
    for name, text in _contents(options, needs_token, mounted_at).items():
        path, content = out / name, text.encode()
        action: Action = "created" if not path.exists() else "unchanged" if path.read_bytes() == content else "updated"
        if action != "unchanged" and not dry_run:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        report.steps.append(Step(kind="file", name=str(path), action=action))
    if needs_token and options.plugins and options.datasource:
        report.warnings.append(f"Set {TOKEN_VARIABLE} in Grafana's environment: the files hold no token.")
    return report


def _contents(options: GrafanaOptions, needs_token: bool, mounted_at: str) -> dict[str, str]:
    provider = {
        "name": "tailwatch",
        "type": "file",
        "folder": _literal(options.folder),
        "folderUid": FOLDER_UID,
        "options": {"path": _literal(str(PurePosixPath(mounted_at, "dashboards/tailwatch")))},
    }
    files = {"dashboards/tailwatch.yaml": yaml.safe_dump({"apiVersion": 1, "providers": [provider]}, sort_keys=False)}
    if options.plugins and options.datasource:
        source = datasource(_literal(options.tailwatch_url or ""), f"${TOKEN_VARIABLE}" if needs_token else None)
        files["datasources/tailwatch.yaml"] = yaml.safe_dump(
            {"apiVersion": 1, "datasources": [source]}, sort_keys=False
        )
    for board in dashboards(options.plugins):
        files[f"dashboards/tailwatch/{board['uid']}.json"] = json.dumps(board, indent=2) + "\n"
    return files


def _literal(text: str) -> str:
    """Grafana expands environment variables in these files."""
    return text.replace("$", "$$")
