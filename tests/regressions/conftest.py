import pytest

from tests.support.service import SetClock, open_service


@pytest.fixture
def clock():
    return SetClock()


@pytest.fixture
def service(tmp_path, clock):
    with open_service(tmp_path / "data", clock, regressions={"window_minutes": 10}) as service:
        yield service
