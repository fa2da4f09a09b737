"""Findings against a rank or a host."""

import polars as pl

from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.cases import Finding
from tailwatch_pipelines.incidents.ranks import Profile, Rank, Straggler
from tailwatch_pipelines.incidents.results import Culprit, Evidence
from tailwatch_pipelines.incidents.wording import duration, listed

MOST_CULPRITS = 16
THROTTLED_CLOCK = 0.9


def rank_culprit(who: Rank, *, certain: bool = True) -> Culprit:
    return Culprit(device=who.host, host=who.host, gpu=who.gpu, rank=who.rank, role="origin" if certain else "suspect")


def straggler_finding(job: str, stragglers: list[Straggler], gpus: pl.DataFrame, during: Span) -> Finding:
    first = stragglers[0]
    summary = (
        f"In {job}, {first.who} spent {duration(first.held_us)} more on its own work while each of its peers waited "
        f"{duration(first.waited_us)} more for it; the ranks with the longest collectives are its victims"
    )
    if len(stragglers) > 1:
        summary += f". Also late: {listed([str(one.who) for one in stragglers[1:]])}"
    hosts = sorted({one.who.host or f"{job} rank {one.who.rank}" for one in stragglers})
    return Finding(
        cause="straggler",
        key=f"straggler {hosts[0]}",
        confidence=0.9 if len(hosts) == 1 else 0.7,
        headline=f"a straggler, {first.who}",
        culprits=[rank_culprit(one.who) for one in stragglers[:MOST_CULPRITS]],
        evidence=[Evidence(summary=summary), *gpu_health(first.who, gpus, during)],
    )


def moving_straggler(job: str, profile: Profile) -> Finding | None:
    """Ranks arrive late, but no one of them again and again. Draining a host would not help."""
    if not profile.latecomers:
        return None
    who, often = profile.latecomers[0]
    summary = (
        f"In {job} a different rank is late each time while transfers are as fast as before, as with garbage "
        f"collection or a data loader; the most frequent, {who}, was last in {often:.0%} of the slowed collectives"
    )
    return Finding(
        cause="straggler",
        key=f"moving straggler {job}",
        confidence=0.7,
        headline="delays on changing hosts",
        evidence=[Evidence(summary=summary)],
    )


def gpu_health(who: Rank, gpus: pl.DataFrame, during: Span) -> list[Evidence]:
    rows = gpus.filter(during.holds())
    own = rows.filter(pl.col("host") == who.host) if who.host else rows.clear()
    own = own if who.gpu is None else own.filter(gpu=who.gpu)
    notes = []
    clock, usual = own["sm_clock_mhz"].min(), rows["sm_clock_mhz"].median()
    if isinstance(clock, float) and isinstance(usual, float) and clock < THROTTLED_CLOCK * usual:
        heat = own["temp_c"].max()
        notes.append(f"Its GPU's clock fell to {clock:,.0f} MHz, against {usual:,.0f} on the job's others")
        notes[-1] += f", at {heat:.0f} °C" if isinstance(heat, float) else ""
    if codes := sorted(set(own["xid"].drop_nulls()) - {0}):
        notes.append(f"Its GPU's last error is XID {listed([str(code) for code in codes])}")
    return [Evidence(summary=note) for note in notes]
