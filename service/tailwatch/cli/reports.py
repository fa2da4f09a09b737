"""The report commands. Each works on files, or asks a running service."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import console, plain, print_table, say, show
from tailwatch_pipelines.errors import InputError
from tailwatch_pipelines.wording import counted, figure, listed, period_text

if TYPE_CHECKING:
    from pydantic import BaseModel

    from tailwatch.service import Service
    from tailwatch_pipelines.reports.accept.results import AcceptanceReport
    from tailwatch_pipelines.reports.results import (
        AuditReport,
        BottleneckReport,
        Coverage,
        Drain,
        Finding,
        Inventory,
        LeafCapacity,
    )

Report = TypeVar("Report", bound="BaseModel")
# More findings of one sort than this are folded into a list of their places.
MOST_IN_FULL, MOST_PLACES = 3, 16
MOST_NICS = 1000
EXIT_STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
STYLES = {"pass": "green", "fail": "red", "inconclusive": "yellow"}
MOST_OUTCOMES = 30


@dataclass(frozen=True)
class Source:
    """Where a report comes from: files, or a running service."""

    paths: list[str] | None
    url: str | None
    config: Path | None
    job: str | None = None
    device: str | None = None

    def report(
        self, model: type[Report], of_files: Callable[["Service"], Report], route: str, **params: object
    ) -> Report:
        """With neither files nor a URL, the service is the one that other commands ask by default."""
        from tailwatch.offline import loaded

        if self.paths and self.url:
            raise InputError("give either files to read or --url of a running service, not both")
        if not self.paths:
            return self.served(model, route, **params)
        with (
            loaded(self.paths, flags.settings(self.config), job=self.job, device=self.device) as service,
            console(stderr=True).status("Analysing"),
        ):
            return of_files(service)

    def served(self, model: type[Report], route: str, **params: object) -> Report:
        from pydantic import ValidationError

        from tailwatch.client import Client

        try:
            return model.model_validate(Client(flags.service_url(self.url)).get(route, **params))
        except ValidationError:
            raise InputError(f"the answer to {route} is not a Tailwatch report; check --url") from None


def doctor(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    job: flags.Job = None,
    device: flags.Device = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Show what is not measured, mapped or in time, each gap with its fix.

    Example: `tailwatch doctor counters/ nccl-inspector-8812/ links.csv`
    """
    from tailwatch.reports import coverage_of
    from tailwatch_pipelines.reports.results import Coverage

    report = Source(paths, url, config, job, device).report(
        Coverage, partial(coverage_of, live=False), "/api/v1/coverage"
    )
    show(report, as_json, _print_coverage)


def _print_coverage(report: "Coverage") -> None:

    mapped = f"{report.mapped_gpus:,} of {counted(report.gpus, 'GPU')} mapped to a switch port"
    say(f"{mapped}; data from {counted(report.devices, 'device')}; {counted(len(report.gaps), 'gap')}", "bold")
    if report.collectives:
        records, expected = (sum(getattr(job, name) for job in report.collectives) for name in ("records", "expected"))
        say(f"{records:,} of {expected:,} recent collective records arrived")
    if report.sampling:
        say()
        numbers = ["Devices", "Sampled every (s)", "Renewed every (s)"]
        rows = (
            [
                row.signal,
                f"{row.devices:,}",
                figure(row.interval_seconds),
                figure(row.refresh_seconds or row.interval_seconds),
            ]
            for row in report.sampling
        )
        print_table(["Signal", *numbers], rows, right=numbers)
    for kind, of_a_kind in groupby(report.gaps, lambda gap: gap.kind):
        say(f"\n{kind}", "bold yellow")
        for fix, gaps in groupby(of_a_kind, lambda gap: gap.fix):
            for gap in gaps:
                say(f"  {gap.message}")
            say(f"  Fix: {fix}", "green")


def audit(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    everything: Annotated[bool, typer.Option("--all", help="Print every finding in full, and every leaf.")] = False,
    device: flags.Device = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Check rails, cabling, speeds, MTU, PFC, drift and oversubscription. Exits with 1 if anything is found.

    Example: `tailwatch audit ibnetdiscover.txt plan.csv settings.csv counters/`
    """
    from tailwatch.reports import audit_of_files
    from tailwatch_pipelines.reports.results import AuditReport

    report = Source(paths, url, config, device=device).report(AuditReport, audit_of_files, "/api/v1/audit")
    show(report, as_json, _print_audit, everything)
    raise typer.Exit(1 if report.findings else 0)


def _print_audit(report: "AuditReport", everything: bool) -> None:

    say(
        f"{counted(len(report.findings), 'finding')} in {counted(report.links, 'link')}, "
        f"{counted(report.switches, 'switch', 'switches')} and {counted(report.hosts, 'compute host')} "
        f"({report.other_hosts:,} other or unnamed hosts are not held to the rails)",
        "bold",
    )
    for _, alike in groupby(report.findings, lambda finding: (finding.check, finding.title)):
        _print_findings(list(alike), everything)
    say()
    if report.leaves:
        _print_leaves(report.leaves, everything)
    if report.not_checked:
        say(f"Not checked: {'; '.join(report.not_checked)}.", "dim")


def _print_findings(findings: "list[Finding]", everything: bool) -> None:
    say(f"\n{findings[0].check}: {findings[0].title} ({len(findings):,})", "bold yellow")
    shown = findings if everything or len(findings) <= MOST_IN_FULL else findings[:1]
    for fix, fixed_alike in groupby(shown, lambda finding: finding.fix):
        for finding in fixed_alike:
            say(f"  {finding.message}")
        say(f"  Fix: {fix}", "green")
    if rest := findings[len(shown) :]:
        places = listed((finding.brief for finding in rest), MOST_PLACES, ranked=True)
        say(f"  Likewise {places}; --all has the details.")


def _print_leaves(leaves: "list[LeafCapacity]", everything: bool) -> None:
    from tailwatch_pipelines.reports.capacity import ratio_text

    ratios = {
        leaf.device: (leaf.oversubscription, leaf.after_link_failure, leaf.after_spine_failure) for leaf in leaves
    }
    if everything:
        numbers = ["Host links", "Uplinks", "Now", "Worst link lost", "Worst spine lost"]
        rows = ([leaf.device, leaf.host_links, leaf.uplinks, *map(ratio_text, ratios[leaf.device])] for leaf in leaves)
        print_table(["Leaf", *numbers], rows, right=numbers)
    elif with_uplinks := [ratios[leaf.device] for leaf in leaves if leaf.uplinks]:
        now, link, spine = (
            ratio_text(None if None in column else max(column)) for column in zip(*with_uplinks, strict=True)
        )
        say(f"Worst leaf oversubscription: {now} now, {link} after one link fails, {spine} after one spine fails.")


def inventory(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    device: Annotated[str | None, typer.Option("--device", help="A switch or a host.")] = None,
    port: Annotated[str | None, typer.Option("--port", help="Its port or NIC.")] = None,
    gpu: Annotated[int | None, typer.Option("--gpu", min=0, help="A GPU's index on its host.")] = None,
    job: Annotated[str | None, typer.Option("--job", help="Only the NICs that this job uses.")] = None,
    drain: Annotated[
        str | None, typer.Option("--drain", help="List the jobs that draining this switch or host would touch.")
    ] = None,
    at: Annotated[str | None, typer.Option("--at", help="Use the cabling and jobs of this time.")] = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Say which GPU and job are behind a port, the reverse, or what draining a switch would touch.

    Examples: `tailwatch inventory --device leaf3 --port swp9`, `tailwatch inventory telemetry/ --drain spine2`
    """
    from tailwatch.reports import cluster_at
    from tailwatch_pipelines.formats.times import parse_time
    from tailwatch_pipelines.reports.results import Drain, Inventory

    if drain and (device or port or job or gpu is not None):
        raise typer.BadParameter("--drain names its own device, and takes no other filter")
    source, time = Source(paths, url, config), parse_time(at) if at else None
    if drain:
        touched = source.report(
            Drain,
            lambda service: cluster_at(service, time).drain(drain),
            "/api/v1/inventory/drain",
            device=drain,
            at=at,
        )
        show(touched, as_json, _print_drain)
        return
    found = source.report(
        Inventory,
        lambda service: cluster_at(service, time).find(device, port, gpu, job, MOST_NICS),
        "/api/v1/inventory",
        device=device, port=port, gpu=gpu, job=job, at=at, limit=MOST_NICS,
    )  # fmt: skip
    show(found, as_json, _print_nics)


def _print_nics(found: "Inventory") -> None:
    rows = [
        {
            "Host": nic.host, "NIC": nic.nic, "GPUs": ", ".join(map(str, nic.gpus)), "Switch": nic.switch,
            "Port": nic.port, "Gb/s": nic.speed_gbps and f"{nic.speed_gbps:g}", "Rail": nic.rail, "Plane": nic.plane,
            "Rack": nic.rack, "Cable": nic.cable, "Optic": nic.optic, "Jobs": ", ".join(nic.jobs),
        }
        for nic in found.items
    ]  # fmt: skip
    if not rows:
        say(found.note or "No cabled NIC matches.")
        return
    known = [column for column in rows[0] if any(row[column] for row in rows)]
    print_table(known, ([row[column] for column in known] for row in rows), right=["Gb/s"])
    if found.total > len(rows):
        say(f"{len(rows):,} of {found.total:,} NICs; narrow them with --device or --job.", "dim")


def _print_drain(touched: "Drain") -> None:
    from tailwatch_pipelines.reports.capacity import ratio_text

    outcome = f": {touched.note}" if touched.note else f" would touch {counted(len(touched.jobs), 'job')}"
    say(f"Draining {touched.device}{outcome}.", "bold")
    effects = {"attached": "has NICs on it", "transit": "may send through it"}
    if touched.jobs:
        print_table(
            ["Job", "How", "Hosts"], ([job.job, effects[job.effect], listed(job.hosts)] for job in touched.jobs)
        )
    if touched.hosts:
        say(f"Cabled to it: {listed(touched.hosts)}.")
    if touched.leaves:
        numbers = ["Uplinks left", "Oversubscription"]
        rows = ([leaf.device, leaf.uplinks, ratio_text(leaf.oversubscription)] for leaf in touched.leaves)
        print_table(["Leaf", *numbers], rows, right=numbers)


def bottleneck(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    start: flags.From = None,
    end: flags.To = None,
    job: Annotated[
        str | None, typer.Option("--job", help="Only this job; also the job of files that name none.")
    ] = None,
    device: flags.Device = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Say what bounds each job, and the most that a faster network could gain.

    Example: `tailwatch bottleneck traces/ dcgm.prom`
    """
    from tailwatch_pipelines.reports.bottleneck.report import bottlenecks
    from tailwatch_pipelines.reports.results import BottleneckReport

    span = flags.span(start, end)

    def of_files(service: "Service") -> BottleneckReport:
        return bottlenecks(service.history(), span, service.settings.reports, job)

    params = {"from": start, "to": end, "job": job}
    report = Source(paths, url, config, job, device).report(BottleneckReport, of_files, "/api/v1/bottleneck", **params)
    if not report.jobs:
        whose = f"job {job}" if job else "any job"
        raise InputError(
            f"no collectives, profiler steps or GPU activity of {whose} in that period (benchmarks have no bound)"
        )
    show(report, as_json, _print_bottlenecks)


def _print_bottlenecks(report: "BottleneckReport") -> None:

    say(f"Shares of wall-clock time, and the most to gain, for {period_text(report.start, report.end)}", "bold")
    numbers = [
        "Nodes",
        "Compute",
        "Comm",
        "In-node comm",
        "Idle",
        f"{report.faster_network:g}x network",
        "Perfect network",
    ]
    rows = [
        [
            job.job,
            job.bound,
            job.nodes or "-",
            *("-" if share is None else f"{share:.0%}" for _, share in job.shares),
            *(
                "-" if gain is None else f"{gain - 1:+.0%}"
                for gain in (job.speedup_faster_network, job.speedup_perfect_network)
            ),
        ]
        for job in report.jobs
    ]
    print_table(["Job", "Bound", *numbers], rows, right=numbers)
    say()
    common = [note for note in report.jobs[0].notes if all(note in job.notes for job in report.jobs)]
    for job in report.jobs:
        say(" ".join([job.summary, *(note for note in job.notes if note not in common)]))
    for note in common:
        say(note, "dim")
    rows = [[job.job, *(figure(value) for _, value in job.traffic)] for job in report.jobs if job.traffic]
    if rows:
        say("\nEast-west traffic, in Gb/s for each GPU", "bold")
        numbers = ["Mean", "Peak", "Peak/mean", "Checkpoint mean", "Checkpoint peak", "Capacity", "Sampled (s)"]
        print_table(["Job", *numbers], rows, right=numbers)


def accept(
    paths: flags.OptionalPaths = None,
    url: flags.OptionalUrl = None,
    criteria: Annotated[
        Path | None,
        typer.Option("--criteria", help="A TOML file of limits. Without one, only a pairwise sweep is judged."),
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--report", help="Also write the report, with versions, placement and sizes, as Markdown."),
    ] = None,
    start: flags.From = None,
    end: flags.To = None,
    job: flags.Job = None,
    device: flags.Device = None,
    config: flags.Config = None,
    as_json: flags.Json = False,
) -> None:
    """Check a cluster or a period against limits. Exits with 0 on a pass, 1 on a failure, 3 if inconclusive.

    Example: `tailwatch accept burn-in/ --criteria limits.toml --report acceptance.md`
    """
    from tailwatch_pipelines.reports.accept import report as acceptance
    from tailwatch_pipelines.reports.accept.criteria import parse_criteria
    from tailwatch_pipelines.reports.accept.markdown import as_markdown
    from tailwatch_pipelines.reports.accept.results import AcceptanceReport

    text, span = _read_criteria(criteria) if criteria else None, flags.span(start, end)
    wanted = None if text is None else parse_criteria(text, str(criteria))

    def of_files(service: "Service") -> AcceptanceReport:
        return acceptance.accept(service.history(), span, wanted, service.settings.reports, service.settings.identity)

    params = {"from": start, "to": end, "criteria": text}
    report = Source(paths, url, config, job, device).report(AcceptanceReport, of_files, "/api/v1/accept", **params)
    if report_path:
        report_path.write_text(as_markdown(report, version("tailwatch")), encoding="utf-8")
    show(report, as_json, _print_acceptance)
    raise typer.Exit(EXIT_STATUS[report.verdict])


def _read_criteria(path: Path) -> str:
    from tailwatch_pipelines.formats.text import plain_text
    from tailwatch_pipelines.reports.accept.criteria import MAX_CHARACTERS

    with path.open("rb") as file:
        return plain_text(file.read(4 * MAX_CHARACTERS + 8)).decode()


def _print_acceptance(report: "AcceptanceReport") -> None:

    outcomes = sorted(report.outcomes, key=lambda outcome: ["fail", "inconclusive", "pass"].index(outcome.verdict))
    rows = [
        [plain(o.verdict, STYLES[o.verdict]), o.subject, o.criterion, figure(o.limit), figure(o.value), o.detail]
        for o in outcomes[:MOST_OUTCOMES]
    ]
    if rows:
        print_table(
            ["Verdict", "Subject", "Criterion", "Limit", "Measured", "Detail"], rows, right=["Limit", "Measured"]
        )
        if more := len(outcomes) - len(rows):
            say(f"and {more:,} more; --json and --report have them all")
        say()
    for sweep in report.sweeps:
        for number, group in enumerate(sweep.groups, 1):
            say(f"{sweep.op} group {number}: {' '.join(group)}")
    for note in report.notes:
        say(note)
    tally = ", ".join(f"{sum(o.verdict == verdict for o in outcomes):,} {verdict}" for verdict in STYLES)
    say(f"Period: {period_text(report.start, report.end)}")
    say(f"Verdict: {report.verdict} ({tally})", f"bold {STYLES[report.verdict]}")
