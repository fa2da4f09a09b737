"""Ways to fill an archive and to look into it."""

from tailwatch.archive.bucket import open_bucket, prepare
from tailwatch.archive.commits import CommitLog
from tailwatch.options import ArchiveOptions
from tailwatch.store.batch import Batch
from tailwatch_pipelines.records import RECORDS
from tests.support.rows import ordered


def bucket_of(archive):
    prepare(bucket := open_bucket(ArchiveOptions(**archive)))
    return bucket


def commit(archive, *batches, **records):
    CommitLog(bucket_of(archive)).append([*batches, Batch(records)], {}, {})


def follow(service):
    service.archive.follow()
    assert not service.problems()


def seconds_stored(service):
    """Of `tests.support.rows.ports`."""
    return sorted(service.store.read("ports")["tx_bytes"] // 1000)


def all_rows(service):
    return {name: ordered(service.store.read(name)).rows() for name in RECORDS}
