"""One alert for the findings of one check that turned up together."""

from collections.abc import Sequence
from datetime import datetime
from typing import get_args

from tailwatch.alerts.groups import Crowd, Member
from tailwatch_pipelines.reports.results import Check, Finding
from tailwatch_pipelines.wording import listed

TITLES = {
    "rail": "Wrong rail or plane",
    "speed": "Link below its speed",
    "mtu": "MTU mismatch",
    "pfc": "PFC mismatch",
    "drift": "Drifted setting",
    "cabling": "Cabling fault",
    "oversubscription": "Oversubscription",
}


def finding_member(finding: Finding, found: datetime) -> Member:
    link = tuple(filter(None, [finding.device, finding.peer_device]))
    return Member(
        id=finding.id,
        cause=finding.check,
        start=found,
        name=" ".join(filter(None, [finding.device, finding.port])),
        line=finding.message,
        places=tuple((device,) for device in finding.devices) or (link,),
        fix=finding.fix,
    )


def _title(members: Sequence[Member]) -> str:
    cause = members[0].cause
    return f"{TITLES.get(cause, cause)} at {listed((member.name for member in members), 2)}"


FINDINGS = Crowd("audit", get_args(Check), _title, "The audit no longer finds it.")
