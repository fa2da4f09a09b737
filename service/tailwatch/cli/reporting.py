"""What the report commands share: a report comes from files or from a running service."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tailwatch.cli.flags import DEFAULT_URL
from tailwatch.cli.output import console
from tailwatch.client import Client
from tailwatch.config import load_settings
from tailwatch.offline import loaded
from tailwatch.service import Service
from tailwatch_pipelines.errors import InputError

Report = TypeVar("Report", bound=BaseModel)


@dataclass(frozen=True)
class Source:
    paths: list[str] | None
    url: str | None
    config: Path | None
    job: str | None = None
    device: str | None = None

    def report(
        self, model: type[Report], of_files: Callable[[Service], Report], route: str, **params: object
    ) -> Report:
        """With neither files nor a URL, the service is the one that other commands ask by default."""
        if self.paths and self.url:
            raise InputError("give either files to read or --url of a running service, not both")
        if not self.paths:
            try:
                url = self.url or os.environ.get("TAILWATCH_URL") or DEFAULT_URL
                return model.model_validate(Client(url).get(route, **params))
            except ValidationError:
                raise InputError(f"the answer to {route} is not a Tailwatch report; check --url") from None
        with (
            loaded(self.paths, load_settings(self.config), job=self.job, device=self.device) as service,
            console(stderr=True).status("Analysing"),
        ):
            return of_files(service)
