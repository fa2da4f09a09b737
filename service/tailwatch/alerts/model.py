"""Alerts and silences, as the API gives them and the store keeps them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tailwatch.options import Kind
from tailwatch_pipelines.fabric.scopes import Names

State = Literal["firing", "resolved"]
SilenceState = Literal["in_force", "planned", "ended"]
Name = Annotated[str, Field(min_length=1, max_length=1000)]


class Note(BaseModel):
    time: datetime
    by: str | None = None
    comment: str | None = None


class Acknowledgement(Note):
    """The latest, with those that came before it, oldest first."""

    earlier: list[Note] = []

    def after(self, last: "Acknowledgement | None") -> "Acknowledgement":
        return self.model_copy(update={"earlier": [*last.earlier, Note(**dict(last))]}) if last else self


class Alert(BaseModel):
    """One cause that someone should look at. Its `id` stays the same while everything else is revised."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    kind: Kind
    state: State
    severity: Literal["critical", "warning"] = "warning"
    start: datetime
    end: datetime | None = None
    title: str
    summary: str
    cause: str
    """An incident's cause, an event's kind, an audit's check, or what was lost."""
    evidence: list[str] = []
    runbook: str | None = None
    """What to do next."""
    link: str = ""
    """The web page's view of it, fixed to its time range."""
    dashboard: str | None = None
    """Grafana's view of the same range, where Grafana's address is set."""
    incident_id: str | None = None
    regression_id: str | None = None
    jobs: list[str] = []
    lost_gpu_seconds: float | None = None
    places: list[list[str]] = []
    """The devices at fault: one name for a host or switch, and two for the ends of a link."""
    members: list[str] = []
    """The ids of the incidents, verdicts, events or findings behind it, or the sources that it misses."""
    last_seen: datetime | None = None
    """The latest data that showed it."""
    live: bool = False
    """It was seen going on in current data. Any other alert is listed, but sent nowhere."""
    resolution: str | None = None
    """Why it resolved."""
    acknowledged: Acknowledgement | None = None
    silenced_by: list[str] = []

    @property
    def firing(self) -> bool:
        return self.state == "firing"

    def resolved(self, end: datetime, resolution: str) -> "Alert":
        return self.model_copy(update={"state": "resolved", "end": max(end, self.start), "resolution": resolution})


class Matchers(BaseModel):
    """An alert must meet every matcher that is given. Names may be globs or Slurm host lists."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    alert_id: str | None = Field(default=None, max_length=200)
    kinds: list[Kind] = []
    devices: list[Name] = Field(default=[], max_length=5000)
    """Everything that the alert blames must be one of these, or a link to one."""
    jobs: list[Name] = Field(default=[], max_length=1000)
    """Every job that suffers must be one of these."""

    def covers(self, alert: Alert) -> bool:
        return (
            self.alert_id in (None, alert.id)
            and (not self.kinds or alert.kind in self.kinds)
            and _all_named(alert.places, self.devices, Names(name for place in alert.places for name in place))
            and _all_named([[job] for job in alert.jobs], self.jobs, Names((), alert.jobs))
        )


class Silence(Matchers):
    """Keeps matching alerts from being sent. With `devices`, it is a maintenance window."""

    id: str
    start: datetime
    end: datetime
    by: str | None = None
    comment: str | None = None
    alert_title: str | None = None
    """What the alert of `alert_id` was called when the silence was made."""
    unmatched: list[str] = []
    """The parts of `devices` and `jobs` that matched nothing known when the silence was made."""
    state: SilenceState | None = Field(default=None, exclude_if=lambda state: state is None)
    """Only in the list of silences."""

    def state_at(self, now: datetime) -> SilenceState:
        return "ended" if self.end <= now else "planned" if self.start > now else "in_force"


def _all_named(things: list[list[str]], scopes: list[str], known: Names) -> bool:
    named = known.in_scope(*scopes)
    return not scopes or (bool(things) and not any(map(named.isdisjoint, things)))
