"""Every commit is durable, so a kill at any moment leaves the store as it was before one of them."""

from contextlib import contextmanager, suppress

import pytest

from tailwatch.store.database import Database
from tests.alerts.bench import Bench, finding


class Killed(BaseException):
    pass


class DyingBench(Bench):
    """Is killed just before one of the commits that its alert turns make."""

    def __init__(self, folder, fatal, monkeypatch):
        super().__init__(folder)
        self.commits, self._turning = 0, False
        writing = Database.writing

        @contextmanager
        def counted(database):
            self.commits += self._turning
            if self._turning and self.commits == fatal:
                raise Killed
            with writing(database) as session:
                yield session

        monkeypatch.setattr(Database, "writing", counted)

    def turn(self):
        while True:
            self._turning = True
            try:
                with suppress(Killed):
                    return super().turn()
            finally:
                self._turning = False
            self.restart()


def outcome(folder, fatal):
    with pytest.MonkeyPatch.context() as monkeypatch:
        bench = DyingBench(folder, fatal, monkeypatch)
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


def test_a_kill_before_any_commit_changes_neither_the_alerts_nor_the_messages(tmp_path):
    commits, alerts, notices = outcome(tmp_path / "undisturbed", None)
    assert [notice.event for notice in notices] == ["firing"] * 3 + ["resolved"] * 2
    assert commits > 8
    for fatal in range(1, commits + 1):
        assert outcome(tmp_path / str(fatal), fatal)[1:] == (alerts, notices), f"killed before commit {fatal}"
