"""What is particular to S3: its settings, its refusals and its keys."""

import traceback

import pytest

from tailwatch import extras
from tailwatch.archive.bucket import open_bucket
from tailwatch.config import load_settings
from tailwatch.errors import ArchiveError
from tailwatch.options import ArchiveOptions
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.records import PORTS
from tests.support.programs import free_port

KEYS = {"access_key": "a-key-id", "secret_key": "a-secret"}


def failures(options):
    """Of a write, a read, a listing and a scan, as a log would show them."""
    bucket = open_bucket(ArchiveOptions(**options))

    def scan():
        with bucket.scanning(["x"], PORTS.schema) as rows:
            rows.collect()

    for action in (lambda: bucket.create("x", b"x"), lambda: bucket.read("x"), lambda: bucket.names("x"), scan):
        with pytest.raises(ArchiveError) as caught:
            action()
        yield "".join(traceback.format_exception(caught.value))


@pytest.mark.xdist_group("kafka")
@pytest.mark.parametrize("wrong", KEYS)
def test_a_wrong_key_is_explained_and_no_key_is_shown(s3, wrong):
    options = s3.options(**{wrong: KEYS[wrong]})
    for text in failures(options):
        assert "the server answered" in text
        assert not [name for name in KEYS if options[name] in text]


def test_a_server_that_is_down_is_an_outage():
    for text in failures({"url": "s3://bucket", "endpoint": f"http://127.0.0.1:{free_port()}", **KEYS}):
        assert "the server does not answer" in text


@pytest.mark.xdist_group("kafka")
def test_the_secret_may_be_in_a_file(s3, tmp_path):
    options = s3.options(secret_key_file=tmp_path / "secret")
    (tmp_path / "secret").write_text(options.pop("secret_key") + "\r\n", encoding="utf-8-sig")
    assert open_bucket(ArchiveOptions(**options)).create("x", b"x")


@pytest.mark.parametrize(
    ("archive", "advice"),
    [
        ({"url": "s3://bucket"}, "needs `endpoint`"),
        ({"url": "gs://bucket"}, "s3://bucket/prefix"),
        ({"url": "s3:/bucket"}, "s3://bucket/prefix"),
        ({"url": "s3://me:a-secret@bucket"}, "s3://bucket/prefix"),
        ({"url": "s3://bucket", "endpoint": "localhost:8333", **KEYS}, "https://host:port"),
        ({"url": "s3://bucket", "endpoint": "http://me:a-secret@localhost", **KEYS}, "without a user"),
    ],
)
def test_bad_settings_say_what_to_write(archive, advice):
    with pytest.raises(InputError, match=advice) as caught:
        load_settings(archive=archive)
    assert "a-secret" not in str(caught.value)


def test_without_the_extra_a_folder_works_and_s3_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert open_bucket(ArchiveOptions(url=str(tmp_path))).create("x", b"x")
    with pytest.raises(InputError, match=r"\[scale\]"):
        open_bucket(ArchiveOptions(url="s3://bucket", endpoint="http://127.0.0.1:1", **KEYS))
