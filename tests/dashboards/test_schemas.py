import copy
import itertools
import json
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest

from tailwatch_dashboards.boards import dashboards
from tests.support.programs import find_program, unavailable
from tests.support.shared import SHARED, needs_shared

BOARDS = {board["uid"]: board for board in dashboards()}
each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)


def panels(board):
    return [panel for panel in board["panels"] if panel["type"] != "row"]


@pytest.fixture(scope="module")
def published():
    schema = json.loads((SHARED / "specs/grafana-dashboard-v1.jsonschema.json").read_text())
    definitions = schema["definitions"]
    # The published schema knows only the queries of Grafana's own data source here; replaying them checks ours.
    definitions["VariableModel"]["properties"]["query"] = {"type": ["string", "object"]}
    definitions["AnnotationTarget"] = {"type": "object"}
    # These two may be anything, as Grafana's own types say, but the schema spells "anything" as an object.
    definitions["MatcherConfig"]["properties"]["options"] = definitions["DynamicConfigValue"]["properties"][
        "value"
    ] = {}
    return jsonschema.Draft7Validator(schema)


@needs_shared
@each_board
def test_it_fits_grafanas_json_schema(board, published):
    assert [error.message[:300] for error in published.iter_errors(board)] == []
    broken = copy.deepcopy(board)
    panels(broken)[0]["gridPos"]["w"] = "wide"
    assert not published.is_valid(broken)


def typescript(boards):
    lines = ["import type { Custom, Dashboard, Options } from './types';"]
    for board in boards:
        lines.append(f"({json.dumps(board, indent=1)}) satisfies Dashboard;")
        for panel in panels(board):
            lines.append(f"({json.dumps(panel['options'])}) satisfies Options['{panel['type']}'];")
            if custom := panel["fieldConfig"]["defaults"].get("custom"):
                lines.append(f"({json.dumps(custom)}) satisfies Custom['{panel['type']}'];")
    return "\n".join(lines)


def test_they_fit_the_types_of_grafanas_own_package(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("grafana-types"), tmp_path / "types")
    install = [find_program("npm"), "install", "--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
    if (installed := subprocess.run(install, cwd=folder, capture_output=True, text=True)).returncode:
        unavailable(f"@grafana/schema could not be installed: {installed.stderr[-500:]}")
    broken = copy.deepcopy(BOARDS["tailwatch-idle"])
    broken["panels"][0]["options"]["tooltip"] = {"mode": "all", "sort": "desc"}
    broken["panels"][0]["fieldConfig"]["defaults"]["units"] = "s"
    (folder / "boards.ts").write_text(typescript(BOARDS.values()))
    (folder / "broken.ts").write_text(typescript([broken]))
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "esnext", "--moduleResolution", "bundler"]
    command = [folder / "node_modules/.bin/tsc", *flags, "--lib", "es2022", "boards.ts", "broken.ts"]
    output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    assert re.findall(r"^(\S+)\(\d+,\d+\): error", output, re.MULTILINE) == ["broken.ts"] * 2, output


@each_board
def test_panels_are_described_and_do_not_overlap(board):
    cells = [
        cell
        for grid in (panel["gridPos"] for panel in board["panels"])
        for cell in itertools.product(range(grid["x"], grid["x"] + grid["w"]), range(grid["y"], grid["y"] + grid["h"]))
    ]
    assert len(cells) == len(set(cells)) == 24 * (max(y for _, y in cells) + 1)
    assert all(panel["description"].endswith(".") for panel in panels(board))
    assert len({panel["title"] for panel in panels(board)}) == len(panels(board))


@each_board
def test_every_variable_is_used_and_every_link_leads_somewhere(board):
    text = json.dumps([board["panels"], board["annotations"]])
    assert set(re.findall(r"\$\{?([a-z]\w*)", text)) == {variable["name"] for variable in board["templating"]["list"]}
    assert board["links"][0]["tags"] == board["tags"] == ["tailwatch"]
    for panel in panels(board):
        columns = {column["text"] for column in panel["targets"][0].get("columns", [])}
        for uid, query in re.findall(r'"/d/([\w-]+)\?([^"]*)"', json.dumps(panel)):
            assert set(re.findall(r"var-(\w+)", query)) <= {one["name"] for one in BOARDS[uid]["templating"]["list"]}
            assert set(re.findall(r"__data\.fields\.(\w+)", query)) <= columns
