"""Small values by key: Kafka offsets, the monitor's place, what receivers have been told. All are kept in memory."""

from collections.abc import Collection, Mapping

from tailwatch.store.database import Database, Session


class State:
    def __init__(self, database: Database) -> None:
        self._database = database
        with database.snapshot() as session:
            self._values: dict[str, bytes] = dict(session.run("SELECT key, value FROM state"))

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def under(self, prefix: str) -> dict[str, bytes]:
        return {key: value for key, value in self._values.copy().items() if key.startswith(prefix)}

    def put(self, key: str, value: bytes) -> None:
        with self._database.write_lock:
            changed = [key] if self._values.get(key) != value else []
            self._values[key] = value
            self._database.defer(self._save, changed)

    def delete(self, key: str) -> None:
        with self._database.write_lock:
            self._database.defer(self._save, [] if self._values.pop(key, None) is None else [key])

    def write(self, session: Session, values: Mapping[str, bytes], deleted: Collection[str] = ()) -> None:
        """Change values as part of a transaction. Nobody sees them before it is on disk."""

        def show() -> None:
            for key in deleted:
                self._values.pop(key, None)
            self._values.update(values)

        _write(session, values, deleted)
        session.after_commit.append(show)

    def _save(self, session: Session, keys: set[str]) -> None:
        values = {key: self._values[key] for key in keys if key in self._values}
        _write(session, values, keys - values.keys())


def _write(session: Session, values: Mapping[str, bytes], deleted: Collection[str]) -> None:
    if deleted:
        session.run("DELETE FROM state WHERE key IN (SELECT unnest(?))", list(deleted))
    if values:
        session.run("INSERT OR REPLACE INTO state SELECT unnest(?), unnest(?)", list(values), list(values.values()))
