"""The service's own store and analyses, on files and for the length of one command."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tailwatch.config import Settings
from tailwatch.ingest.batching import Receipt
from tailwatch.ingest.loading import load_files
from tailwatch.service import Service


@contextmanager
def scratch_service(settings: Settings) -> Iterator[Service]:
    """An empty service whose store is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="tailwatch-") as folder:
        store = settings.store.model_copy(update={"min_free_mb": 0})
        with Service(settings.model_copy(update={"data": Path(folder), "store": store})) as service:
            yield service


@contextmanager
def loaded(
    paths: Sequence[str | Path], settings: Settings, job: str | None = None, device: str | None = None
) -> Iterator[Service]:
    """A scratch service holding the files' rows, not yet analysed. Bad rows are reported on standard error."""
    with scratch_service(settings) as service:
        warn_of(load_files(service, paths, job=job, device=device))
        yield service


def warn_of(receipt: Receipt) -> None:
    unlisted = receipt.rejected - len(receipt.errors)
    for message in [*receipt.warnings, *receipt.errors, *([f"and {unlisted:,} more bad rows"] if unlisted > 0 else [])]:
        print(f"warning: {message if message.isprintable() else ascii(message)}", file=sys.stderr)
