"""Oversubscription at a leaf, now and after its worst single failure."""

from collections import Counter
from collections.abc import Callable, Sequence

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.reports.results import LeafCapacity

Speed = Callable[[End], float | None]


def leaf_capacity(leaf: str, hosts: Sequence[End], uplinks: Sequence[End], speed: Speed) -> LeafCapacity:
    known = all(speed(end) for end in (*hosts, *uplinks))

    def weight(end: End) -> float:
        return (speed(end) or 1.0) if known else 1.0

    demand, supply = sum(map(weight, hosts)), sum(map(weight, uplinks))
    by_spine: Counter[str] = Counter()
    for end in uplinks:
        by_spine[end.peer_device] += round(weight(end) * 1000)
    worst_spine = max(sorted(by_spine), key=by_spine.__getitem__, default=None)
    survivors = [end for end in uplinks if end.peer_device != worst_spine]

    def ratio(left: float) -> float | None:
        return round(demand / left, 3) if left > 0 else None

    return LeafCapacity(
        device=leaf,
        host_links=len(hosts),
        uplinks=len(uplinks),
        host_gbps=demand if known else None,
        uplink_gbps=supply if known else None,
        oversubscription=ratio(supply),
        after_link_failure=ratio(sum(sorted(map(weight, uplinks))[:-1])),
        after_spine_failure=ratio(sum(map(weight, survivors))),
        worst_spine=worst_spine,
    )


def ratio_text(ratio: float | None) -> str:
    return "cut off" if ratio is None else f"{ratio:.3g}:1"
