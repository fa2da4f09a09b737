import json
import logging
import signal
from contextlib import closing

import pytest
import structlog

from tailwatch.alerts.outbox import Outbox
from tailwatch.alerts.receivers import WebhookSender
from tailwatch.clock import utc_now
from tailwatch.config import load_settings
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.incidents.results import Evidence
from tests.alerts.bench import Bench, finding, webhook_server
from tests.support.programs import wait_for
from tests.support.service import SetClock, serving


def sender_of(bench, number=0):
    options = bench.service.settings.alerts
    return closing(WebhookSender("webhook", options.webhooks[number], bench.store, options))


def fire_and_resolve(bench):
    bench.put("incidents", bench.incident())
    bench.put("incidents", bench.incident(end=bench.clock()))


def test_notices_wait_out_failures_and_a_restart_and_arrive_once_in_order(make_bench, hook):
    bench = make_bench(webhooks=[{"url": hook.url}])
    fire_and_resolve(bench)
    hook.refusals += [(503, {}), (429, {"Retry-After": "30"}), (404, {})]
    with sender_of(bench) as sender:
        for pause, calls in ((0, 1), (0, 1), (1, 2), (29, 2), (1, 3)):
            bench.clock.advance(seconds=pause)
            sender.send()
            assert hook.calls == calls
        assert (sender.figures.waiting, sender.figures.problem) == (2, "it answered 404")
    bench.restart()
    with sender_of(bench) as sender:
        sender.send()
        sender.send()
    assert [(body["event"], body["alert"]["state"]) for body in hook.bodies] == [("firing",) * 2, ("resolved",) * 2]


def test_a_refused_or_stale_notice_does_not_block_the_queue(make_bench, hook):
    bench = make_bench(webhooks=[{"url": hook.url}])
    fire_and_resolve(bench)
    bench.clock.advance(hours=25)
    fire_and_resolve(bench)
    hook.refusals.append((400, {}))
    with sender_of(bench) as sender:
        sender.send()
    assert (sender.figures.dropped, [body["event"] for body in hook.bodies]) == (3, ["resolved"])


def test_each_webhook_has_its_own_queue_and_kinds(make_bench, hook, tmp_path):
    (tmp_path / "url").write_text(f"{hook.url}/audit\r\n", encoding="utf-8-sig")
    bench = make_bench(webhooks=[{"url": hook.url}, {"url_file": tmp_path / "url", "kinds": ["audit"]}])
    bench.hear("leaf1")
    bench.put("incidents", bench.incident())
    bench.put("findings", finding("leaf1"))
    with sender_of(bench, 1) as sender:
        sender.send()
    assert ([body["alert"]["kind"] for body in hook.bodies], len(bench.notices())) == (["audit"], 2)
    Outbox(bench.store).keep_only([])
    assert bench.notices() == []


def test_the_url_reaches_no_log_figure_or_stored_value(make_bench, caplog):
    caplog.set_level(logging.DEBUG)
    with structlog.testing.capture_logs() as logs, webhook_server() as hook:
        bench = make_bench(webhooks=[{"url": hook.url}])
        fire_and_resolve(bench)
        hook.refusals += [(400, {}), (500, {})]
        with sender_of(bench) as sender:
            sender.send()
    assert len(logs) == 2
    assert "s3cr3t" not in f"{logs}{caplog.text}{sender.figures}{bench.store.state.under('')}{bench.service.settings}"


@pytest.mark.parametrize(
    "alerts",
    [
        {"webhooks": [{"url": "hooks.example/s3cr3t"}]},
        {"webhooks": [{"url": "http://host:s3cr3t/"}]},
        {"webhooks": [{"url": "http://host/s3cr3t", "format": "xml"}]},
        {"alertmanagers": ["ftp://user:s3cr3t@host"]},
    ],
)
def test_a_mistaken_address_is_refused_without_repeating_it(alerts):
    with pytest.raises(InputError, match=r"alerts\.") as refusal:
        load_settings(alerts=alerts)
    assert "s3cr3t" not in str(refusal.value)


def test_names_stay_text_in_slack_and_fit_its_limits(make_bench, hook):
    bench = make_bench(webhooks=[{"url": hook.url, "format": "slack"}])
    name = "<!channel> *bold* <http://evil.example|click>" + "&" * 4000
    bench.put("incidents", bench.incident(summary=name, evidence=[Evidence(summary=name)]))
    with sender_of(bench) as sender:
        sender.send()
    [message] = hook.bodies
    *blocks, context = message["blocks"]
    assert message["mrkdwn"] is False
    assert message["text"].startswith("[FIRING] &lt;!channel&gt; *bold*")
    assert {block["text"]["type"] for block in blocks} == {"plain_text"}
    assert "<" not in json.dumps([message["text"], blocks])
    assert len(blocks[0]["text"]["text"]) <= 150
    assert blocks[2]["text"]["text"].endswith("&amp;…")
    assert "|Tailwatch>" in context["elements"][0]["text"]
    assert "bold" not in json.dumps(context)


def test_the_real_service_delivers_after_a_sigkill_what_it_could_not_before(tmp_path, hook):
    earlier = Bench(tmp_path / "data", SetClock(utc_now()))
    with earlier.service:
        earlier.store.results.put("incidents", [earlier.incident()])
    env = {"TAILWATCH_ALERTS__WEBHOOKS": json.dumps([{"url": hook.url}]), "TAILWATCH_LOG_LEVEL": "debug"}
    hook.refusals += [(503, {})] * 1000
    with serving(tmp_path, env=env) as client:
        wait_for(lambda: client.get("/api/v1/status").json()["transports"].get("webhook 1", {}).get("problem"))
        assert client.get("/readyz").status_code == 200
        client.process.send_signal(signal.SIGKILL)
    hook.refusals.clear()
    with serving(tmp_path, env=env) as client:
        wait_for(lambda: hook.bodies)
        [alert] = client.get("/api/v1/alerts").json()["items"]
    assert [(body["event"], body["alert"]["id"]) for body in hook.bodies] == [("firing", alert["id"])]
    log = (tmp_path / "serve.log").read_text()
    assert "webhook 1" in log
    assert "s3cr3t" not in log
