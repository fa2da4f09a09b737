"""Captures and fixtures of other projects."""

import json

import pytest

from tailwatch_pipelines.formats.counters import FORMATS
from tests.support.counters import read, rows
from tests.support.shared import SHARED, needs_shared

pytestmark = needs_shared

FILES = SHARED / "files"
PATTERNS = (
    "gnmic/*", "telegraf/*", "*/*.prom", "otlp/*", "sonic/*", "ethtool/*", "infiniband/*", "derived/gnmic*",
    "derived/telegraf*",
)  # fmt: skip
NAMES = sorted({str(path.relative_to(FILES)) for pattern in PATTERNS for path in FILES.glob(pattern)})


@pytest.mark.parametrize("name", NAMES)
def test_a_file_gives_the_expected_rows_or_says_why_it_has_none(name):
    decoded = read((FILES / name).read_bytes(), device="unit1")
    assert decoded.format in {format.name for format in FORMATS}
    assert not decoded.rejects
    assert decoded.accepted or decoded.skipped
    assert not [warning for warning in decoded.warnings if "share a time" in warning]
    for item in json.loads((FILES / "expected.json").read_text()):
        if item["file"] == name:
            found = rows(decoded, item["record"])
            assert len(found) == item.get("rows", len(found))
            for wanted in item["has"]:
                assert any(all(row.get(key) == value for key, value in wanted.items()) for row in found), wanted
