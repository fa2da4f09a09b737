"""Cabling and placement that arrive among counters: LLDP neighbours, and pods from kube-state-metrics.

One neighbour or pod is spread over several series, which must be in the same input.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import timedelta

import numpy as np
import polars as pl

from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.cabling.lldp import INDEX_OR_ADDRESS, port_name
from tailwatch_pipelines.formats.cabling.schedulers import GPU_RESOURCES, POD_JOB_LABELS
from tailwatch_pipelines.formats.counters.catalog import Catalog
from tailwatch_pipelines.formats.counters.lookup import Integers, mixed
from tailwatch_pipelines.formats.counters.places import Labels, device_and_port
from tailwatch_pipelines.formats.counters.samples import NO_TIME, Samples, microseconds
from tailwatch_pipelines.records import LINKS, PLACEMENTS, TEXT, TIME, Records, concat_records

_RESOURCES = [re.sub(r"\W", "_", name) for name in GPU_RESOURCES]
_JOB_LABELS = [re.sub(r"\W", "_", f"label_{name}") for name in POD_JOB_LABELS]
_STATES = {"Running": None, "Succeeded": "COMPLETED", "Failed": "FAILED"}
# The facts about pods, each with what a query can say to leave out the series that are not used.
POD_FACTS: Mapping[str, list[str]] = {
    "pod_gpus": [f'resource=~"{"|".join(_RESOURCES)}"'],
    "pod_phase": [f'phase=~"{"|".join(_STATES)}"'],
    "pod_labels": [],
}
POD_LABELS = ("exported_pod", "pod")
# Prometheus has no text values, so gnmic and snmp_exporter put each of these in a label.
_LLDP_LABELS = {
    "peer": ("system_name", "lldpremsysname"),
    "peer_id": ("port_id", "lldpremportid"),
    "peer_description": ("port_description", "lldpremportdesc"),
    "own_id": ("lldplocportid",),
    "own_description": ("lldplocportdesc",),
}
_NEIGHBOUR = ("device", "number", "neighbour")
_COLUMNS = ("fact", *_NEIGHBOUR, "port", *_LLDP_LABELS, "pod", "host", "job", "container", "phase")
# A neighbour's leaves come in separate messages, but within this time.
_TOGETHER = timedelta(seconds=10)


class Facts:
    def __init__(self, catalog: Catalog, context: Context, decoded: Decoded) -> None:
        self._catalog, self._context, self._decoded = catalog, context, decoded
        self._blocks: list[pl.DataFrame] = []

    def add(self, samples: Samples, names: Integers) -> None:
        series = mixed(names.view(np.uint64), samples.labels.hashes)
        _, first, owners = np.unique(series, return_index=True, return_inverse=True)
        rows = []
        for name, text in zip(names[first].tolist(), samples.labels.fetch(first), strict=True):
            meaning, row = self._catalog.meanings.items[name], {}
            fact = meaning.rule.detail
            with suppress(ValueError):
                labels = self._catalog.labels(text)
                if fact in POD_FACTS:
                    row = _pod(fact, labels)
                else:
                    device, port, _ = device_and_port(meaning, labels, self._catalog.options)
                    row = _neighbour(labels, device or self._context.device, port)
            rows.append(row | {"fact": fact})
            self._decoded.understood[meaning.name] = "placements" if fact in POD_FACTS else "links, by LLDP"
        self._decoded.stamped |= bool((samples.time_us == NO_TIME).any())
        times = np.where(samples.time_us == NO_TIME, microseconds(self._context.now), samples.time_us)
        texts = samples.values.text
        block = pl.DataFrame(rows, schema=dict.fromkeys(_COLUMNS, TEXT))[owners].with_columns(
            time=pl.Series(times).cast(TIME),
            value=samples.values.real,
            text=pl.lit(None, TEXT) if texts is None else texts,
        )
        self._blocks.append(block.filter(pl.Series(times > 0)))

    def finish(self) -> None:
        if not self._blocks:
            return
        rows, of_pods = pl.concat(self._blocks).sort("time"), pl.col("fact").is_in(list(POD_FACTS))
        found: Records = {}
        if (lldp := rows.filter(~of_pods)).height and (links := _links(lldp, self._decoded)).height:
            found["links"] = links
        if (pods := rows.filter(of_pods)).height and (placements := _placements(pods, self._context)).height:
            found["placements"] = placements
        self._decoded.records = concat_records([self._decoded.records, found])


def _first(labels: Labels, keys: Iterable[str]) -> str | None:
    return next((labels[key] for key in keys if key in labels), None)


def _neighbour(labels: Labels, device: str | None, port: str | None) -> dict[str, str | None]:
    """SNMP numbers the local port in its own way, and names it in another table."""
    # Telegraf gives a table's index whole: the port, or a time, the port and the neighbour.
    index = labels.get("index", "").split(".")[-2:]
    number = _first(labels, ("lldpremlocalportnum", "lldplocportnum")) or index[0]
    neighbour = _first(labels, ("neighbor_id", "id", "lldpremindex")) or index[-1]
    told = {fact: _from_hex(_first(labels, keys)) for fact, keys in _LLDP_LABELS.items()}
    return {"device": device, "number": number or port, "neighbour": neighbour, "port": port, **told}


def _from_hex(text: str | None) -> str | None:
    """snmp_exporter writes an id in hexadecimal, be it a name or a MAC address."""
    if not (text and re.fullmatch(r"0x(?:[0-9A-Fa-f]{2})+", text)):
        return text
    octets = bytes.fromhex(text[2:])
    return octets.decode() if re.fullmatch(rb"[ -~]+", octets) else octets.hex(":")


def _links(rows: pl.DataFrame, decoded: Decoded) -> pl.DataFrame:
    said = pl.col("text").str.strip_chars().replace(["", "null"], None)
    rows = rows.drop_nulls(["device", "number"]).with_columns(
        pl.coalesce(fact, pl.when(pl.col("fact") == fact).then(said)) for fact in _LLDP_LABELS
    )
    # Where the name is empty, Prometheus drops the label and leaves the value 1.
    found = rows.select("time", *_NEIGHBOUR, "port", "peer").filter(~pl.col("peer").str.contains(r"^[\d.]+$"))
    for fact in list(_LLDP_LABELS)[1:]:
        key = _NEIGHBOUR[:2] if fact.startswith("own") else _NEIGHBOUR
        found = found.join_asof(
            rows.select("time", *key, fact).drop_nulls(fact),
            on="time", by=key, strategy="nearest", tolerance=_TOGETHER, check_sortedness=False,
        )  # fmt: skip
    links = _named(_named(found, "own"), "peer").select(
        "time", a_device="device", a_port=pl.coalesce("port", "own_port"), b_device="peer", b_port="peer_port"
    )
    whole, port, peer = links.drop_nulls(), ("a_device", "a_port"), pl.struct("b_device", "b_port")
    decoded.skip("an LLDP neighbour without a port's name at each end", links.height - whole.height)
    # Several neighbours are behind a hub or a bridge, and none of them is known to be on the cable.
    alone = whole.filter(peer.n_unique().over(*port, pl.col("time").dt.truncate(_TOGETHER)) == 1)
    decoded.skip("an LLDP neighbour that shares its port with another", whole.height - alone.height)
    changes = alone.filter(peer.hash().ne_missing(peer.hash().shift().over(port)))
    return LINKS.conform(changes.with_columns(origin=pl.lit("streamed")))


def _named(rows: pl.DataFrame, end: str) -> pl.DataFrame:
    """Adds the name of that end's port."""
    told = [f"{end}_id", f"{end}_description"]
    cases = rows.select(told).unique()
    # Either leaf may be in another input, and a link by the other alone would seem to be a recabling.
    names = [port_name(identifier, description) if identifier else None for identifier, description in cases.rows()]
    names = [None if INDEX_OR_ADDRESS.fullmatch(name or "") else name for name in names]
    cases = cases.with_columns(pl.Series(f"{end}_port", names, TEXT))
    return rows.join(cases, on=told, how="left", nulls_equal=True, maintain_order="left")


def _pod(fact: str, labels: Labels) -> dict[str, str | None]:
    if fact == "pod_gpus" and labels.get("resource") not in _RESOURCES:
        return {}

    def own(name: str) -> str | None:
        """Prometheus renames the labels that clash with those of kube-state-metrics' own pod."""
        return _first(labels, (f"exported_{name}", name))

    pod = f"{own('namespace') or ''}/{own('pod')}" if own("pod") else None
    job = _first(labels, _JOB_LABELS)
    return {"pod": pod, "host": own("node"), "job": job, "container": own("container"), "phase": labels.get("phase")}


def _placements(rows: pl.DataFrame, context: Context) -> pl.DataFrame:
    """One for each unbroken stretch in which a pod with GPUs ran. A pod that has ended keeps its limits."""
    time, hold = pl.col("time"), timedelta(seconds=context.counters.placement_hold_s)
    rows = rows.drop_nulls("pod")
    limits = rows.filter(pl.col("value").is_between(1, 1024), fact="pod_gpus").drop_nulls("host")
    held = limits.unique(["pod", "time", "container"]).group_by("pod", "host", "time").agg(gpus=pl.col("value").sum())
    if (labelled := rows.filter(fact="pod_labels")).height:
        # Every pod has this series if any has. One whose series went another way must not be named by a guess.
        held = held.join(labelled, on="pod", how="semi")
    phases = rows.filter(fact="pod_phase", value=1).select("pod", "time", "phase")
    # One scrape gives all its series the same time.
    running = held.join(phases.filter(phase="Running"), on=["pod", "time"]).sort("pod", "host", "time")
    stretches = running.group_by("pod", "host", (time.diff() > hold).fill_null(False).cum_sum().alias("stretch")).agg(
        pl.col("gpus").max(), start=time.min(), last=time.max()
    )
    ended = stretches.sort("last").join_asof(
        phases, left_on="last", right_on="time", by="pod", strategy="forward", allow_exact_matches=False,
        tolerance=hold, check_sortedness=False,
    )  # fmt: skip
    labelled_jobs = dict(rows.drop_nulls("job").select("pod", "job").unique("pod", keep="last").iter_rows())

    def job_of(pod: str) -> str:
        namespace, _, name = pod.partition("/")
        options = context.counters
        return options.in_namespace(namespace, labelled_jobs.get(pod) or re.sub(options.pod_suffix, "", name))

    job = pl.col("pod").replace({pod: job_of(pod) for pod in held["pod"].unique()})
    state = pl.col("phase").replace_strict(_STATES, default=None, return_dtype=TEXT)
    placed = ended.with_columns(job=job, name=job, state=state, end=pl.col("last") + hold)
    by_host = placed.group_by("job", "host", "start", "end", "name").agg(pl.col("gpus").sum(), pl.col("state").max())
    return PLACEMENTS.conform(by_host.with_columns(sampled=True).sort("start", "job", "host"))
