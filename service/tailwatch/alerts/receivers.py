"""What sending to any receiver involves: a client, a pause after a failure, and errors that keep its URL secret."""

import logging
import ssl
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import httpx
import structlog

from tailwatch.options import AlertOptions

log = structlog.get_logger(__name__)

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 60
LONGEST_RETRY_AFTER_SECONDS = 900


class DeliveryError(Exception):
    def __init__(self, reason: str, status: int | None = None, retry_after_seconds: int = 0) -> None:
        super().__init__(reason)
        self.status = status
        self.retry_after_seconds = retry_after_seconds


@dataclass
class Figures:
    """A receiver's entry in the status route."""

    delivered: int = 0
    waiting: int = 0
    dropped: int = 0
    last_delivery: datetime | None = None
    problem: str | None = None


class Receiver:
    def __init__(self, name: str, options: AlertOptions) -> None:
        self.name = name
        self.figures = Figures()
        # The library logs every request's URL at a lower level.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        trusted = ssl.create_default_context(cafile=options.ca_file) if options.ca_file else True
        self._client = httpx.Client(timeout=options.timeout_seconds, verify=trusted)
        self._pause_seconds = 0
        self._resumes: datetime | None = None

    def request(self, method: str, url: str, **arguments: Any) -> httpx.Response:
        """Neither the library's message nor the answer's body is passed on: either may repeat the URL."""
        try:
            response = self._client.request(method, url, **arguments)
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise DeliveryError(f"no answer ({type(error).__name__})") from None
        if not response.is_success:
            wait = response.headers.get("retry-after", "")
            seconds = int(wait) if wait.isdecimal() and len(wait) < 10 else 0
            raise DeliveryError(f"it answered {response.status_code}", response.status_code, seconds)
        return response

    def is_resting(self, now: datetime) -> bool:
        longest = timedelta(seconds=LONGEST_RETRY_AFTER_SECONDS)
        return self._resumes is not None and now < self._resumes <= now + longest

    def succeeded(self, now: datetime) -> None:
        if self.figures.problem:
            log.info("alerts are delivered again", receiver=self.name)
        self.figures.delivered += 1
        self.figures.last_delivery, self.figures.problem = now, None
        self._pause_seconds, self._resumes = 0, None

    def failed(self, error: DeliveryError, now: datetime) -> None:
        if self.figures.problem != str(error):
            log.warning("alerts cannot be delivered, and will be retried", receiver=self.name, reason=str(error))
        self.figures.problem = str(error)
        self._pause_seconds = min(self._pause_seconds * 2 or FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)
        wait = max(self._pause_seconds, min(error.retry_after_seconds, LONGEST_RETRY_AFTER_SECONDS))
        self._resumes = now + timedelta(seconds=wait)

    def close(self) -> None:
        self._client.close()
