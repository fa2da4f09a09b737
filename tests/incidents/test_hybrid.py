"""Jobs with pipeline stages and all-to-alls, seen through their collectives alone."""

import numpy as np
import polars as pl
import pytest

from tests.incidents.clusters import at, incidents_of, origin

COLUMNS = ["time", "duration_us", "host", "comm", "op", "seq", "rank", "nranks", "bytes"]
STAGES, REPLICAS = 4, 3
# The last stage is always the heaviest.
COMPUTE = (0.2, 0.2, 0.2, 0.35)


def pipelines(delay):
    """Each replica passes one batch down its stages. Then each stage sums its gradients, and all ranks their loss."""
    random, rows, time, step = np.random.default_rng(0), [], 0.0, 0

    def call(entered, finished, stage, replica, comm, op, rank, nranks, size):
        rows.append((at(entered), (finished - entered) * 1e6, f"h{stage}{replica}", comm, op, step, rank, nranks, size))

    while time < 600:
        done = np.zeros((STAGES, REPLICAS))
        for stage, replica in np.ndindex(done.shape):
            received = done[stage - 1, replica] + 0.01 if stage else time
            if stage:
                call(time, received, stage, replica, f"pp{replica}", "SendRecv", stage, STAGES, 2**24)
            done[stage, replica] = received + COMPUTE[stage] * random.lognormal(0, 0.01) + delay(time, stage, replica)
        summed = done.max(axis=1) + 0.1
        for stage, replica in np.ndindex(done.shape):
            call(
                done[stage, replica], summed[stage], stage, replica, f"dp{stage}", "AllReduce", replica, REPLICAS, 2**30
            )
            call(
                summed[stage],
                summed.max() + 0.001,
                stage,
                replica,
                "all",
                "AllReduce",
                stage * REPLICAS + replica,
                done.size,
                4,
            )
        time, step = summed.max() + 0.002, step + 1
    return pl.DataFrame(rows, COLUMNS, orient="row").with_columns(job=pl.lit("train"), gpu=0)


DAMAGE = {
    "whole": lambda rows: rows,
    "three in ten lost": lambda rows: rows.sample(fraction=0.7, seed=1),
    "no small ones": lambda rows: rows.filter(pl.col("bytes") > 8192),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_waiting_is_followed_along_a_pipeline_to_its_root(damage):
    rows = pipelines(lambda time, stage, replica: 0.4 * ((stage, replica) == (1, 2) and 240 <= time < 450))
    (incident,) = incidents_of({"collectives": DAMAGE[damage](rows)})
    assert (incident.cause, origin(incident)) == ("straggler", ("h12", None))
    assert incident.lost_gpu_seconds == pytest.approx(210 * 0.4 / 1.48 * 12, rel=0.07)


@pytest.mark.parametrize("damage", DAMAGE)
def test_uneven_stages_are_no_stragglers(damage):
    assert incidents_of({"collectives": DAMAGE[damage](pipelines(lambda *_: 0))}) == []


def test_the_send_and_recv_lines_of_an_all_to_all_count_once():
    rows = [
        (
            at(second),
            6e4 if 200 <= second < 320 else 2e4,
            f"h{rank}",
            "ep",
            "SendRecv",
            6 * second + line,
            rank,
            4,
            2**24,
        )
        for second in range(400)
        for rank in range(4)
        for line in range(6)
    ]
    (incident,) = incidents_of(
        {"collectives": pl.DataFrame(rows, COLUMNS, orient="row").with_columns(job=pl.lit("moe"))}
    )
    assert incident.lost_gpu_seconds == pytest.approx(120 * 0.04 * 4, rel=0.1)
