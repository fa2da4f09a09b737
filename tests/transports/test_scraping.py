import gzip
import threading
import time

import pytest

from tailwatch.config import load_settings
from tailwatch_pipelines.errors import InputError
from tests.support.programs import free_port, wait_for
from tests.transports.exporters import answering
from tests.transports.telemetry import numbers, transporting

PAGE = b'# TYPE node_network_transmit_bytes_total counter\nnode_network_transmit_bytes_total{device="eth0"} 7\n'
OFTEN = {"interval_seconds": 0.2}


def scrape_status(client):
    wait_for(lambda: "scrape" in client.service.transports)
    return client.get("/api/v1/status").json()["transports"]["scrape"]


def test_an_unchanged_page_is_a_new_sample_of_the_targets_host(tmp_path):
    with answering(lambda request: (200, {"Content-Encoding": "gzip"}, gzip.compress(PAGE))) as url:
        targets = [url, {"url": f"{url}/other", "device": "node02"}]
        with transporting(tmp_path, scrape={"targets": targets, **OFTEN}) as client:
            store = client.service.store
            wait_for(lambda: all(store.read("ports").filter(device=d).height > 2 for d in ("127.0.0.1", "node02")))
            status = scrape_status(client)
    assert (status["target_count"], status["failing"]) == (2, 0)
    assert [(target["url"], target["rows"]) for target in status["targets"]] == [
        (f"{url}/metrics", 1),
        (f"{url}/other", 1),
    ]


def test_failing_targets_are_shown_and_stop_nothing(tmp_path):
    released = threading.Event()
    pages = {
        "/error": (500, {}, b""),
        "/moved": (302, {"Location": "/metrics"}, b""),
        "/login": (200, {}, b"<html>Please log in</html>"),
        "/huge": (200, {}, PAGE * 20_000),
        "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(PAGE * 20_000)),
    }

    def answer(request):
        if request.path == "/hung":
            released.wait()
        return pages.get(request.path, (200, {}, PAGE))

    reasons = {
        "error": "answered 500",
        "moved": "answered 302",
        "login": "no known format",
        "huge": "limits.body_mb",
        "bomb": "over the limit",
        "hung": "scrape.timeout_seconds",
        "closed": "no answer",
    }
    with answering(answer) as url:
        closed = f"http://user:secret@127.0.0.1:{free_port()}/closed?key=secret"
        targets = [url, *(f"{url}{path}" for path in (*pages, "/hung")), closed]
        scrape = {"targets": targets, "timeout_seconds": 1.5, "interval_seconds": 0.5}
        with transporting(tmp_path, scrape=scrape, limits={"body_mb": 1}) as client:

            def all_explained():
                shown = {one["url"].rpartition("/")[2]: one["problem"] for one in scrape_status(client)["targets"]}
                return all(reason in (shown[name] or "") for name, reason in reasons.items()) and not shown["metrics"]

            wait_for(all_explained)
            wait_for(lambda: len(numbers(client.service)) > 1)
            assert "secret" not in client.get("/api/v1/status").text
            assert client.get("/readyz").status_code == 200
            pages.clear()
            released.set()
            wait_for(lambda: scrape_status(client)["failing"] == 1)
            assert scrape_status(client)["targets"][0]["url"].endswith("/closed")


def test_no_more_scrapes_are_in_flight_than_allowed_and_tokens_are_sent(tmp_path):
    in_flight, seen = [], []

    def answer(request):
        in_flight.append(request)
        seen.append((len(in_flight), request.headers["Authorization"]))
        time.sleep(0.1)
        in_flight.remove(request)
        return 200, {}, b""

    (tmp_path / "token").write_text("let-me-in\n")
    with answering(answer) as url:
        targets = [{"url": f"{url}/{number}", "token_file": tmp_path / "token"} for number in range(12)]
        with transporting(tmp_path / "data", scrape={"targets": targets, "concurrency": 2, **OFTEN}) as client:
            wait_for(lambda: all(target["up"] for target in scrape_status(client)["targets"]))
    assert max(count for count, _ in seen) <= 2
    assert {token for _, token in seen} == {"Bearer let-me-in"}


@pytest.mark.parametrize("url", ["ftp://node01/metrics", "http://node01:port/", "http:///metrics"])
def test_a_bad_target_is_a_mistake_in_the_settings(url):
    with pytest.raises(InputError, match=r"scrape\.targets\.0\.url: write it as"):
        load_settings(scrape={"targets": [url]})
