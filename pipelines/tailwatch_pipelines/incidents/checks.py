"""What a diagnosis ruled out, and what it could not check."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import polars as pl

from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.incidents.contrast import Contrast
from tailwatch_pipelines.incidents.results import Cause
from tailwatch_pipelines.incidents.wording import listed


@dataclass(frozen=True)
class Check:
    cause: Cause
    # Any one of these columns of a contrast makes the check possible.
    columns: tuple[str, ...]
    lacking: str
    clear: str


CHECKS = (
    Check("pfc_storm", ("pausing",), "pause or transmit-wait counters", "no port began to hold back its peer"),
    Check("congestion", ("tx_bytes",), "traffic counters", "no port queued under new traffic of its own"),
    Check("ecmp_imbalance", ("tx_bytes",), "traffic counters", "no uplink took over the traffic of its siblings"),
    Check("link_errors", ("errors",), "error counters", "no link began to corrupt frames"),
    Check("link_degraded", ("speed_gbps",), "link speeds", "no link lost speed"),
    Check("link_down", ("link_up", "link_flaps"), "link states", "no link went down"),
)


def network_checks(
    contrast: Contrast, topology: Fabric, hosts: set[str], suspected: set[Cause]
) -> tuple[list[str], list[str]]:
    """Ruled out, and not checked. A counter that is absent or saturated clears nothing."""
    leaves = topology.footprint((host, None) for host in hosts).leaves
    ports = contrast.frame
    if leaves:
        switches = {peer[0] for leaf in leaves for port in topology.ports_of(leaf) if (peer := topology.peer(port))}
        near = [*hosts, *leaves, *(device for device in switches if not topology.is_host(device))]
        ports = ports.filter(pl.col("device").is_in(near))
    ruled_out: list[str] = []
    not_checked: list[str] = []
    blind = list(_blind_spots(contrast, topology, hosts, leaves)) if leaves else []
    stuck = ports.filter("saturated").select(pl.concat_str("device", "port", separator=" ")).to_series().to_list()
    if stuck:
        not_checked.append(f"counters are stuck at their largest value on {listed(stuck)}: their rates are unknown")
    for check in CHECKS:
        both = [pl.col(name).is_not_null() & pl.col(f"{name}_before").is_not_null() for name in check.columns]
        measured = ports.filter(pl.any_horizontal(both)).height
        if not measured:
            not_checked.append(f"{check.cause}: no {check.lacking} before and during the slowdown")
        elif check.cause not in suspected:
            where = f"{measured:,} of the {ports.height:,} ports near the job" if leaves else f"{measured:,} ports"
            (not_checked if blind else ruled_out).append(
                f"{check.cause}: {check.clear} ({'but only ' if blind else ''}checked on {where})"
            )
    if ports["tx_bytes"].count() and not ports["ecn_marked"].count() and not ports["xmit_wait"].count():
        not_checked.append("ECN marks are not collected")
    if not hosts:
        not_checked.append("the job's hosts are unknown: send placements, or a host with its timings")
    elif not leaves and len(hosts) > 1:
        not_checked.append(
            "no cabling for the job's hosts: paths cannot be followed, so a switch port is only a suspect"
        )
    return ruled_out, [*blind, *not_checked]


def _blind_spots(contrast: Contrast, topology: Fabric, hosts: set[str], leaves: Collection[str]) -> Iterator[str]:
    """Mostly one device under two names."""
    advice = "`tailwatch doctor` lists the names that do not join"
    if uncabled := sorted(host for host in hosts if not topology.ports_of(host)):
        yield f"the cabling lacks {listed(uncabled)}, on which the job runs, so a fault there is missed; {advice}"
    reporting = set(contrast.frame["device"].unique())
    if reporting.intersection(leaves) and (silent := sorted(set(leaves) - reporting)):
        yield f"the job uses {listed(silent)}, with no counters, so a victim may pass for the origin; {advice}"
