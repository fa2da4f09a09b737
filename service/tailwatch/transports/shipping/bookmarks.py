"""How far each file has been delivered, kept across restarts."""

import hashlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tailwatch.transports.shipping.lines import Reading
from tailwatch_pipelines.errors import InputError

# Enough for every file of a large job to be rotated while its copy is still to be found.
MAX_RETIRED = 1_000


@dataclass(frozen=True)
class Bookmark:
    folder: str
    # The bytes, after any decompression, and the lines that were delivered.
    offset: int = 0
    lines: int = 0
    # Digests of the first line and of the bytes before `offset`. They tell a file from its successor or copy.
    head: str = ""
    seam: str = ""
    reading: Reading = field(default_factory=Reading)
    # The file's size and time when nothing more in it could be sent. It is not read again until they change.
    done_at: tuple[int, int] | None = None


@dataclass
class Bookmarks:
    # Rotated files last written before this (epoch ns) predate shipping, and are left alone.
    since_ns: int | None = None
    # By device and inode.
    files: dict[str, Bookmark] = field(default_factory=dict)
    # Of content that was truncated or has gone, and may turn up as a copy.
    retired: list[Bookmark] = field(default_factory=list)

    def retire(self, identity: str) -> None:
        if (bookmark := self.files.pop(identity, None)) and bookmark.offset:
            self.retired = [*self.retired, bookmark][-MAX_RETIRED:]

    def alike(self, folder: str, head: str) -> list[Bookmark]:
        """Those of files that began the same way, the furthest first."""
        found = [one for one in (*self.files.values(), *self.retired) if one.head == head and one.folder == folder]
        return sorted(found, key=lambda bookmark: -bookmark.offset)


class StateFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._saved = b""

    def load(self) -> Bookmarks:
        self._saved = self.path.read_bytes() if self.path.exists() else b""
        try:
            return msgspec.json.decode(self._saved, type=_Saved).bookmarks if self._saved else Bookmarks()
        except ValueError:
            raise InputError(
                f"{self.path} is not a state file of `tailwatch ship`; choose another with --state, "
                "or delete it to send everything again"
            ) from None

    def save(self, bookmarks: Bookmarks) -> None:
        if (text := msgspec.json.encode(_Saved(bookmarks))) == self._saved:
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Hidden, so that it is never taken for a log.
        draft = self.path.with_name(f".{self.path.name}.new")
        with draft.open("wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)
        self._saved = text


@dataclass
class _Saved:
    bookmarks: Bookmarks


def default_state_path(paths: Sequence[str], destination: str) -> Path:
    """One for each host, as home folders are often shared, and for each thing that is shipped to each place."""
    purpose = repr((socket.gethostname(), sorted(str(Path(path).absolute()) for path in paths), destination))
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "tailwatch" / f"ship-{digest(purpose.encode())}.json"


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
