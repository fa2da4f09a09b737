"""What a source's name means, by the user's `names` and the table in `names.tsv`."""

import csv
import re
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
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
        own = self.name if by_itself else (rule.source, self.is_from_exporter, self.is_strict, "_dbm" in rule.metric)
        return self.record, own, rule.part, rule.queued, self.port, self.queue

    @property
    def is_from_exporter(self) -> bool:
        """These exporters' labels are known. Any `source`, `switch` or `name` among them is the site's own."""
        return self.rule.source in ("node_exporter", "sonic-exporter") or "node_ethtool_" in self.name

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
# Telegraf wraps the series that it scrapes, in one of two ways.
_RELAYED = re.compile(r"^prometheus(?:_remote_write)?/|/(?:counter|gauge|value)$")
_TOKEN = re.compile(r"\{([^{}]*)\}|<n>|.")
_WILDCARDS = {"*": ".*", "/": "[/_]", "<n>": "([0-9]{1,3})"}


def normalised(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


@lru_cache(4_096)
def _compiled(pattern: str) -> re.Pattern[str]:
    def part(token: re.Match[str]) -> str:
        if token[1] is not None:
            return f"(?:{'|'.join(_TOKEN.sub(part, choice) for choice in token[1].split(','))})"
        return _WILDCARDS.get(token[0]) or re.escape(token[0])

    # Only in a flat name may a prefix end in `_`: in a path, `green-dropped-pkts` is not `dropped-pkts`.
    start = "(?:.*/|(?=[^/]*$).*_)?" if pattern.startswith("*/") else "(?:.*/)?"
    return re.compile(start + _TOKEN.sub(part, pattern.removeprefix("*/")))


def _last_word(text: str) -> str:
    return text.replace("/", "_").rpartition("_")[2]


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


class Names:
    """Finds the meaning of names. `together` says that the format sends a port's counters in one message."""

    def __init__(self, options: CounterOptions, together: bool) -> None:
        self._options, self._together = options, together
        own = [
            (
                normalised(pattern).strip("/").removesuffix("_total"),
                Rule("config", name.metric, "is left out by counters.names", name.part, scale=name.scale),
            )
            for pattern, name in options.names.items()
        ]
        self._rules = own + [(pattern, rule) for patterns, rule in table() for pattern in patterns]
        # Most patterns end in a plain word, and need not be tried on a name that ends in another.
        self._by_last_word: dict[str, list[int]] = {}
        for position, (pattern, _) in enumerate(self._rules):
            word = _last_word(pattern)
            self._by_last_word.setdefault(word if word.isalnum() else "*", []).append(position)
        self._portless = lru_cache(4_096)(self._look_up)

    def meaning(self, name: str) -> Meaning:
        if len(name) > MAX_NAME_LENGTH:
            return Meaning(f"{name[:60]}...", UNMAPPED)
        ports = _PORT_ELEMENT.findall(name)
        meaning = self._portless(_PORT_ELEMENT.sub("", name))
        if not ports or meaning.rule.metric == "skip":
            return meaning
        port, queue = ports[-1]
        return replace(meaning, port=port, queue=meaning.queue or queue or None)

    def _look_up(self, name: str) -> Meaning:
        path = _searchable(name)
        for position in sorted(self._by_last_word.get(_last_word(path), []) + self._by_last_word["*"]):
            pattern, rule = self._rules[position]
            if match := _compiled(pattern).fullmatch(path):
                priority = next((str(int(group)) for group in match.groups() if group), None)
                return self._applied(Meaning(name, rule, queue=priority))
        return Meaning(name, UNMAPPED)

    def _applied(self, meaning: Meaning) -> Meaning:
        rule = meaning.rule
        if meaning.record in (None, "settings"):
            return meaning
        if rule.source == "config":
            return replace(meaning, unit=Unit(f"x{rule.scale:g}" if rule.scale != 1 else "", rule.scale))
        unit = unit_named(rule.detail, self._options)
        if unit.needs:
            return Meaning(meaning.name, Rule(rule.source, "skip", f"is in {unit.note}: set counters.{unit.needs}"))
        if rule.rank and self._together and not _RELAYED.search(meaning.name):
            rule = replace(rule, part=None)
        return replace(meaning, rule=rule, unit=unit)


def _searchable(name: str) -> str:
    name = _RELAYED.sub("", _MODULE.sub("", name)).strip("/")
    # Hyphens mark a path's leaf, even where a processor has cut the path away.
    path = normalised(f"/{name}" if "-" in name else name).removesuffix("_total")
    if path.startswith("node_ethtool_"):
        # node_exporter spells out the driver's `rx` and `tx`.
        words = path.removeprefix("node_ethtool_").split("_")
        return "node_ethtool/" + "_".join({"received": "rx", "transmitted": "tx"}.get(word, word) for word in words)
    return path
