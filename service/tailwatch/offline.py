"""The service's own store and analyses, on files or an archive and for the length of one command."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from pathlib import Path

from tailwatch.archive.bucket import Bucket, is_archive, open_bucket
from tailwatch.archive.catalog import adopt, newest_catalog
from tailwatch.archive.commits import CommitLog
from tailwatch.archive.follower import Follower
from tailwatch.config import Settings
from tailwatch.errors import ArchiveError
from tailwatch.ingest.batching import Receipt
from tailwatch.ingest.loading import load_files
from tailwatch.service import Service
from tailwatch.store.store import Store
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.history import Span

HOUR = timedelta(hours=1)


@contextmanager
def scratch_service(settings: Settings) -> Iterator[Service]:
    """An empty service whose store is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="tailwatch-") as folder:
        store = settings.store.model_copy(update={"min_free_mb": 0})
        with Service(settings.model_copy(update={"data": Path(folder), "store": store}), temporary=True) as service:
            yield service


@contextmanager
def loaded(
    paths: Sequence[str | Path], settings: Settings, job: str | None = None, device: str | None = None
) -> Iterator[Service]:
    """A scratch service holding the files' rows, not yet analysed. Bad rows are reported on standard error."""
    with scratch_service(settings) as service:
        warn_of(load_files(service.ingestor, paths, job=job, device=device))
        yield service


def warn_of(receipt: Receipt) -> None:
    unlisted = receipt.rejected - len(receipt.errors)
    for message in [*receipt.warnings, *receipt.errors, *([f"and {unlisted:,} more bad rows"] if unlisted > 0 else [])]:
        print(f"warning: {message if message.isprintable() else ascii(message)}", file=sys.stderr)


@contextmanager
def archived(settings: Settings, span: Span) -> Iterator[Service]:
    """A scratch service, not yet analysed. Sealed files are read in place, so `span` is widened to whole hours."""
    with scratch_service(settings) as service:
        _load_archive(service.store, open_bucket(settings.archive), span)
        yield service


def _load_archive(store: Store, bucket: Bucket, span: Span) -> None:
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
