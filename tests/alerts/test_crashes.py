"""A kill leaves the store as it was before one of its writes: the last, or an earlier one if some were deferred."""

from contextlib import suppress

import pytest

from tailwatch.store.results import Results
from tailwatch.store.state import State
from tests.alerts.bench import Bench, finding
from tests.support.service import kill, open_service


class Killed(BaseException):
    pass


class DyingBench(Bench):
    """Is killed just before one of the writes that its alert turns make."""

    def __init__(self, folder, fatal, keeps_deferred, monkeypatch):
        super().__init__(folder)
        self.commits, self._turning, self._keeps_deferred = 0, False, keeps_deferred
        for owner, name in ((Results, "put"), (Results, "delete"), (State, "put"), (State, "write")):
            monkeypatch.setattr(owner, name, self._counted(getattr(owner, name), fatal))

    def _counted(self, write, fatal):
        def counted(owner, *arguments):
            if self._turning and arguments[-1]:
                self.commits += 1
                if self.commits == fatal:
                    raise Killed
            return write(owner, *arguments)

        return counted

    def turn(self):
        while True:
            self._turning = True
            try:
                with suppress(Killed):
                    return super().turn()
            finally:
                self._turning = False
            if self._keeps_deferred:
                self.store.database.flush()
            kill(self.service)
            self.service = open_service(self.folder, self.clock, alerts=self.options)


def outcome(folder, fatal, keeps_deferred=True):
    with pytest.MonkeyPatch.context() as monkeypatch:
        bench = DyingBench(folder, fatal, keeps_deferred, monkeypatch)
        bench.hear("leaf1")
        results, incident = bench.store.results, bench.incident()
        results.put("events", [bench.event("leaf1", age=200), bench.event("leaf2", "swp7", age=90)])
        results.put("findings", [finding("leaf1")])
        bench.put("incidents", incident)
        bench.clock.advance(seconds=20)
        bench.store.results.delete("findings", ["mtu-leaf1"])
        bench.store.results.delete("incidents", ["i1"])
        bench.put("incidents", incident.model_copy(update={"id": "i2", "end": bench.clock()}))
        with bench.service:
            return bench.commits, bench.alerts(), bench.notices()


@pytest.mark.parametrize("keeps_deferred", [True, False])
def test_a_kill_before_any_write_changes_neither_the_alerts_nor_the_messages(tmp_path, keeps_deferred):
    commits, alerts, notices = outcome(tmp_path / "undisturbed", None)
    assert [notice.event for notice in notices] == ["firing"] * 3 + ["resolved"] * 2
    assert commits > 8
    for fatal in range(1, commits + 1):
        assert outcome(tmp_path / str(fatal), fatal, keeps_deferred)[1:] == (alerts, notices), f"write {fatal}"
