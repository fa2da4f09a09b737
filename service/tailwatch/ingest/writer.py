"""The one writer: a thread that commits everything that is waiting as one transaction."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from tailwatch.errors import OverloadedError
from tailwatch.store.batch import Batch

# A commit costs as much as decoding 20,000 samples, so it waits this long for input that is being decoded.
LINGER_SECONDS = 0.1

Waiting = tuple[Batch, Future[None]]


class Writer:
    def __init__(self, append: Callable[[Sequence[Batch]], None], more_is_coming: Callable[[], bool]) -> None:
        self._append = append
        self._more_is_coming = more_is_coming
        self._queue: queue.SimpleQueue[Waiting | None] = queue.SimpleQueue()
        self._closed = False
        # Why the last commit failed, until one succeeds.
        self.problem: str | None = None
        self._thread = threading.Thread(target=self._run, name="writer", daemon=True)
        self._thread.start()

    def submit(self, batch: Batch) -> Future[None]:
        """The future is done when the batch is on disk. Batches commit in the order of submission."""
        if self._closed:
            raise OverloadedError("the service is shutting down")
        done: Future[None] = Future()
        # A sender that hangs up does not take its batch back.
        done.set_running_or_notify_cancel()
        self._queue.put((batch, done))
        return done

    def close(self) -> None:
        """Commit what is waiting, then stop."""
        self._closed = True
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            taken = self._gather()
            if group := [waiting for waiting in taken if waiting]:
                self._commit(group)
            if len(group) < len(taken):
                return
            del taken, group

    def _gather(self) -> list[Waiting | None]:
        taken = [self._queue.get()]
        deadline = time.monotonic() + LINGER_SECONDS
        while not self._queue.empty() or (self._more_is_coming() and time.monotonic() < deadline):
            with suppress(queue.Empty):
                taken.append(self._queue.get(timeout=LINGER_SECONDS / 10))
        return taken

    def _commit(self, group: Sequence[Waiting]) -> None:
        try:
            self._append([batch for batch, _ in group])
        except OverloadedError as error:
            self.problem = str(error)
            for _, done in group:
                done.set_exception(error)
        except BaseException as error:  # A polars panic is no Exception, and must not end the thread.
            if len(group) == 1:
                group[0][1].set_exception(error if isinstance(error, Exception) else RuntimeError(str(error)))
                return
            # One batch's fault must not fail its neighbours.
            for waiting in group:
                self._commit([waiting])
        else:
            self.problem = None
            for _, done in group:
                done.set_result(None)
