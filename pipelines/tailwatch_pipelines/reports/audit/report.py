"""Every check, on the cabling and settings of one moment."""

from datetime import datetime
from typing import get_args

import polars as pl

from tailwatch_pipelines.fabric.identity import IdentityOptions
from tailwatch_pipelines.fabric.joined import JoinedHistory
from tailwatch_pipelines.history import History
from tailwatch_pipelines.reports.audit.drift import IDENTIFYING, drift_findings
from tailwatch_pipelines.reports.audit.facts import Facts, gather
from tailwatch_pipelines.reports.audit.links import (
    PFC_KEY,
    mtu_findings,
    mtu_of,
    pfc_findings,
    plan_findings,
    speed_findings,
)
from tailwatch_pipelines.reports.audit.port_states import merged
from tailwatch_pipelines.reports.audit.rails import rail_findings
from tailwatch_pipelines.reports.audit.uplinks import capacities, uplink_findings
from tailwatch_pipelines.reports.results import AuditReport, Check
from tailwatch_pipelines.reports.thresholds import ReportThresholds
from tailwatch_pipelines.wording import natural

LINK_CHECKS = (rail_findings, plan_findings, uplink_findings, speed_findings, mtu_findings, pfc_findings)


def audit(
    sent: History, states: pl.DataFrame, time: datetime, thresholds: ReportThresholds, identity: IdentityOptions
) -> AuditReport:
    """`sent` and its `port_states` have the names as they were sent: states are kept, and cabling may rename a port."""
    history = JoinedHistory(sent, identity)
    facts = gather(history, merged(history.renamed(states)), time, thresholds)
    fabric = facts.fabric
    findings = [finding for check in LINK_CHECKS for finding in check(facts)]
    findings += drift_findings(facts, {(finding.check, finding.device) for finding in findings})
    findings.sort(key=lambda f: (get_args(Check).index(f.check), f.title, natural(f.device), natural(f.port or "")))
    return AuditReport(
        findings=list({finding.id: finding for finding in findings}.values()),
        leaves=capacities(facts),
        links=sum(map(len, fabric.ends.values())) // 2,
        switches=len(fabric.switches),
        hosts=len(fabric.compute_hosts),
        other_hosts=len(fabric.hosts) - len(fabric.compute_hosts),
        not_checked=_not_checked(facts),
    )


def _not_checked(facts: Facts) -> list[str]:
    fabric, keys = facts.fabric, {key for _, _, key in facts.settings}
    links = list(fabric.links())
    unknown = {"drift (no versions or settings)": not keys - IDENTIFYING}
    if not links:
        unknown["rails, cabling, speed, MTU, PFC and oversubscription (no links)"] = True
    else:
        unknown |= {
            "rails and uplinks (no hosts in the cabling)": not fabric.hosts,
            "cabling against the plan (no plan)": not facts.planned,
            "cabling against the plan (no LLDP or ibnetdiscover)": not facts.seen,
            "speed (no speeds)": not any(map(facts.speed, links)),
            "MTU (not known at both ends of any link)": not any(
                mtu_of(facts, *end[:2]) and mtu_of(facts, *end[2:4]) for end in links
            ),
            f"PFC (no {PFC_KEY} settings)": PFC_KEY not in keys,
        }
    return [what for what, lacking in unknown.items() if lacking]
