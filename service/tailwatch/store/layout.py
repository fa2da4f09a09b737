"""The store's tables, and the steps from each format version to the next."""

from collections.abc import Sequence

from tailwatch.store.database import Database
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.records import RECORDS, RecordName

# Step n takes a store from version n to n + 1. A released step is never edited: add one.
MIGRATIONS: Sequence[Sequence[str]] = (
    (
        "CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB)",
        "CREATE TABLE journal (serial BIGINT, record TEXT, minute TIMESTAMPTZ, arrived TIMESTAMPTZ)",
        """CREATE TABLE sources (
            record TEXT, device TEXT, port TEXT, job TEXT, latest TIMESTAMPTZ, latest_believed TIMESTAMPTZ,
            last_arrival TIMESTAMPTZ)""",
        """CREATE TABLE segments (
            path TEXT, record TEXT, first TIMESTAMPTZ, last TIMESTAMPTZ, rows BIGINT, bytes BIGINT,
            sealed TIMESTAMPTZ)""",
        "CREATE TABLE documents (digest TEXT, written TIMESTAMPTZ)",
        """CREATE TABLE rejects (
            id TEXT, written TIMESTAMPTZ, source TEXT, line BIGINT, reason TEXT, rows BIGINT, job TEXT, device TEXT,
            format TEXT, raw BLOB)""",
        """CREATE TABLE results (
            kind TEXT, id TEXT, time TIMESTAMPTZ, until TIMESTAMPTZ, body TEXT, written TIMESTAMPTZ)""",
        "CREATE TABLE summaries (name TEXT, keep_seconds DOUBLE)",
    ),
)
FORMAT_VERSION = len(MIGRATIONS)


def migrate(database: Database, migrations: Sequence[Sequence[str]] = MIGRATIONS) -> dict[RecordName, list[str]]:
    """Bring the store up to date in one transaction. Returns each record's columns in its table's order."""
    with database.writing() as session:
        session.run("CREATE TABLE IF NOT EXISTS format (version INTEGER)")
        version = session.value("SELECT max(version) FROM format") or 0
        if version > len(migrations):
            raise InputError(
                f"{database.path} has store format {version}, and this Tailwatch reads up to {len(migrations)}; "
                "upgrade Tailwatch, or restore a backup made by this release"
            )
        for reached, statements in enumerate(migrations[version:], version + 1):
            for statement in statements:
                session.run(statement)
            session.run("INSERT INTO format VALUES (?)", reached)
        # A new optional column needs no step: older rows read it as "not reported".
        return {name: session.ensure_table(name, record.schema) for name, record in RECORDS.items()}
