"""Whether some remains are those of a death, and if so when the job stopped, ended and went on."""

from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise
from statistics import median

from tailwatch_pipelines.conditions.telemetry import moment
from tailwatch_pipelines.history import HOUR, INSTANT, LATEST, Span
from tailwatch_pipelines.incidents.deaths import dumps, timeouts
from tailwatch_pipelines.incidents.deaths.causes import FLUSHED, PROMPT, TERMINATED
from tailwatch_pipelines.incidents.deaths.gathering import SAME_DEATH, ActivityOf
from tailwatch_pipelines.incidents.deaths.remains import Message, Remains
from tailwatch_pipelines.incidents.deaths.standstill import Standstill
from tailwatch_pipelines.job_states import COMPLETED, STOPPED

# Each of these ends a process. An exception that is merely printed may have been caught.
FATAL = ("timeout", "watchdog_stuck", "uncaught", "exit", "task_exit", "completion", "gpu_error", "mismatch")
# How far a checkpoint is looked for before a death, and a restart after it.
REACH = 24 * HOUR
# No job restarts as fast as this.
AT_ONCE = timedelta(seconds=15)
MISSED_STEPS = 5


class Course:
    def __init__(self, remains: Remains, activity_of: ActivityOf, hang_seconds: float) -> None:
        self.remains, self._hang_seconds = remains, hang_seconds
        ran_for = remains.span.start - min(remains.stays["start"], default=remains.span.start - REACH)
        activity = activity_of(remains.job, remains.span.widened(max(min(ran_for, REACH), SAME_DEATH), REACH))
        steps = activity and activity.where(activity["is_pause"] == 0)
        self._steps = sorted(zip(steps["first_entered"], steps["last_finished"], strict=True)) if steps else []
        self._state = next((text.split()[0] for text in remains.stays["state"].drop_nulls() if text.strip()), None)

    def is_death(self) -> bool:
        # It went on at once, or before its calls had timed out.
        went_on = self.resumed and self.resumed < max(self._first_sign + AT_ONCE, self._timed_out or self._first_sign)
        if went_on and not self.remains.of("exit", "node_failure"):
            return False
        # Programs often crash as they exit, with their work done.
        if self._state == COMPLETED and not self.resumed and all(one.kind.endswith("exit") for one in self.failures):
            return False
        if self.failures:
            return True
        if self.still is None or self._state == COMPLETED:
            return self.silence is not None
        # Dumps and reports are also taken of a job that is cancelled in good health.
        limit = self._stopped_on_purpose
        return limit is None or (limit - self._first_sign).total_seconds() > self._hang_seconds

    @property
    def is_over(self) -> bool:
        """Otherwise it still hangs, for all that is known, or hung until somebody ended it."""
        return bool(self.failures or (self.released and self._state not in (None, *STOPPED)))

    @property
    def is_hang(self) -> bool:
        """Dumps are also written when a peer's exit breaks a call, which is no hang."""
        waited = self.remains.of("timeout", "watchdog_stuck", "absent", "unfinished")
        return bool(waited or self.silence) or (self.still is not None and not self.failures)

    @cached_property
    def silence(self) -> Span | None:
        """When the next step was due, in a job that then printed nothing until somebody or its time limit ended it."""
        if self.failures or self.still or self._state == COMPLETED or not (limit := self._stopped_on_purpose):
            return None
        ends = [end for _, end in self._steps if end <= limit.timestamp()]
        if len(ends) <= MISSED_STEPS:
            return None
        usual = median(later - earlier for earlier, later in pairwise(ends))
        is_long = limit.timestamp() - ends[-1] > max(self._hang_seconds, MISSED_STEPS * usual)
        return Span(moment(ends[-1]), moment(ends[-1] + usual)) if is_long else None

    @cached_property
    def still(self) -> Standstill | None:
        """The dumps know best who, and the log knows when."""
        remains = self.remains
        dumped = dumps.standstill_of(remains.dumps, remains.size)
        logged = timeouts.standstill_of(remains, max(remains.size, dumped.size if dumped else 0))
        if not (dumped and logged):
            return dumped or logged
        has_answer = dumped.origins or any(stop.how in ("mismatch", "deadlock") for stop in dumped.stops)
        best = logged if logged.origins and not has_answer else dumped
        best.start, best.end = logged.start or dumped.start, logged.end
        return best

    @cached_property
    def _timed_out(self) -> datetime | None:
        return self.still.end if self.still and (self.remains.of("timeout") or not self.remains.of(*FATAL)) else None

    @cached_property
    def released(self) -> datetime | None:
        """When the run gave up its hosts, if that was for this death."""
        end = max(self.remains.stays["end"], default=LATEST)
        return end if end <= max(self.remains.span.end, self._timed_out or self.remains.span.end) + SAME_DEATH else None

    @cached_property
    def _stopped_on_purpose(self) -> datetime | None:
        if told := self.remains.of("cancelled", "time_limit"):
            return told[0].time
        # Slurm signals a job some time before it takes the hosts.
        return self.released - PROMPT if self.released and self._state in STOPPED else None

    @cached_property
    def failures(self) -> list[Message]:
        """Whatever follows a cancellation is its doing."""
        own = [
            one
            for one in self.remains.of(*FATAL)
            if one.time < (self._stopped_on_purpose or LATEST) and (one.kind, one.code) != ("completion", FLUSHED)
            if not (one.kind.endswith("exit") and one.code in TERMINATED)
        ]
        return sorted([*own, *self.remains.of("node_failure", "out_of_memory")], key=lambda one: one.time)

    @cached_property
    def _first_sign(self) -> datetime:
        signs = [*(one.time for one in self.failures[:1]), self.still.start if self.still else None]
        return min(filter(None, signs), default=self.remains.span.start)

    @cached_property
    def resumed(self) -> datetime | None:
        sign = self._first_sign
        # A timeout counts from when its call was queued, by one host's clock, so a last step may still follow that.
        stopped = (sign + min(AT_ONCE, ((self._timed_out or sign) - sign) / 2)).timestamp()
        # Logs round their times to the second.
        return next(
            (moment(start) for start, end in self._steps if start > sign.timestamp() + 1 and end > stopped), None
        )

    @cached_property
    def onset(self) -> Span:
        """A timeout says when the stall began. Otherwise that was between the last step and the first message."""
        sign = self._first_sign
        if self.silence:
            return self.silence
        if self.still and self.still.start:
            return Span(sign, max(sign, self.still.start))
        ends = [end for start, end in self._steps if start <= sign.timestamp()]
        # A line without a time has the last one before it, so the next dated line bounds it.
        later = (one.time for one in self.failures if sign < one.time < sign + 2 * PROMPT)
        return Span(min(moment(max(ends)), sign) if ends else sign, next(later, sign))

    @cached_property
    def end(self) -> datetime:
        last = self.remains.span.end - INSTANT
        if not self.failures:
            last = self._stopped_on_purpose or max(last, self._timed_out or last)
        # An allocation that outlives a restart inside it was not given up for this.
        is_restarted = self.resumed and self.released and self.resumed < self.released
        end = last if is_restarted or not self.released else self.released
        return max(min(end, self.resumed or LATEST), self.onset.start)
