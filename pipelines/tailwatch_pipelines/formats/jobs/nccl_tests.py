"""The text that nccl-tests and rccl-tests print, under any launcher's prefixes and among other programs' lines."""

import re
from dataclasses import dataclass, field

from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.formats.base import Context, Decoded, Format
from tailwatch_pipelines.formats.jobs.benchmark import Measurement, Run, run_records, version_text
from tailwatch_pipelines.formats.times import parse_time
from tailwatch_pipelines.records import CUT_SHORT, OUTCOME, WRONG_VALUES

_SIGNS = re.compile(rb"# *nThread +\d+ +nGpus|# *(?:size|bytes) +(?:count|N) +type .{0,80}algbw")
# Open MPI and MPICH tag every write, and a row is written in three.
_TAGS = re.compile(r"\[\d+,\d+\]<std(?:out|err)>:|\[\d+\]")
_SRUN_LABEL = re.compile(r"^ *\d+:(?: |$)")
_DEBUG_MARK = re.compile(r":\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN)")
_RANK = re.compile(r"# *Rank +(\d{1,7}) +(?:Group +(\d{1,7}) +)?Pid +(\d{1,12}) +on +(\S+) +device")
_SWEEP = re.compile(r"maxBytes (\d{1,18}) step: (\d{1,9})\(factor\)")
_ROW_START = re.compile(r"\s*\d+\s+\d+\s+(?:half|double|char|b?float|u?int|[bf]\w?\d)\w*(?:\s|$)")
_CONTINUATION = re.compile(r"\s*\d[\d.e+]*\s+[\d.]+\s+[\d.]+\s")
_PROGRAM = re.compile(r"Collective test starting: *(\S+)|(?<![\w.-])([a-z_]{4,20}_perf)(?:_mpi)?(?:\s+-|\s*$)")
_VERSIONS = {
    "nccl": re.compile(r"[NR]CCL version *:? *(\d+\.\d+\.\d+)"),
    "nccl_plugin": re.compile(r"(aws-ofi-[nr]ccl \d[\w.-]*)"),
    "libfabric": re.compile(r"Libfabric version (\d[\w.]*)"),
    "nccl_network": re.compile(r"NCCL INFO Using network (\S.{0,60})"),
}
_LIBRARY = re.compile(r"[nr]ccl-library=(\d{4,7})")
_SETTING = re.compile(
    r"\b((?:[NR]CCL|FI)_[A-Z0-9_]+) set by environment to (\S{1,200}?)\.?$"
    r"|^\++ (?:export )?'?((?:[NR]CCL|FI)_[A-Z0-9_]+)='?([^']{1,200})'?$"
)
_SECRET = re.compile("TOKEN|SECRET|PASS|KEY|AUTH|CRED")
_TIME_TITLES = ("time", "cputime")
_USUAL_TITLES = "size count type redop root time algbw busbw #wrong time algbw busbw #wrong"


@dataclass(frozen=True)
class _Layout:
    """Where the cells are, counted from a row's first time: what comes before that varies from row to row."""

    line: str
    has_root: bool
    titles: list[str]

    @classmethod
    def of(cls, line: str) -> "_Layout":
        titles = line.lstrip(" #").split()
        first = next((at for at, title in enumerate(titles) if title in _TIME_TITLES), len(titles))
        return cls(line, "root" in titles, titles[first:])

    @property
    def halves(self) -> list[int]:
        return [at for at, title in enumerate(self.titles) if title in _TIME_TITLES]


@dataclass
class _Reader:
    context: Context
    decoded: Decoded = field(default_factory=Decoded)
    runs: list[Run] = field(default_factory=list)
    layout: _Layout = field(default_factory=lambda: _Layout.of(f"# {_USUAL_TITLES}"))
    # Printed since the last run ended, so they describe the next.
    program: str | None = None
    settings: dict[str, str] = field(default_factory=dict)
    is_open: bool = False
    # rccl-tests can leave out the first half of each row.
    only_in_place: bool = False
    # A run that stops at or below this size was cut short. It is 0 once the run has printed its last line.
    next_to_last_bytes: int = 0
    prefix: re.Pattern[str] | None = None
    # A row that another program's line has cut in two, with its line number.
    unfinished: tuple[int, str] | None = None

    def read(self, number: int, line: str) -> None:
        self._note_settings(_SRUN_LABEL.sub("", line).strip())
        text = self._without_noise(line)
        if _ROW_START.match(text):
            self.finish_row()
            self._row(number, text)
        elif self.unfinished and _CONTINUATION.match(text):
            self._row(self.unfinished[0], f"{self.unfinished[1]} {text}")
        elif program := _PROGRAM.search(text):
            self.program = self.program if "concluded" in text else program[1] or program[2]
        elif text.lstrip().startswith("#"):
            self._comment(number, text)
        elif text.strip():
            self.decoded.skip("lines of other programs")

    def finish_row(self) -> None:
        if self.unfinished:
            self._reject(*self.unfinished, "the row is cut short")
        self.unfinished = None

    def _without_noise(self, line: str) -> str:
        if debug := _DEBUG_MARK.search(line):
            before, _, host = line[: debug.start()].rpartition(" ")
            line = f"{before} {re.split('[A-Za-z]', host)[0] or '-'}" if _ROW_START.search(before) else ""
            line = line.removesuffix(" -")
        line = _SRUN_LABEL.sub("", _TAGS.sub(" ", line))
        if (at := line.find("# nThread")) >= 0:
            # Whatever else leads this line, such as a host or a time, leads the others too.
            lead = line[:at].strip()[:200]
            self.prefix = re.compile(r"\s*" + re.sub(r"\d+", r"\\d++", re.escape(lead))) if lead else None
        return line[match.end() :] if self.prefix and (match := self.prefix.match(line)) else line

    def _note_settings(self, line: str) -> None:
        if "CCL" not in line and "FI_" not in line and "ccl" not in line:
            return
        found = {key: match[1].strip() for key, pattern in _VERSIONS.items() if (match := pattern.search(line))}
        if (setting := _SETTING.search(line)) and not _SECRET.search(name := setting[1] or setting[3]):
            found[name] = setting[2] or setting[4]
        if library := _LIBRARY.search(line):
            found["nccl"] = version_text(int(library[1]))
        self.is_open &= not (library or line.startswith("+"))
        (self.runs[-1].settings if self.is_open else self.settings).update(found)

    def _comment(self, number: int, text: str) -> None:
        if "nThread" in text:
            self._begin(number)
            if sweep := _SWEEP.search(text):
                self.next_to_last_bytes = int(sweep[1]) // max(int(sweep[2]), 1)
        elif rank := _RANK.search(text):
            self._run(number).ranks[int(rank[1])] = (int(rank[2] or 0), rank[4], int(rank[3]))
        elif "algbw" in text and _Layout.of(text).halves:
            if self.is_open and self.runs[-1].measurements:
                self._begin(number)
            self.layout = _Layout.of(text)
        elif "in-place" in text or "out-of-place" in text:
            self.only_in_place = text.split() == ["#", "in-place"]
        elif "Avg bus bandwidth" in text:
            self.finish_row()
            self.is_open, self.next_to_last_bytes = False, 0
        elif re.search("Out of bounds values.*FAILED", text):
            self._ended_badly(WRONG_VALUES, f"line {number}: the benchmark computed wrong values")

    def finish_run(self) -> None:
        self.finish_row()
        reached = max((row.bytes for row in self.runs[-1].measurements), default=None) if self.runs else None
        if reached is not None and reached <= self.next_to_last_bytes and self.next_to_last_bytes:
            self._ended_badly(CUT_SHORT, f"line {self.runs[-1].line}: the run stops after {reached:,} bytes")
        self.next_to_last_bytes = 0

    def _ended_badly(self, outcome: str, warning: str) -> None:
        self.decoded.warnings.append(f"{self.context.source}, {warning}")
        if self.runs:
            self.runs[-1].settings[OUTCOME] = outcome

    def _begin(self, number: int) -> None:
        self.finish_run()
        self.runs.append(Run(number, self.program, settings=self.settings))
        # A shell's exports outlast one run.
        self.settings = {key: value for key, value in self.settings.items() if key.isupper()}
        self.program, self.is_open = None, True

    def _run(self, number: int) -> Run:
        if not self.is_open:
            self._begin(number)
        return self.runs[-1]

    def _row(self, number: int, text: str) -> None:
        run, layout, self.unfinished = self._run(number), self.layout, None
        size, _, _, *cells = text.split()
        reduction = cells.pop(0) if cells and cells[0][0].isalpha() else "none"
        root = cells.pop(0) if cells and layout.has_root and re.fullmatch(r"-?\d+", cells[0]) else "-1"
        if len(cells) < layout.halves[-1] + 3:
            self.unfinished = (number, text)
        elif layout.titles[0] == "cputime":
            self._reject(number, text, "the run used -C 1, and CPU time is no latency; run it again without")
        else:
            try:
                run.measurements += [self._half(size, cells, at) for at in layout.halves]
            except (ValueError, InputError):
                self._reject(number, text, "a size, time or bandwidth in the row is not a number")
                return
            run.reduces |= reduction != "none"
            run.has_root |= not root.startswith("-")

    def _half(self, size: str, cells: list[str], at: int) -> Measurement:
        duration_us, algbw, busbw = (float(cell.replace(",", ".")) for cell in cells[at : at + 3])
        stamp = re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", " ".join(cells))
        named = {} if stamp else dict(zip(self.layout.titles, cells, strict=False))
        algo, proto = (None if named.get(key) == "N/A" else named.get(key) for key in ("algo", "proto"))
        time = parse_time(stamp[0], self.context.read) if stamp else None
        return Measurement(int(size), duration_us, at > 0 or self.only_in_place, algbw, busbw, time, algo, proto)

    def _reject(self, number: int, text: str, reason: str) -> None:
        self.decoded.reject(self.context, number, reason, f"{self.layout.line}\n{text}\n".encode())


def _detect(head: bytes) -> bool:
    return (b"nThread" in head or b"algbw" in head) and bool(_SIGNS.search(head))


def _decode(data: bytes, context: Context) -> Decoded:
    reader = _Reader(context)
    for number, line in enumerate(data.decode().expandtabs().split("\n"), 1):
        reader.read(number, line)
    reader.finish_run()
    return run_records(reader.runs, context, reader.decoded)


FORMAT = Format("nccl-tests", "nccl-tests and rccl-tests text", _detect, _decode)
