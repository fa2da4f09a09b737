"""What the audit and coverage reports say, as the API gives it."""

from typing import Literal

from pydantic import BaseModel

Check = Literal["rail", "speed", "mtu", "pfc", "drift", "cabling", "oversubscription"]


class Finding(BaseModel):
    id: str
    check: Check
    device: str
    port: str | None
    peer_device: str | None = None
    peer_port: str | None = None
    message: str
    fix: str


class Gap(BaseModel):
    """Something that is not measured, mapped or in time."""

    kind: str
    device: str | None = None
    message: str
    fix: str
