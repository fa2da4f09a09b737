"""Small values by key: Kafka offsets, the monitor's place, silences."""

from collections.abc import Mapping

from tailwatch.store.database import Database, Session


class State:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, key: str) -> bytes | None:
        with self._database.reading() as session:
            value: bytes | None = session.value("SELECT value FROM state WHERE key = ?", key)
        return value

    def put(self, key: str, value: bytes) -> None:
        with self._database.writing() as session:
            write_state(session, {key: value})

    def delete(self, key: str) -> None:
        with self._database.writing() as session:
            session.run("DELETE FROM state WHERE key = ?", key)

    def under(self, prefix: str) -> dict[str, bytes]:
        with self._database.reading() as session:
            return dict(session.run("SELECT key, value FROM state WHERE starts_with(key, ?)", prefix))


def write_state(session: Session, values: Mapping[str, bytes]) -> None:
    if values:
        session.run("INSERT OR REPLACE INTO state SELECT unnest(?), unnest(?)", list(values), list(values.values()))
