"""A service follows an archive, compacts it and applies retention, and can be replaced."""

import json

import pytest
from typer.testing import CliRunner

from tailwatch.archive.owner import OwnershipError
from tailwatch.cli.main import app
from tailwatch.errors import ArchiveError
from tailwatch.store.batch import Batch
from tailwatch.store.files import FORMAT_FILE
from tailwatch.store.rejects import to_store
from tailwatch.store.sealing import seal_everything
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Reject
from tests.scale_out.archives import all_rows, bucket_of, commit, follow, seconds_stored
from tests.support.rows import at, collectives, frame, ports
from tests.support.s3 import archive_environment
from tests.support.service import SetClock, client_of, open_service, store_records

LINK = frame("links", [{"a_device": "leaf1", "a_port": "swp1", "b_device": "node0", "b_port": "eth0"}])
CHANGE = frame("changes", [{"time": at(5), "kind": "firmware", "scope": "all"}])
REJECT = to_store(Reject("topic t", 1, "no time", b"\xff bad"), Context(at(0)), None)
LATER = 3 * 3600


@pytest.fixture
def clock():
    return SetClock()


@pytest.fixture
def owner(tmp_path, archive, clock):
    with open_service(tmp_path / "data", clock, archive=archive) as service:
        yield service


def compact(service):
    service.monitor.catch_up()
    service.clock.advance(minutes=3)
    service.housekeeping.run()
    assert not service.problems()


def mtu(second, value):
    rows = frame("settings", [{"time": at(second), "device": "leaf1", "key": "mtu", "value": value}])
    return Batch({"settings": rows}, observed=True)


def test_all_that_workers_decode_arrives_and_what_is_sent_twice_counts_once(owner, archive):
    for _ in range(2):
        commit(archive, Batch(rejects=[REJECT], state={"kafka/lost/t": b"{}"}), links=LINK, changes=CHANGE)
        commit(archive, ports=ports(range(5)), collectives=collectives(range(3)))
    for second, value in enumerate(["9000", "9000", "1500", "9000"]):
        commit(archive, mtu(second, value))
    for second in (10, 11):
        commit(archive, Batch({"ports": ports([second])}, digest="one report"))
    follow(owner)
    counts = {name: count for name, count in owner.store.row_counts().items() if count}
    assert counts == {"ports": 6, "collectives": 6, "links": 1, "changes": 1, "settings": 3}
    assert owner.store.rejects.get(REJECT.id).raw == REJECT.raw
    assert owner.store.state.get("kafka/lost/t") == b"{}"


def test_small_files_become_one_an_hour_and_then_expire(owner, archive, clock):
    bucket = bucket_of(archive)
    for second in (*range(10), LATER):
        commit(archive, ports=ports([second]))
        follow(owner)
    compact(owner)
    assert (len(bucket.names("sealed")), len(bucket.names("incoming"))) == (1, 1)
    assert not (owner.store.folder / "sealed").exists()
    commit(archive, ports=ports([3, 10]))
    follow(owner)
    assert seconds_stored(owner) == [*range(11), LATER]
    with client_of(owner) as client:
        assert len(client.get("/api/v1/records/ports", params={"limit": 5}).json()["items"]) == 5
        assert client.post("/api/v1/sql", json={"sql": "SELECT count(*) FROM ports"}).json()["rows"] == [[12]]
    for pause in ({"hours": 7}, {"days": 15}, {"minutes": 6}):
        clock.advance(**pause)
        owner.housekeeping.run()
    assert seconds_stored(owner) == bucket.names("sealed") == bucket.names("incoming") == []
    assert len(bucket.names("catalog")) == 2


def test_a_restart_goes_on_where_it_stopped(tmp_path, archive):
    for second in range(2):
        commit(archive, ports=ports([second]))
        with open_service(tmp_path / "data", archive=archive) as service:
            follow(service)
            assert (seconds_stored(service), service.archive.figures()["commits"]) == ([*range(second + 1)], second + 1)
    with pytest.raises(InputError, match="keeps its samples in an archive"):
        open_service(tmp_path / "data")
    with (
        open_service(tmp_path / "data", archive={"url": str(tmp_path / "other")}) as service,
        pytest.raises(OwnershipError, match="but not in"),
    ):
        service.archive.attach()


def test_an_empty_store_can_take_over_and_the_old_owner_then_leaves_the_archive_alone(tmp_path, owner, archive, clock):
    commit(archive, Batch(rejects=[REJECT]), ports=ports(range(5)), links=LINK, changes=CHANGE)
    follow(owner)
    # Its rows lie in an hour that gets sealed, and in one that does not.
    commit(archive, Batch({"ports": ports([5, LATER])}, digest="a report"), collectives=collectives(range(3)))
    follow(owner)
    compact(owner)
    with open_service(tmp_path / "heir", clock, archive=archive) as heir:
        with pytest.raises(OwnershipError, match="--take-over"):
            heir.archive.attach()
        heir.archive.attach(take_over=True)
        follow(heir)
        assert all_rows(heir) == all_rows(owner)
        assert (seconds_stored(heir), heir.store.rejects.count()) == ([*range(6), LATER], 1)
        assert heir.store.journal.changed("incidents", heir.store.journal.goal(heir.store.watermark))["collectives"]
        for pause in ({"hours": 7}, {"days": 15}, {"minutes": 6}):
            clock.advance(**pause)
            owner.housekeeping.run()
        assert "belongs to another store" in owner.problems()["archive upkeep"]
        assert seconds_stored(heir) == [*range(6), LATER]


def test_a_backup_says_what_it_leaves_out_and_can_be_restored_after_the_archive_has_moved_on(tmp_path, archive, clock):
    with open_service(tmp_path / "data", clock, archive=archive) as service:
        commit(archive, ports=ports([0, 1]))
        follow(service)
        store_records(service, {"ports": ports([2, LATER])})
    command = ["backup", str(tmp_path / "copy"), "--data", str(tmp_path / "data")]
    assert CliRunner().invoke(app, command, env=archive_environment(archive), catch_exceptions=False).exit_code == 0
    assert "were not copied" in (tmp_path / "copy/README.txt").read_text()
    with open_service(tmp_path / "data", clock, archive=archive) as service:
        commit(archive, ports=ports([3]))
        follow(service)
        compact(service)
    with open_service(tmp_path / "copy", clock, archive=archive) as restored:
        restored.archive.attach(take_over=True)
        follow(restored)
        assert seconds_stored(restored) == [0, 1, 2, 3, LATER]


def test_a_single_machine_store_moves_in_with_its_offsets(tmp_path, archive):
    position = {"offset": 7, "topic_id": "id"}
    with open_service(tmp_path / "data") as service:
        store_records(service, {"ports": ports(range(5)), "links": LINK})
        seal_everything(service.store)
        service.store.append(
            [Batch({"ports": ports([5])}, state={"kafka/position/t/0": json.dumps(position).encode()})]
        )
        before = all_rows(service)
    with (
        open_service(tmp_path / "data", archive=archive) as service,
        pytest.raises(OwnershipError, match="tailwatch archive"),
    ):
        service.archive.attach()
    for _ in range(2):
        command = ["archive", "--data", str(tmp_path / "data")]
        assert "2 files" in CliRunner().invoke(app, command, env=archive_environment(archive)).output
    assert not (tmp_path / "data/sealed").exists()
    assert json.loads(bucket_of(archive).read("commits/000000000001.json"))["positions"] == {"t/0": position}
    for folder in ("data", "heir"):
        with open_service(tmp_path / folder, archive=archive) as service:
            service.archive.attach(take_over=folder == "heir")
            assert all_rows(service) == before


def test_a_damaged_file_is_set_aside_and_a_late_one_is_waited_for(tmp_path):
    archive = {"url": str(tmp_path / "archive")}
    for second in range(2):
        commit(archive, ports=ports([second]))
    damaged, late = (tmp_path / "archive/incoming").iterdir()
    damaged.write_bytes(damaged.read_bytes()[:100])
    late.rename(tmp_path / "late")
    with open_service(tmp_path / "data", archive=archive) as service:
        service.archive.follow()
        assert "not there" in service.problems()["archive"]
        (tmp_path / "late").rename(late)
        follow(service)
        assert len(seconds_stored(service)) == 1
        assert [reject.reason for reject in service.store.rejects.page(None, 9)[0]] == [
            f"a worker's file is damaged: incoming/{damaged.name}"
        ]


def test_a_row_that_the_store_fails_on_holds_up_no_other(tmp_path, monkeypatch):
    archive = {"url": str(tmp_path / "archive")}
    commit(archive, ports=ports(range(6)), links=LINK)
    with open_service(tmp_path / "data", archive=archive) as service:
        append = service.store.append

        def failing_on_one_row(batches):
            if any(3000 in batch.records["ports"]["tx_bytes"] for batch in batches if "ports" in batch.records):
                raise ValueError("out of range")
            append(batches)

        monkeypatch.setattr(service.store, "append", failing_on_one_row)
        follow(service)
        assert seconds_stored(service) == [0, 1, 2, 4, 5]
        assert (service.store.rejects.count(), service.store.read("links").height) == (1, 1)


def test_a_lost_mount_is_an_outage_and_not_an_empty_archive(tmp_path, clock):
    archive = {"url": str(tmp_path / "archive")}
    commit(archive, ports=ports([0, LATER]))
    with open_service(tmp_path / "data", clock, archive=archive) as service, client_of(service) as client:
        follow(service)
        compact(service)
        (tmp_path / "archive").rename(tmp_path / "away")
        service.archive.follow()
        service.housekeeping.run()
        assert client.get("/readyz").json()["failing"] == ["archive", "archive upkeep"]
        assert client.get("/api/v1/records/ports").status_code == 503
        (tmp_path / "away").rename(tmp_path / "archive")
        service.archive.follow()
        compact(service)
        assert len(client.get("/api/v1/records/ports").json()["items"]) == 2


def two_sealed_hours(owner, archive):
    commit(archive, ports=ports([*range(10), 3600, 3601, LATER]))
    follow(owner)
    compact(owner)
    names = bucket_of(archive).names("sealed")
    assert len(names) == 2
    return names


@pytest.mark.parametrize(
    "harm",
    [lambda data: data[: len(data) // 2], lambda data: data[:4] + bytes(one ^ 0x55 for one in data[4:40]) + data[40:]],
    ids=["cut", "flipped"],
)
def test_a_damaged_sealed_file_is_set_aside_and_is_no_outage(owner, archive, harm):
    bucket, (first, _) = bucket_of(archive), two_sealed_hours(owner, archive)
    harmed = harm(bucket.read(first))
    bucket.write(first, lambda target: target.write(harmed))
    assert seconds_stored(owner) == [3600, 3601, LATER]
    (loss,) = owner.store.damage.losses()
    assert loss.what.startswith(f"{first} cannot be read, so 10 rows of ports")


def test_a_sealed_file_that_is_missing_from_the_archive_is_set_aside_too(owner, archive):
    first, _ = two_sealed_hours(owner, archive)
    bucket_of(archive).delete([first])
    assert seconds_stored(owner) == [3600, 3601, LATER]
    assert [loss.what.partition(",")[0] for loss in owner.store.damage.losses()] == [f"{first} cannot be read"]


@pytest.mark.xdist_group("kafka")
def test_an_outage_of_s3_sets_no_file_aside(tmp_path, s3, clock):
    archive = s3.options(timeout_seconds=1)
    with open_service(tmp_path / "data", clock, archive=archive) as owner:
        two_sealed_hours(owner, archive)
        with s3.frozen(), pytest.raises(ArchiveError, match="does not answer"):
            seconds_stored(owner)
        assert (owner.store.damage.losses(), len(seconds_stored(owner))) == ([], 13)


def test_nothing_is_set_aside_while_the_archive_answers_with_something_else(owner, archive):
    bucket = bucket_of(archive)
    for name in two_sealed_hours(owner, archive):
        bucket.write(name, lambda target: target.write(b"<html>Down for maintenance</html>"))
    bucket.delete([FORMAT_FILE])
    with pytest.raises(ArchiveError):
        seconds_stored(owner)
    assert owner.store.damage.losses() == []
