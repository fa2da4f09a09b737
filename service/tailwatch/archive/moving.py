"""Moves a single-machine store's samples into an archive."""

import shutil
from functools import partial

import msgspec

from tailwatch.archive.bucket import Bucket, prepare
from tailwatch.archive.catalog import copy_file, newest_catalog
from tailwatch.archive.commits import CommitLog
from tailwatch.archive.keeper import NO_CATALOG, Keeper, OwnershipError
from tailwatch.config import Settings
from tailwatch.health import Health
from tailwatch.offsets import POSITION_PREFIX, Position
from tailwatch.store import segments
from tailwatch.store.database import FILE_NAME
from tailwatch.store.sealing import seal_everything
from tailwatch.store.store import ARCHIVE_CLAIM, Store
from tailwatch_pipelines.errors import InputError


def move_store(settings: Settings, bucket: Bucket) -> tuple[int, int]:
    """Returns the files and bytes that the archive then holds. After any failure, running it again finishes it."""
    if not (settings.data / FILE_NAME).is_file():
        raise InputError(f"{settings.data} holds no store")
    store = Store(settings.data, settings.store, shelf=bucket)
    try:
        prepare(bucket)
        if not store.state.get(ARCHIVE_CLAIM):
            if newest_catalog(bucket):
                raise OwnershipError(f"{bucket.url} belongs to another store; choose an empty folder or prefix")
            _copy_sealed(store, bucket)
            _hand_over_offsets(store, CommitLog(bucket))
            store.state.put(ARCHIVE_CLAIM, NO_CATALOG.encode())
        keeper = Keeper(store, bucket, Health())
        keeper.attach()
        seal_everything(store)
        keeper.publish()
        shutil.rmtree(settings.data / segments.FOLDER, ignore_errors=True)
        with store.database.reading() as session:
            ((files, size_bytes),) = session.run("SELECT count(*), coalesce(sum(bytes), 0) FROM segments")
        return files, size_bytes
    finally:
        store.close()


def _copy_sealed(store: Store, bucket: Bucket) -> None:
    with store.database.reading() as session:
        names = session.run("SELECT path FROM segments")
    for (name,) in names:
        if not (store.folder / name).is_file():
            raise InputError(f"{store.folder / name} is part of the store, but missing; restore it from a backup")
        bucket.write(name, partial(copy_file, store.folder / name))


def _hand_over_offsets(store: Store, commits: CommitLog) -> None:
    """The workers go on where the single process stopped, except in partitions that they have already begun."""
    _, begun = commits.newest()
    offsets = {key.removeprefix(POSITION_PREFIX): text for key, text in store.state.under(POSITION_PREFIX).items()}
    if after := {key: msgspec.json.decode(text, type=Position) for key, text in offsets.items() if key not in begun}:
        commits.append([], {}, after)
