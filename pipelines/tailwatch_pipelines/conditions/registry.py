"""Every kind of condition. A new one is a module and a line here."""

from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType

from tailwatch_pipelines.conditions import congestion, gpu_faults, imbalance, link_down, link_errors, link_speed, pauses
from tailwatch_pipelines.conditions.rules import Rule
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.records import RecordName

# Each module, and the record that shows it.
CONDITIONS: Mapping[ModuleType, RecordName] = {
    link_down: "ports",
    link_speed: "ports",
    link_errors: "ports",
    pauses: "ports",
    congestion: "ports",
    imbalance: "ports",
    gpu_faults: "gpus",
}


@lru_cache
def event_rules(limits: EventThresholds, record: RecordName | None = None) -> Mapping[str, Rule]:
    """By name: those of one record, or all."""
    modules = [module for module, shown_by in CONDITIONS.items() if record in (None, shown_by)]
    return {rule.name: rule for module in modules for rule in module.event_rules(limits)}
