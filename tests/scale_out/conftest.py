import pytest

from tests.scale_out.cluster import ray_cluster
from tests.support.s3 import s3  # noqa: F401


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.xdist_group("kafka"))])
def archive(request, tmp_path):
    """The settings of an empty archive of each kind."""
    if request.param == "folder":
        return {"url": str(tmp_path / "archive")}
    return request.getfixturevalue("s3").options()


@pytest.fixture(scope="package")
def ray_environment(tmp_path_factory):
    with ray_cluster(tmp_path_factory.mktemp("ray")) as environment:
        yield environment
