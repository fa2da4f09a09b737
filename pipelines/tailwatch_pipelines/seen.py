"""How much of what a result rests on was there to see.

One rule follows from it everywhere: bad news stands however little was seen, and good news needs all of it.
"""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sized
from typing import Self

from pydantic import BaseModel

from tailwatch_pipelines.wording import listed, natural

MOST_NAMED = 20


class Seen(BaseModel):
    """So many of the expected ports, runs, records or jobs. Without the rest, a result is never good news."""

    # A plural, such as "ports" or "benchmark runs".
    what: str
    seen: int
    expected: int
    # The first of the others, each with its reason where one is known.
    missing: list[str] = []

    @classmethod
    def among(
        cls, what: str, expected: Sized, missing: Collection[str] | Mapping[str, str], seen: int | None = None
    ) -> Self:
        """`missing` may give each name's reason. Where some of the missing have no name, `seen` gives the count."""
        # Natural order is slow, and a large fabric may lack everything.
        names = sorted(heapq.nsmallest(50 * MOST_NAMED, missing), key=natural)[:MOST_NAMED]
        if isinstance(missing, Mapping):
            names = [f"{name} {missing[name]}" for name in names]
        seen = len(expected) - len(missing) if seen is None else seen
        return cls(what=what, seen=seen, expected=len(expected), missing=names)

    @property
    def whole(self) -> bool:
        return self.seen >= self.expected

    @property
    def share(self) -> float:
        return 1.0 if self.whole else self.seen / self.expected

    def __str__(self) -> str:
        """Such as "2 of 3 devices (not: leaf9)"."""
        text = f"{self.seen:,} of {self.expected:,} {self.what}"
        if not (named := list(dict.fromkeys(self.missing))[:3]):
            return text
        more = self.expected - self.seen - len(named)
        return f"{text} (not: {listed([*named, *[f'{more:,} more'] * (more > 0)], ranked=True)})"


def unseen(seen: Iterable[Seen]) -> str:
    """What keeps a result from being good news, as in "it saw only 2 of 3 devices". Empty where all was seen."""
    parts = [str(part) for part in seen if not part.whole]
    return f"it saw only {'; '.join(parts)}" if parts else ""


def qualified(good_news: str, seen: Iterable[Seen]) -> str:
    """The sentence, followed by another on what was not seen."""
    lack = unseen(seen)
    return f"{good_news} But {lack}." if lack else good_news
