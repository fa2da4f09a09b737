"""The CPU that a service takes to watch the demo's live feed of 48 GPUs, once its history is analysed. Both releases
get the same messages at the same time. `demo=SECONDS` sets how long."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from benchmarks import servers
from benchmarks.baseline import releases
from benchmarks.measure import row, table
from tailwatch.demo import story
from tailwatch.demo.feed import LIVE_EVERY_SECONDS, Feed


def run(folder, seconds="90"):
    with ExitStack() as stack:
        services = [
            stack.enter_context(servers.tailwatch(folder / name, env=env, name=name))
            for name, env in releases(folder).items()
        ]
        feed = Feed(datetime.now(UTC) - timedelta(seconds=story.HISTORY_SECONDS))

        def send_news():
            for message in feed.messages(feed.seconds_behind(datetime.now(UTC))):
                for service in services:
                    service.client.post("/api/v1/ingest", content=message).raise_for_status()

        for _ in range(2):
            send_news()
            for service in services:
                service.settle()
        started, before = time.monotonic(), [service.cpu_seconds() for service in services]
        while (elapsed := time.monotonic() - started) < float(seconds):
            send_news()
            time.sleep(LIVE_EVERY_SECONDS)
        cores = [(service.cpu_seconds() - earlier) / elapsed for service, earlier in zip(services, before, strict=True)]
    table("release", "cores", "Tailwatch costs")
    for service, own in zip(services, cores, strict=True):
        row(service.name, f"{own:.3f}", f"{cores[0] / own:.2f}x")
