"""Several panels ask the same question at once. A costly answer is worked out once and shared for a moment."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from cachetools import TLRUCache, cached

from tailwatch.service import Service

T = TypeVar("T")

# An answer cheaper than this is always worked out afresh.
COSTLY_SECONDS = 0.25
# Shorter than a dashboard's refresh.
SHARED_SECONDS = 10.0
MAX_KEPT = 64


def shared(service: Service, query: Callable[..., T], *arguments: Hashable, seconds: float = SHARED_SECONDS) -> T:
    """`query(service, *arguments)`. Callers that ask while it is being worked out wait for it."""
    return cast(T, _answer_and_lifetime(seconds, query, service, *arguments)[0])


@cached(TLRUCache(MAX_KEPT, lambda _, kept, now: now + kept[1]), condition=threading.Condition())
def _answer_and_lifetime(seconds: float, query: Callable[..., Any], *arguments: Hashable) -> tuple[Any, float]:
    started = time.monotonic()
    answer = query(*arguments)
    return answer, seconds if time.monotonic() - started >= COSTLY_SECONDS else 0
