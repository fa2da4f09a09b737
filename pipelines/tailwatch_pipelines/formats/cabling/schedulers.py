"""Which job runs where, from `squeue --json`, `sacct --json` and `kubectl get pods -o json`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from tailwatch_pipelines.errors import InputError, LimitError
from tailwatch_pipelines.formats.base import Context, Decoded, Format, combine
from tailwatch_pipelines.formats.cabling.sacct import (
    BYTES_A_PLACEMENT,
    NO_NODES,
    TRES_GPUS,
    expand,
    gpu_count,
    gpu_shares,
)
from tailwatch_pipelines.formats.cells import parse_dicts
from tailwatch_pipelines.formats.documents import json_values
from tailwatch_pipelines.job_states import FINAL_STATES
from tailwatch_pipelines.records import PLACEMENTS

# In these states a queued job's end is only its time limit.
_UNFINISHED = {"RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED", "RESIZING", "SIGNALING"}
# JobSet and Kubeflow's trainer, Kubeflow's operators, Volcano, LeaderWorkerSet, and a plain Job.
POD_JOB_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "volcano.sh/job-name",
    "leaderworkerset.sigs.k8s.io/name",
    "job-name",
)
GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
# Why a pod or one of its containers failed, as Slurm would put it.
_POD_STATES = {
    "OOMKilled": "OUT_OF_MEMORY",
    "DeadlineExceeded": "TIMEOUT",
    "Evicted": "PREEMPTED",
    "Preempting": "PREEMPTED",
    "NodeLost": "NODE_FAIL",
}

Item = dict[str, Any]
Rows = list[dict[str, object]]


def _decode(key: str, place: Callable[[Item, Context], Rows], unplaced: str, data: bytes, context: Context) -> Decoded:
    notes = Decoded(understood={key: "placements"})
    rows: Rows = []
    for _, document in json_values(data, context, notes):
        items = document.get(key, [document]) if isinstance(document, dict) else None
        if not isinstance(items, list):
            raise InputError(f"holds no list of {key}")
        # Slurm lists no jobs, beside its errors, when its controller or database is down.
        if errors := document.get("errors"):
            raise InputError(f"Slurm reports {str(errors)[:300]}")
        for number, item in enumerate(items, 1):
            # A rejected item is not kept, since its environment may hold secrets.
            try:
                placed = place(item, context)
            except (ValueError, OverflowError) as error:
                notes.reject(context, None, f"entry {number} of {key}: {error}")
            except (AttributeError, KeyError, TypeError):
                notes.reject(context, None, f"entry {number} of {key} lacks a field, or has one of the wrong type")
            else:
                notes.skip(unplaced, not placed)
                rows += placed
            if len(rows) * BYTES_A_PLACEMENT > context.limits.max_bytes:
                raise LimitError(f"the jobs have over {len(rows):,} hosts in all, past the size limit")
    return combine([notes, parse_dicts(PLACEMENTS, rows, context)])


def _slurm_number(value: Any) -> int | None:
    """Since Slurm 23.02, more and more numbers come as `{"set", "infinite", "number"}`."""
    if isinstance(value, dict):
        value = value["number"] if value.get("set") and not value.get("infinite") else None
    return None if value is None else int(value)


def _as_queued(job: Item) -> Item:
    """sacct's entry under squeue's names."""
    array, het = job.get("array") or {}, job.get("het") or {}
    allocated = (job.get("tres") or {}).get("allocated") or []
    return job | {
        "job_state": job["state"]["current"],
        "start_time": job["time"]["start"],
        "end_time": job["time"].get("end"),
        "array_job_id": array.get("job_id"),
        "array_task_id": array.get("task_id"),
        "het_job_id": het.get("job_id"),
        "het_job_offset": het.get("job_offset"),
        "tres_alloc_str": ",".join(f"{tres['type']}/{tres.get('name')}={tres['count']}" for tres in allocated),
    }


def _slurm_job(job: Item, _: Context) -> Rows:
    is_queued = "job_state" in job
    job = job if is_queued else _as_queued(job)
    states = job["job_state"] if isinstance(job["job_state"], list) else [job["job_state"]]
    start = _slurm_number(job["start_time"])
    # A pending job's times are a forecast. Older releases show a requeued one as only COMPLETING, with such times.
    has_run = "PENDING" not in states and not _UNFINISHED.union(FINAL_STATES).isdisjoint(states)
    if not has_run or not start or job.get("nodes") in (None, "", NO_NODES):
        return []
    name = str(int(job["job_id"]))
    if array := _slurm_number(job.get("array_job_id")):
        name = f"{array}_{_slurm_number(job['array_task_id'])}"
    elif leader := _slurm_number(job.get("het_job_id")):
        name = f"{leader}+{_slurm_number(job['het_job_offset'])}"
    end = _slurm_number(job.get("end_time")) if _UNFINISHED.isdisjoint(states) or not is_queued else None
    hosts = expand(job["nodes"])
    shares = gpu_shares(gpu_count(TRES_GPUS, job.get("tres_alloc_str") or ""), len(hosts))
    state = next((state for state in states if end and state in FINAL_STATES), None)
    row = {"job": name, "start": start, "end": end or None, "name": job.get("name"), "state": state}
    return [row | {"host": host, "gpus": gpus} for host, gpus in zip(hosts, shares, strict=True)]


def _pod(pod: Item, context: Context) -> Rows:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    limits = [container.get("resources", {}).get("limits", {}) for container in spec.get("containers", [])]
    gpus = sum(int(limit.get(resource, 0)) for limit in limits for resource in GPU_RESOURCES)
    has_begun = spec.get("nodeName") and status.get("startTime") and status.get("phase") != "Pending"
    if not (has_begun and (gpus or spec.get("resourceClaims"))):
        return []
    labels = metadata.get("labels", {})
    job = next((labels[label] for label in POD_JOB_LABELS if label in labels), None)
    end = outcome = None
    if status.get("phase") in ("Succeeded", "Failed"):
        states = [container.get("state", {}) for container in status.get("containerStatuses", [])]
        ends = [state["terminated"].get("finishedAt") for state in states if "terminated" in state]
        # An evicted pod's containers may never have reported their end.
        changes = [condition.get("lastTransitionTime") for condition in status.get("conditions", [])]
        if not (end := max(filter(None, ends), default=None) or max(filter(None, changes), default=None)):
            return []
        reasons = [status.get("reason"), *(state.get("terminated", {}).get("reason") for state in states)]
        failure = next((_POD_STATES[reason] for reason in reasons if reason in _POD_STATES), "FAILED")
        outcome = "COMPLETED" if status["phase"] == "Succeeded" else failure
    job = job or re.sub(context.counters.pod_suffix, "", metadata["name"])
    job = context.counters.in_namespace(metadata.get("namespace"), job)
    row = {"job": job, "host": spec["nodeName"], "start": status["startTime"], "end": end, "gpus": gpus or None}
    return [row | {"name": job, "state": outcome}]


class _Page(msgspec.Struct):
    metadata: dict[str, Any] = {}


def next_page(pods: bytes) -> str | None:
    """What Kubernetes wants to be told for the rest of a list."""
    return msgspec.json.decode(pods, type=_Page).metadata.get("continue")


SQUEUE = Format(
    "squeue",
    "Slurm's squeue --json, and the jobs of slurmrestd",
    lambda head: b'"job_state"' in head and b'"jobs"' in head,
    partial(_decode, "jobs", _slurm_job, "jobs that have not begun, or are between two states"),
)
SACCT_JSON = Format(
    "sacct-json",
    "Slurm's sacct --json",
    lambda head: b'"jobs"' in head and bool(re.search(rb'"state":\s*\{\s*"(?:current|reason)"', head)),
    SQUEUE.decode,
)
PODS = Format(
    "pods",
    "kubectl get pods -o json",
    lambda head: b'"apiVersion"' in head and bool(re.search(rb'"kind": ?"Pod(?:List)?"', head)),
    partial(_decode, "items", _pod, "pods that hold no GPU, or do not say when they ran"),
)
