"""Keeps background tasks running, and shows in /readyz when one is not."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager

import structlog

from tailwatch.service import Service

log = structlog.get_logger(__name__)

# A task that returns is finished. One that raises is started again.
Task = Callable[[Service], Awaitable[None]]

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 30.0
# A restarted task that lasts this long counts as recovered.
RECOVERED_AFTER_SECONDS = 5.0


@asynccontextmanager
async def running(service: Service, tasks: Mapping[str, Task]) -> AsyncIterator[None]:
    started = [asyncio.create_task(_keep_running(service, name, task), name=name) for name, task in tasks.items()]
    try:
        yield
    finally:
        for running_task in started:
            running_task.cancel()
        await asyncio.gather(*started, return_exceptions=True)


def repeating(chore: Callable[[], None], seconds: float) -> Task:
    """A task that runs a blocking chore in a thread, with a pause after each run."""

    async def task(service: Service) -> None:
        while True:
            run = asyncio.ensure_future(asyncio.to_thread(chore))
            try:
                await asyncio.shield(run)
            except asyncio.CancelledError:
                # The store closes next, so the chore must be out of it.
                await asyncio.wait([run])
                raise
            await asyncio.sleep(seconds)

    return task


async def _keep_running(service: Service, name: str, task: Task) -> None:
    loop, part, pause = asyncio.get_running_loop(), f"task {name}", FIRST_RETRY_SECONDS
    while True:
        recovery = loop.call_later(RECOVERED_AFTER_SECONDS, service.health.report, part, None)
        try:
            await task(service)
        except Exception as error:
            lasted = loop.time() >= recovery.when()
            pause = FIRST_RETRY_SECONDS if lasted else min(pause * 2, LONGEST_RETRY_SECONDS)
            if service.health.report(part, f"{type(error).__name__}: {error}"):
                log.exception("task failed and will be restarted", task=name)
        else:
            service.health.report(part, None)
            return
        finally:
            recovery.cancel()
        await asyncio.sleep(pause)
