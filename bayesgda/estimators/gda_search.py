"""Choose a classifier's structure and its numbers of subclasses."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import check_cv
from sklearn.utils import Tags

from bayesgda.core.arrays import Array
from bayesgda.estimators.discriminant import GDA
from bayesgda.estimators.errors import DegenerateFitError
from bayesgda.estimators.options import require_choice, require_count
from bayesgda.estimators.search import ModelSearch, read_sizes, read_structures
from bayesgda.inference.dataset import Dataset
from bayesgda.inference.leave_one_out import deal, scorable
from bayesgda.inference.progress import progress_bar
from bayesgda.inference.runs import Fit
from bayesgda.inference.search import least_rows, penalised

Candidate = tuple[str, tuple[int, ...]]  # a structure, and the subclasses of each class

_LEADERS = 4  # structures for which the classes' counts are varied one by one


class GDASearch(ModelSearch):
    """Search discriminant models of every structure, and predict as the best one does.

    Given several numbers of subclasses, every structure is tried with each number in all classes
    at once. For the four best structures, one class's number is then changed at a time until no
    change helps. A candidate that has no maximum, or a subclass on a handful of rows, is excluded.

    Parameters
    ----------
    covariance_types : str or iterable of str, default all 14
    n_subclasses : int, iterable of int, or a dict from class to either, default 1
        The numbers from which each class chooses its own, such as ``range(1, 4)``.
    criterion : {"bic", "cv"}, default "bic"
        The BIC of x and y jointly, or the cross-validated mean of ``-log p(y | x)``. Lower is
        better. The BIC counts parameters as if there were no `shrinkage`.
    cv : int, splitter or iterable of (train, test) rows, default 5
        A number gives fixed, shuffled, stratified folds. Unlabelled rows are never scored.
    shrinkage, class_prior, df, unlabeled, random_state
        As in `GDA`.

    Attributes
    ----------
    best_estimator_ : GDA
        Fitted to all rows. Its attributes and methods are available on the search too.
    best_params_ : dict
        ``covariance_type`` and ``n_subclasses``: one number if the classes agree, and otherwise a
        tuple in the order of `classes_`.
    best_score_ : float
        The winner's criterion.
    results_ : pandas.DataFrame
        One row a candidate, best first: the two parameters, ``bic``, ``log_likelihood``,
        ``n_parameters``, ``converged``, and ``excluded`` with any reason. Cross-validation adds
        ``cv`` and ``error_rate``.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> bg.GDASearch().fit(*load_iris(return_X_y=True)).best_params_
    {'covariance_type': 'VEV', 'n_subclasses': 1}
    """

    def __init__(
        self,
        covariance_types: str | Iterable[str] | None = None,
        n_subclasses: Any = 1,
        criterion: str = "bic",
        cv: Any = 5,
        *,
        shrinkage: float | str | None = None,
        class_prior: Any = None,
        df: float | str | None = None,
        unlabeled: Any = None,
        random_state: Any = None,
    ) -> None:
        self.covariance_types = covariance_types
        self.n_subclasses = n_subclasses
        self.criterion = criterion
        self.cv = cv
        self.shrinkage = shrinkage
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        return GDA().__sklearn_tags__()

    @property
    def _best(self) -> Any:
        best = super()._best
        best.class_prior = self.class_prior  # which, as in GDA, may be set after fitting
        return best

    def decision_function(self, X: Any) -> Array:
        """Return the winner's `decision_function`, (n, K), or (n,) for two classes."""
        return self._best.decision_function(X)

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        criterion = require_choice(self.criterion, "criterion", ("bic", "cv"))
        shared = {name: getattr(self, name) for name in ("shrinkage", "class_prior", "df")}
        seed = self.random_state
        if not isinstance(seed, Integral):  # so that no fit depends on those before it
            seed = int(np.random.default_rng(seed).integers(2**31))
        shared |= {"unlabeled": self.unlabeled, "random_state": seed}
        reader = GDA(**shared)
        data = reader._read_training(X, y, sample_weight)
        reader._require_classes()
        names = read_structures(self.covariance_types, reader.n_features_in_, data.n_features)
        options = self._options(reader.classes_.tolist())
        folds = self._folds(data, reader.classes_.tolist()) if criterion == "cv" else []

        trials = _Trials(X, y, data, shared, folds)
        trials.run(list(names.values()), options)
        ranking = sorted(trials.records, key=trials.cost)
        records = [trials.records[candidate] for candidate in ranking]
        if records[0]["excluded"]:
            first = next(iter(trials.records.values()))
            raise DegenerateFitError(
                f"Every candidate was excluded, {first['covariance_type']} as follows."
                f" {first['excluded']}"
            )
        self.results_ = pd.DataFrame(records)
        self.best_params_ = {key: records[0][key] for key in ("covariance_type", "n_subclasses")}
        self.best_estimator_, self.best_score_ = GDA(), records[0][criterion]
        vars(self.best_estimator_).update(vars(trials.models[ranking[0]]))

    def _options(self, classes: list[Any]) -> list[list[int]]:
        """Return the numbers of subclasses that each class may have."""
        asked = self.n_subclasses
        if not isinstance(asked, Mapping):
            return [read_sizes(asked, "n_subclasses")] * len(classes)
        if absent := [label for label in classes if label not in asked]:
            raise ValueError(f"n_subclasses has no entry for the classes {absent}.")
        return [read_sizes(asked[label], "n_subclasses") for label in classes]

    def _folds(self, data: Dataset, classes: list[Any]) -> list[tuple[Array, Array]]:
        """Return each fold's weights for training, and its rows for scoring."""
        labels, everything = data.labels, np.arange(data.n_rows)
        weights = np.ones(data.n_rows) if data.weights is None else data.weights
        usable = scorable(labels, weights, weights)
        if isinstance(self.cv, Integral):
            tests = deal(usable, labels, require_count(self.cv, "cv", 2))
            splits: Any = [(np.delete(everything, test), test) for test in tests]
        else:
            splits = check_cv(self.cv, labels, classifier=True).split(data.X, labels)
        folds = []
        for train, test in splits:
            kept = weights * np.bincount(everything[train], minlength=data.n_rows)
            if not (totals := np.bincount(labels + 1, kept, len(classes) + 1)[1:]).all():
                raise ValueError(f"cv has a training set without {classes[totals.argmin()]!r}.")
            test = everything[test]
            if len(test := test[(labels[test] >= 0) & (weights[test] > 0)]):
                folds.append((kept, test))
        if not folds:
            raise ValueError("cv leaves no labelled row to score.")
        return folds


class _StrictGDA(GDA):
    """Refuses the doubtful fits that `GDA` would warn about, as they must not win a search."""

    @property
    def _remedy(self) -> str:
        return GDA(shrinkage=self.shrinkage)._remedy

    def _adopt(self, fits: list[Fit], owners: Array, remedy: str, tol: float) -> None:
        if fits and fits[0].flaw and not fits[0].flaw.fatal:
            raise DegenerateFitError(f"In the only fit found, {fits[0].flaw.reason}.")
        super()._adopt(fits, owners, remedy, 0.0)  # `results_` reports on convergence
        least = least_rows(self._structure_, 2, 1 if self.shrinkage else len(self.kept_features_))
        if (fits[0].support[np.bincount(owners)[owners] > 1] < least - 0.5).any():
            raise DegenerateFitError(f"A subclass has fewer than {least} distinct rows.")


class _Trials:
    """The candidates tried so far, each fitted once."""

    def __init__(
        self, X: Any, y: Any, data: Dataset, shared: dict[str, Any], folds: list[Any]
    ) -> None:
        self.X, self.y, self.data, self.shared, self.folds = X, y, data, shared, folds
        self.records: dict[Candidate, dict[str, Any]] = {}
        self.models: dict[Candidate, GDA] = {}

    def run(self, codes: list[str], options: list[list[int]]) -> None:
        """Try level counts under every structure, then uneven ones under the leaders."""
        levels = range(max(map(len, options)))
        starts = [tuple(own[min(level, len(own) - 1)] for own in options) for level in levels]
        n_leaders = min(_LEADERS, len(codes)) * (len(starts) > 1)
        with progress_bar(len(codes) + n_leaders, "Searching", "structure") as bar:
            bests = []
            for code in codes:
                bests.append(min(((code, counts) for counts in starts), key=self.cost))
                bar.update()
            for candidate in sorted(bests, key=self.cost)[:n_leaders]:
                self._descend(candidate, options)
                bar.update()

    def _descend(self, best: Candidate, options: list[list[int]]) -> None:
        before = None
        while best != before:
            before = best
            for c, own in enumerate(options):
                code, counts = best
                rivals = [(code, (*counts[:c], n, *counts[c + 1 :])) for n in own]
                best = min(best, *rivals, key=self.cost)

    def cost(self, candidate: Candidate) -> float:
        """Return the criterion, rounded so that of equal models the one listed first wins."""
        if candidate not in self.records:
            self.records[candidate] = self._evaluate(candidate)
        record = self.records[candidate]
        return np.inf if record["excluded"] else round(record["cv" if self.folds else "bic"], 9)

    def _evaluate(self, candidate: Candidate) -> dict[str, Any]:
        code, counts = candidate
        n_subclasses = counts if np.ptp(counts) else counts[0]
        params: dict[str, Any] = {"covariance_type": code, "n_subclasses": n_subclasses}
        scores = ("cv", "error_rate") * bool(self.folds) + ("bic", "log_likelihood")
        record: dict[str, Any] = params | dict.fromkeys(scores, np.nan)
        model = _StrictGDA(**params, **self.shared)
        d = self.data.n_features
        [structure] = read_structures(code, self.data.X.shape[1], d)
        n_parameters = structure.n_parameters(sum(counts), d) + (model.df == "auto")
        record |= {"n_parameters": n_parameters, "converged": False, "excluded": None}
        try:
            value = model.fit(self.X, self.y, self.data.weights).log_likelihood_
            bic = penalised("bic", value, n_parameters, self.data.total_weight)
            record |= {"bic": bic, "log_likelihood": value, "converged": model.converged_}
            if self.folds:
                record |= self._cross_validate(_StrictGDA(**model.get_params()))
            self.models[candidate] = model
        except DegenerateFitError as error:
            record["excluded"] = "In a fold: " * hasattr(model, "mixture_") + str(error)
        return record

    def _cross_validate(self, model: GDA) -> dict[str, float]:
        data, totals = self.data, np.zeros(3)
        for training_weights, rows in self.folds:
            log_proba = model.fit(data.X, self.y, training_weights).predict_log_proba(data.X[rows])
            log_proba, labels = np.asarray(log_proba), data.labels[rows]
            weights = np.ones(len(rows)) if data.weights is None else data.weights[rows]
            losses = -log_proba[np.arange(len(rows)), labels], log_proba.argmax(1) != labels
            totals += weights @ losses[0], weights @ losses[1], weights.sum()
        return {"cv": float(totals[0] / totals[2]), "error_rate": float(totals[1] / totals[2])}
