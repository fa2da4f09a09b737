"""Some commands work both on a running service and on a stopped one's folder."""

import os
from pathlib import Path

from tailwatch.cli.flags import DEFAULT_URL
from tailwatch.client import Client
from tailwatch.config import load_settings
from tailwatch.service import Service
from tailwatch.store.database import FILE_NAME
from tailwatch_pipelines.errors import InputError


def reach(url: str | None, data: Path | None, config: Path | None) -> Client | Service:
    """With neither flag, the service is at TAILWATCH_URL or on this machine. Use the result in a `with`."""
    if url and data:
        raise InputError("give --url or --data, not both")
    if data is None:
        return Client(url or os.environ.get("TAILWATCH_URL") or DEFAULT_URL)
    if not (data / FILE_NAME).is_file():
        raise InputError(f"{data} holds no store")
    return Service(load_settings(config, data=data))
