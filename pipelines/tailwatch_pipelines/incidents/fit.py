"""Which conditions explain a loss: a greedy fit by non-negative least squares, and the confidence in each."""

from collections.abc import Sequence

import numpy as np

from tailwatch_pipelines.conditions.surroundings import Condition, Surroundings
from tailwatch_pipelines.incidents.agreement import PRESENT, Agreement, Term
from tailwatch_pipelines.incidents.thresholds import METHOD
from tailwatch_pipelines.signals.samples import Reals
from tailwatch_pipelines.signals.tracks import correlation

MOST_TERMS = 6
# Two shapes that correlate this well cannot be told apart in time.
SAME_SHAPE = 0.8
BOX_EDGES = 200


class Fit:
    def __init__(self, around: Surroundings, noise: float, conditions: Sequence[Condition]) -> None:
        """`noise` is that of the loss in one cell."""
        self._around, self._noise, self._weights = around, noise, around.seconds / around.seconds.mean()
        self.terms: list[Term] = []
        # The loss in a stretch that no condition explains.
        self.background = np.zeros(len(around.loss))
        # Those that would have explained some of the loss, had they agreed with it.
        self.rejected: list[Term] = []
        offers = [term for condition in conditions if (term := _offer(condition, around))]
        # A change or a faint sign fits almost any step. So plain faults are fitted first, and those never oust them.
        plain = [term for term in offers if term.condition.prior >= METHOD.plain and not term.condition.is_change]
        self._settle(plain, METHOD.plain)
        self.rejected.clear()
        self._settle(offers, METHOD.least_kept)
        for term in self.terms:
            self._weigh(term, offers)

    def _settle(self, offers: list[Term], least: float) -> None:
        """Add terms while they help, drop one that fails the test of agreement, and begin again."""
        settled = [*self.terms]
        while True:
            self._refit(None)
            while len(self.terms) < MOST_TERMS and self._grow(offers):
                continue
            self._refit(self._best_box())
            failing = [term for term in self.terms[::-1] if term.condition.prior * self._agreement(term, term) < least]
            if not failing:
                return
            # The least likely goes first, since it may have taken another's share.
            newcomers = [term for term in self.terms if term not in settled]
            failing = [term for term in failing if term in newcomers] or newcomers[-1:] or failing
            worst = min(failing, key=lambda term: term.condition.prior * (0.5 + max(term.correlation, 0)))
            self.rejected.append(worst)
            self.terms.remove(worst)
            offers.remove(worst)

    def _grow(self, offers: list[Term]) -> bool:
        """Add the condition that explains most of what is left, for its prior."""
        used = {term.condition.key for term in self.terms}
        if not (offers := [term for term in offers if term.condition.key not in used]):
            return False
        weights, fitted = self._weights, self._fitted()
        owner = np.repeat(np.arange(len(offers)), [len(term.shapes) for term in offers])
        shapes = np.vstack([term.shapes for term in offers])
        whole, along = np.square(shapes) @ weights, shapes @ (weights * (self._around.loss - fitted))
        new = whole - np.square((shapes * np.sqrt(weights)) @ self._basis()).sum(axis=1)
        most = (np.vstack([term.most_loss for term in offers])[owner] * shapes) @ weights / np.maximum(whole, 1e-9)
        sizes = np.minimum(along / np.maximum(new, 1e-9), most)
        gains = (2 * sizes * along - np.square(sizes) * new) * (sizes > 0) * (new > (1 - SAME_SHAPE**2) / 2 * whole)
        # No shape is exact, so a term that only trims another's is no second fault.
        gains *= sizes * whole > METHOD.least_share * (shapes @ (weights * fitted))
        gains *= gains > (METHOD.least_sigmas * self._noise) ** 2
        if not gains.any():
            return False
        best = offers[owner[(gains * np.array([term.condition.prior for term in offers])[owner]).argmax()]]
        count = len(self.terms)
        self.terms.append(best)
        self._refit(None)
        return len(self.terms) > count

    def _best_box(self) -> Reals | None:
        """The stretch that best explains what is left, well beyond the conditions. A condition that merely falls inside
        a longer slowdown then explains nothing, and one that adds to it is charged only for that."""
        if not self.terms:
            return None
        weights, at = self._weights, np.arange(len(self._weights))
        free = ~np.logical_or.reduce([term.joined for term in self.terms])
        edges = np.unique(np.linspace(0, len(at), BOX_EDGES).round().astype(np.int64))
        left, basis = self._around.loss - self._fitted(), np.sqrt(weights)[:, None] * self._basis()
        columns = np.column_stack([weights * left, weights, weights * left * free, weights * free, free, basis])
        sums = np.vstack([np.zeros(columns.shape[1]), columns.cumsum(axis=0)])[edges]
        # Each is a matrix over all pairs of edges.
        along, length, free_along, free_length, free_cells, *shared = np.moveaxis(sums[None, :] - sums[:, None], -1, 0)
        new = length - np.square(shared).sum(axis=0)
        gains = np.square(along.clip(0)) / np.maximum(new, 1e-9)
        gains *= (free_cells >= 3) & (free_length > length / 4) & (free_along * new > 0.6 * along * free_length)
        first, last = edges[list(np.unravel_index(gains.argmax(), gains.shape))]
        is_needed = gains.max() > (2 * METHOD.least_sigmas * self._noise) ** 2
        return np.where((first <= at) & (at < last), 1.0, 0.0) if is_needed else None

    def _fitted(self, without: Term | None = None) -> Reals:
        return sum((term.loss for term in self.terms if term is not without), self.background)

    def _basis(self) -> Reals:
        root = np.sqrt(self._weights)
        return np.linalg.qr(np.array([root * term.loss for term in self.terms]).reshape(-1, len(root)).T)[0]

    def _refit(self, box: Reals | None) -> None:
        background = np.zeros(len(self._weights)) if box is None else box
        *losses, self.background = self._solve(
            [*(term.shapes for term in self.terms), background[None]], self._around.loss
        )
        for term, loss in zip(self.terms, losses, strict=True):
            term.loss = loss
        self.terms = [term for term in self.terms if term.loss[term.present].any()]

    def _solve(self, groups: Sequence[Reals], loss: Reals) -> list[Reals]:
        """What each group of shapes explains. Of so few shapes, the most negative is dropped until none is."""
        root, shapes = np.sqrt(self._weights), np.vstack(groups)
        sizes, free = np.zeros(len(shapes)), np.asarray(shapes.any(axis=1))
        while free.any():
            sizes[free] = np.linalg.lstsq((shapes[free] * root).T, loss * root, rcond=1e-6)[0]
            if sizes.min() >= 0:
                break
            free[sizes.argmin()] = False
            sizes[~free] = 0
        own = np.split(sizes, np.cumsum([len(group) for group in groups])[:-1])
        return [size @ group for size, group in zip(own, groups, strict=True)]

    def _agreement(self, term: Term, instead_of: Term) -> float:
        others = [other for other in self.terms if other is not instead_of]
        return Agreement(term, others, self.background, self._around, self._noise).measure()

    def _weigh(self, term: Term, offers: list[Term]) -> None:
        """Its prior times its agreement, less for each rival and for want of samples, and more for each witness."""
        own, agreement, alike = term.condition, self._agreement(term, term), self._alike(term, offers)
        term.witnesses = [other for _, other in alike if other.key == own.key and other.signal != own.signal]
        term.rivals = [other for _, other in alike if other.key != own.key]
        odds = _odds(1 - (1 - own.prior * agreement) / (1 + len(term.witnesses)))
        chance = odds / (odds + sum(_odds(score) for score, other in alike if other.key != own.key) + 1)
        seen = term.present & ~np.isnan(own.strength) & (self._around.all_reported if own.may_be_echo else True)
        is_soft = own.may_be_echo or (bool(own.ranks) and not term.witnesses)
        chance *= float(np.interp(seen.sum(), range(4), METHOD.soft_samples if is_soft else METHOD.first_samples))
        if len(term.steps) < 2:
            # A loss that barely stands out from the noise can agree by chance, at one edge.
            sigmas = term.size * np.sqrt(term.present.sum()) / self._noise
            chance *= float(np.interp(sigmas, [METHOD.least_sigmas, 2 * METHOD.least_sigmas], [0.5, 1]))
        term.confidence = round(chance, 2)

    def _alike(self, term: Term, offers: list[Term]) -> list[tuple[float, Condition]]:
        """The other conditions that could take the term's place, each with the chance that it would have there."""
        taken, found = {other.condition.key for other in self.terms if other is not term}, []
        for offer in offers:
            least = SAME_SHAPE - 0.2 * (offer.condition.key == term.condition.key)
            is_free = offer is not term and offer.condition.key not in taken
            if is_free and correlation(offer.shapes, term.loss, self._weights).max() > least:
                [offer.loss] = self._solve([offer.shapes], self._around.loss - self._fitted(without=term))
                chance = offer.condition.prior * self._agreement(offer, term)
                found.append((chance * min(offer.correlation / max(term.correlation, 0.1), 1) ** 8, offer.condition))
        return sorted((pair for pair in found if pair[0] > 0.3), key=lambda pair: -pair[0])


def _odds(chance: float) -> float:
    return chance / max(1 - chance, 0.01)


def _offer(condition: Condition, around: Surroundings) -> Term | None:
    """What a condition costs is rarely in proportion to its strength. It may saturate, set in late, go on between two
    sightings, or be reported a sample late, so it comes in a shape for each."""
    known = ~np.isnan(condition.strength)
    if not (condition.strength[known & ~around.healthy] > 0).any():
        return None
    at = np.arange(len(known))
    strength = np.interp(at, at[known], condition.strength[known])
    level = float(np.percentile(strength[strength > np.sort(strength.clip(0))[-2:].mean() / 4], 75))
    shape = (strength / level).clip(0, 3)
    most_loss = strength * condition.most_loss if condition.most_loss else np.ones(len(at))
    if condition.is_change:
        return Term(condition, shape[None], shape > PRESENT, most_loss)
    seen = at[shape > PRESENT]
    before = seen[(np.searchsorted(seen, at, "right") - 1).clip(0)]
    after = seen[np.searchsorted(seen, at).clip(0, len(seen) - 1)]
    joined = (before <= at) & (at <= after) & (around.start[after] - around.end[before] < METHOD.recurring_seconds)
    shapes = [shape, (2 * shape).clip(0, 1)]
    # A few cells would fit any of them.
    if (~around.healthy).sum() >= 8 or condition.ranks:
        shapes += [(2 * shape - 1).clip(0), (8 * shape - 1).clip(0, 1), joined * 1.0]
    shapes.append((shape + np.append(shape[1:], shape[-1])) / 2)
    return Term(condition, np.array(shapes), joined, most_loss)
