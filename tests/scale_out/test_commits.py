"""The commit log orders and fences its writers, in a folder and on a real S3 server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tailwatch.archive import commits
from tailwatch.archive.bucket import FORMAT_FILE, FolderBucket, own_group, prepare
from tailwatch.archive.commits import CommitLog, FencedError
from tailwatch.errors import ArchiveError
from tailwatch.offsets import Position
from tailwatch.store.batch import Batch
from tailwatch_pipelines.errors import InputError
from tests.scale_out.archives import bucket_of
from tests.support.rows import ports


def advance(log, start, stop, partition="t/0"):
    before = {partition: Position(start)} if start else {}
    log.append([Batch({"ports": ports(range(start, stop))})], before, {partition: Position(stop)})


def test_of_several_rivals_exactly_one_creates_a_file(archive):
    bucket = bucket_of(archive)
    with ThreadPoolExecutor(3) as pool:
        # SeaweedFS lets rivals in one a second.
        for name in (f"race/{number}" for number in range(3)):
            won = list(pool.map(bucket.create, [name] * 3, [b"%d" % rival for rival in range(3)]))
            assert won.count(True) == 1
            assert bucket.read(name) == b"%d" % won.index(True)


def test_workers_that_commit_at_once_all_get_in(archive):
    def work(partition):
        log = CommitLog(bucket_of(archive))
        for offset in range(5):
            advance(log, offset, offset + 1, partition)

    partitions = [f"t/{number}" for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, partitions))
    assert CommitLog(bucket_of(archive)).newest() == (20, dict.fromkeys(partitions, Position(5)))


@pytest.mark.parametrize("trimmed", [False, True])
def test_a_worker_that_stalled_and_lost_its_partition_is_fenced(archive, trimmed):
    stalled, heir = CommitLog(bucket_of(archive)), CommitLog(bucket_of(archive))
    advance(stalled, 0, 2)
    advance(heir, 2, 3)
    advance(heir, 3, 9)
    if trimmed:
        heir.trim(3)
    with pytest.raises(FencedError):
        advance(stalled, 2, 5)
    assert heir.newest() == (3, {"t/0": Position(9)})


def test_a_worker_that_stalls_just_before_its_last_write_is_fenced(archive):
    bucket = bucket_of(archive)
    create = bucket.create

    def create_after_a_rival(name, data):
        advance(CommitLog(bucket_of(archive)), 0, 3)
        return create(name, data)

    bucket.create = create_after_a_rival
    with pytest.raises(FencedError):
        advance(CommitLog(bucket), 0, 5)
    assert CommitLog(bucket).newest() == (1, {"t/0": Position(3)})


@pytest.mark.parametrize("answer", [False, ArchiveError("timed out")])
def test_a_commit_whose_answer_was_lost_is_made_once(archive, answer):
    bucket = bucket_of(archive)
    log, create = CommitLog(bucket), bucket.create

    def create_unanswered(name, data):
        create(name, data)
        if answer:
            raise answer
        return answer

    bucket.create = create_unanswered
    if answer:
        with pytest.raises(ArchiveError):
            advance(log, 0, 5)
    advance(log, 0, 5)
    assert log.newest() == (1, {"t/0": Position(5)})


def test_trimming_keeps_later_files_and_the_offsets_and_drops_old_orphans(archive, monkeypatch):
    bucket = bucket_of(archive)
    log = CommitLog(bucket)
    bucket.create("incoming/orphan", b"x")
    for offset in range(3):
        advance(log, offset, offset + 1)
    log.trim(2)
    assert bucket.names("incoming") == sorted(["incoming/orphan", *log.read(3).parts[0].files])
    monkeypatch.setattr(commits, "ORPHANED_AFTER", -commits.ORPHANED_AFTER)
    log.trim(3)
    assert (bucket.names("incoming"), len(bucket.names("commits"))) == ([], 1)
    assert CommitLog(bucket).newest() == (3, {"t/0": Position(3)})


def test_a_server_that_ignores_conditions_is_refused(tmp_path):
    bucket = bucket_of({"url": str(tmp_path)})
    bucket.create = lambda name, data: True
    with pytest.raises(InputError, match="ignores conditional writes"):
        prepare(bucket)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / FORMAT_FILE).write_text('{"format": 2}')
    with pytest.raises(InputError, match="upgrade Tailwatch"):
        bucket_of({"url": str(tmp_path)})


def test_each_archive_has_its_own_group_by_whatever_path_it_is_reached(tmp_path):
    (tmp_path / "mount").symlink_to(tmp_path / "a")
    buckets = [FolderBucket(tmp_path / name) for name in ("a", "mount", "b")]
    for bucket in buckets:
        prepare(bucket)
    first, again, other = map(own_group, buckets)
    assert first == again != other


def test_a_folder_of_other_files_does_not_become_an_archive(tmp_path):
    (tmp_path / "ports.csv").touch()
    with pytest.raises(InputError, match="holds other files"):
        prepare(FolderBucket(tmp_path))
