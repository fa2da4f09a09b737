"""The files that some paths, folders and globs stand for at this moment."""

import glob
import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# app.log.1, app.log-20261225, app.log.2.gz
_ROTATED = re.compile(r"\.[A-Za-z]+[.-]\d[\d_T.:-]*(?:\.gz|\.zst)?$")


@dataclass(frozen=True)
class Found:
    path: Path
    status: os.stat_result

    @property
    def identity(self) -> str:
        return identity_of(self.status)

    @property
    def is_rotated(self) -> bool:
        return _ROTATED.search(self.path.name) is not None


def identity_of(status: os.stat_result) -> str:
    return f"{status.st_dev}:{status.st_ino}"


def find(paths: Sequence[str], rotated_since_ns: int | None = None) -> list[Found]:
    """With `rotated_since_ns`, also what rotation has made of the named files since then. The oldest come first."""
    found = [file for path in paths for match in _matches(path) for file in _files_at(match)]
    if rotated_since_ns is not None:
        siblings = (file for path in paths for match in _matches(path, "[.-][0-9]*") for file in _file_at(match))
        found += [file for file in siblings if file.status.st_mtime_ns >= rotated_since_ns]
    return sorted({file.identity: file for file in reversed(found)}.values(), key=lambda file: file.status.st_mtime_ns)


def _matches(path: str, suffix: str = "") -> list[Path]:
    pattern = glob.escape(path) if os.path.lexists(path) else path
    return [Path(os.path.abspath(match)) for match in glob.glob(pattern + suffix, recursive=True)]  # noqa: PTH100, PTH207


def _files_at(path: Path) -> Iterator[Found]:
    yield from _file_at(path)
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            if not name.startswith("."):
                yield from _file_at(Path(folder, name))


def _file_at(path: Path) -> Iterator[Found]:
    # It may have gone since it was listed.
    with suppress(OSError):
        if stat.S_ISREG((status := path.stat()).st_mode):
            yield Found(path, status)
