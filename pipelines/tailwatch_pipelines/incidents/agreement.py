"""Whether a job's loss comes and goes with a condition. What merely happens at the same time fails this."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.incidents.thresholds import METHOD
from tailwatch_pipelines.signals.samples import Flags, Reals
from tailwatch_pipelines.signals.tracks import correlation, mean_around

# A condition is present from this share of its usual strength on.
PRESENT = 0.3
# The cells that are compared on each side of an edge cover at least this long.
EDGE_SECONDS = 60


@dataclass(eq=False)
class Term:
    """A condition's part of the loss: a sum of `shapes`, each about 1 where it is at its usual strength."""

    condition: Condition
    shapes: Reals
    # Where it is present, and in the short gaps between.
    joined: Flags
    # By cell, the most that it can have cost, and what the fit gives it.
    most_loss: Reals
    loss: Reals = field(default_factory=lambda: np.zeros(1))
    correlation: float = 0
    # What the loss did where the condition began and ended, over what the fit expects there.
    steps: dict[str, float] = field(default_factory=dict)
    confidence: float = 0
    # Other signs of the same culprit, and other culprits that fit about as well.
    witnesses: list[Condition] = field(default_factory=list)
    rivals: list[Condition] = field(default_factory=list)

    @property
    def present(self) -> Flags:
        return np.asarray(self.shapes[0] > PRESENT)

    @property
    def size(self) -> float:
        """Its mean loss while it is present."""
        return float(self.loss[self.present].mean())


class Agreement:
    def __init__(
        self, term: Term, others: Sequence[Term], background: Reals, around: Surroundings, noise: float
    ) -> None:
        """`others` and `background` are the rest of the fit. `noise` is that of the loss in one cell."""
        self._term, self._condition, self._around, self._noise = term, term.condition, around, noise
        self._known, self._present = ~np.isnan(term.condition.strength), np.flatnonzero(term.present)
        self._others = sum((other.loss for other in others), np.zeros(len(background)))
        self._rest = self._others + background
        busy = np.logical_or.reduce([np.zeros(len(background), np.bool_), *(other.joined for other in others)])
        self._is_amid_another = bool((term.loss * busy).sum() > term.loss.sum() / 2)

    def measure(self) -> float:
        """From 0 to 1, over the condition's time and surroundings and at its edges. The term keeps the figures."""
        term, condition, around = self._term, self._condition, self._around
        term.correlation = 0
        if not self._is_plausible():
            return 0
        start, end = around.start[self._present[0]], around.end[self._present[-1]]
        margin = np.clip((end - start) / 2, 2 * EDGE_SECONDS, METHOD.surroundings_seconds) + 2 * around.seconds.mean()
        near = self._known & (around.end > start - margin) & (around.start < end + margin)
        # A fault makes steps erratic too, so a long one is also compared over several cells at a time.
        widths = {1, min(int(term.joined.sum()) // 5, 9) | 1}
        pairs = [[mean_around(one[near], width) for one in (term.loss, around.loss - self._rest)] for width in widths]
        term.correlation = max(float(correlation(fitted, seen, around.seconds[near])) for fitted, seen in pairs)
        # The background can fill in for a condition that ends too soon, so this is without it.
        by_itself = correlation(
            *(mean_around(one[near], max(widths)) for one in (term.loss, around.loss - self._others))
        )
        spread, turns_agree = float(term.loss[near].std()), self._turns_agree()
        if spread * np.sqrt(near.sum()) < METHOD.least_sigmas * self._noise or not (
            self._steps_agree(float(by_itself)) or turns_agree
        ):
            return 0
        # Over the best that the noise allows.
        followed = term.correlation * np.hypot(spread, self._noise / np.sqrt(max(widths))) / spread
        best = METHOD.amid_another if condition.is_change and self._is_amid_another else 1
        if len(term.steps) < 2 and (condition.may_be_echo or condition.is_change):
            # Until it has ended, its course is all the evidence there is.
            best *= min(followed / METHOD.full_agreement_so_far, 1) ** 2
        worst = METHOD.full_agreement * best if turns_agree and not condition.may_be_echo else 0
        return float(np.interp(followed, [METHOD.no_agreement, METHOD.full_agreement], [worst, best]))

    def _is_plausible(self) -> bool:
        """It was seen while the job was slow, adds something, and is charged no more than its strength allows."""
        term, seconds = self._term, self._around.seconds * self._term.joined
        least = max(METHOD.least_share * self._rest[self._present].mean(), METHOD.least_loss / 2)
        seen = (self._known & ~self._around.healthy)[self._present].any()
        return bool(seen and term.size >= least and term.loss @ seconds <= 1.1 * term.most_loss @ seconds)

    def _turns_agree(self) -> bool:
        """A port's condition that comes and goes, with the loss following its turns beyond chance."""
        term, around = self._term, self._around
        if not self._condition.ports or (np.diff(self._present) > 1).sum() < 2:
            return False
        own = (around.loss - self._rest)[term.joined]
        followed = correlation(term.shapes[:, term.joined], own, around.seconds[term.joined]).max()
        return bool(followed > METHOD.least_sigmas / np.sqrt(len(own)))

    def _steps_agree(self, by_itself: float) -> bool:
        """The loss must rise where the condition begins, and fall where it ends. The background could make up for a
        missing step, and is left out."""
        term, condition, around, present = self._term, self._condition, self._around, self._present
        # Of a condition that comes and goes, a few turns are taken together.
        rests = around.start[present[1:]] - around.end[present[:-1]]
        seconds = max(EDGE_SECONDS, 2 * rests[rests < METHOD.recurring_seconds].max(initial=0))
        # These can be effects of the loss as well as its cause.
        is_soft = condition.may_be_echo or (bool(condition.ranks) and not condition.slows_compute)
        is_plain = condition.prior >= METHOD.plain and not is_soft and not condition.is_change
        term.steps, hidden, clean = {}, 0, 0
        for name, cell, side in (("began", present[0], -1), ("ended", present[-1], 1)):
            outside, inside = self._cells(cell + side, side, seconds), self._cells(cell, -side, seconds)
            within, beyond = (one * around.seconds / max(float(one @ around.seconds), 1) for one in (inside, outside))
            step, expected = (float(one @ (within - beyond)) for one in (around.loss - self._others, term.loss))
            if min(outside.sum(), inside.sum()) < 2 or expected < 0.4 * term.loss[term.joined].mean():
                continue
            # A job waits for its slowest part, so another fault can hide a step. So can a checkpoint.
            is_crowded = self._others[outside | inside].mean() > PRESENT * expected
            if step + self._noise * np.linalg.norm(within - beyond) >= METHOD.least_step * expected:
                term.steps[name], clean = step / expected, clean + (not is_crowded)
            elif is_crowded or (is_plain and by_itself > METHOD.full_agreement):
                hidden += 1
            else:
                return False
        # What begins amid another fault may be only a bend in that one's course, unless it shows both its steps.
        if (condition.is_change and not clean) or (is_soft and self._is_amid_another):
            return len(term.steps) == 2
        return bool(term.steps) or not hidden or (condition.prior >= METHOD.broken_part and not condition.ranks)

    def _cells(self, first: int, way: int, seconds: float) -> Flags:
        """The known cells from `first` on, forwards or backwards, that cover so many seconds."""
        at = np.arange(len(self._known))
        beyond = np.flatnonzero(self._known & (way * (at - first) >= 0))[::way]
        count = int(np.searchsorted(self._around.seconds[beyond].cumsum(), seconds)) + 1
        return np.isin(at, beyond[: max(count, 3)])
