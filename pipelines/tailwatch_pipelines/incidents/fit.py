"""Which conditions explain a loss: a greedy fit by non-negative least squares, and a test of agreement in time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.incidents.thresholds import METHOD
from tailwatch_pipelines.signals.samples import Flags, Reals
from tailwatch_pipelines.signals.tracks import correlation, mean_around

MOST_TERMS = 6
# Two shapes that correlate this well cannot be told apart in time.
SAME_SHAPE = 0.8
# A condition is present from this share of its usual strength on.
PRESENT = 0.3
# The cells that are compared on each side of an edge cover at least this long.
EDGE_SECONDS = 60
BOX_EDGES = 200


@dataclass(eq=False)
class Term:
    """A part of the loss: a sum of `shapes`, each about 1 where the condition is at its usual strength."""

    # None for a stretch that no condition explains.
    condition: Condition | None
    shapes: Reals
    # Where it is present, and in the short gaps between.
    joined: Flags
    prior: float
    # By cell, the most that it can have cost.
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


class Fit:
    def __init__(self, around: Surroundings, noise: float, conditions: Sequence[Condition]) -> None:
        """`noise` is that of the loss in one cell."""
        self._around, self._loss, self._noise = around, around.loss, noise
        self._weights = around.seconds / around.seconds.mean()
        self._offers = [term for condition in conditions if (term := self._offer(condition))]
        self.terms: list[Term] = []
        # Those that would have explained some of the loss, had they agreed with it.
        self.rejected: list[Term] = []
        # A change or a faint sign fits almost any step. So plain faults are fitted first, and those never oust them.
        offers, self._settled = self._offers, list[Term]()
        self._offers = [
            term for term in offers if term.prior >= METHOD.plain and not (term.condition and term.condition.is_change)
        ]
        self._settle(METHOD.plain)
        self._offers, self._settled = offers, [term for term in self.terms if term.condition]
        self.terms, self.rejected = [*self._settled], []
        self._refit()
        self._settle(METHOD.least_kept)
        for term in self.terms:
            self._weigh(term)

    def _offer(self, condition: Condition) -> Term | None:
        """What a condition costs is rarely in proportion to its strength. It may set in late, saturate, go on between
        two sightings, or be reported a sample late."""
        around, known = self._around, ~np.isnan(condition.strength)
        if not (condition.strength[known & ~around.healthy] > 0).any():
            return None
        at = np.arange(len(known))
        signed = np.interp(at, at[known], condition.strength[known])
        level = float(np.percentile(signed[signed > np.sort(signed.clip(0))[-2:].mean() / 4], 75))
        shape, most = (
            (signed / level).clip(0, 3),
            signed * condition.most_loss if condition.most_loss else np.ones(len(at)),
        )
        if condition.is_change:
            return Term(condition, shape[None], shape > PRESENT, condition.prior, most)
        seen = at[shape > PRESENT]
        before, after = (
            seen[(np.searchsorted(seen, at, "right") - 1).clip(0)],
            seen[np.searchsorted(seen, at).clip(0, len(seen) - 1)],
        )
        joined = (before <= at) & (at <= after) & (around.start[after] - around.end[before] < METHOD.recurring_seconds)
        bent = [shape, (2 * shape).clip(0, 1), (2 * shape - 1).clip(0), (8 * shape - 1).clip(0, 1), joined * 1.0]
        # A few cells fit any shape.
        bent = bent if (~around.healthy).sum() >= 8 or condition.ranks else bent[:2]
        earlier = np.append(shape[1:], shape[-1])
        return Term(condition, np.array([*bent, (shape + earlier) / 2]), joined, condition.prior, most)

    def _settle(self, least: float) -> None:
        while True:
            while len(self.terms) < MOST_TERMS and self._grow():
                continue
            self._add_background()
            if not self._prune(least):
                break

    def _grow(self) -> bool:
        """Add the condition that explains most of what is left, for its prior."""
        used = {term.condition.key for term in self.terms if term.condition}
        if not (offers := [term for term in self._offers if term.condition and term.condition.key not in used]):
            return False
        weights, fitted = self._weights, self._fitted()
        owner = np.repeat(np.arange(len(offers)), [len(term.shapes) for term in offers])
        shapes = np.vstack([term.shapes for term in offers])
        whole, along = np.square(shapes) @ weights, shapes @ (weights * (self._loss - fitted))
        new = whole - np.square((shapes * np.sqrt(weights)) @ self._basis()).sum(axis=1)
        most = (np.vstack([term.most_loss for term in offers])[owner] * shapes) @ weights / np.maximum(whole, 1e-9)
        sizes = np.minimum(along / np.maximum(new, 1e-9), most)
        gains = (2 * sizes * along - np.square(sizes) * new) * (sizes > 0) * (new > (1 - SAME_SHAPE**2) / 2 * whole)
        # No shape is exact, so a term that only trims another's is no second fault.
        gains *= sizes * whole > METHOD.least_share * (shapes @ (weights * fitted))
        gains *= gains > (METHOD.least_sigmas * self._noise) ** 2
        if not gains.any():
            return False
        best = offers[owner[(gains * np.array([term.prior for term in offers])[owner]).argmax()]]
        self.terms.append(best)
        self._refit()
        return best in self.terms

    def _add_background(self) -> None:
        """The box that best explains what is left, well beyond the conditions. A condition that merely falls inside a
        longer slowdown then explains nothing, and one that adds to it is charged only for that."""
        weights, at = self._weights, np.arange(len(self._loss))
        free = ~np.logical_or.reduce([at < 0, *(term.joined for term in self.terms)])
        edges = np.unique(np.linspace(0, len(at), BOX_EDGES).round().astype(np.int64))
        left, basis = self._loss - self._fitted(), np.sqrt(weights)[:, None] * self._basis()
        columns = np.column_stack([weights * left, weights, weights * left * free, weights * free, free, basis])
        sums = np.vstack([np.zeros(columns.shape[1]), columns.cumsum(axis=0)])[edges]
        along, length, free_along, free_length, free_cells, *shared = np.moveaxis(sums[None, :] - sums[:, None], -1, 0)
        new = length - np.square(shared).sum(axis=0)
        gains = np.square(along.clip(0)) / np.maximum(new, 1e-9) * ((free_cells >= 3) & (free_length > length / 4))
        gains *= free_along * new > 0.6 * along * free_length
        if self.terms and gains.max() > (2 * METHOD.least_sigmas * self._noise) ** 2:
            first, last = edges[list(np.unravel_index(gains.argmax(), gains.shape))]
            box = (first <= at) & (at < last)
            self.terms.append(Term(None, box[None] * 1.0, box, 0, np.ones(len(at))))
            self._refit()

    def _basis(self) -> Reals:
        root = np.sqrt(self._weights)
        return np.linalg.qr(np.array([root * term.loss for term in self.terms]).reshape(-1, len(root)).T)[0]

    def _refit(self) -> None:
        for term, loss in zip(self.terms, self._solve(self.terms, self._loss), strict=True):
            term.loss = loss
        self.terms = [term for term in self.terms if term.loss[term.present].any()]

    def _solve(self, terms: Sequence[Term], loss: Reals) -> list[Reals]:
        """Non-negative least squares, for a few shapes: the most negative is dropped until none is."""
        if not terms:
            return []
        root, shapes = np.sqrt(self._weights), np.vstack([term.shapes for term in terms])
        sizes, free = np.zeros(len(shapes)), np.ones(len(shapes), np.bool_)
        while free.any():
            sizes[free] = np.linalg.lstsq((shapes[free] * root).T, loss * root, rcond=1e-6)[0]
            if sizes.min() >= 0:
                break
            free[sizes.argmin()] = False
            sizes[~free] = 0
        own = np.split(sizes, np.cumsum([len(term.shapes) for term in terms])[:-1])
        return [size @ term.shapes for size, term in zip(own, terms, strict=True)]

    def _fitted(self, *, without: Term | None = None, conditions_only: bool = False) -> Reals:
        terms = [term for term in self.terms if term is not without and (term.condition or not conditions_only)]
        return sum((term.loss for term in terms), np.zeros(len(self._loss)))

    def _prune(self, least: float) -> bool:
        """Drop a condition that fails: of several, the least likely one, since it may have taken another's share."""
        failing = [
            term for term in self.terms[::-1] if term.condition and term.prior * self._agreement(term, term) < least
        ]
        newcomers = [term for term in self.terms if term.condition and term not in self._settled]
        failing = failing and ([term for term in failing if term in newcomers] or newcomers[-1:] or failing)
        worst = min(failing, key=lambda term: term.prior * (0.5 + max(term.correlation, 0)), default=None)
        if worst is None:
            return False
        self.rejected.append(worst)
        self._offers.remove(worst)
        # The background was drawn round it.
        self.terms = [term for term in self.terms if term is not worst and term.condition]
        self._refit()
        return True

    def _agreement(self, term: Term, instead_of: Term) -> float:
        """From 0 to 1: how well the loss follows the condition, over its time and surroundings and at its edges."""
        assert term.condition
        around, known, present = self._around, ~np.isnan(term.condition.strength), np.flatnonzero(term.present)
        term.correlation = 0
        others, weights = self._fitted(without=instead_of), self._weights
        most = 1.1 * term.most_loss[term.joined] @ weights[term.joined]
        least = max(METHOD.least_share * others[present].mean(), METHOD.least_loss / 2)
        if (
            not (known & ~around.healthy)[present].any()
            or term.size < least
            or term.loss[term.joined] @ weights[term.joined] > most
        ):
            return 0
        start, end = around.start[present[0]], around.end[present[-1]]
        margin = np.clip((end - start) / 2, 2 * EDGE_SECONDS, METHOD.surroundings_seconds) + 2 * around.seconds.mean()
        near = known & (around.end > start - margin) & (around.start < end + margin)
        # A fault makes steps erratic too, so a long one is also compared over several cells at a time.
        widths = {1, min(int(term.joined.sum()) // 5, 9) | 1}
        pairs = [[mean_around(one[near], width) for one in (term.loss, self._loss - others)] for width in widths]
        term.correlation = max(float(correlation(fitted, seen, weights[near])) for fitted, seen in pairs)
        spread = float(term.loss[near].std())
        if spread * np.sqrt(near.sum()) < METHOD.least_sigmas * self._noise:
            return 0
        turns_agree = self._turns_agree(term, self._loss - others)
        if not (self._steps_agree(term, instead_of, known) or turns_agree):
            return 0
        best_possible = spread / np.hypot(spread, self._noise / np.sqrt(max(widths)))
        best = METHOD.amid_another if term.condition.is_change and self._is_amid(term, instead_of) else 1
        if len(term.steps) < 2 and (term.condition.may_be_echo or term.condition.is_change):
            # Until it has ended, its course is all the evidence there is.
            best *= min(term.correlation / best_possible / METHOD.full_agreement_so_far, 1) ** 2
        worst = METHOD.full_agreement * best * (turns_agree and not term.condition.may_be_echo)
        return float(
            np.interp(term.correlation / best_possible, [METHOD.no_agreement, METHOD.full_agreement], [worst, best])
        )

    def _turns_agree(self, term: Term, loss: Reals) -> bool:
        """A port's condition that comes and goes, with the loss following its turns beyond chance."""
        if not (term.condition and term.condition.ports) or (np.diff(np.flatnonzero(term.present)) > 1).sum() < 2:
            return False
        followed = correlation(term.shapes[:, term.joined], loss[term.joined], self._weights[term.joined]).max()
        return bool(followed > METHOD.least_sigmas / np.sqrt(term.joined.sum()))

    def _is_amid(self, term: Term, instead_of: Term) -> bool:
        busy = np.logical_or.reduce([one.joined & (one is not instead_of) for one in self.terms if one.condition])
        return bool((term.loss * busy).sum() > term.loss.sum() / 2)

    def _steps_agree(self, term: Term, instead_of: Term, known: Flags) -> bool:
        """The loss must rise where the condition begins, and fall where it ends. A job waits for its slowest part, so
        another fault can hide such a step, as can a checkpoint. The background could make up for one, and is left out."""
        assert term.condition
        around, present = self._around, np.flatnonzero(term.present)
        others = self._fitted(without=instead_of, conditions_only=True)
        # Of a condition that comes and goes, a few turns are taken together.
        rests = around.start[present[1:]] - around.end[present[:-1]]
        seconds = max(EDGE_SECONDS, 2 * rests[rests < METHOD.recurring_seconds].max(initial=0))
        is_soft = (
            term.condition.may_be_echo
            or term.condition.is_change
            or (bool(term.condition.ranks) and not term.condition.slows_compute)
        )
        term.steps, hidden, plain = {}, 0, 0
        for name, cell, side in (("began", present[0], -1), ("ended", present[-1], 1)):
            outside, inside = (self._beside(cell + way * (way == side), way, known, seconds) for way in (side, -side))
            weights = around.seconds * (
                inside / max(around.seconds[inside].sum(), 1) - outside / max(around.seconds[outside].sum(), 1)
            )
            step, expected = float((self._loss - others) @ weights), float(term.loss @ weights)
            if min(outside.sum(), inside.sum()) < 2 or expected < 0.4 * term.loss[term.joined].mean():
                continue
            is_crowded = others[outside | inside].mean() > PRESENT * expected
            if step + self._noise * np.sqrt(np.square(weights).sum()) >= METHOD.least_step * expected:
                term.steps[name], plain = step / expected, plain + (not is_crowded)
            elif is_crowded or (
                term.prior >= METHOD.plain and not is_soft and term.correlation > METHOD.full_agreement
            ):
                hidden += 1
            else:
                return False
        # A change has no symptom of its own, so it must show a step. What begins amid another fault may only be a
        # bend in that one's course, unless it is a broken part or shows both its steps.
        if (term.condition.is_change and not plain) or (
            is_soft and not term.condition.is_change and self._is_amid(term, instead_of)
        ):
            return len(term.steps) == 2
        return bool(term.steps) or not hidden or (term.prior >= 0.95 and not term.condition.ranks)

    def _beside(self, cell: int, way: int, known: Flags, seconds: float) -> Flags:
        at = np.arange(len(known))
        beyond = np.flatnonzero(known & (way * (at - cell) >= 0))[::way]
        count = int(np.searchsorted(self._around.seconds[beyond].cumsum(), seconds)) + 1
        return np.isin(at, beyond[: max(count, 3)])

    def _weigh(self, term: Term) -> None:
        """Its prior times its agreement, less for each rival and for want of samples, and more for each witness."""
        if (own := term.condition) is None:
            return
        agreement, left = self._agreement(term, term), self._loss - self._fitted(without=term)
        taken, alike = {one.condition.key for one in self.terms if one.condition and one is not term}, []
        for offer in self._offers:
            if offer.condition is None or offer is term or offer.condition.key in taken:
                continue
            if correlation(offer.shapes, term.loss, self._weights).max() > SAME_SHAPE - 0.2 * (
                offer.condition.key == own.key
            ):
                [offer.loss] = self._solve([offer], left)
                score = (
                    offer.prior
                    * self._agreement(offer, term)
                    * min(offer.correlation / max(term.correlation, 0.1), 1) ** 8
                )
                alike += [(score, offer.condition)] if score > 0.3 else []
        alike.sort(key=lambda pair: -pair[0])
        term.witnesses = [other for _, other in alike if other.key == own.key and other.signal != own.signal]
        term.rivals = [other for _, other in alike if other.key != own.key]
        doubt = (1 - term.prior * agreement) / (1 + len(term.witnesses))
        odds = (1 - doubt) / max(doubt, 0.01)
        rival_odds = sum(score / max(1 - score, 0.01) for score, other in alike if other.key != own.key)
        around, seen = self._around, term.present & ~np.isnan(own.strength)
        samples = (seen & around.all_reported).sum() if own.may_be_echo else seen.sum()
        is_soft = own.may_be_echo or (bool(own.ranks) and not term.witnesses)
        enough = np.interp(samples, range(4), METHOD.soft_samples if is_soft else METHOD.first_samples)
        # A loss that barely stands out from the noise can agree by chance, at one edge.
        sigmas = term.size * np.sqrt(term.present.sum()) / self._noise
        enough *= (
            np.interp(sigmas, [METHOD.least_sigmas, 2 * METHOD.least_sigmas], [0.5, 1]) if len(term.steps) < 2 else 1
        )
        term.confidence = round(float(odds / (odds + rival_odds + 1) * enough), 2)
