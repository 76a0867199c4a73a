"""Score each row under a fit that has not seen it, by the cheapest method that is right."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.progress import progress_bar
from bayesgda.backend.trees import take
from bayesgda.core.likelihood import pointwise_log_likelihood
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset, Matrix
from bayesgda.data.training import what_is_latent
from bayesgda.fitted.model import FittedModel
from bayesgda.posterior.posterior import Posterior
from bayesgda.selection import shortcuts
from bayesgda.selection.folds import deal, scorable

_ROW_BY_ROW, _FOLDS = 300, 20  # quick fits are repeated for up to so many rows, and else in folds
_SAMPLED_FOLDS = 10  # a sampler takes seconds, so it is rerun no more often
_LEAST_DRAWS = 100  # with fewer, the importance ratios have no tail to fit
_SAME_SUM = 1e-9  # relative: two sums of the same terms, in different orders


class LeaveOneOut:
    """One fit's score for each of its `rows` that can be left out.

    Parameters
    ----------
    table
        The training data in all their columns, of which `data` has the kept ones.
    refit
        Fits the same model again, to `table` under other weights.
    """

    def __init__(
        self,
        model: FittedModel,
        table: Matrix,
        data: Dataset,
        refit: Callable[[Array], FittedModel],
        max_refits: int | None = None,
    ) -> None:
        self.model, self.table, self.data = model, table, data
        self.refit, self.max_refits = refit, max_refits
        self.rows = scorable(data, np.minimum(data.counts, 1.0))
        if not len(self.rows):
            raise ValueError("No row can be left out: each is the only one of its class.")
        self.weights = data.counts[self.rows]
        self.scores = np.full(len(self.rows), np.nan)  # NaN until a row has been scored
        self.methods: list[str] = []
        self.n_refits = 0
        self._scorer = shortcuts.Scorer(model.spec.component_class, model.class_prior)

    def run(self) -> None:
        """Take any shortcut, and refit for whatever rows it leaves."""
        spec, posterior = self.model.spec, self.model.posterior
        if self.model.stack is not None:
            pass  # its weights and temperatures have seen every row, so it is always learned again
        elif posterior is not None:
            self._try_posterior_shortcuts(posterior)
        elif what_is_latent(spec, self.data):
            self._in_folds("EM", self._score_by_em)
        else:
            moments = self.data.moments(spec.n_classes, spec.structure.layout)
            rows = self._chunk(self.rows)
            self._record("exact", shortcuts.downdate_estimate(self._scorer, spec, moments, rows))
        self._in_folds("refit", self._score_by_refit)

    def _try_posterior_shortcuts(self, posterior: Posterior) -> None:
        if self.model.statistics is not None and self.data.has_gaps:
            return  # the fit dropped its empty rows, which a shortcut would take out again
        rows = self._chunk(self.rows)
        if self.model.has_closed_form:
            if posterior.prior_is_fixed:
                moments = self.data.moments(
                    self.model.spec.n_classes, self.model.spec.structure.layout
                )
                posteriors = [prior.condition(moments) for prior in posterior.conjugate_priors()]
                shares = posterior.candidates.shares
                self._record(
                    "exact", shortcuts.downdate_posterior(self._scorer, posteriors, shares, rows)
                )
            return
        # A weak prior only took its units from the rows, but a learned one has seen their labels.
        has_seen_rows = not (posterior.prior_is_fixed or posterior.prior.is_generative)
        if has_seen_rows or posterior.size is not None or math.prod(posterior.shape) < _LEAST_DRAWS:
            return
        self._record(
            "PSIS", shortcuts.importance_sample(self._scorer, posterior.draws().pooled(), rows)
        )

    def _chunk(self, rows: Int[Array, " m"]) -> Chunk:
        return Chunk(self.data.X[rows], self.data.classes[rows], self.data.counts[rows])

    def _record(self, method: str, scores: Float[Array, " n"]) -> None:
        self.scores = np.array(scores)
        self.methods.append(method)

    def _in_folds(self, method: str, score: Callable[[Array], Array]) -> None:
        """Score the remaining rows, singly or in folds, by a function that leaves them out."""
        todo = self.rows[np.isnan(self.scores)]
        if not len(todo):
            return
        folds = deal(todo, self.data.classes, self.max_refits or self._most_refits(len(todo)))
        with progress_bar(len(folds), "Refitting", "fit") as bar:
            for fold in folds:
                self.scores[self.rows.searchsorted(fold)] = score(fold)
                bar.update()
        if self.methods:
            method += " of 1 row" if len(todo) == 1 else f" of {len(todo)} rows"
        if len(folds) < len(todo):
            method += f" in {len(folds)} folds"
        self.methods.append(method)
        self.n_refits += len(folds)

    def _most_refits(self, n_rows: int) -> int:
        model = self.model
        is_quick = model.posterior is None or model.has_closed_form
        if model.stack is not None:
            is_quick = model.statistics is not None and model.spec.structure.is_conjugate
        if not is_quick:
            return _SAMPLED_FOLDS
        return _FOLDS if n_rows > _ROW_BY_ROW else n_rows

    def _score_by_em(self, rows: Int[Array, " m"]) -> Float[Array, " m"]:
        model, rest = self.model, self.data.without(rows)
        return shortcuts.refit_nearby(
            self._scorer, model.spec, model.mixture, rest, self._chunk(rows)
        )

    def _score_by_refit(self, rows: Int[Array, " m"]) -> Float[Array, " m"]:
        try:
            model = self.refit(self.data.without(rows).counts)
        except DegenerateFitError:
            return np.full(len(rows), -np.inf)
        if not model.spec.is_classifier:
            return model.schema.apply(model.density.log_density, self.table[rows])
        log_proba = model.schema.apply(model.rule.log_proba, self.table[rows])
        return log_proba[np.arange(len(rows)), self.data.classes[rows]]


def was_fitted_to(model: FittedModel, data: Dataset) -> bool:
    """Recognise the training data, which no fit keeps, by their log-likelihood."""
    recorded: Array
    if model.estimate is not None:
        mixture, recorded = model.mixture, np.array(model.estimate.log_likelihood)
    else:
        chains = None if model.posterior is None else model.posterior.chains
        if chains is None or "log_likelihood" not in chains.stats:
            return False
        # Gibbs records a draw's log-likelihood in the next sweep, so it may be the second.
        mixture, recorded = take(chains.draws, (0, 0)), chains.stats["log_likelihood"][0, :2]
    each = pointwise_log_likelihood(mixture, data.X, data.labels, model.spec.component_class)
    gap = np.abs(data.counts @ each - recorded).min()
    return bool(gap < _SAME_SUM * (data.counts @ np.abs(each)))


def total_and_error(scores: Float[Array, " n"], weights: Float[Array, " n"]) -> tuple[float, float]:
    """Return the weighted sum of n scores and its standard error, ``sqrt(n) sd``."""
    total, n = float(weights @ scores), weights.sum()
    if not np.isfinite(total) or n <= 1:
        return total, np.nan
    return total, float(np.sqrt(weights @ (scores - total / n) ** 2 * n / (n - 1)))
