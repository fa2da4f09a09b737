"""Random counters, with queues and repeated counts, give the same totals wherever a user reads them."""

import numpy as np
import polars as pl
import pytest

from tailwatch.store.summaries import Summaries
from tailwatch_pipelines.history import ALWAYS
from tailwatch_pipelines.reports.accept.budgets import port_rates
from tailwatch_pipelines.signals.ports import port_signals, whole_ports
from tests.incidents.clusters import at, during, events_in, feed, port, ring, stack
from tests.support.service import client_of

# All in one minute, so that an event's value is the whole of its counter's increase.
TIMES = np.arange(0, 60, 10)
FLAP_QUEUES = [[None], [None, "phy"], ["driver", "kernel"]]


def random_port(chance, name):
    """Its rows, with every packet counted once or more, and its true totals."""
    drops = {queue: chance.integers(5, 1000, len(TIMES)) for queue in ("0", "3", "rx")}
    drops[None] = drops["0"] + drops["3"]
    flaps = chance.integers(1, 5, len(TIMES))
    outgoing = [[None], ["0", "3"], [None, "0", "3"], [None, "3"]][chance.integers(4)]
    incoming = ["rx"] * chance.integers(2)
    series = [("drops", queue, drops[queue]) for queue in (*outgoing, *incoming)]
    series += [("drops", "phy", drops[None])] * chance.integers(2)
    series += [("link_flaps", queue, flaps) for queue in FLAP_QUEUES[chance.integers(3)]]
    rows = []
    for metric, queue, steps in series:
        values = np.cumsum(steps) + 10**6
        reset = chance.integers(1, 2 * len(TIMES))
        values[reset:] = np.cumsum(steps[reset:])
        place = {"device": "leaf", "port": name, "queue": queue}
        rows += [{"time": at(time), **place, metric: int(value)} for time, value in zip(TIMES, values, strict=True)]
    return rows, (sum(drops[queue][1:].sum() for queue in (None, *incoming)), flaps[1:].sum())


@pytest.mark.parametrize("seed", range(3))
def test_events_series_and_accept_find_the_same_totals(service, monkeypatch, seed):
    chance, rows, drops, flaps = np.random.default_rng(seed), [], {}, {}
    for name in (f"swp{number}" for number in range(12)):
        own, (drops[name], flaps[name]) = random_port(chance, name)
        rows += own
    ports = pl.DataFrame(rows, infer_schema_length=None)
    for _ in range(2):
        feed(service, {"ports": ports.sample(fraction=1, shuffle=True, seed=seed)})
    seconds, client = TIMES[-1], client_of(service)

    def series(route, end, **params):
        span = {"from": at(0).isoformat(), "to": at(end).isoformat()}
        return client.get(f"/api/v1/series/{route}", params=span | params).raise_for_status().json()["rows"]

    def worst(end):
        return {row["port"]: row["drops_per_second"] * seconds for row in series("worst-ports", end, worst_by="drops")}

    signals = port_signals(service.store.read("ports")).group_by("port").agg(pl.sum("drops", "link_flaps"))
    accepted = port_rates(service.history(), ALWAYS, ["drops", "link_flaps"]).with_columns(pl.col("rate") * seconds)
    for counter, totals in (("drops", drops), ("link_flaps", flaps)):
        assert dict(signals["port", counter].rows()) == totals
        assert dict(accepted.filter(counter=counter)["port", "rate"].rows()) == pytest.approx(totals)

    from_samples, from_memory = worst(59), worst(3600)
    monkeypatch.setattr(Summaries, "in_memory", lambda *_: False)
    assert [from_samples, from_memory, worst(3600)] == [pytest.approx(drops)] * 3
    (minute,) = series("fabric", 3600, points=60)
    assert minute["drops_per_second"] * seconds == pytest.approx(sum(drops.values()))

    events = pl.DataFrame([vars(event) for event in events_in(service)], infer_schema_length=None)
    listed = events.filter(kind="link_flap").rename({"value": "link_flaps"})
    assert dict(whole_ports(listed, ["link_flaps"])["port", "link_flaps"].rows()) == flaps


@pytest.mark.parametrize("queues", FLAP_QUEUES)
def test_an_incident_s_evidence_finds_the_same_total(service, queues):
    flaps = [port("c", "mlx5_0", 400, queue=queue, link_flaps=during(150, 270, 0.3)) for queue in queues]
    collectives = ring("abcd", 400, transfer=during(150, 270, 0.8, 0.2))
    (incident,) = feed(service, {"ports": stack(*flaps), "collectives": collectives})
    assert "flapped about 36 times" in incident.evidence[0].summary
