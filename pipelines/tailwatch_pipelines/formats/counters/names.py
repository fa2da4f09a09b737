"""What a source's name means, by the user's `names` and the table in `names.tsv`."""

import csv
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.resources import files

from tailwatch_pipelines.formats.counter_options import CounterOptions
from tailwatch_pipelines.formats.counters.units import Unit, unit_named
from tailwatch_pipelines.records import GPU_METRICS, PORT_METRICS, RecordName

CONTRACT = "Tailwatch"
# No real path comes near this, and it bounds the work that the patterns can cause.
MAX_NAME_LENGTH = 512


@dataclass(frozen=True)
class Rule:
    """A row of the table; its head explains the fields."""

    source: str
    metric: str
    detail: str = ""
    part: str | None = None
    queued: bool = False
    # Above zero for a counter that yields: of those in one message, the lowest counts.
    rank: int = 0
    scale: float = 1.0


@dataclass(frozen=True)
class Meaning:
    """A name's rule, and what else the name itself says."""

    # As shown to the user: the name without its port.
    name: str
    rule: Rule
    unit: Unit = Unit()  # noqa: RUF009 (frozen)
    port: str | None = None
    queue: str | None = None

    @cached_property
    def record(self) -> RecordName | None:
        return _RECORD_OF.get(self.rule.metric)

    @cached_property
    def placing(self) -> tuple[object, ...]:
        """All that bears on where its values go. Names that agree in this share one reading of each label set."""
        rule = self.rule
        by_itself = self.record in (None, "settings") or self.name.startswith("infiniband_hca_")
        own = self.name if by_itself else (rule.source, rule.metric.endswith("_dbm"), self.is_strict)
        return self.record, own, rule.part, rule.queued, self.port, self.queue

    @property
    def is_strict(self) -> bool:
        """A bad value or a missing port rejects the line, as it does in a file of the records themselves."""
        return self.rule.source == CONTRACT and self.name.startswith("ports/")

    @cached_property
    def explained(self) -> str:
        rule = self.rule
        if self.record == "settings":
            return f"setting {rule.detail}" if rule.metric == "setting" else "settings, from its labels"
        notes = [self.unit.note, rule.part and f"kept apart as queue {rule.part}"]
        said = "; ".join(note for note in notes if note)
        return f"{rule.metric} ({said})" if said else rule.metric


_RECORD_OF: dict[str, RecordName] = {
    **dict.fromkeys(PORT_METRICS, "ports"),
    **dict.fromkeys(GPU_METRICS, "gpus"),
    "duration_us": "collectives",
    "setting": "settings",
    "info": "settings",
}
UNMAPPED = Rule("", "skip", "is not mapped to a metric")

# SONiC and Arista's native paths hold the port as an element: `COUNTERS/Ethernet68:3/SAI_QUEUE_STAT_BYTES`.
_PORT_ELEMENT = re.compile(
    r"(?:^|(?<=/))((?:Ethernet|Eth|etp|PortChannel|Port-Channel|PORT|Management)(?:-[A-Z]+)?\d+(?:/\d+)*[a-z]?)"
    r"(?::(\d+))?(?::(?=[a-z])|/)"
)
_MODULE = re.compile(r"(?:^|(?<=/))[\w.-]+:/?")
_TOKEN = re.compile(r"\{([^{}]*)\}|<n>|.")
_WILDCARDS = {"*": ".*", "/": "[/_]", "<n>": "([0-9]{1,3})"}


def normalised(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


def _compiled(patterns: list[str]) -> re.Pattern[str]:
    def part(token: re.Match[str]) -> str:
        if token[1] is not None:
            return f"(?:{'|'.join(_TOKEN.sub(part, choice) for choice in token[1].split(','))})"
        return _WILDCARDS.get(token[0]) or re.escape(token[0])

    def expression(pattern: str) -> str:
        start = "(?:.*[/_])?" if pattern.startswith("*/") else "(?:.*/)?"
        return start + _TOKEN.sub(part, pattern.removeprefix("*/"))

    return re.compile("|".join(map(expression, patterns)))


@cache
def table() -> list[tuple[list[str], Rule]]:
    """The built-in names. The contract's own come last, so that a source that gives one another sense wins."""
    lines = files(__package__).joinpath("names.tsv").read_text(encoding="utf-8").splitlines()
    rows = csv.DictReader((line for line in lines if not line.startswith("#")), delimiter="\t")
    rules = [
        (
            row["names"].split(),
            Rule(
                row["source"], row["metric"], row["detail"], row["part"] or None,
                queued="queued" in row["flags"], rank=position if "yields" in row["flags"] else 0,
            ),
        )
        for position, row in enumerate(rows, 1)
    ]  # fmt: skip
    prefixes = "{,ports_,port_,gnmic_,tailwatch_,tailwatch_ports_}"
    rules += [([f"{prefixes}{metric}"], Rule(CONTRACT, metric)) for metric in PORT_METRICS]
    return rules + [([f"{{,tailwatch_}}gpus/{metric}"], Rule(CONTRACT, metric)) for metric in GPU_METRICS]


@cache
def _built_in() -> list[tuple[re.Pattern[str], Rule]]:
    return [(_compiled(patterns), rule) for patterns, rule in table()]


class Names:
    """Finds the meaning of names. `together` says that the format sends a port's counters in one message."""

    def __init__(self, options: CounterOptions, together: bool) -> None:
        self._options, self._together = options, together
        own = [
            (
                [normalised(pattern).strip("/").removesuffix("_total")],
                Rule("config", name.metric, "is left out by counters.names", name.part, scale=name.scale),
            )
            for pattern, name in options.names.items()
        ]
        self._rules = [(_compiled(patterns), rule) for patterns, rule in own] + _built_in()

    def meaning(self, name: str) -> Meaning:
        if len(name) > MAX_NAME_LENGTH:
            return Meaning(f"{name[:60]}...", UNMAPPED)
        ports = _PORT_ELEMENT.findall(name)
        port, queue = ports[-1] if ports else (None, None)
        shown = _PORT_ELEMENT.sub("", name)
        path = _searchable(shown)
        for pattern, rule in self._rules:
            if match := pattern.fullmatch(path):
                priority = next((str(int(group)) for group in match.groups() if group), None)
                return self._applied(Meaning(shown, rule, port=port, queue=priority or queue or None))
        return Meaning(shown, UNMAPPED)

    def _applied(self, meaning: Meaning) -> Meaning:
        rule = meaning.rule
        if meaning.record in (None, "settings"):
            return meaning
        if rule.source == "config":
            return replace(meaning, unit=Unit(f"x{rule.scale:g}" if rule.scale != 1 else "", rule.scale))
        unit = unit_named(rule.detail, self._options)
        if unit.needs:
            return Meaning(meaning.name, Rule(rule.source, "skip", f"is in {unit.note}: set counters.{unit.needs}"))
        if rule.rank and self._together:
            rule = replace(rule, part=None)
        return replace(meaning, rule=rule, unit=unit)


def _searchable(name: str) -> str:
    path = normalised(_MODULE.sub("", name)).strip("/").removesuffix("_total")
    if path.startswith("node_ethtool_"):
        # node_exporter spells out the driver's `rx` and `tx`.
        words = path.removeprefix("node_ethtool_").split("_")
        return "node_ethtool/" + "_".join({"received": "rx", "transmitted": "tx"}.get(word, word) for word in words)
    return path
