"""Where the archive is, and how it is reached."""

import re
from typing import Self
from urllib.parse import urlsplit

from pydantic import FilePath, PositiveFloat, SecretStr, field_validator, model_validator

from tailwatch_pipelines.options import Options

_BUCKET_URL = re.compile(r"s3://[A-Za-z0-9._-]+(/[A-Za-z0-9_=-][A-Za-z0-9._=-]*)*")


class ArchiveOptions(Options):
    url: str | None = None
    """A shared folder, or `s3://bucket/prefix`. Without it, everything stays in the store's folder."""
    endpoint: str | None = None
    """The S3 server, such as `https://s3.eu-west-1.amazonaws.com`."""
    region: str = "us-east-1"
    """The bucket's region. Servers that have no regions expect the default."""
    access_key: SecretStr | None = None
    """The S3 access key's id."""
    secret_key: SecretStr | None = None
    """Its secret. Set it as `TAILWATCH_ARCHIVE__SECRET_KEY`, or use `secret_key_file`."""
    secret_key_file: FilePath | None = None
    """A file that holds `secret_key`."""
    group: str | None = None
    """The workers' Kafka consumer group. By default `tailwatch-` and the archive's id. Archives cannot share one."""
    poll_seconds: PositiveFloat = 0.2
    """How often the service looks for the workers' next commit. It is one small request."""
    timeout_seconds: PositiveFloat = 30
    """The time one S3 request may take. A sealed file is tens of megabytes at most."""

    @field_validator("url")
    @classmethod
    def _folder_or_bucket(cls, url: str | None) -> str | None:
        if url and re.match(r"\w{2,}:/", url):
            url = url.rstrip("/")
            if not _BUCKET_URL.fullmatch(url):
                raise ValueError("write a folder's path, or s3://bucket/prefix in letters, digits and . _ = -")
        return url or None

    @field_validator("endpoint")
    @classmethod
    def _web_address(cls, endpoint: str | None) -> str | None:
        parts = urlsplit(endpoint or "")
        if endpoint and (parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc):
            raise ValueError("write it as https://host:port, without a user")
        return (endpoint or "").rstrip("/") or None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.is_s3 and not (self.endpoint and self.access_key and (self.secret_key or self.secret_key_file)):
            raise ValueError("an S3 archive needs `endpoint`, `access_key`, and `secret_key` or `secret_key_file`")
        return self

    @property
    def is_s3(self) -> bool:
        return (self.url or "").startswith("s3://")
