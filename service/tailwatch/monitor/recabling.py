"""What new cabling bears on, for the analyses that follow links."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from tailwatch.monitor.tick import Tick
from tailwatch_pipelines.history import ALWAYS, LATEST, Span


@contextmanager
def recabling(tick: Tick, analysis: str) -> Iterator[list[Span]]:
    """The time to judge again, which counts as done when the block ends. Discovery that repeats itself changes
    nothing, but a link that was never seen before also stands in for the past."""
    if "links" not in tick.changed and "settings" not in tick.changed:
        yield []
        return
    key, links = f"{analysis}/cabling", tick.history.read("links").drop("time").unique()
    fingerprint = hashlib.sha256(links.sort(links.columns).write_csv().encode()).digest()
    if links.height and fingerprint != tick.store.state.get(key):
        yield [ALWAYS]
        tick.store.state.put(key, fingerprint)
    else:
        yield [Span(span.start, LATEST) for span in tick.changed.get("links", [])[:1]]
