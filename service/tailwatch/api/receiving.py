"""What the routes that speak other systems' write protocols share."""

from collections.abc import Collection
from typing import Any

from fastapi import Request

from tailwatch.errors import OverloadedError
from tailwatch.ingest.batching import Receipt
from tailwatch_pipelines.errors import InputError, LimitError

RETRY_AFTER_SECONDS = 5
# None of them is a 500, which some senders would retry for ever and others drop.
REFUSALS = (InputError, OverloadedError)
# Those that `decompress` knows by their first bytes.
COMMON_ENCODINGS = ("identity", "gzip", "x-gzip", "zstd")


class UnsupportedError(InputError):
    """A content type or encoding that is not read. The 415 makes some senders fall back to one that is."""


def status_and_headers(error: Exception) -> tuple[int, dict[str, str]]:
    if isinstance(error, OverloadedError):
        return 503, {"Retry-After": str(RETRY_AFTER_SECONDS)}
    return 415 if isinstance(error, UnsupportedError) else 413 if isinstance(error, LimitError) else 400, {}


def content_type(request: Request) -> tuple[str, dict[str, str]]:
    """The media type and its parameters."""
    media_type, *parameters = request.headers.get("content-type", "").split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    return media_type.strip().lower(), {name.strip().lower(): value.strip(' "') for name, _, value in pairs}


def check_encoding(request: Request, known: Collection[str]) -> None:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding and encoding not in known:
        raise UnsupportedError(f"Content-Encoding {encoding[:40]!r} is not read; use one of {', '.join(known)}")


def why_rejected(receipt: Receipt) -> str:
    others = f" (and {receipt.rejected - 1} more; see /api/v1/rejects)" if receipt.rejected > 1 else ""
    return receipt.errors[0] + others


def body_of(*media_types: str) -> dict[str, Any]:
    """For OpenAPI."""
    content = {media_type: {"schema": {"type": "string", "format": "binary"}} for media_type in media_types}
    return {"requestBody": {"content": content}}
