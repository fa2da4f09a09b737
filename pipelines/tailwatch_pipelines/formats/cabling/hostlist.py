"""Slurm's compressed lists of hosts: `n[001-004,007],m3`."""

import itertools
import math
import re

# Several times the largest cluster built, and small enough to refuse `n[0-999999999]` at once.
MAX_HOSTS = 200_000
_ITEM = r"(?:[\w.-]++|\[[\d,-]++\])++"
HOSTLIST = re.compile(rf"{_ITEM}(?:,{_ITEM})*+", re.ASCII)


def expand(hostlist: str) -> list[str]:
    """Every host's name, with its zero padding. Raises ValueError."""
    if not HOSTLIST.fullmatch(hostlist):
        cause = "is cut short; use sacct --parsable2" if hostlist.endswith("+") else "is not a list of hosts"
        raise ValueError(f"{hostlist[:60]!r} {cause}")
    hosts: list[str] = []
    for item in re.findall(_ITEM, hostlist):
        parts = [_numbers(part) if at % 2 else [part] for at, part in enumerate(re.split(r"[\[\]]", item))]
        if len(hosts) + math.prod(map(len, parts)) > MAX_HOSTS:
            raise ValueError(f"the list has more than {MAX_HOSTS:,} hosts")
        hosts += map("".join, itertools.product(*parts))
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for text in ranges.split(","):
        span = re.fullmatch(r"(\d{1,12})(?:-(\d{1,12}))?", text)
        if not span or not 0 <= int(span[2] or span[1]) - int(span[1]) < MAX_HOSTS - len(numbers):
            raise ValueError(f"[{text[:60]}] is not a range of up to {MAX_HOSTS:,} hosts")
        numbers += (str(number).zfill(len(span[1])) for number in range(int(span[1]), int(span[2] or span[1]) + 1))
    return numbers
