from pathlib import Path

import pytest

from tests.incidents import dead_jobs as dead
from tests.incidents.dead_jobs import completion, dumps, entry, exited, kernel, ranks, slurm, timeouts, xid
from tests.support.shared import SHARED, needs_shared

REAL = Path(__file__).parent / "dumps"
ALL_BUT_5 = timeouts([0, 1, 2, 3, 4, 6, 7])
ALL = timeouts(range(8))


@pytest.mark.parametrize(
    ("fault", "files", "cause", "blame", "origins"),
    [
        ("sleeps", "rank_*", "hang", "unknown", [3]),
        ("sleeps", "train.txt", "hang", "unknown", [3]),
        ("killed", "*", "crash", "unknown", [3]),
        ("other_call", "*", "hang", "program", []),
        ("other_size", "*", "crash", "program", [3]),
        ("raises", "*", "crash", "program", [3]),
    ],
)
def test_real_runs_of_pytorch(fault, files, cause, blame, origins):
    (incident,) = dead.incidents_in(REAL / fault / files)
    assert (incident.cause, incident.deaths[0].blame, ranks(incident)) == (cause, blame, origins)
    # Of two ranks that disagree, nothing says which is wrong.
    assert origins or ranks(incident, "suspect") == [2, 3]


def test_the_dumps_of_a_job_that_finished_show_nothing():
    assert dead.incidents_in(REAL / "none") == []


@needs_shared
@pytest.mark.parametrize(("run", "origins"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])])
def test_injected_faults(run, origins):
    (incident,) = dead.incidents_in(SHARED / "real/flight-recorder" / run)
    assert (ranks(incident), len(ranks(incident, "victim"))) == (origins, 14)


DONE, WAITS = entry("0", 8, state="completed"), entry("0", 9)
PAIRS = {"0": list(range(8)), "a": [0, 1], "b": [2, 3], "p": [0, 2]}
EARLY = entry("p", 3, "recv 0<-1")


@pytest.mark.parametrize(
    ("odd", "origins", "suspects", "told"),
    [
        ({2: [DONE], 6: [DONE]}, [2, 6], [], "never entered all_reduce 9"),
        ({2: [DONE, entry("b", 4)], 3: [DONE]}, [3], [], "never entered all_reduce 4 of group b"),
        ({2: [DONE, entry("b", 4), WAITS], 3: [entry("b", 4, state="completed"), WAITS]}, [2], [], "never finished"),
        ({5: None}, [5], [], "left no dump"),
        ({5: None, 2: [DONE]}, [2], [5], "never entered"),
        ({5: [DONE, entry("0", 9, "broadcast")]}, [5], [], "rank 5 called broadcast"),
        ({5: [DONE, entry("0", 9, size=32)]}, [5], [], "all_reduce on 32"),
        ({1: [DONE, entry("a", 4)], 0: [DONE, WAITS]}, [1], [], "wait for each other"),
        ({0: [DONE, entry("p", 3, "recv 0<-1")], 2: [DONE]}, [2], [], "never entered"),
        (
            {rank: [DONE, WAITS, entry("0", 10)] for rank in range(8) if rank != 5},
            [5],
            [0, 1, 2, 3, 4, 6, 7],
            "never queued",
        ),
        ({}, [], list(range(8)), "none finished"),
    ],
)
def test_waiting_is_followed_to_those_that_wait_for_nobody(tmp_path, odd, origins, suspects, told):
    entries = {rank: own for rank in range(8) if (own := odd.get(rank, [DONE, WAITS]))}
    (incident,) = dead.incidents_in(dead.write(tmp_path, dumps(entries, PAIRS)))
    assert (ranks(incident), ranks(incident, "suspect")) == (origins, suspects)
    assert len(ranks(incident, "victim")) == 8 - len(origins + suspects)
    assert told in incident.evidence[0].summary
    assert (incident.cause, incident.lost_gpu_seconds, incident.deaths[0].state) == ("hang", 4800, "hung")


def test_a_receive_that_was_posted_early_excuses_nobody(tmp_path):
    groups = {"a": [0, 1], "p": [0, 2], "q": [1, 3], "0": [0, 1, 2, 3]}
    entries = {0: [EARLY], 1: [entry("q", 3, "recv 0<-1"), entry("a", 4)], 2: [DONE, WAITS], 3: [DONE, WAITS]}
    (incident,) = dead.incidents_in(dead.write(tmp_path, dumps(entries, groups)))
    assert ranks(incident) == [0]


def test_dumps_taken_of_a_running_job_show_no_hang(tmp_path):
    entries = {rank: [entry("0", 10 * rank + 1, state="completed"), entry("0", 10 * rank + 2)] for rank in range(8)}
    assert dead.incidents_in(dead.write(tmp_path, dumps(entries))) == []


def test_a_cut_dump_is_reported_and_blames_nobody(tmp_path, capsys):
    files = dumps({rank: [DONE, WAITS][: 1 if rank == 2 else 2] for rank in range(8)})
    files["dumps/rank_6"] = files["dumps/rank_6"][:200]
    (incident,) = dead.incidents_in(dead.write(tmp_path, files))
    assert (ranks(incident), ranks(incident, "suspect")) == ([2], [])
    assert "rank 6's dump is not readable: the pickle is cut short" in capsys.readouterr().err


LINK_DOWN = kernel("n1", 1, "mlx5_core 0000:5e:00.0 ib0: Link down")
OOM = kernel("n2", 1, "Out of memory: Killed process 905 (python)")
ABSENT = "\t     [3] finished collective #8, but didn't join collective #9 (count from 1)\n"
RAS = "  1 job process is considered dead (unreachable)\n  Process 903 on node 10.0.0.1 managing GPU 1\n"


@pytest.mark.parametrize(
    ("log", "syslog", "expected"),
    [
        (ALL_BUT_5, "", ("hang", "unknown", "unknown", "restart", "n2")),
        (ALL_BUT_5, xid("n2", 1, 79) + xid("n0", 605, 119), ("hang", "gpu", "no", "drain", "n2")),
        (ALL, xid("n1", 6, 119), ("hang", "gpu", "no", "reset", "n1")),
        (ALL, xid("n1", -100, 119) + xid("n9", 0, 79) + xid("n1", 0, 31),
         ("hang", "unknown", "unknown", "restart", None)),
        (ALL + ABSENT, LINK_DOWN, ("hang", "unknown", "no", "restart", "n1")),
        (ALL + RAS, "", ("hang", "unknown", "unknown", "restart", "n1")),
        (ALL_BUT_5 + timeouts([5], "BROADCAST"), "", ("hang", "program", "no", "fix_code", "n2")),
        ("[rank3]: RuntimeError: CUDA error: an illegal memory access\n" + exited(3, 1, 5), xid("n1", 1, 31),
         ("crash", "program", "no", "fix_code", "n1")),
        (exited(5, -9, 3) + exited(4, -15, 3), OOM, ("crash", "program", "no", "fix_code", "n2")),
        (completion(0, 1) + completion(4, 3, 5) + exited(0, -6, 40), LINK_DOWN,
         ("link_down", "network", "yes", "drain", "n1")),
        (completion(0, 1) + exited(0, -6, 40), "", ("crash", "unknown", "unknown", "restart", None)),
        (completion(0, 1) + completion(2, 3) + completion(6, 1) + exited(0, -6, 40), "",
         ("crash", "network", "yes", "drain", "n1")),
        (exited(2, -11, 2) + completion(0, 1) + exited(0, -6, 40), "", ("crash", "unknown", "no", "restart", "n1")),
        (completion(0, 1) + "srun: error: Node failure on n1\n" + slurm(300, " DUE TO NODE FAILURE"), "",
         ("crash", "host", "no", "drain", "n1")),
    ],
    ids=range(14),
)  # fmt: skip
def test_the_first_cause(tmp_path, log, syslog, expected):
    report = dead.report_on(tmp_path, log, syslog=syslog)
    ((incident,), (death,)) = report.incidents, report.deaths
    culprit = report.culprit and report.culprit.device
    assert (incident.cause, death.blame, report.network, death.action, culprit) == expected
    assert (report.state, report.lost_gpu_seconds, report.next_step) == ("failed", 620 * 8, death.next_step)
    assert [one.time for one in report.timeline] == sorted(one.time for one in report.timeline)


@pytest.mark.parametrize(
    ("log", "state"),
    [
        (slurm(2, " DUE TO TIME LIMIT") + completion(0, 1) + exited(0, 1, 4), "TIMEOUT"),
        (slurm(2) + "[rank1]: KeyError: 1\n" + exited(0, -9, 4), "CANCELLED by 7"),
        (exited(0, -15, 4), "PREEMPTED"),
        (completion(0, 1, 5) + exited(0, -11, 4), "COMPLETED"),
    ],
    ids=range(4),
)
def test_a_job_that_was_ended_on_purpose_has_not_failed(tmp_path, log, state):
    report = dead.report_on(tmp_path, log, sacct=dead.sacct(state, 5), syslog=xid("n1", 3, 43))
    assert (report.state in ("failed", "hung"), report.incidents, report.next_step) == (False, [], None)


@pytest.mark.parametrize(("code", "seconds", "is_hung"), [(79, 2, True), (43, 2, False), (79, 3000, False)])
def test_a_job_that_is_silent_until_its_time_limit_hung_if_hardware_failed_as_it_stopped(
    tmp_path, code, seconds, is_hung
):
    log = slurm(7200, " DUE TO TIME LIMIT")
    report = dead.report_on(tmp_path, log, sacct=dead.sacct("TIMEOUT", 7205), syslog=xid("n1", seconds, code))
    assert (report.state, report.culprit and report.culprit.device) == (
        ("hung", "n1") if is_hung else ("unknown", None)
    )
    assert report.summary.endswith("It reached its time limit.")


@pytest.mark.parametrize(("last_step", "origins"), [(12, [5]), (120, [])])
def test_a_last_step_after_the_stuck_call_was_queued_is_not_going_on(tmp_path, last_step, origins):
    report = dead.report_on(tmp_path, dead.steps(0, last_step) + ALL_BUT_5)
    assert [rank for one in report.incidents if one.deaths for rank in ranks(one)] == origins


def test_a_job_that_reached_its_deadline_is_said_to_have(tmp_path):
    report = dead.report_on(tmp_path, slurm(7200, ""), sacct=dead.sacct("DEADLINE", 7205))
    assert report.summary.endswith("It reached its deadline.")


def test_a_kernel_log_without_a_host_is_named_as_unused(tmp_path):
    dmesg = f"[{dead.stamp(1, '%a %b %d %H:%M:%S %Y')}] NVRM: Xid (PCI:0000:28:00): 79, pid=1, name=python\n"
    report = dead.report_on(tmp_path, ALL, sacct=dead.sacct(), dmesg=dmesg)
    assert any("dmesg is not used, since it names no host" in gap.message for gap in report.not_seen)


def test_with_too_little_evidence_it_names_the_settings(tmp_path):
    report = dead.report_on(tmp_path, "", sacct=dead.sacct(end=5))
    assert (report.state, report.network, report.culprit) == ("failed", "unknown", None)
    assert "TORCH_NCCL_TRACE_BUFFER_SIZE" in report.not_seen[0].fix


def test_dumps_in_a_folder_of_their_own_join_their_job(tmp_path):
    files = dumps({rank: [DONE, WAITS][: 1 if rank == 2 else 2] for rank in range(8)})
    (incident,) = dead.report_on(tmp_path, ALL, **files).incidents
    assert [(one.device, one.gpu, one.rank) for one in incident.culprits[:1]] == [("n1", 0, 2)]


def test_dumps_and_kernel_logs_in_another_zone_join_their_job(tmp_path):
    early = [one | {"time_created_ns": one["time_created_ns"] - 2 * 3600 * 10**9} for one in (DONE, WAITS)]
    files = dumps({rank: early[: 1 if rank == 3 else 2] for rank in range(8)})
    (incident,) = dead.report_on(tmp_path, ALL, syslog=xid("n1", 1 - 7200, 79), **files).incidents
    assert (incident.start, ranks(incident), incident.deaths[0].blame) == (dead.STOP, [3], "gpu")


def test_a_dmesg_is_placed_by_its_name_and_its_process(tmp_path):
    dmesg = "[ 99.5] NVRM: Xid (PCI:0000:28:00): 79, pid={}, name=python\n"
    assert dead.report_on(tmp_path, ALL, **{"dmesg-n2.txt": dmesg.format(905)}).culprit.rank == 5
    report = dead.report_on(tmp_path, ALL, **{"dmesg-n2.txt": dmesg.format(17)})
    assert report.culprit is None
    assert any("the time of this is unknown" in gap.message for gap in report.not_seen)


def test_lost_work_and_restarts_stand_beside_the_cost(tmp_path):
    saved = f"time,job,name,duration_us\n{dead.stamp(-70)},41,checkpoint,10000000\n"
    log = ALL_BUT_5 + dead.INITS + dead.steps(700, 800) + timeouts(range(1, 8), seconds=1400)
    report = dead.report_on(tmp_path, log, sacct=dead.sacct(end=1410), saved=saved)
    costs = [(one.lost_work_gpu_seconds, one.restart_seconds) for one in report.deaths]
    assert (costs[0], costs[1][1], report.lost_gpu_seconds) == ((60 * 8, 100), None, (600 + 610) * 8)
    assert sorted(rank for one in report.incidents for rank in ranks(one)) == [0, 5]
    assert [one.seconds for one in report.restarts] == [100]


def test_the_counters_tell_a_dead_link_from_a_dead_peer(tmp_path):
    cables = "a_device,a_port,b_device,b_port\n" + "".join(f"n{n},mlx5_0,leaf,swp{n}\n" for n in range(4))
    ports = "time,device,port,link_up\n" + "".join(
        f"{dead.stamp(time)},leaf,swp{n},{int(n != 1 or time <= 0)}\n"
        for time in range(-120, 200, 10)
        for n in range(4)
    )
    report = dead.report_on(tmp_path, completion(0, 1) + exited(0, -6, 40), cables=cables, ports=ports)
    assert (report.network, report.culprit.device, report.culprit.peer_port) == ("yes", "n1", "swp1")
    assert [(one.cause, len(one.deaths)) for one in report.incidents] == [("link_down", 1)]
