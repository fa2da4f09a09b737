"""Names, lists, sizes, times, costs, ids and Markdown, as every message writes them."""

import difflib
import hashlib
import math
import re
from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

CURRENCY = "USD"
SIZE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
# Each unit, its length in seconds, and the shortest duration that is given in it.
DURATION_UNITS = (("days", 86400, 2 * 86400), ("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1), ("ms", 1e-3, 1e-3))


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts mlx5_2 before mlx5_10."""
    return [(len(part), part) if index % 2 else (0, part) for index, part in enumerate(re.split(r"([0-9]+)", name))]


def listed(names: Iterable[str], most: int = 3, *, ranked: bool = False) -> str:
    """Such as "a, b, c and 5 more", and never "and 1 more". Names are sorted, unless they come `ranked`."""
    ordered = list(dict.fromkeys(names)) if ranked else sorted(set(names), key=natural)
    if len(ordered) > most + 1:
        return f"{', '.join(ordered[:most])} and {len(ordered) - most:,} more"
    return " and ".join(filter(None, [", ".join(ordered[:-1]), *ordered[-1:]]))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def closest(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def port_name(port: tuple[str, str]) -> str:
    return f"{port[0]} {port[1]}"


def figure(value: float | None, digits: int = 3) -> str:
    """So many digits, or the whole number. What was not measured is a dash, never zero."""
    if value is None:
        return "-"
    text = f"{value:.{digits}g}"
    return f"{value:,.0f}" if abs(float(text)) >= 1000 else text


def size_text(size_bytes: int | None, *, exact: bool = False) -> str:
    """In the largest unit that fits or, if `exact`, that divides it, so that two sizes never share a name."""
    if size_bytes is None:
        return ""
    fitting = (power for power in range(1, len(SIZE_UNITS)) if size_bytes >= 1024**power)
    power = max((power for power in fitting if not exact or size_bytes % 1024**power == 0), default=0)
    return f"{size_bytes // 1024**power if exact else f'{size_bytes / 1024**power:.4g}'} {SIZE_UNITS[power]}"


def shape_text(job: str | None, op: str, size: str, nranks: int | None) -> str:
    """Such as "llm AllReduce 4 MiB on 8 ranks", without the parts that are unknown."""
    return " ".join(filter(None, [job, op, size, f"on {nranks} ranks" if nranks else ""]))


def gbps(bytes_a_second: float | None) -> str:
    return "an unknown rate" if bytes_a_second is None else f"{bytes_a_second * 8 / 1e9:,.1f} Gb/s"


def duration_text(seconds: float, digits: int = 3) -> str:
    """From microseconds to days."""
    unit, length = next(((u, n) for u, n, least in DURATION_UNITS if abs(seconds) >= least), ("µs", 1e-6))
    return f"{figure(seconds / length, digits)} {unit if seconds else 's'}"


def _rounded(value: float, places: int) -> float:
    """Halves go up, as on the page."""
    return math.floor(value * 10.0**places + 0.5) / 10.0**places


def gpu_hours(gpu_seconds: float) -> str:
    """The number alone. This and `cost_text` write what the page's format.js does."""
    hours = gpu_seconds / 3600
    places = 0 if hours >= 100 else 1 if hours >= 10 else 2
    shown = _rounded(hours, places)
    return "<0.01" if hours > 0 and not shown else f"{shown:,.15g}"


def money(amount: float | None, currency: str) -> str:
    return "-" if amount is None else f"{_rounded(amount, 2):,.2f} {currency}"


def cost_text(gpu_seconds: float, price: float | None = None, currency: str = CURRENCY) -> str:
    """Such as "1.5 GPU-hours (3.75 USD)". `price` is that of a GPU-hour."""
    worth = "" if price is None else f" ({money(gpu_seconds / 3600 * price, currency)})"
    return f"{gpu_hours(gpu_seconds)} GPU-hours{worth}"


def moment(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


def period_text(start: datetime | None, end: datetime | None) -> str:
    return f"{start:%Y-%m-%d %H:%M:%S} to {moment(end)}" if start and end else "no samples"


def stable_id(prefix: str, *parts: object) -> str:
    """Ids are stored, and alerts go by them, so this must never change."""
    return f"{prefix}-{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"


def markdown_text(text: str) -> str:
    """Names come from other systems, and must not become links, tags, mentions, cells or lines."""
    one_line = "".join(filter(str.isprintable, " ".join(text.split())))
    return re.sub(r"[\\`*\[\]<>|#~&@$]|!(?=\[)|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", one_line)


def markdown_table(columns: Sequence[str], rows: Iterable[Iterable[str]], numbers: Collection[str] = ()) -> str:
    """Empty where there are no rows."""
    cells = [map(markdown_text, row) for row in rows]
    rule = ["---:" if name in numbers else "---" for name in columns]
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, rule, *cells)) if cells else ""
