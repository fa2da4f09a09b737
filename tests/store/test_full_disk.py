import resource
import signal

from tests.support.programs import wait_for
from tests.support.rows import ports
from tests.support.service import client_of, open_service, serving


def test_a_nearly_full_disk_pushes_back_until_there_is_room(tmp_path):
    body = ports([0]).write_csv()
    with open_service(tmp_path, store={"min_free_mb": 2**40}) as service, client_of(service) as client:
        response = client.post("/api/v1/ingest", content=body)
        assert (response.status_code, "store.min_free_mb" in response.text) == (503, True)
        assert client.get("/readyz").json()["failing"] == ["store"]
        assert client.get("/api/v1/status").json()["rows"]["ports"] == 0
        service.store.options = service.store.options.model_copy(update={"min_free_mb": 0})
        assert client.post("/api/v1/ingest", content=body).status_code == 200
        assert client.get("/readyz").status_code == 200


def test_writes_that_the_system_refuses_lose_nothing_acknowledged_and_recover_without_a_restart(tmp_path):
    """The kernel's limit on file size fails writes as a full disk does, and needs no privilege."""

    def post(n):
        return client.post("/api/v1/ingest", content=ports(range(1000), device=f"leaf{n}").write_csv()).status_code

    def limit_files_to(size):
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    ignoring = {"preexec_fn": lambda: signal.signal(signal.SIGXFSZ, signal.SIG_IGN)}
    with serving(tmp_path, env={"TAILWATCH_HOUSEKEEPING_SECONDS": "0.2"}, **ignoring) as client:
        assert post(0) == 200
        limit_files_to(100_000)
        statuses = [post(n) for n in range(1, 8)]
        assert set(statuses) <= {200, 503}
        assert 503 in statuses
        limit_files_to(resource.RLIM_INFINITY)
        for n, status in enumerate(statuses, 1):
            if status == 503:
                wait_for(lambda n=n: post(n) == 200)
        wait_for(lambda: client.get("/readyz").is_success)
        client.process.kill()
    with open_service(tmp_path / "data") as service:
        assert service.store.row_counts()["ports"] == 8000
