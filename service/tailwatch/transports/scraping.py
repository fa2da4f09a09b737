"""Reads Prometheus exporters, for sites that run no Prometheus."""

import asyncio
import ssl
from datetime import datetime
from urllib.parse import urlsplit

import httpx
import structlog
from pydantic import BaseModel

from tailwatch.errors import OverloadedError
from tailwatch.options import MIB, ScrapeOptions, ScrapeTarget
from tailwatch.service import Service
from tailwatch.transports.tls import client_context
from tailwatch_pipelines.errors import InputError, LimitError
from tailwatch_pipelines.formats import registry
from tailwatch_pipelines.formats.base import Context, Decoded
from tailwatch_pipelines.formats.compression import decompress

log = structlog.get_logger(__name__)

HEADERS = {"Accept": "text/plain;version=0.0.4,*/*;q=0.1", "Accept-Encoding": "gzip", "User-Agent": "tailwatch"}
MAX_TARGETS_LISTED = 200


class TargetState(BaseModel):
    # Without any user, password or query.
    url: str
    # Null before the first scrape.
    up: bool | None = None
    problem: str | None = None
    last_success: datetime | None = None
    # Of the last scrape that succeeded.
    rows: int | None = None
    rejected: int | None = None
    # Scrapes that failed since the service started.
    failures: int = 0


class ScrapeStatus(BaseModel):
    target_count: int
    failing: int
    # The failing ones come first.
    targets: list[TargetState]


async def scrape_targets(service: Service) -> None:
    """The background task. A failing target shows in the status route, but is no fault of the service."""
    options = service.settings.scrape
    turns = asyncio.Semaphore(options.concurrency)
    async with httpx.AsyncClient(
        headers=HEADERS,
        verify=trusted_authorities(options),
        timeout=None,
        # Exporters are inside the cluster, where a proxy meant for the internet does not reach.
        trust_env=False,
        # The pool searches all that it keeps for each request, and a fleet has thousands of targets.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
    ) as client:
        scrapers = [_Scraper(service, client, turns, target) for target in options.targets]
        service.transports["scrape"] = lambda: _status([scraper.state for scraper in scrapers]).model_dump()
        async with asyncio.TaskGroup() as group:
            for number, scraper in enumerate(scrapers):
                group.create_task(scraper.run(delay_seconds=options.interval_seconds * number / len(scrapers)))


def trusted_authorities(options: ScrapeOptions) -> ssl.SSLContext:
    return client_context("scrape", options.tls_ca)


def _status(states: list[TargetState]) -> ScrapeStatus:
    listed = sorted(states, key=lambda state: state.up is not False)[:MAX_TARGETS_LISTED]
    return ScrapeStatus(target_count=len(states), failing=sum(state.up is False for state in states), targets=listed)


class _Scraper:
    def __init__(
        self, service: Service, client: httpx.AsyncClient, turns: asyncio.Semaphore, target: ScrapeTarget
    ) -> None:
        self._service, self._client, self._turns, self._target = service, client, turns, target
        parts = urlsplit(target.url)
        self._device = target.device or parts.hostname
        self.state = TargetState(url=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}")

    async def run(self, delay_seconds: float) -> None:
        """Keeps to its own moment in the interval. A turn that is missed is not made up."""
        clock, interval = asyncio.get_running_loop().time, self._service.settings.scrape.interval_seconds
        first = clock() + delay_seconds
        await asyncio.sleep(delay_seconds)
        while True:
            async with self._turns:
                problem = await self._attempt()
            self._note(problem)
            await asyncio.sleep(interval - (clock() - first) % interval)

    async def _attempt(self) -> str | None:
        try:
            return await self._scrape()
        except TimeoutError:
            return (
                f"no whole answer within {self._service.settings.scrape.timeout_seconds:g} s (scrape.timeout_seconds)"
            )
        except httpx.LocalProtocolError:
            # Its text would quote the header.
            return "the token holds characters that a header cannot"
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            return f"no answer ({str(error) or type(error).__name__})"
        except (InputError, OverloadedError) as error:
            return str(error)
        except Exception as error:
            # One exporter's page must not stop the others from being read.
            log.exception("a scrape met a fault in Tailwatch", url=self.state.url)
            return f"Tailwatch failed on the page ({type(error).__name__})"

    async def _scrape(self) -> str | None:
        ingestor = self._service.ingestor
        async with asyncio.timeout(self._service.settings.scrape.timeout_seconds):
            page, time = await self._fetch()
        context = ingestor.context(self.state.url, job=self._target.job, device=self._device, now=time)
        receipt = await ingestor.ingest(page, context, _decode_page, known_by_content=False)
        if receipt.rejected and not receipt.accepted:
            return receipt.errors[0]
        self.state.last_success, self.state.rows, self.state.rejected = time, receipt.accepted, receipt.rejected
        return None

    async def _fetch(self) -> tuple[bytes, datetime]:
        """The page as it was sent, since the decoder unpacks within limits, and when the exporter read its counters."""
        most_mb, page = self._service.settings.limits.body_mb, bytearray()
        time = self._service.clock()
        async with self._client.stream("GET", self._target.url, headers=await self._authorization()) as response:
            if response.status_code != httpx.codes.OK:
                raise InputError(f"answered {response.status_code} {response.reason_phrase}")
            async for chunk in response.aiter_raw():
                page += chunk
                if len(page) > most_mb * MIB:
                    raise LimitError(f"the page is over {most_mb} MB (limits.body_mb)")
        return bytes(page), time

    async def _authorization(self) -> dict[bytes, bytes]:
        if not (path := self._target.token_file):
            return {}
        return {b"Authorization": b"Bearer " + (await asyncio.to_thread(path.read_bytes)).strip()}

    def _note(self, problem: str | None) -> None:
        if problem and self.state.up is not False:
            log.warning("a target cannot be scraped", url=self.state.url, reason=problem)
        elif not problem and self.state.up is False:
            log.info("a target can be scraped again", url=self.state.url)
        self.state.up, self.state.problem = not problem, problem
        self.state.failures += bool(problem)


def _decode_page(page: bytes, context: Context) -> Decoded:
    """An exporter that has only just started may have nothing to say."""
    page = decompress(page, context.source, context.limits)
    return registry.decode(page, context) if page.strip() else Decoded()
