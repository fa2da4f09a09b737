"""An archive's history in a scratch store, for analysing it again. Nothing is written to the archive."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from tailwatch.archive.bucket import ArchiveError, Bucket, is_archive, open_bucket
from tailwatch.archive.catalog import adopt, newest_catalog
from tailwatch.archive.commits import CommitLog
from tailwatch.archive.follower import Follower
from tailwatch.config import Settings
from tailwatch.offline import scratch_service
from tailwatch.service import Service
from tailwatch.store.store import Store
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.history import Span

HOUR = timedelta(hours=1)


@contextmanager
def archived(settings: Settings, span: Span) -> Iterator[Service]:
    """A scratch service, not yet analysed. Sealed files are read in place, so `span` is widened to whole hours."""
    with scratch_service(settings) as service:
        _load(service.store, open_bucket(settings.archive), span)
        yield service


def _load(store: Store, bucket: Bucket, span: Span) -> None:
    if not is_archive(bucket):
        raise InputError(f"{bucket.url} holds no archive")
    hours = Span(_hour_of(span.start), _hour_of(span.end - timedelta(microseconds=1)) + HOUR)
    if catalog := newest_catalog(bucket):
        adopt(store, bucket, catalog, hours)
    follower, (newest, _) = Follower(store, bucket, hours), CommitLog(bucket).newest()
    while follower.follow() and follower.followed < newest:
        continue
    latest = newest_catalog(bucket)
    if follower.followed < newest or (latest and latest.through > (catalog.through if catalog else 0)):
        raise ArchiveError(f"{bucket.url} was compacted while its newest files were being read; try again")


def _hour_of(time: datetime) -> datetime:
    return time.replace(minute=0, second=0, microsecond=0)
