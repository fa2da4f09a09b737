"""What the GPUs report. One that waits in a collective reads as fully used, as a real one does."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from tailwatch.demo.simulator.scenario import Fault
from tailwatch.demo.simulator.training import Training
from tailwatch.demo.simulator.wiring import Floats, Wiring

FULL_CLOCK_MHZ = 1980.0
THERMAL_SLOWDOWN = 0x20


def sample_gpus(
    times: Floats,
    interval: float,
    wiring: Wiring,
    trainings: Sequence[Training],
    faults: Mapping[Fault, float],
    random: np.random.Generator,
) -> pl.DataFrame:
    """Each GPU's mean activity over the interval before each time."""
    shape = (len(times), wiring.fabric.gpus)
    computing, communicating = np.zeros(shape), np.zeros(shape)
    job = np.zeros(shape[1], dtype=np.int64)
    for number, training in enumerate(trainings, start=1):
        computing[:, training.gpus] = training.computing.between(times - interval, times) / interval
        communicating[:, training.gpus] = training.communicating.between(times - interval, times) / interval
        job[training.gpus] = number
    slowed = np.zeros(shape[1])
    for fault, level in faults.items():
        if fault.cause == "straggler":
            slowed[wiring.gpu_of(fault)] = level
        elif fault.cause == "hang":
            communicating[:, wiring.gpu_of(fault)] = 0.0
    gpu = np.tile(np.arange(shape[1]), len(times))
    work = computing * random.uniform(0.98, 1.02, shape)
    readings = {
        "util": np.minimum(computing + communicating, 1.0).round(2),
        "sm_active": (0.92 * work + 0.12 * communicating).round(3),
        "tensor_active": (0.55 * work).round(3),
        "dram_active": (0.40 * work + 0.08 * communicating).round(3),
        "power_w": (90 + 560 * work / (1 + slowed) + 60 * communicating).round(1),
        "temp_c": (34 + 36 * work + 18 * (slowed > 0)).round(),
    }
    return pl.DataFrame(
        {
            "time": np.repeat(times, shape[1]),
            "host": wiring.host_names.gather(gpu // wiring.fabric.gpus_per_host),
            "gpu": gpu % wiring.fabric.gpus_per_host,
            "job": pl.Series([None, *(training.job.name for training in trainings)], dtype=pl.String).gather(job[gpu]),
            "sm_clock_mhz": (FULL_CLOCK_MHZ / (1 + slowed)).round()[gpu],
            "throttle_reasons": np.where(slowed > 0, THERMAL_SLOWDOWN, 0)[gpu],
            **{name: values.ravel() for name, values in readings.items()},
        }
    )
