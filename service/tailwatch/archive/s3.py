"""An S3 bucket as the archive. Only the configured endpoint is called, with the configured keys."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import BinaryIO

import polars as pl
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from tailwatch.errors import ArchiveError
from tailwatch.options import ArchiveOptions
from tailwatch.store.database import Schema
from tailwatch.store.files import scan_parquet, whole_in_archive

# Enough for a stray 503. Longer trouble is an outage, which the callers report and wait out.
RETRIES = 2
RETRY_PAUSE = timedelta(milliseconds=200)
MAX_CAUSE_CHARACTERS = 300


class S3Bucket:
    def __init__(self, options: ArchiveOptions) -> None:
        self.url, endpoint = options.url or "", options.endpoint or ""
        self._keys = access_key, secret_key = _keys(options)
        bucket, _, prefix = self.url.removeprefix("s3://").partition("/")
        timeout, is_plain = timedelta(seconds=options.timeout_seconds), endpoint.startswith("http://")
        self._store = S3Store(
            bucket,
            prefix=prefix or None,
            endpoint=endpoint,
            region=options.region,
            access_key_id=access_key,
            secret_access_key=secret_key,
            client_options={"allow_http": is_plain, "timeout": timeout},
            retry_config={
                "max_retries": RETRIES,
                "retry_timeout": timeout,
                "backoff": {"init_backoff": RETRY_PAUSE, "max_backoff": 2 * RETRY_PAUSE, "base": 2},
            },
        )
        self._polars_options = {
            "aws_endpoint_url": endpoint,
            "aws_region": options.region,
            "aws_access_key_id": access_key,
            "aws_secret_access_key": secret_key,
            "aws_allow_http": str(is_plain).lower(),
            "timeout": f"{round(options.timeout_seconds * 1000)}ms",
            "max_retries": RETRIES,
            "retry_timeout_ms": round(options.timeout_seconds * 1000),
            "retry_max_backoff_ms": RETRY_PAUSE // timedelta(milliseconds=1),
        }

    def write(self, name: str, fill: Callable[[BinaryIO], object]) -> int:
        fill(buffer := io.BytesIO())
        with self._reaching():
            self._store.put(name, data := buffer.getvalue())
        return len(data)

    def create(self, name: str, data: bytes) -> bool:
        with self._reaching():
            try:
                self._store.put(name, data, mode="create")
            except (AlreadyExistsError, PreconditionError):
                return False
        return True

    def read(self, name: str) -> bytes | None:
        with self._reaching():
            try:
                return bytes(self._store.get(name).bytes())
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None

    def modified(self, folder: str, after: str = "") -> dict[str, datetime]:
        with self._reaching():
            found = self._store.list(folder, offset=after or None).collect()
        return dict(sorted((entry["path"], entry["last_modified"]) for entry in found))

    @contextmanager
    def scanning(self, names: Sequence[str], schema: Schema) -> Iterator[pl.LazyFrame]:
        with self._reaching():
            yield scan_parquet([f"{self.url}/{name}" for name in names], schema, self._polars_options)

    def whole(self, name: str) -> bytes:
        return whole_in_archive(self.url, self.read, name)

    def names(self, folder: str) -> list[str]:
        return list(self.modified(folder))

    def delete(self, names: Sequence[str]) -> None:
        if names:
            with self._reaching():
                self._store.delete(list(names))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, pl.exceptions.ComputeError) as error:
            # The cause is left behind, since a server's answer may quote the key and the signed request.
            raise ArchiveError(f"the archive at {self.url} cannot be used: {self._cause(str(error))}") from None

    def _cause(self, text: str) -> str:
        """The same words for as long as the same trouble lasts, so that it is logged once."""
        if code := re.search(r"<Code>(\w+)</Code>", text):
            return f"the server answered {code[1]}"
        if status := re.search(r"status code: (\d{3}[ A-Za-z]*)", text):
            return f"the server answered {status[1].strip()}"
        if re.search("error sending request|timed out|error decoding response", text):
            return "the server does not answer"
        for key in self._keys:
            text = text.replace(key, "***")
        return text.partition("\n")[0][:MAX_CAUSE_CHARACTERS]


def _keys(options: ArchiveOptions) -> tuple[str, str]:
    access, secret = (key.get_secret_value() if key else "" for key in (options.access_key, options.secret_key))
    if options.secret_key_file:
        secret = options.secret_key_file.read_text(encoding="utf-8-sig")
    return access.strip(), secret.strip()
