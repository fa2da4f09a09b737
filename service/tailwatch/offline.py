"""The service's own store and analyses, on files or an archive and for the length of one command."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tailwatch.config import Settings
from tailwatch.ingest.batching import Receipt
from tailwatch.ingest.loading import load_files
from tailwatch.service import Service
from tailwatch_pipelines.history import Span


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
    from tailwatch.archive.bucket import open_bucket
    from tailwatch.archive.catalog import load_history

    with scratch_service(settings) as service:
        load_history(service.store, open_bucket(settings.archive), span)
        yield service
