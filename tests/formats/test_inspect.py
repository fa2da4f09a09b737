import gzip
import json

import pytest
from typer.testing import CliRunner

from tailwatch.cli.main import app
from tailwatch.ingest.files import decode_files, find_files
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context
from tests.formats.reading import NOW, SAMPLES, all_rows, cells, decode, sample


def inspect(*arguments, stdin=None):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], input=stdin)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "day [1]").mkdir()
    (tmp_path / "day [1]" / "ports.csv.gz").write_bytes(gzip.compress(sample("csv")))
    (tmp_path / "steps.log").write_bytes(sample("megatron"))
    (tmp_path / "README.md").write_text("# Notes\nEach row has a time, a job, an op and its duration_us.\n")
    (tmp_path / "truth.json").write_text('{"cause": "none", "start": 1, "culprits": [{"device": "a", "port": "b"}]}')
    (tmp_path / "empty.log").touch()
    (tmp_path / ".hidden.csv").write_bytes(sample("csv"))
    return tmp_path


def test_it_shows_what_was_understood_skipped_and_set_aside(tmp_path):
    (tmp_path / "a.csv").write_bytes(sample("nvidia-smi") + b"soon, 2, 1, 1 %, 1 W, 1 MHz, 1, 0x0\n")
    result = inspect(tmp_path / "a.csv", "--device", "[red]gpu01")
    assert result.exit_code == 0
    for text in ("nvidia-smi, 3 rows, 1 set aside", "gpus: 2 rows", "util (% / 100)", "such as [N/A]", "[red]gpu01"):
        assert text in result.stdout
    assert "a.csv, line 4: time 'soon' is not a time" in result.stderr


@pytest.mark.parametrize("name", ["csv", "json", "nccl-tests-json", "pytorch-profiler", "ibnetdiscover", "sacct"])
def test_its_json_reads_back_as_the_same_rows(name):
    result = inspect("-", "--json", stdin=sample(name))
    assert all("record" in json.loads(line) for line in result.stdout.splitlines())
    assert all_rows(decode(result.stdout)) == all_rows(decode(sample(name)))


def test_a_folder_s_other_files_are_passed_over(folder):
    result = inspect(folder, "--json")
    assert result.exit_code == 0
    assert sorted(json.loads(line)["record"] for line in result.stdout.splitlines()) == ["ports"] * 3 + ["timings"] * 2
    assert result.stderr.count("passed over") == 3


def test_a_readme_that_quotes_a_table_is_not_data(folder):
    (folder / "README.md").write_bytes(b"An example:\n\n" + sample("csv"))
    assert sum(decoded.accepted for decoded in decode_files([folder], Context(NOW))) == 5


def test_a_named_file_must_be_readable_but_the_others_are_still_shown(folder):
    result = inspect(folder / "README.md", folder / "steps.log")
    assert isinstance(result.exception, InputError)
    assert "README.md" in str(result.exception)
    assert "timings: 2 rows" in result.stdout


def test_telemetry_with_a_fault_is_never_passed_over(folder):
    (folder / "gpus.csv").write_text("time,host,gpu,util\n01/02/2026,a,0,1\n")
    with pytest.raises(InputError, match=r"gpus\.csv, line 2.*ambiguous"):
        list(decode_files([folder], Context(NOW)))


def test_globs_and_repeats_give_each_file_once(folder):
    found = find_files([f"{folder}/**/*.gz", folder / "day [1]", folder / "steps.log", f"{folder}/*s.log"])
    assert [(file.path.name, file.in_folder) for file in found] == [("ports.csv.gz", True), ("steps.log", False)]


def test_paths_that_give_nothing_are_an_error(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        find_files([tmp_path / "*.csv"])
    (tmp_path / "README").write_text("hello")
    with pytest.raises(InputError, match="no telemetry found"):
        list(decode_files([tmp_path], Context(NOW)))


def test_the_job_is_the_same_from_inside_the_folder(monkeypatch):
    monkeypatch.chdir(SAMPLES)
    assert cells(next(decode_files(["megatron.log"], Context(NOW))), "timings", "job") == ["samples"] * 2


def test_it_lists_the_formats():
    assert "nccl-inspector" in inspect("--formats").stdout
