"""What provisioning did, or why it could not."""

from typing import Literal

from pydantic import BaseModel

Action = Literal["created", "updated", "unchanged", "kept"]


class ProvisionError(Exception):
    """The message names the cause and the fix, and holds no secret."""


class UnreachableError(ProvisionError):
    """Grafana is down or still starting, so a later try may work."""


class Step(BaseModel):
    kind: Literal["data source", "folder", "dashboard", "file"]
    name: str
    # In a dry run, what would happen. "kept" means that it differs from Tailwatch's, and `note` says why it stays.
    action: Action
    note: str | None = None


class Report(BaseModel):
    dry_run: bool
    steps: list[Step] = []
    warnings: list[str] = []
