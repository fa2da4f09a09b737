import pytest

from tests.alerts.bench import Bench, webhook_server
from tests.support.service import client_of


@pytest.fixture
def make_bench(tmp_path):
    made = []

    def make(**options):
        made.append(Bench(tmp_path / f"data{len(made)}", **options))
        return made[-1]

    yield make
    for each in made:
        each.service.close()


@pytest.fixture
def bench(make_bench):
    return make_bench()


@pytest.fixture
def api(bench):
    with client_of(bench.service) as client:
        yield client


@pytest.fixture
def hook():
    with webhook_server() as server:
        yield server
