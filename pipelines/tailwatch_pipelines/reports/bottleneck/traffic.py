"""East-west traffic for each GPU: its mean and its peak, with checkpoint bursts apart."""

import math
from datetime import timedelta

import polars as pl

from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.fabric.model import Fabric
from tailwatch_pipelines.fabric.spellings import is_rdma_nic
from tailwatch_pipelines.history import Span
from tailwatch_pipelines.records import REAL, TEXT
from tailwatch_pipelines.reports.results import Traffic
from tailwatch_pipelines.reports.windows import increases_in_steps, read_in_steps
from tailwatch_pipelines.signals.collectives import END
from tailwatch_pipelines.signals.pauses import CHECKPOINTS, is_pause, planned_pauses

# What a NIC sent is read at the NIC or, failing that, as what its switch port received.
_TAPS = {"job": TEXT, "host": TEXT, "nic": TEXT, "device": TEXT, "port": TEXT, "counter": TEXT, "speed_gbps": REAL}
_BYTES = ("tx_bytes", "rx_bytes")


def job_traffic(
    history: JoinedHistory, span: Span, fabric: Fabric, seats: pl.DataFrame, gpus: dict[str, int]
) -> dict[str, Traffic]:
    taps = _taps(history, fabric, seats.filter(pl.col("job").is_in(list(gpus))))
    if taps.is_empty():
        return {}
    rates, seconds = _rates(history, span, taps)
    if rates.is_empty():
        return {}
    active, checkpoints = _activity(history, span)
    found = {}
    for (job,), own in rates.partition_by("job", as_dict=True).items():
        nics = taps.filter(job=job).unique(["host", "nic"])
        per_gpu = nics.height / gpus[str(job)]
        if job in active:
            own = own.filter(pl.col("time").is_between(active[job].start - timedelta(seconds=seconds), active[job].end))
        bursts = checkpoints.filter(job=job)
        # An interval holds traffic from up to its own length before it, since a sample closes it.
        touched = own.join(bursts, on="job").filter(
            pl.col("time") + timedelta(seconds=seconds) > pl.col("start"),
            pl.col("time") - timedelta(seconds=seconds) < pl.col("end"),
        )
        bursting = pl.col("time").is_in(touched["time"].implode())
        gbps = pl.col("nic_gbps") * per_gpu
        steady, burst = gbps.filter(~bursting), gbps.filter(bursting)
        figures = own.select(
            mean_gbps=steady.mean(),
            peak_gbps=steady.max(),
            peak_to_mean=(steady.max() / steady.mean()).fill_nan(None),
            checkpoint_mean_gbps=burst.mean(),
            checkpoint_peak_gbps=burst.max(),
        )
        speeds = nics["speed_gbps"]
        capacity = None if speeds.null_count() else float(speeds.sum()) / gpus[str(job)]
        found[str(job)] = Traffic(**figures.row(0, named=True), capacity_gbps=capacity, resolution_seconds=seconds)
    return found


def _taps(history: JoinedHistory, fabric: Fabric, seats: pl.DataFrame) -> pl.DataFrame:
    sampled = history.names().filter(record="ports")
    cabled = {(job, nic) for job, host, gpu in seats.iter_rows() for nic in fabric.nic_links(host, gpu)}
    rows = [
        (job, nic.device, nic.port, *port, counter, nic.speed_gbps)
        for job, nic in cabled
        for port, counter in ((nic[:2], "tx_bytes"), (nic[2:4], "rx_bytes"))
    ]
    uncabled = (
        seats.filter(~pl.col("host").is_in(list(fabric.hosts)))
        .unique(["job", "host"])
        .join(sampled, left_on="host", right_on="device")
        .select("job", "host", "port", nic="port", device="host", counter=pl.lit("tx_bytes"))
    )
    # Without cabling, a host's RDMA NICs are the only ports that surely face the fabric.
    rdma = [port for port in uncabled["port"].unique() if is_rdma_nic(port)]
    return pl.concat(
        [pl.DataFrame(rows, _TAPS, orient="row"), uncabled.filter(pl.col("port").is_in(rdma))], how="diagonal"
    )


def _rates(history: JoinedHistory, span: Span, taps: pl.DataFrame) -> tuple[pl.DataFrame, float]:
    """The mean rate of a job's NICs in each interval, and that interval's length."""
    parts, seconds = [], 0.0
    for increases in increases_in_steps(history, span, _BYTES, {"device": taps["device"].unique().to_list()}):
        tapped = [
            increases.select("device", "port", "queue", "time", sent=counter, seconds=f"{counter}_seconds").join(
                taps.filter(counter=counter), on=["device", "port"]
            )
            for counter in _BYTES
        ]
        if (rows := pl.concat(tapped).filter(pl.col("seconds") > 0)).is_empty():
            continue
        nic = ("job", "host", "nic")
        rows = rows.filter(pl.col("counter") == pl.col("counter").max().over(nic))
        seconds = seconds or float(max(1, math.floor(rows.select(pl.col("seconds").median()).item() + 0.5)))
        parts.append(
            rows.group_by(*nic, "queue", pl.col("time").dt.truncate(timedelta(seconds=seconds)))
            .agg(gbps=pl.col("sent").sum() * 8e-9 / pl.col("seconds").sum())
            .group_by("job", "time")
            .agg(pl.col("gbps").sum(), nics=pl.struct("host", "nic").n_unique())
        )
    if not parts:
        return pl.DataFrame(), seconds
    totals = pl.concat(parts).group_by("job", "time").sum()
    # An interval that only a few NICs' samples fell into would make one NIC's rate the job's peak.
    usual = totals.filter(2 * pl.col("nics") >= pl.col("nics").max().over("job"))
    return usual.select("job", "time", nic_gbps=pl.col("gbps") / pl.col("nics")), seconds


def _activity(history: JoinedHistory, span: Span) -> tuple[dict[str, Span], pl.DataFrame]:
    """When each job ran, since its NICs served others before and after; and its checkpoints."""
    columns = ["job", "name", "time", "duration_us"]
    saves = (rows.filter(is_pause(names=CHECKPOINTS)) for rows in read_in_steps(history, "timings", span, columns))
    checkpoints = planned_pauses(pl.concat(saves))
    extents = [
        rows.group_by("job").agg(start=pl.col("time").min(), end=END.max())
        for rows in read_in_steps(history, "collectives", span, ["job", "time", "duration_us"])
    ]
    extents.append(checkpoints.join(pl.concat(extents), on="job", how="semi"))
    whole = pl.concat(extents).group_by("job").agg(pl.col("start").min(), pl.col("end").max())
    return {job: Span(start, last) for job, start, last in whole.iter_rows()}, checkpoints
