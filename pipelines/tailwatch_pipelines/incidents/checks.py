"""What a diagnosis ruled out, and what it could not check. A counter that is absent or saturated clears nothing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from tailwatch_pipelines.conditions.surroundings import Cause, Rank, Surroundings
from tailwatch_pipelines.conditions.telemetry import Job, span_of
from tailwatch_pipelines.fabric.cabling import Port
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.incidents.fit import Fit
from tailwatch_pipelines.incidents.results import Explanation
from tailwatch_pipelines.incidents.thresholds import METHOD
from tailwatch_pipelines.seen import Seen, unseen
from tailwatch_pipelines.signals.jobs import worker_id
from tailwatch_pipelines.signals.samples import Flags, Reals
from tailwatch_pipelines.signals.tracks import mean_of
from tailwatch_pipelines.wording import listed, port_name


class Check(NamedTuple):
    cause: Cause
    # Any one of these signals makes it possible.
    signals: tuple[str, ...]
    lacking: str
    clear: str
    shows_on_nics: bool = True
    # For a fault that has a direction: the signal that shows it at its port, and the one that does at the peer.
    at_port_and_peer: tuple[str, str] | None = None


_PAUSES = ("pausing", "paused")
CHECKS = (
    Check("pfc_storm", _PAUSES, "pause or transmit-wait counters", "no port held back its peer", True, _PAUSES),
    Check("congestion", ("tx_bytes",), "traffic counters", "no port took on new traffic"),
    Check(
        "ecmp_imbalance",
        ("tx_bytes",),
        "switches' traffic counters",
        "no uplink took over its siblings' traffic",
        False,
    ),
    Check("link_errors", ("errors",), "error counters", "no link corrupted frames"),
    Check("link_degraded", ("speed_gbps",), "link speeds", "no link lost speed"),
    Check("link_down", ("link_up", "link_flaps"), "link states", "no link went down"),
)
NO_GPU_COUNT = "the GPU count of {} is unknown, so its cost is in seconds of the whole job: send sacct's AllocTRES"


def cleared_by_all(notes: Iterable[str], witnesses: Iterable[Iterable[str]]) -> list[str]:
    """The notes whose cause every witness ruled out too, by itself or with the whole network."""
    cleared = [{*map(subject_of, own), "coincidence"} for own in witnesses]
    return [note for note in notes if all({subject_of(note), "the network"} & subjects for subjects in cleared)]


def subject_of(note: str) -> str:
    return note.partition(":")[0]


def ranks_seen(around: Surroundings, during: Flags) -> list[Seen]:
    """One rank's log speaks for the steps of all, so it is not held against the job's size."""
    job = around.job
    if job.collectives.is_empty() and job.ranks.height <= 1:
        return []
    heard = _heard_ranks(job, span_of(around.start[during][0], around.end[during][-1]))
    ranks = job.ranks["worker", "host", "gpu", "rank"].rows()
    silent = [str(Rank(*who)) for worker, *who in ranks if worker not in heard]
    # A rank may drive several GPUs, so their number counts only where whole hosts are unheard.
    absent = job.hosts - job.ranks_on.keys() if None not in job.ranks_on else set()
    widest = job.collectives["nranks"].drop_nulls().to_numpy().max(initial=0)
    size = max(job.ranks.height + len(absent), int(widest), job.gpu_count if absent else 0)
    return [Seen.among(f"ranks of {job.name}", range(size), silent, len(heard))]


def _heard_ranks(job: Job, span: Span) -> set[int]:
    rows = job.collectives if job.collectives.height else job.steps
    end = pl.col("time").dt.epoch("us") + pl.col("duration_us")
    meanwhile = pl.col("time") < span.end, end >= span.start.timestamp() * 1e6
    return set(rows.lazy().filter(meanwhile).select(worker_id()).unique().collect()["worker"])


def gpus_seen(around: Surroundings, during: Flags) -> list[Seen]:
    job = around.job
    sent = _known(map(around.gpu_values, ("util", around.activity_metric or "power_w")), during)
    heard = {gpu for gpu, has_data in zip(job.gpus, sent, strict=True) if has_data}
    return job.gpus_seen(heard, f" of {job.name}")


def links_seen(around: Surroundings, during: Flags) -> list[Seen]:
    """Either end speaks for a link. Of a job that is screened, most are not read, and `not_checked` says so."""
    job = around.job
    if job.is_screened or not job.links:
        return []
    sent = _known((around.port_values(name) for name in {one for check in CHECKS for one in check.signals}), during)
    heard = {around.ports[row] for row in np.flatnonzero(sent)}
    silent = [port_name(ends[0]) for ends in job.links if heard.isdisjoint(ends)]
    return [Seen.among(f"links of {job.name}", job.links, silent)]


def _known(metrics: Iterable[Reals], during: Flags) -> Flags:
    """The rows that have any of the metrics in any of the cells."""
    return np.asarray(np.logical_or.reduce([~np.isnan(one[:, during]).all(axis=1) for one in metrics]))


def add_checks(
    explanation: Explanation, around: Surroundings, fit: Fit, during: Flags, transfers: Reals | None
) -> None:
    job, ruled_out, not_checked = around.job, explanation.ruled_out, explanation.not_checked
    ranks = ranks_seen(around, during)
    explanation.seen = [*ranks, *gpus_seen(around, during), *links_seen(around, during)]
    # In a ring, the ranks before a slow link finish early. So the fastest rank clears no port that fits the loss.
    kept_speed = not any(term.condition.ports and term.present[during].any() for term in fit.terms) and bool(
        transfers is not None and mean_of(transfers[during]) < METHOD.least_waiting / 2 * around.loss[during].mean()
    )
    if kept_speed and not unseen(ranks):
        ruled_out.append("the network: once all ranks had arrived, transfers were as fast as before")
    else:
        not_checked += ["the network: transfers were as fast as before, but only some ranks were seen"] * kept_speed
        suspected = {one.cause for term in fit.terms for one in [term.condition, *term.rivals]}
        _check_ports(explanation, around, during, suspected)
    ruled_out += [
        f"coincidence: {term.condition.summary}, but the loss did not come and go with it"
        for term in fit.rejected
        # Ranks differ a little all the time, which is no news.
        if term.condition.key != explanation.key and not term.condition.ranks
    ][:3]
    if not job.gpus:
        not_checked.append("no GPU telemetry: a throttled GPU or a starved host shows only in collectives")
    elif not around.activity_metric:
        not_checked.append(
            "no SM or tensor activity: more work cannot be told from waiting, and a slow GPU shows only by its clock, "
            "power or utilisation"
        )
    if not job.gpu_count:
        not_checked.append(NO_GPU_COUNT.format(job.name))


def _check_ports(explanation: Explanation, around: Surroundings, during: Flags, suspected: set[Cause]) -> None:
    job, not_checked = around.job, explanation.not_checked
    devices = [device for device, _ in around.ports]
    near = np.array(
        [one in job.near if job.footprint.leaves else not around.is_foreign_host(one) for one in devices], np.bool_
    )
    not_checked += (spots := list(_blind_spots(around)))
    stuck = job.ports.rows.filter(pl.col("saturated"), job.span.holds()).select("device", "port").unique().rows()
    if names := [port_name(port) for port in stuck if near[around.row_of[port]]]:
        not_checked.append(f"counters are stuck at their largest value on {listed(names)}: their rates are unknown")
    on_switches = ~around.on_host & np.array([device not in job.hosts for device in devices], np.bool_)

    def measuring(check: Check, *signals: str) -> set[Port]:
        known = np.logical_or.reduce([~np.isnan(around.port_values(name)) for name in signals])
        throughout = (known[:, during].mean(axis=1) > 0.5) & known[:, around.healthy].any(axis=1)
        return {around.ports[row] for row in np.flatnonzero(near & throughout & (on_switches | check.shows_on_nics))}

    for check in CHECKS:
        if not (measured := measuring(check, *check.signals)):
            not_checked.append(f"{check.cause}: no {check.lacking} before and during the slowdown")
        elif check.cause not in suspected:
            of_all = f" of the {near.sum():,} ports near the job" if job.footprint.leaves else " ports"
            note = f"{check.cause}: {check.clear} in step with the loss (checked on {len(measured):,}{of_all})"
            sides = [measuring(check, name) for name in check.at_port_and_peer or ()] or [measured, measured]
            if unwatched := _unwatched(job, *sides):
                not_checked.append(f"{note}, but no {check.lacking} would have shown it at {listed(unwatched)}")
            elif spots:
                not_checked.append(f"{note}, but not all that it uses could be checked")
            else:
                explanation.ruled_out.append(note)
    if job.is_screened:
        not_checked.append("the job spans too many ports to read: only devices with events were compared with its loss")
    if not job.hosts:
        not_checked.append("the job's hosts are unknown: send placements, or a host with its timings")
    elif not job.footprint.leaves and len(job.hosts) > 1:
        not_checked.append(
            "no cabling for the job's hosts: paths cannot be followed, so a switch port is only a suspect"
        )


def _unwatched(job: Job, own: set[Port], for_peer: set[Port]) -> list[str]:
    """The job's ports that neither they nor their peers measure or, without cabling, its hosts with no such port."""
    if job.is_screened:
        return []
    if job.footprint.leaves:
        return [port_name(port) for port, peer in job.links if port not in own and peer not in for_peer]
    return sorted(job.hosts - {device for device, _ in own})


def _blind_spots(around: Surroundings) -> Iterator[str]:
    """Mostly one device under two names."""
    leaves, advice = around.job.footprint.leaves, "`tailwatch doctor` lists the names that do not join"
    if leaves and (uncabled := around.job.hosts - around.fabric.ends.keys()):
        yield f"the cabling lacks {listed(uncabled)}, on which the job runs, so a fault there is missed; {advice}"
    reporting = {device for device, _ in around.ports}
    reporting |= set(around.telemetry.history.names()["device"].unique()) if around.job.is_screened else set()
    if reporting & leaves and (silent := leaves - reporting):
        yield f"the job uses {listed(silent)}, with no counters, so a victim may pass for the origin; {advice}"
