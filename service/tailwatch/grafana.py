"""Provisions the Grafana that the settings name."""

import asyncio

import structlog
from tenacity import AsyncRetrying, retry_if_exception_type, wait_exponential

from tailwatch.config import Settings
from tailwatch.service import Service
from tailwatch_dashboards.options import GrafanaOptions
from tailwatch_dashboards.provisioning.api import provision
from tailwatch_dashboards.provisioning.base import ProvisionError, Report, UnreachableError

log = structlog.get_logger(__name__)

# Grafana often starts after Tailwatch, and takes a minute when it downloads a plugin.
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 300.0


def options_of(settings: Settings) -> GrafanaOptions:
    """Unless told otherwise, Grafana reaches Tailwatch where everyone else does."""
    return settings.grafana.model_copy(update={"tailwatch_url": settings.grafana.tailwatch_url or settings.url})


def provision_configured(settings: Settings, *, dry_run: bool = False) -> Report:
    """Blocks. Grafana is only ever given the read-only token."""
    options = options_of(settings)
    read_token = settings.read_token.get_secret_value() if settings.read_token else None
    only_reads = read_token is not None and settings.read_token not in (settings.token, settings.ingest_token)
    if settings.has_tokens and options.plugins and options.datasource and not only_reads:
        raise ProvisionError(
            "Grafana needs a token that can only read, since every viewer can send requests with it: "
            "give TAILWATCH_READ_TOKEN a value of its own, here and on the service"
        )
    return provision(options, read_token, dry_run=dry_run)


async def provision_at_start(service: Service) -> None:
    """Waits for Grafana to be up. A Grafana that refuses is logged and left alone: Tailwatch works without it."""
    retrying = AsyncRetrying(
        retry=retry_if_exception_type(UnreachableError),
        wait=wait_exponential(FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS),
        before_sleep=lambda last: log.info(
            "waiting for Grafana", reason=str(last.outcome and last.outcome.exception())
        ),
    )
    try:
        report: Report = await retrying(asyncio.to_thread, provision_configured, service.settings)
    except ProvisionError as error:
        log.error("Grafana was not provisioned", reason=str(error))
        return
    for step in report.steps:
        log.info("provisioned Grafana", **step.model_dump(exclude_none=True))
    for warning in report.warnings:
        log.warning(warning)
