"""A parameter that a route does not take changes nothing, and is named."""

from tailwatch.api.parameters import FIELD, HEADER

ROWS = "time,job,name,duration_us\n1800000000,a,step,1\n1800000000,b,step,1\n"


def test_an_unknown_parameter_is_named_with_its_nearest_and_refused_on_request(client):
    client.post("/api/v1/ingest", content=ROWS).raise_for_status()
    answer = client.get("/api/v1/records/timings?jobb=a")
    assert answer.json() == client.get("/api/v1/records/timings").json() | {FIELD: [{"name": "jobb", "nearest": "job"}]}
    assert answer.headers[HEADER] == "unknown parameter 'jobb' (did you mean job?)"
    export = client.get("/api/v1/export/timings?form=csv")
    assert export.content.startswith(b"PAR1") and "did you mean format?" in export.headers[HEADER]
    refusal = client.get("/api/v1/records/timings?jobb=a&strict=true")
    assert (refusal.status_code, refusal.json()) == (422, {"detail": answer.headers[HEADER]})
    assert client.post("/api/v1/ingest?jobs=c&strict=1", content=ROWS.replace(",a,", ",c,")).status_code == 422
    assert len(client.get("/api/v1/records/timings?strict=true&limit=5&from=0").json()["items"]) == 2


def test_a_kind_that_no_event_has_is_named_too(client):
    answer = client.get("/api/v1/events?kind=link_dwon")
    assert answer.json()[FIELD] == [{"name": "kind", "value": "link_dwon", "nearest": "link_down"}]
    assert answer.headers[HEADER] == "unknown kind 'link_dwon' (did you mean link_down?)"
    statuses = [client.get(f"/api/v1/events?strict=1&kind={kind}").status_code for kind in ("x", "Link_Down", "")]
    assert statuses == [422, 200, 200]


def test_what_grafana_and_influxdb_senders_add_is_no_mistake(client):
    assert HEADER not in client.get("/api/v1/series/sources?from=0&to=1").headers
    line = "ports,device=a,port=1 drops=1i 1800000000000000000"
    written = client.post("/api/v2/write?org=o&bucket=b&precision=ns", content=line)
    assert (written.status_code, HEADER in written.headers) == (204, False)
    assert "did you mean precision?" in client.post("/write?db=d&precison=s", content=line).headers[HEADER]


def test_any_name_stays_text_and_many_stay_short(client):
    answer = client.get(
        "/api/v1/incidents", params={'é\r\nX: "y': "", "": "1"} | {"z" * 99 + str(n): 1 for n in range(50)}
    )
    assert answer.json()[FIELD][0] == {"name": 'é\r\nX: "y', "nearest": None}
    assert "%0D%0A" in answer.headers[HEADER] and len(answer.headers[HEADER]) < 1_000
