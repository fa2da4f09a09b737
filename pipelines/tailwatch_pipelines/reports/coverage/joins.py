"""GPUs without a known port, and names that do not join."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import polars as pl

from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.fabric.spellings import PLACEHOLDER_HOSTS, without_tcp_port
from tailwatch_pipelines.reports.coverage.grouping import gaps_of
from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.wording import closest, counted, listed


def unmapped_gpus(gpus: Collection[tuple[str, int]], fabric: Fabric) -> dict[str, list[int]]:
    unmapped: defaultdict[str, list[int]] = defaultdict(list)
    for host, gpu in sorted(gpus):
        if not fabric.known_nic_links(host, gpu):
            unmapped[host].append(gpu)
    return unmapped


def gpu_gaps(unmapped: dict[str, list[int]], thresholds: ReportThresholds) -> list[Gap]:
    problems = {host: f"has no known NIC for GPU {listed(map(str, gpus), 8)}" for host, gpus in unmapped.items()}
    fix = "Load the host's cabling, and its `nvidia-smi topo -m` with --device HOST or a gpu column in the links."
    return gaps_of("unmapped_gpus", problems, fix, thresholds)


def name_gaps(names: pl.DataFrame, fabric: Fabric, thresholds: ReportThresholds) -> Iterator[Gap]:
    if not fabric.ends:
        return
    senders = set(names["device"])
    ports = {device: set(own) for device, own in names.drop_nulls("port").group_by("device").agg("port").iter_rows()}
    unheard, strangers = sorted(fabric.ends.keys() - senders), senders - fabric.ends.keys()
    # Suggestions cost a comparison of every pair of names, and are not shown where the devices are many.
    candidates = unheard if len(strangers) <= thresholds.most_listed_devices else []
    yield from gaps_of(
        "unjoined_name",
        {name: f"sends data but is not in the cabling{closest(name, candidates)}" for name in strangers},
        "If it has another name there, add an alias under [identity.devices]; otherwise load its cabling.",
        thresholds,
    )
    mismatched = {}
    for device in ports.keys() & fabric.ends.keys():
        cabled = {end.port for end in fabric.ends[device]}
        if (mute := cabled - ports[device]) and (other := ports[device] - cabled):
            mismatched[device] = f"sends nothing for the cabled {listed(mute, 1)}, but does for {listed(other, 1)}"
    fix = "If they are the same ports, add aliases under [identity.ports], or collect the NICs' netdev names."
    yield from gaps_of("unjoined_port", mismatched, fix, thresholds)
    if ports:
        mute_devices = (fabric.switches | fabric.compute_hosts) - ports.keys()
        problems = {
            name: f"has {counted(len(fabric.ends[name]), 'cabled port')} but sends no counters" for name in mute_devices
        }
        fix = "Collect its port counters or, if they arrive under another name, add an alias under [identity.devices]."
        yield from gaps_of("unmonitored_device", problems, fix, thresholds)


def host_label_gaps(gpus: pl.DataFrame, thresholds: ReportThresholds) -> list[Gap]:
    """Exporters that call their host localhost put many machines under one name. A GPU's UUID shows it."""
    lives = (
        gpus.drop_nulls("uuid")
        .filter(pl.col("instance").is_null())
        .group_by("host", "gpu", "uuid")
        .agg(first=pl.col("time").min(), last=pl.col("time").max())
    )
    at_once = pl.col("first").max().over("host", "gpu") <= pl.col("last").min().over("host", "gpu")
    shared = (
        lives.filter(pl.len().over("host", "gpu") > 1, at_once)
        .group_by("host", "gpu")
        .len()
        .sort("gpu", descending=True)
    )
    problems = {
        host: "is no host's own name, so its GPUs cannot be placed"
        for host in gpus["host"].unique()
        if without_tcp_port(host).lower().partition("/")[0] in PLACEHOLDER_HOSTS
    } | {host: f"stands for several hosts: {count} UUIDs are its GPU {gpu}" for host, gpu, count in shared.iter_rows()}
    fix = "Give dcgm-exporter the node's name (NODE_NAME in Kubernetes), or relabel Hostname from the scrape target."
    return gaps_of("ambiguous_host", problems, fix, thresholds)
