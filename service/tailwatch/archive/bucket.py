"""What the archive needs from a place that keeps files, and a shared folder as one such place."""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO, Protocol

import polars as pl

from tailwatch.errors import ArchiveError
from tailwatch.extras import require_scale_extra
from tailwatch.options import ArchiveOptions
from tailwatch.store.database import Schema
from tailwatch.store.files import FORMAT_FILE, FileStore, LocalFiles, sync_folder, whole_in_archive
from tailwatch_pipelines.errors import InputError

FORMAT_VERSION = 1
# Drafts lie among the workers' files, so that what a crash leaves is swept away with those.
INCOMING = "incoming"


class Bucket(FileStore, Protocol):
    """Every method raises ArchiveError during an outage."""

    url: str

    def create(self, name: str, data: bytes) -> bool:
        """Write the file, whole or not at all, unless it exists. Of any number of rivals, one gets True."""

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""

    def modified(self, folder: str, after: str = "") -> dict[str, datetime]:
        """The files directly in `folder` whose names sort after `after`, in order, timed by the bucket's clock."""


def open_bucket(options: ArchiveOptions) -> Bucket:
    """Nothing is read or written yet."""
    if not options.url:
        raise InputError("name the archive with --archive, or as archive.url in the settings")
    if not options.is_s3:
        return FolderBucket(Path(options.url).expanduser().absolute())
    require_scale_extra("obstore", "an S3 archive")
    from tailwatch.archive.s3 import S3Bucket

    return S3Bucket(options)


def is_archive(bucket: Bucket) -> bool:
    """Raises InputError for one that this release cannot read."""
    if (marker := bucket.read(FORMAT_FILE)) is None:
        return False
    try:
        is_newer = json.loads(marker)["format"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{bucket.url}/{FORMAT_FILE} is damaged") from None
    if is_newer:
        raise InputError(f"{bucket.url} was written by a later release; upgrade Tailwatch")
    return True


def prepare(bucket: Bucket) -> None:
    """Make the place an archive if it is none, and prove that it can fence a writer."""
    marker = json.dumps({"format": FORMAT_VERSION, "id": uuid.uuid4().hex[:12]}).encode()
    # Looked at first, since a rival may be making it an archive now.
    foreign = isinstance(bucket, FolderBucket) and bucket.holds_files()
    if not is_archive(bucket):
        if foreign:
            raise InputError(f"{bucket.url} holds other files, and is no archive; name an empty or new folder")
        bucket.create(FORMAT_FILE, marker)
    if bucket.create(FORMAT_FILE, marker):
        raise InputError(f"{bucket.url} ignores conditional writes (If-None-Match), without which rows could be lost")


def own_group(bucket: Bucket) -> str:
    """A prepared archive's consumer group, which is the same by whatever path the archive is reached."""
    if (marker := bucket.read(FORMAT_FILE)) is None:
        raise ArchiveError(f"the archive at {bucket.url} has disappeared")
    return f"tailwatch-{json.loads(marker)['id']}"


class FolderBucket:
    def __init__(self, folder: Path) -> None:
        self.url = str(folder)
        self._folder = folder
        self._files = LocalFiles(folder)
        self._was_there = False

    def holds_files(self) -> bool:
        with self._reaching():
            return any(path.is_file() and path.name[0] != "." for path in self._folder.glob("*"))

    def write(self, name: str, fill: Callable[[BinaryIO], object]) -> int:
        with self._reaching():
            return self._files.write(name, fill)

    def create(self, name: str, data: bytes) -> bool:
        draft, path = f"{INCOMING}/{uuid.uuid4().hex}.draft", self._folder / name
        self.write(draft, lambda target: target.write(data))
        with self._reaching():
            path.parent.mkdir(exist_ok=True)
            try:
                # Unlike a rename, a link never replaces, also on NFS.
                path.hardlink_to(self._folder / draft)
            except FileExistsError:
                return False
            finally:
                self._files.delete([draft])
            for folder in {path.parent, self._folder}:
                sync_folder(folder)
        return True

    def read(self, name: str) -> bytes | None:
        with self._reaching():
            try:
                return (self._folder / name).read_bytes()
            except FileNotFoundError:
                return None

    def modified(self, folder: str, after: str = "") -> dict[str, datetime]:
        found = {}
        with self._reaching():
            entries = os.listdir(self._folder / folder) if (self._folder / folder).is_dir() else []  # noqa: PTH208
            for name in sorted(name for entry in entries if (name := f"{folder}/{entry}") > after):
                try:
                    found[name] = datetime.fromtimestamp((self._folder / name).stat().st_mtime, UTC)
                except FileNotFoundError:
                    continue
        return found

    @contextmanager
    def scanning(self, names: Sequence[str], schema: Schema) -> Iterator[pl.LazyFrame]:
        with self._reaching(), self._files.scanning(names, schema) as rows:
            yield rows

    def whole(self, name: str) -> bytes:
        return whole_in_archive(self.url, self.read, name)

    def names(self, folder: str) -> list[str]:
        with self._reaching():
            return self._files.names(folder)

    def delete(self, names: Sequence[str]) -> None:
        with self._reaching():
            self._files.delete(names)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            # A lost mount looks like an empty folder, which must not become a second archive.
            is_there = (self._folder / FORMAT_FILE).exists()
            if self._was_there and not is_there:
                raise ArchiveError(f"the archive at {self.url} has disappeared; check that it is mounted")
            self._was_there = is_there
            yield
        except OSError as error:
            raise ArchiveError(f"the archive at {self.url} cannot be used: {error.strerror or error}") from error
