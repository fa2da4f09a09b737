"""Every kind of condition. A new one is a module and a line here."""

from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType

from tailwatch_pipelines.conditions import (
    changes,
    congestion,
    gpu_faults,
    imbalance,
    link_down,
    link_errors,
    link_speed,
    pauses,
    stragglers,
)
from tailwatch_pipelines.conditions.origins import origins
from tailwatch_pipelines.conditions.rules import Rule
from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.conditions.thresholds import EventThresholds
from tailwatch_pipelines.records import RecordName

# Each module has `find`, for diagnosis. One with a record here also has `event_rules` over that record.
CONDITIONS: Mapping[ModuleType, RecordName | None] = {
    link_down: "ports",
    link_speed: "ports",
    link_errors: "ports",
    pauses: "ports",
    congestion: "ports",
    imbalance: "ports",
    gpu_faults: "gpus",
    stragglers: None,
    changes: None,
}


@lru_cache
def event_rules(limits: EventThresholds, record: RecordName | None = None) -> Mapping[str, Rule]:
    """By name: those of one record, or all."""
    modules = [module for module, shown_by in CONDITIONS.items() if shown_by and record in (None, shown_by)]
    return {rule.name: rule for module in modules for rule in module.event_rules(limits)}


def find_conditions(around: Surroundings) -> list[Condition]:
    """All that the job can meet."""
    found = [condition for module in CONDITIONS for condition in module.find(around)]
    return [*origins(around, [one for one in found if one.ports]), *(one for one in found if not one.ports)]
