"""Rank models by how well they predict rows left out of the fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier

from bayesgda.core.arrays import Array, take
from bayesgda.core.moments import Moments
from bayesgda.estimators.base import MixtureEstimator
from bayesgda.estimators.bayesian import Bayesian
from bayesgda.estimators.errors import DegenerateFitError
from bayesgda.estimators.export import pointwise_log_likelihood
from bayesgda.estimators.labels import read_weights
from bayesgda.estimators.options import require_count
from bayesgda.estimators.search import ModelSearch
from bayesgda.inference import leave_one_out as loo
from bayesgda.inference.dataset import Chunk, Dataset
from bayesgda.inference.posterior import pool_chains
from bayesgda.inference.priors import LearnedPrior, NormalInverseWishart
from bayesgda.inference.progress import progress_bar

_ROW_BY_ROW, _FOLDS, _SAMPLED_FOLDS = 300, 20, 10
_LEAST_DRAWS = 100  # with fewer, the importance ratios have no tail to fit


def rank_models(
    models: Mapping[Any, Any],
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    max_refits: int | None = None,
) -> pd.DataFrame:
    """Rank models by their leave-one-out log score, with paired standard errors.

    Classifiers score ``sum_i log p(y_i | x_i, other rows)``, under their `class_prior`, and
    mixtures ``sum_i log p(x_i | other rows)``. Unlabelled rows are fitted but not scored, and nor
    is the only row of a class.

    Parameters
    ----------
    models : dict from name to estimator
        All classifiers or all mixtures, fitted or not. They are not changed: one that was not
        fitted to these data is copied and fitted. A search stands for its winner, whose choice
        did see every row.
    X : array-like or data frame of shape (n, d)
    y : array-like of shape (n,)
        Mixtures ignore it.
    sample_weight : array-like of shape (n,), optional
        A weight of 3 is the same as three copies of the row, left out one at a time.
    max_refits : int, optional
        If more rows than this need a refit, they are left out in this many folds. By default up
        to 300 rows are refitted singly and more in 20 folds; a sampler is rerun at most 10 times.

    Returns
    -------
    pandas.DataFrame
        One row a model, best first: ``elpd`` (higher is better; ``-inf`` if without some row there
        is no fit) and its ``se``; the ``difference`` from the best and its paired
        ``difference_se``; the ``method``; and the number of ``refits``.

    Notes
    -----
    - ``"exact"``: each row is subtracted from the moments. This serves complete data under maximum
      likelihood or a fully specified conjugate prior, such as a `LearnedPrior` from other data.
    - ``"refit"``: the model is fitted again, so a prior taken from the data never sees the row.
    - ``"EM"``: EM runs again from the full fit, and so stays near the same maximum.
    - ``"PSIS"``: the draws are reweighted by ``1 / p(x_i, y_i | theta)``, and rows with a high
      Pareto k refitted. A weak default prior keeps the units that it took from all rows; a learned
      prior, or an unknown number of components, is refitted instead.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.rank_models({"naive": bg.GDA("VVI"), "lda": bg.LDA()}, X, y).index.tolist()
    ['lda', 'naive']
    """
    _require_comparable(models)
    if max_refits is not None:
        require_count(max_refits, "max_refits", 2)
    runs: dict[Any, _LeaveOneOut] = {}
    for name, model in models.items():
        try:
            run = _LeaveOneOut(_fitted(model, X, y, sample_weight), X, y, sample_weight, max_refits)
            if any(not np.array_equal(run.rows, other.rows) for other in runs.values()):
                raise ValueError("The models must agree on `unlabeled`, to score the same rows.")
            runs[name] = run.complete()
        except Exception as error:
            error.add_note(f"This came from the model {name!r}.")
            raise

    totals = {name: loo.total_and_error(run.scores, run.weights) for name, run in runs.items()}
    names = sorted(runs, key=lambda name: -totals[name][0])
    records = []
    for name in names:
        run = runs[name]
        with np.errstate(invalid="ignore"):  # both may be -inf
            paired = loo.total_and_error(run.scores - runs[names[0]].scores, run.weights)
        records.append((*totals[name], *paired, ", ".join(run.methods), run.n_refits))
    columns = ["elpd", "se", "difference", "difference_se", "method", "refits"]
    return pd.DataFrame(records, pd.Index(names, name="model", tupleize_cols=False), columns)


def _require_comparable(models: Mapping[Any, Any]) -> None:
    if not isinstance(models, Mapping) or not models:
        raise ValueError("models must be a dict from name to estimator, with at least one entry.")
    for name, model in models.items():
        if not isinstance(model, MixtureEstimator | ModelSearch):
            raise TypeError(f"The model {name!r} is not a bayesgda classifier or mixture.")
    if len({is_classifier(model) for model in models.values()}) > 1:
        raise ValueError(
            "Classifiers are scored on p(y | x) and mixtures on p(x), so rank them separately."
        )


def _fitted(model: Any, X: Any, y: Any, sample_weight: Any) -> Any:
    """Return a fit to these data: the model's own if it is one, and otherwise a new one."""
    own = vars(model).get("best_estimator_", model)
    if _was_fitted_to(own, X, y, sample_weight):
        return own
    model = clone(model).fit(X, y, sample_weight)
    return vars(model).get("best_estimator_", model)


def _is_exact(model: Any) -> bool:
    return not isinstance(model, Bayesian) or model._posterior_.is_exact


def _was_fitted_to(model: Any, X: Any, y: Any, sample_weight: Any) -> bool:
    """Recognise the training data, which no estimator keeps, by their log-likelihood."""
    if "mixture_" not in vars(model):
        return False
    mixture, recorded = model.mixture_, getattr(model, "log_likelihood_", None)
    if isinstance(model, Bayesian):
        chains = model._posterior_.chains
        if chains is None or "log_likelihood" not in chains.stats:
            return False
        # Gibbs records a draw's log-likelihood in the next sweep, so it may be the second.
        mixture, recorded = take(chains.draws, (0, 0)), chains.stats["log_likelihood"][0, :2]
    try:
        values = model._read_checked(X)
        labels = model._encode(y, len(values))
    except ValueError:
        return False
    each = pointwise_log_likelihood(take(mixture, None), model._owners, values, labels)[0]
    weights = read_weights(1.0 if sample_weight is None else sample_weight, len(values))
    return bool(np.abs(weights @ each - recorded).min() < 1e-9 * (weights @ np.abs(each)))


class _LeaveOneOut:
    """One fitted model's score for each row, with NaN for the rows still to be done."""

    def __init__(
        self, model: Any, X: Any, y: Any, sample_weight: Any, max_refits: int | None
    ) -> None:
        self.model, self.y, self.max_refits = model, y, max_refits
        self.table, values = np.asarray(model._match(X).values), model._read_checked(X)
        n, labels = len(values), model._encode(y, len(values))
        weights = read_weights(1.0 if sample_weight is None else sample_weight, n)
        self.data = Dataset(values, labels, weights, has_gaps=bool(np.isnan(values).any()))
        self.all = Chunk(values, np.zeros(n, int) if labels is None else labels, weights)
        self.task = loo.Task(np.zeros_like(model._owners))
        if labels is not None:
            self.task = loo.Task(model._owners, model._checked_class_prior())
        self.rows = loo.scorable(self.all.labels, weights, np.minimum(weights, 1.0))
        if not len(self.rows):
            raise ValueError("No row can be left out: each is the only one of its class.")
        self.weights, self.scores = weights[self.rows], np.full(len(self.rows), np.nan)
        self.methods: list[str] = []
        self.n_refits = 0

    def complete(self) -> "_LeaveOneOut":
        """Use the cheapest method that is right, and refit whatever rows it leaves."""
        model, task, rows = self.model, self.task, self.all.select(self.rows)
        structure = model._structure_
        if isinstance(model, Bayesian):
            posterior = model._posterior_
            if posterior.is_exact and _is_fixed(model.prior):
                priors = posterior.priors, posterior.shares
                self._take("exact", loo.downdate_posterior(task, *priors, self._moments(), rows))
            elif not posterior.is_exact and self._may_reweight():
                draws = pool_chains(posterior.draws())
                self._take("PSIS", loo.importance_sample(task, draws, rows))
        elif self._is_supervised():
            shrinkage = getattr(model, "_shrinkage", lambda _: None)
            moments = self._moments()
            self._take("exact", loo.downdate_estimate(task, structure, moments, shrinkage, rows))
        else:
            self._refit("EM", self._run_em)
        self._refit("refit", self._fit_again)
        return self

    def _is_supervised(self) -> bool:
        """Whether every row's component is known, so that moments are all the fit depends on."""
        if is_classifier(self.model):
            return self.model._obstacle(self.data) is None
        return len(self.task.owners) == 1 and self.model.df is None and not self.data.has_gaps

    def _may_reweight(self) -> bool:
        model, posterior = self.model, self.model._posterior_
        is_learned = model.prior is None and isinstance(model.prior_, LearnedPrior)
        n_draws = np.prod(posterior.shape)
        return not is_learned and posterior.sizes is None and n_draws >= _LEAST_DRAWS

    def _moments(self) -> Moments:
        data = replace(self.data, labels=self.all.labels)
        return data.moments(len(self.task.owners), self.model._structure_.is_diagonal)

    def _take(self, method: str, scores: Array) -> None:
        self.scores = scores
        self.methods.append(method)

    def _refit(self, method: str, score: Callable[[Array], Array]) -> None:
        """Score the remaining rows, singly or in folds, by a function that leaves them out."""
        todo = self.rows[np.isnan(self.scores)]
        if not len(todo):
            return
        default = _FOLDS if len(todo) > _ROW_BY_ROW else len(todo)
        most = self.max_refits or (default if _is_exact(self.model) else _SAMPLED_FOLDS)
        folds = loo.deal(todo, self.all.labels, most)
        with progress_bar(len(folds), "Refitting", "fit") as bar:
            for fold in folds:
                self.scores[self.rows.searchsorted(fold)] = score(fold)
                bar.update()
        if self.methods:
            method += f" of {len(todo)} row{'s' * (len(todo) > 1)}"
        self.methods.append(method + f" in {len(folds)} folds" * (len(folds) < len(todo)))
        self.n_refits += len(folds)

    def _run_em(self, rows: Array) -> Array:
        model = self.model
        problem = model._problem(self.data.without(rows))
        held_out = self.all.select(rows)
        return loo.refit_nearby(self.task, problem, model._structure_, model.mixture_, held_out)

    def _fit_again(self, rows: Array) -> Array:
        model = clone(self.model)
        if isinstance(model, Bayesian) and _is_exact(self.model):
            model.set_params(inference="auto")  # the same posterior, without the sampling
        try:
            model.fit(self.table, self.y, self.data.without(rows).weights)
        except DegenerateFitError:
            return np.full(len(rows), -np.inf)
        if not is_classifier(model):
            return model.score_samples(self.table[rows])
        return model.predict_log_proba(self.table[rows])[range(len(rows)), self.all.labels[rows]]


def _is_fixed(prior: Any) -> bool:
    """Whether a conjugate prior takes nothing from the data."""
    if isinstance(prior, NormalInverseWishart):
        return all(part is not None for part in (prior.mean, prior.mean_strength, prior.scale))
    return isinstance(prior, LearnedPrior)
