"""`tailwatch audit`: whether the fabric is built as designed."""

from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from tailwatch.cli import flags
from tailwatch.cli.output import print_table, say, show
from tailwatch.cli.source import Source
from tailwatch_pipelines.wording import counted, listed

if TYPE_CHECKING:
    from tailwatch_pipelines.reports.results import (
        AuditReport,
        Finding,
        LeafCapacity,
    )

# More findings of one sort than this are folded into a list of their places.
MOST_IN_FULL, MOST_PLACES = 3, 16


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
    scope = "what could be checked of " * bool(report.not_checked and not report.findings)
    say(
        f"{counted(len(report.findings), 'finding')} in {scope}{counted(report.links, 'link')}, "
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
