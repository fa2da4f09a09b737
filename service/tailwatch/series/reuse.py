"""Several panels ask the same question at once. A costly answer is worked out once and shared for a moment."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from tailwatch.service import Service

T = TypeVar("T")

# An answer cheaper than this is always worked out afresh.
COSTLY_SECONDS = 0.25
# Shorter than a dashboard's refresh.
SHARED_SECONDS = 10.0
MAX_KEPT = 64


@dataclass
class _Slot:
    lock: threading.Lock = field(default_factory=threading.Lock)
    answer: Any = None
    good_until: float = 0.0


_slots: WeakKeyDictionary[Service, OrderedDict[Hashable, _Slot]] = WeakKeyDictionary()
_slots_lock = threading.Lock()


def shared(service: Service, query: Callable[..., T], *arguments: Hashable, seconds: float = SHARED_SECONDS) -> T:
    """`query(service, *arguments)`."""
    key = (query, arguments)
    with _slots_lock:
        slots = _slots.setdefault(service, OrderedDict())
        slot = slots.setdefault(key, _Slot())
        slots.move_to_end(key)
        while len(slots) > MAX_KEPT:
            slots.popitem(last=False)
    with slot.lock:
        started = time.monotonic()
        if started < slot.good_until:
            return cast(T, slot.answer)
        answer = query(service, *arguments)
        if time.monotonic() - started >= COSTLY_SECONDS:
            slot.answer, slot.good_until = answer, time.monotonic() + seconds
        return answer
