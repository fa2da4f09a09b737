"""Every check, on the cabling and settings of one moment."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import get_args

import polars as pl

from tailwatch_pipelines.fabric.cabling import End
from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import History
from tailwatch_pipelines.reports.audit.drift import IDENTIFYING, drift_findings
from tailwatch_pipelines.reports.audit.facts import Facts, gather, near
from tailwatch_pipelines.reports.audit.links import (
    PFC_KEY,
    mtu_findings,
    mtu_of,
    pfc_findings,
    plan_findings,
    setting_of,
    speed_findings,
)
from tailwatch_pipelines.reports.audit.port_states import merged
from tailwatch_pipelines.reports.audit.rails import rail_findings
from tailwatch_pipelines.reports.audit.uplinks import capacities, uplink_findings
from tailwatch_pipelines.reports.results import AuditReport, Check, Finding
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.seen import Seen, unseen
from tailwatch_pipelines.wording import natural

LINK_CHECKS = (rail_findings, plan_findings, uplink_findings, speed_findings, mtu_findings, pfc_findings)


def audit(
    sent: History, states: pl.DataFrame, time: datetime, thresholds: ReportThresholds, identity: IdentityOptions
) -> AuditReport:
    facts = facts_at(sent, states, time, thresholds, identity)
    fabric, covered = facts.fabric, _covered(facts)
    return AuditReport(
        findings=findings_in(facts),
        leaves=capacities(facts),
        links=sum(map(len, fabric.ends.values())) // 2,
        switches=len(fabric.switches),
        hosts=len(fabric.compute_hosts),
        other_hosts=len(fabric.hosts) - len(fabric.compute_hosts),
        not_checked=list(_not_checked(facts, covered)),
        seen=[seen for *_, seen in covered if seen.expected],
    )


def facts_at(
    sent: History, states: pl.DataFrame, time: datetime, thresholds: ReportThresholds, identity: IdentityOptions
) -> Facts:
    """`sent` and its `port_states` have the names as they were sent: states are kept, and cabling may rename a port."""
    history = JoinedHistory(sent, identity)
    return gather(history, merged(history.renamed(states)), time, thresholds)


def findings_in(facts: Facts) -> list[Finding]:
    findings = [finding for check in LINK_CHECKS for finding in check(facts)]
    findings += drift_findings(facts, {(finding.check, finding.device) for finding in findings})
    findings.sort(key=lambda f: (get_args(Check).index(f.check), f.title, natural(f.device), natural(f.port or "")))
    return list({finding.id: finding for finding in findings}.values())


def _covered(facts: Facts) -> list[tuple[str, str, Seen]]:
    """Each check, what to say where it had no data at all, and how much it had."""
    links = list(facts.fabric.links())

    def of_links(what: str, is_known: Callable[[End], object]) -> Seen:
        return Seen.among(f"links {what}", links, [near(end) for end in links if not is_known(end)])

    def is_discovered(end: End) -> bool:
        return end[:2] in facts.seen or end[2:4] in facts.seen or not facts.discovered.isdisjoint(end[0:3:2])

    def has_speed(end: End) -> bool:
        """A plan's speed is not what the link runs at, and one that is down has none."""
        reported = end[:2] in facts.speeds_gbps or end[2:4] in facts.speeds_gbps
        return bool(reported or (end[:2] in facts.seen and facts.seen[end[:2]].speed_gbps) or not facts.is_up(end))

    def has_mtus(end: End) -> bool:
        return bool(mtu_of(facts, *end[:2]) and mtu_of(facts, *end[2:4]))

    def has_pfc(end: End) -> bool:
        return None not in (setting_of(facts, *end[:2], PFC_KEY), setting_of(facts, *end[2:4], PFC_KEY))

    described = {device for device, _, key in facts.settings if key not in IDENTIFYING}
    devices = described.union(facts.fabric.switches, facts.fabric.compute_hosts)
    return [
        ("drift", "no versions or settings", Seen.among("devices with settings", devices, devices - described)),
        ("cabling against the plan", "no LLDP or ibnetdiscover", of_links("in discovery", is_discovered)),
        ("speed", "no speeds from ports or discovery", of_links("with a reported speed", has_speed)),
        ("MTU", "not known at both ends of any link", of_links("with both MTUs", has_mtus)),
        ("PFC", f"no {PFC_KEY} settings at both ends of any link", of_links("with both PFC settings", has_pfc)),
    ]


def _not_checked(facts: Facts, covered: list[tuple[str, str, Seen]]) -> Iterator[str]:
    has_links = bool(facts.fabric.ends)
    # Only drift needs no cabling.
    for check, nothing, seen in covered if has_links else covered[:1]:
        if not seen.seen:
            yield f"{check} ({nothing})"
        elif not seen.whole:
            yield f"{check}, in part: {unseen([seen])}"
    if not has_links:
        yield "rails, cabling, speed, MTU, PFC and oversubscription (no links)"
        return
    if not facts.fabric.hosts:
        yield "rails and uplinks (no hosts in the cabling)"
    if not facts.planned:
        yield "cabling against the plan (no plan)"
