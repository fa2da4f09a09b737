"""One gap for each device, or one for them all where they are many."""

from collections.abc import Mapping

from tailwatch_pipelines.reports.results import Gap
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.wording import natural


def gaps_of(kind: str, problems: Mapping[str, str], fix: str, thresholds: ReportThresholds) -> list[Gap]:
    """`problems` gives each device with the rest of its sentence."""
    devices = sorted(problems, key=natural)
    if len(devices) <= thresholds.most_listed_devices:
        return [Gap(kind=kind, device=device, message=f"{device} {problems[device]}", fix=fix) for device in devices]
    message = f"{devices[0]} {problems[devices[0]]}, and {len(devices) - 1:,} more devices likewise"
    return [Gap(kind=kind, message=message, fix=fix, devices=devices)]
