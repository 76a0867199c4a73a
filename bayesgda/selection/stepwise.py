"""Choose the columns that carry class or cluster information, by stepwise BIC.

The evidence for a column j, given the chosen set S, compares two models of the same cells (Raftery
and Dean, 2006): j joins the mixture, or j only follows a linear regression on some of S, chosen by
BIC too (Maugis, Celeux and Martin-Magniette, 2009). Both have the same units, which so cancel::

    evidence(j | S) = BIC_mixture(S) + BIC_regression(j | S) - BIC_mixture(S and j)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure, layout_for
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset, class_totals
from bayesgda.mle.labelled import SINGULAR, find_deficiency, maximise
from bayesgda.mle.leaderboard import BIC_DECIMALS, Leaderboard, penalised
from bayesgda.mle.problem import Problem
from bayesgda.selection.cells import Candidate, Cells
from bayesgda.selection.race import finish, race

Columns = frozenset[int]

_N_SWAPPED = 2  # rejected columns that may then try to replace a chosen one
_TIE = 10.0**-BIC_DECIMALS
_SPARE_ROWS = 3  # beyond its slopes, for a regression's intercept, its variance, and one more


class Best(NamedTuple):
    """The best mixture for some columns."""

    bic: float
    code: str | None = None
    n_components: int | None = None


class Step(NamedTuple):
    """A proposed change to the chosen columns; the BIC would fall by `gain`."""

    added: int | None
    removed: int | None
    gain: float
    regressors: Columns  # of the column that is left out, if the step is taken or if it is not
    model: Best  # after the change
    accepted: bool = False


def best_classifier(codes: list[str], n_classes: int, rows: Chunk) -> Best:
    """Return the best structure for labelled rows, by the BIC of x and y jointly."""
    counts, d = class_totals(rows.classes, n_classes, rows.weights), rows.X.shape[1]
    n = float(counts.sum())
    if not d:
        return Best(penalised("bic", xlogy(counts, counts / n).sum(), n_classes - 1, n))
    if not counts.all():
        return Best(np.inf)
    names = _first_codes(codes, d)
    whole = rows.moments(rows.classes, n_classes, layout_for(names))
    board: Leaderboard[Structure, Best] = Leaderboard()
    for structure, code in names.items():
        moments = whole.in_layout(structure.layout)
        if not find_deficiency(structure, moments):
            value = maximise(structure, moments).log_likelihood(moments)
            bic = penalised("bic", value, structure.n_parameters(n_classes, d), n)
            board.enter(structure, Best(bic, code, n_classes), bic)
    ranking = board.ranking()
    return board.fits[ranking[0]] if ranking else Best(np.inf)


def best_clustering(codes: list[str], sizes: list[int], seed: int, rows: Chunk) -> Best:
    """Return the best structure and number of components for unlabelled rows."""
    if not rows.X.shape[1]:
        return Best(0.0)
    names = _first_codes(codes, rows.X.shape[1])
    data = Dataset(rows.X, weights=rows.weights)
    problem = Problem(data, layout_for(names), slots=(max(sizes),))
    candidates = [Candidate(structure, size) for size in sizes for structure in names]
    cells = race(Cells(problem, candidates, "bic", np.random.default_rng(seed)))
    ranking = finish(cells)
    if not ranking:
        return Best(np.inf)
    return Best(cells.board.scores[ranking[0]], names[ranking[0].structure], ranking[0].size)


def _first_codes(codes: list[str], n_features: int) -> dict[Structure, str]:
    """Return each distinct structure with its first code: for one column, many coincide."""
    names: dict[Structure, str] = {}
    for code in codes:
        names.setdefault(Structure.parse(code, n_features), code)
    return names


def best_regression(moments: Moments, target: int, offered: list[int]) -> tuple[float, Columns]:
    """Regress a column of one group's `moments` on others chosen stepwise; return the BIC too."""
    n, squares = float(moments.counts[0]), moments.squares[0]
    correlations = moments.scatters.in_units(squares**-0.5).matrices[0]

    def bic(regressors: Columns) -> float:
        if regressors and len(regressors) + _SPARE_ROWS > n:
            return np.inf
        some = sorted(regressors)
        cross = correlations[some, target]
        slopes = np.linalg.lstsq(correlations[np.ix_(some, some)], cross)[0]
        variance = max(1 - cross @ slopes, SINGULAR) * squares[target] / n
        log_likelihood = -n / 2 * (math.log(2 * math.pi * variance) + 1)
        return penalised("bic", log_likelihood, n_parameters=len(some) + 2, n=n)

    def descend(best: Columns) -> Columns:
        while (step := min([best, *(best ^ {j} for j in offered)], key=bic)) != best:
            best = step
        return best

    # Starting from all of them finds regressors that help only together.
    best = min(descend(frozenset()), descend(frozenset(offered)), key=bic)
    return bic(best), best


class Stepwise:
    """A forward-backward search over the columns of `rows`, in which `fit` finds each mixture.

    With missing cells, each comparison uses the rows that are complete in its own columns.
    """

    def __init__(self, rows: Chunk, fit: Callable[[Chunk], Best]) -> None:
        self.rows, self.fit = rows, fit
        self.chosen: Columns = frozenset()
        self._missing = np.isnan(rows.X)
        self._gappy = frozenset(np.flatnonzero(self._missing.any(0)).tolist())
        self._fits: dict[tuple[Columns, Columns], Best] = {}
        self._visited = {self.chosen}

    def run(self, n_forced: int = 0) -> Iterator[Step]:
        """Yield the best proposal of each kind in turn, until none is accepted.

        The first `n_forced` columns enter whatever the evidence, as clusters may show only in
        several at once. They leave again if it does not come.
        """
        for _ in range(n_forced):
            for step in self._additions()[:1]:
                yield self._decide(step, step.model.bic < np.inf)
        before = None
        while self.chosen != before:
            before, additions = self.chosen, self._additions()
            for step in additions[:1]:
                yield self._decide(step, self._is_progress(step))
            for step in self._ranked([(None, j) for j in sorted(self.chosen)])[:1]:
                # Leaving always shrinks the set, so it cannot cycle and needs no check on visits.
                yield self._decide(step, step.gain > -_TIE)
            if self.chosen == before:
                # A blend of informative columns may have entered first, and be keeping one out.
                pairs = [(s.added, j) for s in additions[:_N_SWAPPED] for j in sorted(before)]
                for step in self._ranked(pairs)[:1]:
                    yield self._decide(step, self._is_progress(step))

    def model(self, columns: Columns, among: Columns = frozenset()) -> Best:
        """Return the best mixture for `columns`, on the rows that are complete in `among` too."""
        key = columns, (columns | among) & self._gappy
        if key not in self._fits:
            self._fits[key] = self.fit(self._complete(*key))
        return self._fits[key]

    def _additions(self) -> list[Step]:
        return self._ranked(
            [(j, None) for j in range(self.rows.X.shape[1]) if j not in self.chosen]
        )

    def _ranked(self, changes: Sequence[tuple[int | None, int | None]]) -> list[Step]:
        steps = [self._propose(added, removed) for added, removed in changes]
        return sorted(steps, key=lambda step: -round(step.gain, BIC_DECIMALS))

    def _propose(self, added: int | None, removed: int | None) -> Step:
        after = self._after(added, removed)
        among = sorted(self.chosen | after)
        rows = self._complete(frozenset(among), frozenset(among) & self._gappy)
        moments = rows.moments(np.zeros(len(rows.X), int), 1)
        if not moments.squares.all():  # too few complete rows to tell
            return Step(added, removed, -np.inf, frozenset(), Best(np.inf))
        costs, regressors = [], frozenset[int]()
        for inside, outside in (self.chosen, added), (after, removed):
            costs.append(self.model(inside, frozenset(among)).bic)
            if outside is not None:
                offered = [among.index(j) for j in sorted(inside)]
                bic, used = best_regression(moments, among.index(outside), offered)
                costs[-1], regressors = costs[-1] + bic, frozenset(among[j] for j in used)
        gain = costs[0] - costs[1] if costs[1] < np.inf else -np.inf
        return Step(added, removed, gain, regressors, self.model(after, frozenset(among)))

    def _complete(self, columns: Columns, gappy: Columns) -> Chunk:
        rows = self.rows._replace(X=self.rows.X[:, sorted(columns)])
        return rows.select(~self._missing[:, sorted(gappy)].any(1)) if gappy else rows

    def _after(self, added: int | None, removed: int | None) -> Columns:
        return self.chosen ^ {j for j in (added, removed) if j is not None}

    def _is_progress(self, step: Step) -> bool:
        return step.gain > _TIE and self._after(step.added, step.removed) not in self._visited

    def _decide(self, step: Step, accepted: bool) -> Step:
        if accepted:
            self.chosen = self._after(step.added, step.removed)
            self._visited.add(self.chosen)
        return step._replace(accepted=bool(accepted))
