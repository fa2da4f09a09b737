"""Files that grow, rotate and vanish, a round at a time."""

import gzip
import json
import os
import shutil
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailwatch.transports.shipping import tail
from tailwatch.transports.shipping.bookmarks import StateFile
from tailwatch.transports.shipping.destinations import OutageError, RefusedError
from tailwatch.transports.shipping.shipper import Shipper
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import Context
from tailwatch_pipelines.records import concat_records
from tests.transports.telemetry import START, at, inspector_line, inspector_parts


class Inbox:
    def __init__(self):
        self.pieces, self.error = [], None

    def send(self, data, path, line_offset):
        if self.error:
            raise self.error
        self.pieces.append((data, path, line_offset))
        return []

    def close(self):
        pass

    def seqs(self):
        lines = [line for data, _, _ in self.pieces for line in data.splitlines() if line]
        return sorted(json.loads(line)["coll_perf"]["coll_sn"] for line in lines)


class Host:
    """A log that a job writes to, and a shipper that can be restarted."""

    def __init__(self, folder, paths=None):
        self.folder = folder / "job-7"
        self.folder.mkdir()
        self.log, self.inbox, self.warnings, self.written = self.folder / "rank0.log", Inbox(), [], 0
        self._arguments = [str(path) for path in paths or [self.log]], self.inbox, StateFile(self.folder / "state.json")
        self.shipper = Shipper(*self._arguments, self.warnings.append)

    def write(self, count=3, path=None):
        self.append(b"".join(inspector_line(seq) for seq in range(self.written, self.written + count)), path)
        self.written += count

    def append(self, data, path=None):
        with (path or self.log).open("ab") as file:
            file.write(data)

    def rotate(self, copying=False):
        older = [path for path in self.folder.glob("rank0.log.*") if path.suffix[1:].isdecimal()]
        for number in range(len(older), 0, -1):
            (self.folder / f"rank0.log.{number}").rename(self.folder / f"rank0.log.{number + 1}")
        (shutil.copy if copying else os.rename)(self.log, self.folder / "rank0.log.1")
        self.log.write_bytes(b"")

    def restart(self):
        self.shipper.close()
        self.shipper = Shipper(*self._arguments, self.warnings.append)

    def ship(self, last_chance=False):
        while self.shipper.round(last_chance):
            pass

    def has_each_line_once(self):
        self.ship()
        return self.inbox.seqs() == list(range(self.written))


@pytest.fixture
def host(tmp_path):
    made = Host(tmp_path)
    yield made
    made.shipper.close()


def age(path, seconds=60):
    os.utime(path, (path.stat().st_atime, path.stat().st_mtime - seconds))


def test_a_line_waits_for_its_end(host):
    line = inspector_line(0)
    host.append(line[:50])
    host.ship()
    assert host.inbox.pieces == []
    host.append(line[50:] + inspector_line(1)[:-1])
    host.ship()
    host.append(b"\n")
    host.written = 2
    assert host.has_each_line_once()


@pytest.mark.parametrize("copying", [False, True], ids=["rename", "copy-truncate"])
@pytest.mark.parametrize("stopped", [False, True], ids=["running", "stopped"])
def test_rotation_loses_and_repeats_nothing(host, copying, stopped):
    host.write()
    host.ship()
    for count in (2, 9):
        host.write(count)
        host.rotate(copying)
    # Longer than before, so its size does not show that it is a new file.
    host.write(20)
    if stopped:
        host.restart()
    assert host.has_each_line_once()
    assert host.warnings == []


def test_a_writer_may_go_on_with_a_file_that_was_moved_away_or_deleted(host, tmp_path):
    host.write()
    host.ship()
    host.log.rename(tmp_path / "elsewhere")
    host.ship()
    host.write(path=tmp_path / "elsewhere")
    (tmp_path / "elsewhere").unlink()
    assert host.has_each_line_once()


def test_a_rotated_file_that_was_compressed_goes_on_where_it_was(host, monkeypatch):
    monkeypatch.setattr(tail, "SETTLED_SECONDS", -1)
    host.write()
    host.ship()
    host.write()
    (host.folder / "rank0.log.1.gz").write_bytes(gzip.compress(host.log.read_bytes()))
    host.log.unlink()
    host.restart()
    assert host.has_each_line_once()


def test_a_writer_that_does_not_append_leaves_a_hole_after_truncation(host):
    host.write()
    host.ship()
    host.log.write_bytes(b"\0" * host.log.stat().st_size)
    host.write()
    assert host.has_each_line_once()


def test_files_rotated_before_the_first_start_are_left_alone(host):
    host.append(inspector_line(99), host.folder / "rank0.log.1")
    age(host.folder / "rank0.log.1")
    host.write()
    host.ship()
    assert host.has_each_line_once()


def test_an_outage_outlasts_the_file(host):
    host.write()
    host.inbox.error = OutageError("down")
    with pytest.raises(OutageError):
        host.ship()
    host.write()
    age(host.log, 7200)
    host.log.unlink()
    host.inbox.error = None
    assert host.has_each_line_once()


def test_new_files_are_found_and_a_hosts_ranks_go_together(tmp_path):
    host = Host(tmp_path, [tmp_path / "job-*"])
    host.ship()
    for rank in range(8):
        host.write(path=host.folder / f"rank{rank}.log")
    assert host.has_each_line_once()
    assert [path.parent.name for _, path, _ in host.inbox.pieces] == ["job-7"]
    host.shipper.close()


def test_a_refused_file_is_named_and_kept_for_later(host):
    host.write()
    host.inbox.error = RefusedError("too large")
    host.ship()
    assert host.warnings == [f"{host.log} is not sent: too large"]
    host.inbox.error = None
    host.restart()
    assert host.has_each_line_once()


def test_a_backlog_goes_in_bounded_pieces_and_an_endless_line_is_skipped(host, monkeypatch):
    monkeypatch.setattr(tail, "PIECE_BYTES", 1000)
    monkeypatch.setattr(tail, "MAX_PIECE_BYTES", 4000)
    host.write(400)
    host.append(b"x" * 4000)
    host.write()
    assert host.has_each_line_once()
    assert max(len(data) for data, _, _ in host.inbox.pieces) <= 1000
    assert "line 401 is over" in host.warnings[0]


def test_another_file_is_not_taken_for_the_state(tmp_path):
    (tmp_path / "notes.json").write_text('{"mine": true}')
    with pytest.raises(InputError, match="is not a state file"):
        StateFile(tmp_path / "notes.json").load()


@given(st.lists(st.sampled_from(["write", "write", "ship", "rename", "copy", "restart", "outage"]), max_size=25))
def test_any_history_delivers_every_line(tmp_path_factory, steps):
    host = Host(tmp_path_factory.mktemp("history"))
    host.write()
    host.ship()
    for step in steps:
        if step == "outage":
            host.write()
            host.inbox.error = OutageError("down")
            with pytest.raises(OutageError):
                host.ship()
            host.inbox.error = None
        elif step in ("rename", "copy"):
            host.rotate(copying=step == "copy")
        else:
            getattr(host, step)()
    assert host.has_each_line_once()
    host.shipper.close()


def _stamp(seconds):
    return datetime.strftime(at(seconds), "%Y-%m-%d %H:%M:%S")


def _titan(seconds, step, rank):
    return f"[rank{rank}]:[titan] {_stamp(seconds)},00{rank} - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss:  8.1"


def _marker_dump(dump):
    parts = inspector_parts(dump, rank=dump % 2)
    yield json.dumps({"header": parts["header"], "metadata": parts["metadata"], "dump_stats": {}})
    yield from (json.dumps({"coll_perf": inspector_parts(3 * dump + n)["coll_perf"]}) for n in range(3))


SECRET = "WANDB_API_KEY=hunter2"
LOGS = {
    "inspector with markers": [line for dump in range(3) for line in _marker_dump(dump)],
    "torchtitan": [
        SECRET,
        *(_titan(10 * step, step, rank) for step in (1, 2, 3) for rank in (0, 1)),
        f"[titan] {_stamp(90)},000 - root - INFO - Training starts at step 5",
        *(_titan(100 + 7 * step, step, 0) for step in (5, 6, 7)),
    ],
    "megatron": [
        line
        for step in (1, 2, 3)
        for line in (
            f"node01: [{_stamp(5 * step)},100] [INFO] step={step} {SECRET}",
            f"node02:  iteration {step}/ 100 | consumed samples: 64 | elapsed time per iteration (ms): 4900.5 |",
        )
    ],
    "csv": ["time,device,port,tx_bytes", *(f"{at(n).isoformat()},leaf1,swp1,{1000 + n}" for n in range(4))],
    "line protocol": [f"ports,device=leaf1,port=swp1 tx_bytes={n}i {int(at(n).timestamp())}" for n in range(4)],
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_sent_as_it_is_written_reads_like_the_whole_file(host, name):
    whole = "".join(f"{line}\n" for line in LOGS[name]).encode()
    for start in range(0, len(whole), 37):
        host.append(whole[start : start + 37])
        host.ship()
        host.restart()
    parts = [registry.decode(data, Context(START, line_offset=offset)) for data, _, offset in host.inbox.pieces]
    expected = registry.decode(whole, Context(START)).records
    shipped = concat_records(part.records for part in parts)
    assert len(parts) > 2
    assert expected
    assert {record: rows.rows() for record, rows in shipped.items()} == {
        record: rows.rows() for record, rows in expected.items()
    }
    assert not any(part.rejects for part in parts)
    assert not any(b"hunter2" in data for data, _, _ in host.inbox.pieces)


def test_a_document_goes_whole_once_it_is_finished(host):
    host.append(b'[\n  {"time": 1793577600, "kind": "nccl", "scope": "*"}\n')
    host.ship()
    host.append(b"]\n")
    age(host.log)
    host.ship()
    host.ship()
    assert [data for data, _, _ in host.inbox.pieces] == [host.log.read_bytes()]


def test_a_jobs_other_files_stay_on_the_host(tmp_path):
    host = Host(tmp_path, [tmp_path])
    others = {
        "model.pt": b"PK\x03\x04\0\0" + inspector_line(1),
        "weights.gz": gzip.compress(b"\x80\0\0" * 100),
        "config.json": json.dumps({"token": "hunter2"}, indent=2).encode(),
        "setup.log": f"{SECRET}\n".encode(),
    }
    for name, content in others.items():
        host.append(content, host.folder / name)
    host.ship(last_chance=True)
    assert host.inbox.pieces == []
    assert {path.name for path in host.shipper.passed_over()} == set(others)
    host.shipper.close()


@pytest.mark.parametrize("last_chance", [False, True])
def test_a_writer_that_is_always_ahead_is_not_chased(host, last_chance):
    rows = b"ports,device=leaf1,port=swp1 tx_bytes=1i 1793577600\n" * 100
    send = host.inbox.send

    def send_while_more_is_written(*piece):
        host.append(rows[host.log.stat().st_size :][:70])
        return send(*piece)

    host.inbox.send = send_while_more_is_written
    host.append(rows[:70])
    host.ship(last_chance)
    assert 1 <= len(host.inbox.pieces) <= 2


def test_a_finished_tables_last_row_needs_no_line_end(host):
    host.append("\n".join(LOGS["csv"]).encode())
    host.ship(last_chance=True)
    assert sum(registry.decode(data, Context(START)).accepted for data, _, _ in host.inbox.pieces) == 4
