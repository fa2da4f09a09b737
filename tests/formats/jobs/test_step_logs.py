"""Work, pauses and job names in training logs. The lines follow Megatron-LM's and torchtitan's source."""

import gzip
from datetime import timedelta

import polars as pl
import pytest

from tailwatch.store.sealing import seal_everything
from tailwatch.transports.kafka.decoding import Origin
from tailwatch.transports.shipping.lines import Reading, standalone
from tailwatch_pipelines.duplicates import new_rows
from tailwatch_pipelines.records import TIMINGS
from tests.formats.reading import NOW, TEN, cells, decode
from tests.support.service import SetClock, open_service, store_records


def stamp(second):
    return "" if second is None else f"[{TEN + timedelta(seconds=second):%Y-%m-%d %H:%M:%S}] "


def step(second, number, ms=2000):
    return (
        f" {stamp(second)}iteration {number:8}/    9000 | consumed samples: 512 | "
        f"elapsed time per iteration (ms): {ms:.1f} | global batch size:   256 | lm loss: 2.1E+00 |"
    )


def saving(second, number):
    return f"{stamp(second)}saving checkpoint at iteration {number:7} to /secret in torch_dist format"


def saved(second, number):
    return f"  {stamp(second)}successfully saved checkpoint from iteration {number:7} to /secret [ t 1/1, p 1/1 ]"


def validated(number):
    return f" validation loss at iteration {number} | lm loss value: 8.5E+00 | "


def titan(second, text, rank=0):
    return f"[rank{rank}]:[titan] {stamp(second).strip('[] ')},000 - root - INFO - {text}"


def titan_step(second, number):
    return titan(second, f"\x1b[31mstep: {number:2}  \x1b[32mloss:  2.1000")


def titan_eval(second, number, rank=0):
    return titan(second, f"\x1b[33mvalidate step: {number:2}  \x1b[32mloss:  2.3000", rank)


def titan_saved(second, took, rank=0):
    return titan(second, f"Finished saving the checkpoint (or staging if async is enabled)in {took:.2f} seconds.", rank)


SCHEDULED = "  scheduled an async checkpoint save at iteration      10 to /secret"
BANNER = "[before the start of training step] datetime: 2026-03-14 10:50:00"
TITAN_SAVING = titan(20, "Saving the checkpoint (or staging if async is enabled).")
TITAN_BATCH = "Trainer is initialized with local batch size 8, global batch size 64, gradient accumulation steps 1, "
TITAN_START = [titan(0, TITAN_BATCH + "sequence length 100"), titan(0, "Training starts at step 1"), titan_step(2, 1)]

# Step 10 ends at second 20, and a step takes 2 s. Each case gives the lines after it, and (name, start, end).
MEGATRON_CASES = {
    "both timed": ([saving(21, 10), saved(80, 10), step(100, 20)], [("checkpoint", 21, 80)]),
    "end timed": ([saving(None, 10), saved(80, 10), step(100, 20)], [("checkpoint", 20, 80)]),
    "start timed": ([saving(21, 10), saved(None, 10), step(100, 20)], [("checkpoint", 21, 80)]),
    "neither timed": ([saving(None, 10), saved(None, 10), step(100, 20)], [("checkpoint", 20, 80)]),
    "between step lines": ([saving(None, 15), saved(90, 15), step(100, 20)], [("checkpoint", 30, 90)]),
    "last": ([saving(None, 10), saved(80, 10)], [("checkpoint", 20, 80)]),
    "eval": ([validated(10), step(100, 20)], [("eval", 20, 80)]),
    "timer left running": ([validated(10), step(100, 20, 8000)], [("eval", 20, 80)]),
    "slow steps after": ([validated(10), step(120, 20, 4000)], [("eval", 20, 80)]),
    "eval, then save": (
        [validated(10), saving(50, 10), saved(80, 10), step(100, 20)],
        [("checkpoint", 50, 80), ("eval", 20, 50)],
    ),
    "no time between them": (
        [validated(10), saving(None, 10), saved(80, 10), step(100, 20)],
        [("checkpoint", 20, 80), ("eval", 20, 80)],
    ),
    "in the background": (
        [saving(None, 10), SCHEDULED, step(45, 20), saved(60, 10), step(65, 30)],
        [("checkpoint", 20, 25)],
    ),
    "never finished": ([saving(21, 10), step(3020, 20)], []),
    "restart": ([saving(None, 10), saved(None, 10), BANNER, step(3020, 20)], []),
}
TITAN_CASES = {
    "save": (
        [TITAN_SAVING, titan_saved(80, 60), titan_saved(81, 61, 1), titan_step(100, 20)],
        [("checkpoint", 20, 80)],
    ),
    "start timed": (
        [TITAN_SAVING, "Finished staging the checkpoint in 60.00 seconds.", titan_step(100, 20)],
        [("checkpoint", 20, 80)],
    ),
    "between step lines": ([titan_saved(90, 60), titan_step(100, 20)], [("checkpoint", 30, 90)]),
    "eval": ([titan_eval(80, 10), titan_eval(81, 10, 1), titan_step(100, 20)], [("eval", 20, 80)]),
    "eval between step lines": ([titan_eval(90, 15), titan_step(100, 20)], [("eval", 30, 90)]),
    "save, then eval": (
        [titan_saved(50, 20), titan_eval(90, 15), titan_step(100, 20)],
        [("checkpoint", 30, 50), ("eval", 50, 90)],
    ),
}
LOGS = {f"megatron, {name}": ([step(20, 10), *rest], want) for name, (rest, want) in MEGATRON_CASES.items()} | {
    f"torchtitan, {name}": ([*TITAN_START, titan_step(20, 10), *rest], want)
    for name, (rest, want) in TITAN_CASES.items()
}


def log(*lines):
    return "".join(f"{line}\n" for line in lines)


def pauses(timings, origin=TEN):
    rows = timings.filter(pl.col("name") != "step").select("name", "time", "duration_us").rows()
    return sorted((name, (start := (time - origin).total_seconds()), start + us / 1e6) for name, time, us in rows)


@pytest.mark.parametrize("name", LOGS)
def test_an_announced_pause_is_covered(name):
    lines, expected = LOGS[name]
    timings = decode(log(*lines)).records["timings"]
    assert pauses(timings) == expected
    steps = timings.filter(name="step")
    assert set(steps["work"]) == {256 if "megatron" in name else 6400}
    if "torchtitan" in name:
        assert steps["duration_us"].to_list() == [2e6, 2e6]


@pytest.mark.parametrize("lines_a_piece", [1, 2, 3])
@pytest.mark.parametrize("name", LOGS)
def test_a_shipped_log_stores_the_rows_of_the_whole_file(name, lines_a_piece):
    lines, reading, stored = LOGS[name][0], Reading(), TIMINGS.empty()
    for at in range(0, len(lines), lines_a_piece):
        data, _, reading = standalone(reading, log(*lines[at : at + lines_a_piece]).encode(), at_start=not at)
        assert b"secret" not in data
        if data and (rows := decode(data).records.get("timings")) is not None:
            stored = pl.concat([stored, new_rows(TIMINGS, rows, stored)])
    assert stored.sort("name", "time").rows() == decode(log(*lines)).records["timings"].sort("name", "time").rows()


def test_a_pause_in_a_log_without_times_is_what_the_steps_took_longer():
    decoded = decode(log(step(None, 10), validated(10), step(None, 20, 8000)))
    assert pauses(decoded.records["timings"], NOW) == [("eval", -80, -20)]


def test_work_is_empty_where_the_log_does_not_give_it():
    assert cells(decode(log(titan_step(2, 1), titan_step(20, 10))), "timings", "work") == [None]


@pytest.mark.parametrize(
    ("source", "given", "job"),
    [
        ("logs/slurm-8812.out", None, "8812"),
        ("slurm-8812_3.out.gz", None, "8812_3"),
        ("logs/slurm-8812.out", "llm", "llm"),
        ("logs/train-8812.out", None, "logs"),
    ],
)
def test_slurms_log_is_its_own_job(source, given, job):
    text = log(step(20, 10)).encode()
    decoded = decode(gzip.compress(text) if source.endswith(".gz") else text, source=source, job=given)
    assert cells(decoded, "timings", "job") == [job]


def test_kafka_keeps_the_name_of_slurms_log_and_of_no_other():
    files = [Origin.of((("path", path),)).file for path in (b"/a/slurm-8812.out", b"/a/rank0.log")]
    assert files == ["slurm-8812.out", "message"]


@pytest.mark.parametrize("sealed", [False, True])
def test_rows_that_were_stored_with_less_are_stored_once(tmp_path, sealed):
    text = log(step(20, 10), step(40, 20))
    jobs = decode("JobID|Start|End|NodeList|AllocTRES\n7|2026-03-14T10:00:00|Unknown|gpu[1-2]|gres/gpu=16\n").records
    with open_service(tmp_path, SetClock()) as service:
        store_records(service, {"timings": decode(text, source="logs/a.out").records["timings"].drop("work")})
        store_records(service, {"placements": jobs["placements"].drop("gpus")})
        if sealed:
            seal_everything(service.store)
        store_records(service, decode(text, source="logs/slurm-7.out").records | jobs)
        assert service.store.read("timings")["work"].to_list() == [None, None]
        assert service.store.read("placements")["gpus"].to_list() == [None, None]


def test_like_logs_of_two_jobs_are_both_stored_and_each_once(tmp_path):
    with open_service(tmp_path, SetClock()) as service:
        for source, job in (("slurm-7.out", None), ("slurm-8.out", None), ("slurm-7.out", None), ("a.out", "8")):
            store_records(service, decode(log(step(20, 10)), source=source, job=job).records)
        assert sorted(service.store.read("timings")["job"]) == ["7", "8"]
