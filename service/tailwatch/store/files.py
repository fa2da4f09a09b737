"""Where sealed files lie: in the store's own folder, or in an archive that other machines share."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

import polars as pl

from tailwatch.errors import ArchiveError
from tailwatch.store.database import Schema

# Marks a place as an archive.
FORMAT_FILE = "tailwatch-archive.json"


class FileStore(Protocol):
    """Files that never change, by relative name. Every method blocks."""

    def write(self, name: str, fill: Callable[[BinaryIO], object]) -> int:
        """The file is durable when this returns its size."""

    def scanning(self, names: Sequence[str], schema: Schema) -> AbstractContextManager[pl.LazyFrame]:
        """The rows of Parquet files, to be collected within the block."""

    def whole(self, name: str) -> bytes:
        """All of a file that should be there. If these bytes cannot be decoded, that is the file's own fault."""

    def names(self, folder: str) -> list[str]:
        """Every file under `folder`, in order."""

    def delete(self, names: Sequence[str]) -> None:
        """A file that is already gone is no error."""


class LocalFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, name: str, fill: Callable[[BinaryIO], object]) -> int:
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as target:
            fill(target)
            target.flush()
            os.fsync(target.fileno())
        for parent in Path(name).parents:
            sync_folder(self.folder / parent)
        return path.stat().st_size

    @contextmanager
    def scanning(self, names: Sequence[str], schema: Schema) -> Iterator[pl.LazyFrame]:
        yield scan_parquet([str(self.folder / name) for name in names], schema)

    def whole(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def names(self, folder: str) -> list[str]:
        files = filter(Path.is_file, (self.folder / folder).rglob("*"))
        return sorted(path.relative_to(self.folder).as_posix() for path in files)

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)


def whole_in_archive(url: str, read: Callable[[str], bytes | None], name: str) -> bytes:
    """Empty if the file is missing from an archive that is itself there."""
    data = read(name)
    # A lost mount looks like an empty folder, and a proxy may answer every request with a page of its own.
    if b'"format"' not in (read(FORMAT_FILE) or b""):
        raise ArchiveError(f"the archive at {url} cannot be used: it does not give {FORMAT_FILE}")
    return data or b""


def scan_parquet(
    places: list[str] | bytes, schema: Schema, storage: Mapping[str, object] | None = None
) -> pl.LazyFrame:
    return pl.scan_parquet(
        places,
        schema=dict(schema),
        missing_columns="insert",
        extra_columns="ignore",
        glob=False,
        storage_options=dict(storage) if storage else None,
        credential_provider=None,
    )


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
