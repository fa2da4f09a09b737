import pytest

from tests.support.s3 import s3  # noqa: F401


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.xdist_group("kafka"))])
def archive(request, tmp_path):
    """The settings of an empty archive of each kind."""
    if request.param == "folder":
        return {"url": str(tmp_path / "archive")}
    return request.getfixturevalue("s3").options()
