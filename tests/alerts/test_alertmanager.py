"""Against the real Alertmanager."""

from contextlib import closing, contextmanager

import httpx
import pytest

from tailwatch.alerts.receivers import HEARTBEAT, AlertmanagerSender
from tailwatch.clock import utc_now
from tests.support.programs import find_program, free_port, running, wait_for
from tests.support.service import SetClock, client_of

CONFIG = """
route: {{receiver: pager, group_by: [alert_id], group_wait: 0s, group_interval: 1s}}
receivers: [{{name: pager, webhook_configs: [{{url: "{url}"}}]}}]
"""


@pytest.fixture
def alertmanager(tmp_path, hook):
    program = find_program("prometheus-alertmanager", "alertmanager")
    (tmp_path / "alertmanager.yml").write_text(CONFIG.format(url=hook.url))

    @contextmanager
    def start(port):
        command = [
            program,
            f"--config.file={tmp_path / 'alertmanager.yml'}",
            f"--storage.path={tmp_path / str(port)}",
            f"--web.listen-address=127.0.0.1:{port}",
            "--cluster.listen-address=",
        ]
        with running(command, tmp_path / "alertmanager.log", port):
            yield lambda: httpx.get(f"http://127.0.0.1:{port}/api/v2/alerts").json()

    return start


def on_the_real_clock(make_bench, *ports):
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    return make_bench(clock=SetClock(utc_now()), alertmanagers=urls, labels={"cluster": "east"})


def sender_of(bench, number=0):
    settings = bench.service.settings
    return closing(AlertmanagerSender("alertmanager", settings.alerts.alertmanagers[number], bench.store, settings))


def real(alerts):
    return [alert for alert in alerts if alert["labels"]["alertname"] != HEARTBEAT]


def test_an_incident_pages_once_under_stable_labels_and_resolves(make_bench, alertmanager, hook):
    def pages():
        return [alert["status"] for body in hook.bodies for alert in real(body["alerts"])]

    port = free_port()
    bench = on_the_real_clock(make_bench, port)
    with alertmanager(port) as listed, sender_of(bench) as sender:
        bench.put("incidents", bench.incident("old", age=90_000, last_seen=bench.ago(89_000), jobs=["old"]))
        bench.put("incidents", bench.incident(cause="unexplained", jobs=['a"b\n{{ .x }} é']))
        sender.send()
        [first] = real(listed())
        assert len(listed()) == 2
        assert first["labels"].items() >= {"alertname": "TailwatchIncident", "cluster": "east"}.items()
        assert first["annotations"]["jobs"] == 'a"b\n{{ .x }} é'
        wait_for(pages)

        bench.put("incidents", bench.incident())
        sender.send()
        [second] = real(listed())
        assert (second["fingerprint"], second["annotations"]["cause"]) == (first["fingerprint"], "pfc_storm")

        bench.clock.now = utc_now()
        bench.put("incidents", bench.incident(end=bench.ago(30)))
        sender.send()
        assert real(listed()) == []
        assert wait_for(lambda: pages()[1:]) == ["resolved"]


def test_a_replica_that_is_down_or_has_forgotten_gets_what_fires_and_delays_no_other(make_bench, alertmanager):
    up, late = free_port(), free_port()
    bench = on_the_real_clock(make_bench, up, late)
    bench.put("incidents", bench.incident())
    with alertmanager(up) as listed_up, sender_of(bench, 0) as to_up, sender_of(bench, 1) as to_late:
        to_late.send()
        to_up.send()
        assert (len(real(listed_up())), to_late.figures.problem) == (1, "no answer (ConnectError)")
        for pause in (1, 60):
            with alertmanager(late) as listed_late:
                assert listed_late() == []
                bench.clock.advance(seconds=pause)
                to_late.send()
                assert (len(real(listed_late())), to_late.figures.problem) == (1, None)


def test_acknowledging_silences_it_there_without_resolving_it(make_bench, alertmanager):
    port = free_port()
    bench = on_the_real_clock(make_bench, port)
    [alert] = bench.put("incidents", bench.incident())
    with alertmanager(port) as listed, sender_of(bench) as sender, client_of(bench.service) as api:
        for method, state in (("POST", "suppressed"), ("POST", "suppressed"), ("DELETE", "active")):
            api.request(method, f"/api/v1/alerts/{alert.id}/acknowledge")
            sender.send()
            [status] = [each["status"] for each in real(listed())]
            assert (status["state"], len(status["silencedBy"])) == (state, state == "suppressed")


def test_one_that_forgot_everything_gets_the_silence_before_the_alert(make_bench, alertmanager, monkeypatch):
    port = free_port()
    bench = on_the_real_clock(make_bench, port)
    [alert] = bench.put("incidents", bench.incident())
    client_of(bench.service).post(f"/api/v1/alerts/{alert.id}/acknowledge")
    with alertmanager(port) as listed, sender_of(bench) as sender:
        request, states = sender.request, set()

        def watched(*arguments, **options):
            answer = request(*arguments, **options)
            states.update(each["status"]["state"] for each in real(listed()))
            return answer

        monkeypatch.setattr(sender, "request", watched)
        sender.send()
    assert states == {"suppressed"}


def test_a_silence_there_holds_only_its_own_cluster_and_ends_with_ours(make_bench, alertmanager):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    east, west = (make_bench(clock=SetClock(utc_now()), alertmanagers=[url], labels={"cluster": c}) for c in "ew")
    [alert], [namesake] = (bench.put("incidents", bench.incident()) for bench in (east, west))
    assert alert.id == namesake.id
    silence = client_of(east.service).post("/api/v1/silences", json={"alert_id": alert.id, "hours": 0.5}).json()
    with alertmanager(port) as listed, sender_of(east) as ours, sender_of(west) as theirs:
        for bench, sender in [(east, ours), (west, theirs)] * 2:
            sender.send()
            bench.clock.advance(seconds=60)
        states = {each["labels"]["cluster"]: each["status"]["state"] for each in real(listed())}
        [mirrored] = httpx.get(f"{url}/api/v2/silences").json()
    assert states == {"e": "suppressed", "w": "active"}
    assert mirrored["endsAt"][:19] == silence["end"][:19]


def test_the_heartbeat_stops_while_the_service_is_failing(make_bench, alertmanager):
    port = free_port()
    bench = on_the_real_clock(make_bench, port)
    with alertmanager(port) as listed, sender_of(bench) as sender:
        sender.send(healthy=False)
        assert (listed(), sender.figures.problem) == ([], None)
        bench.clock.advance(seconds=60)
        sender.send()
        assert [alert["labels"]["alertname"] for alert in listed()] == [HEARTBEAT]
