import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.kafka"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def service(tmp_path):
    from tests.support.service import open_service

    with open_service(tmp_path / "data") as opened:
        yield opened


@pytest.fixture
def client(service):
    from tests.support.service import client_of

    with client_of(service) as opened:
        yield opened
