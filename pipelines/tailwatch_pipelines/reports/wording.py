"""Names and lists as the reports write them."""

import difflib
import re
from collections.abc import Iterable
from datetime import datetime


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts mlx5_2 before mlx5_10."""
    return [(len(part), part) if index % 2 else (0, part) for index, part in enumerate(re.split(r"([0-9]+)", name))]


def listed(names: Iterable[str], most: int = 3) -> str:
    ordered = sorted(set(names), key=natural)
    if len(ordered) > most + 1:
        return f"{', '.join(ordered[:most])} and {len(ordered) - most:,} more"
    return " and ".join(filter(None, [", ".join(ordered[:-1]), *ordered[-1:]]))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def closest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def size_text(size_bytes: float) -> str:
    power = min(4, max(0, (int(size_bytes).bit_length() - 1) // 10))
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def figure(value: float | None) -> str:
    """Three digits or the whole number. What was not measured is a dash, never zero."""
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def duration_text(seconds: float) -> str:
    unit, length = next(((u, n) for u, n in (("days", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * n), ("s", 1))
    return f"{figure(seconds / length)} {unit}"


def period_text(start: datetime | None, end: datetime | None) -> str:
    return f"{start:%Y-%m-%d %H:%M:%S} to {end:%Y-%m-%d %H:%M:%S} UTC" if start and end else "no samples"
