"""Small inputs in the senders' own formats, and ways to look at what became of them."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from tailwatch.tasks import transport_tasks
from tests.support.programs import wait_for
from tests.support.service import client_of, open_service

START = datetime(2026, 11, 2, tzinfo=UTC)
START_S = int(START.timestamp())
QUICK = {"batch_seconds": 0.05, "refresh_seconds": 0.1}


def at(seconds):
    return START + timedelta(seconds=seconds)


def event(number, device="leaf1"):
    """One gnmic message, whose tx_bytes is its number."""
    tags = {"interface_name": "Ethernet1", "source": f"{device}:6030", "subscription-name": "ports"}
    values = {"/interfaces/interface/state/counters/out-octets": number}
    body = {"name": "ports", "timestamp": (START_S + number) * 10**9, "tags": tags, "values": values}
    return json.dumps([body], separators=(",", ":")).encode()


def events(start, stop):
    return [event(number) for number in range(start, stop)]


def inspector_parts(seq, rank=0):
    return {
        "header": {"id": "0x7f8c496ae9f661", "rank": rank, "n_ranks": 8, "nnodes": 1},
        "metadata": {
            "inspector_output_format_version": "v4.0",
            "dump_timestamp_us": (START_S + seq) * 10**6,
            "hostname": "node01",
            "pid": 100 + rank,
        },
        "coll_perf": {"coll": "AllReduce", "coll_sn": seq, "coll_msg_size_bytes": 1024, "coll_exec_time_us": 50},
    }


def inspector_line(seq, rank=0):
    return json.dumps(inspector_parts(seq, rank), separators=(",", ":")).encode() + b"\n"


def numbers(service):
    return sorted(service.store.read("ports")["tx_bytes"].drop_nulls())


def rejects(service):
    return sorted(service.store.rejects.page(None, 10_000)[0], key=lambda reject: reject.source)


@contextmanager
def transporting(folder, **settings):
    """The service with its transports running, as a client with `.service`."""
    with open_service(folder, **settings) as service, client_of(service, transport_tasks(service.settings)) as client:
        client.service = service
        yield client


def consuming(folder, kafka, *topics, options=None, **settings):
    return transporting(
        folder, kafka={"servers": kafka.servers, "topics": list(topics), **QUICK, **(options or {})}, **settings
    )


def progress(client):
    return wait_for(lambda: client.service.transports.get("kafka"))()


def wait_for_messages(client, count):
    """Until that many messages, and no more, have been stored since the start, and none is left."""
    wait_for(lambda: progress(client)["messages"] >= count and progress(client)["lag"] == 0)
    assert progress(client)["messages"] == count
