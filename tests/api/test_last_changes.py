from datetime import timedelta

import pytest

from tailwatch.ingest import last_changes
from tailwatch_pipelines.signals.ports import queue_signals
from tests.support.service import SetClock, client_of, open_service


@pytest.mark.parametrize(
    ("next_stamp", "name", "rise"),
    [(timedelta(), None, (500, 10)), (timedelta(seconds=-350), None, (500, 10)), (timedelta(), "dump.lp", (500, 360))],
    ids=["a last change", "a sender that tried again", "a file that was loaded again"],
)
def test_a_rise_after_repeated_stamps_belongs_to_the_last_interval_without_any_setting(
    tmp_path, next_stamp, name, rise
):
    clock = SetClock()
    changed = clock.now - timedelta(minutes=5)
    with open_service(tmp_path, clock) as service, client_of(service) as client:

        def send(*cells):
            lines = [
                f"ports,device=sw1,port=Et1 {metric}={value}i {time.timestamp():.0f}" for metric, value, time in cells
            ]
            client.post(
                "/api/v1/ingest", params={"name": name} if name else {}, content="\n".join(lines)
            ).raise_for_status()
            clock.advance(seconds=10)

        for turn in range(6):
            send(("drops", 100, changed), ("tx_bytes", turn, clock.now))
        send(("drops", 600, clock.now + next_stamp))
        rows = service.store.read("ports")
    last = queue_signals(rows).drop_nulls("drops").row(-1, named=True)
    assert (last["drops"], last["drops_seconds"]) == rise
    assert (rows["tx_bytes"].count(), rows["drops"].count()) == (6, 3 if not (next_stamp or name) else 2)


def test_a_backlog_whose_pieces_overlap_is_not_searched_for_resting_counters(tmp_path, monkeypatch):
    searched = []
    cells = last_changes._cells
    monkeypatch.setattr(last_changes, "_cells", lambda ports: searched.append(ports.height) or cells(ports))
    clock = SetClock()
    began = (clock.now - timedelta(hours=1)).timestamp()
    with open_service(tmp_path, clock) as service, client_of(service) as client:
        for piece in [1, 0, 3, 2, 5, 4, 7, 6, 9, 8]:
            lines = [f"ports,device=sw1,port=Et1 drops={n}i {began + n * 10:.0f}" for n in (piece, piece + 1)]
            client.post("/api/v1/ingest", content="\n".join(lines)).raise_for_status()
            clock.advance(seconds=1)
        assert service.store.read("ports")["drops"].n_unique() == 11
    assert not searched
