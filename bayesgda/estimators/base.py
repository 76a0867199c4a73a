"""What every estimator shares: reading data, all-or-nothing fits, and predictions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from bayesgda.core.arrays import Array, require_memory, take
from bayesgda.core.mixture import Mixture
from bayesgda.core.structures import Structure, decompose
from bayesgda.core.threads import serial_blas
from bayesgda.estimators.display import Display
from bayesgda.estimators.errors import DegenerateFitError
from bayesgda.estimators.labels import read_weights
from bayesgda.estimators.options import require_between, require_choice, require_count, require_seed
from bayesgda.estimators.tables import LARGEST, read_table, require_finite, require_spread
from bayesgda.inference.columns import Span, independent_with_gaps, span_of, spreads_with_gaps
from bayesgda.inference.dataset import Chunk, Dataset, is_lazy
from bayesgda.inference.prediction import Predictor, UnscorableRowError


class Transactional(BaseEstimator):
    """An estimator that fits a blank copy of itself, so that a failed fit changes nothing."""

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model. If this fails, any earlier fit is left whole.

        Parameters
        ----------
        X : array-like or data frame of shape (n, d)
            NaN and NA cells are treated as missing at random.
        y : array-like of shape (n,)
            Labels of any type. Mixtures ignore it.
        sample_weight : array-like of shape (n,), optional
            A weight of 3 is the same as three copies of the row.
        """
        require_seed(getattr(self, "random_state", None))
        draft = self._draft()
        with serial_blas():
            draft._fit(X, y, sample_weight)
        return self._commit(draft)

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        raise NotImplementedError

    def _draft(self, keep_fit: bool = False) -> Self:
        draft = object.__new__(type(self))
        draft.__dict__ = {k: v for k, v in vars(self).items() if keep_fit or not k.endswith("_")}
        return draft

    def _commit(self, draft: Self) -> Self:
        self.__dict__ = draft.__dict__
        return self


class MixtureEstimator(Display, Transactional):
    """An estimator whose fit is a `Mixture` over the kept columns."""

    covariance_type: str
    df: Any
    random_state: Any
    mixture_: Mixture
    kept_features_: Array
    _names_: list[Any] | None
    _span_: Span
    _structure_: Structure
    _predictor_: Predictor

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "mixture_" in vars(self)

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            reason = vars(self).get("_unfinished_", "Call fit first.")
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. {reason}")

    # Reading the training data

    def _read_training(self, X: Any, y: Any, sample_weight: Any) -> Dataset:
        """Check the data and note its columns; the result covers the kept ones."""
        data, epsilon = self._read_rows(X, y, sample_weight)
        if not data.has_gaps:
            self._span_, kept = span_of(data, epsilon)
            require_spread(self._span_.spreads(), self._column_names)
            self._keep(kept)
            return self._narrow(data)
        if np.isnan(spreads := spreads_with_gaps(data)).any():
            raise ValueError(f"Column {self._column_names[spreads.argmax()]!r} is never observed.")
        require_spread(spreads, self._column_names)
        self._keep(independent_with_gaps(data, spreads.nonzero()[0], epsilon))
        data = self._narrow(data)
        if data.columns is None:
            return data
        # All the gaps may have been in columns that are now set aside.
        return replace(data, has_gaps=any(data.map(partial(_has_gaps, self._feature_names))))

    def _read_rows(self, X: Any, y: Any, sample_weight: Any) -> tuple[Dataset, Array]:
        if "n_features_in_" in vars(self):
            values, _, epsilon = self._match(X)
        else:
            values, self._names_, epsilon = read_table(X)
            self.n_features_in_ = values.shape[1]
            if self._names_ and all(isinstance(name, str) for name in self._names_):
                self.feature_names_in_ = np.array(self._names_, dtype=object)
        weights = read_weights(sample_weight, values.shape[0])
        data = Dataset(values, self._read_classes(y, values.shape[0], weights), weights)
        require_memory("One covariance matrix", self.n_features_in_, self.n_features_in_)
        has_gaps = any(data.map(partial(_has_gaps, self._column_names)))
        return replace(data, has_gaps=True) if has_gaps else data, epsilon

    def _read_classes(self, y: Any, n_rows: int, weights: Array) -> Array:
        """Set `classes_` and return each row's class number; mixtures have none."""
        return None

    def _keep(self, columns: Array) -> None:
        if not len(columns):
            raise DegenerateFitError("No column of X varies: it has 1 sample, or copies of one.")
        self.kept_features_ = columns
        self._structure_ = Structure.parse(self.covariance_type, self.n_features_in_)
        if len(columns) == 1:
            self._structure_ = Structure.parse(self._structure_.code, 1)

    def _narrow(self, data: Dataset) -> Dataset:
        if len(self.kept_features_) == self.n_features_in_:
            return data
        return replace(data, columns=self.kept_features_)

    def _checked_df(self) -> float | str | None:
        if self.df is None or isinstance(self.df, str):
            return self.df if self.df is None else require_choice(self.df, "df", ("auto",))
        return require_between(self.df, "df", 0.1, 1e6)

    def _require_size(self, n_components: int) -> None:
        require_memory("The covariances", n_components, *[len(self.kept_features_)] * 2)

    def _set_mixture(self, mixture: Mixture, owners: Array, predictive: Mixture | None) -> None:
        """Store the estimate; `predictive` is the stack to predict from, if not the estimate."""
        self.mixture_ = mixture
        self._predictor_ = Predictor(
            take(mixture, None) if predictive is None else predictive, owners
        )
        self.weights_, self.means_ = mixture.weights, mixture.means
        if owners[-1] + 1 < len(owners):
            parts = self._class_mixtures()
            self.weights_ = np.bincount(owners, mixture.weights)
            self.means_ = np.stack([part.mean for part in parts])
        if mixture.df is not None:
            self.df_ = float(mixture.df[0])

    # Names

    @property
    def _column_names(self) -> list[Any]:
        return self._names_ or list(range(self.n_features_in_))

    @property
    def _feature_names(self) -> list[Any]:
        """The names of the kept columns, for reports."""
        names = self._names_ or [f"x{j}" for j in range(self.n_features_in_)]
        return [names[j] for j in self.kept_features_]

    @property
    def _labels(self) -> Array:
        """What `predict` chooses among."""
        return np.arange(self.mixture_.n_components)

    @property
    def _owners(self) -> Array:
        """The position in `_labels` of each component of `mixture_`."""
        return self._predictor_.owners

    @property
    def _component_names(self) -> list[Any]:
        labels, owners = self._labels.tolist(), self._owners
        if len(labels) == len(owners):
            return labels
        return [f"{labels[c]}/{k - owners.searchsorted(c)}" for k, c in enumerate(owners)]

    # Fitted parameters

    def _class_mixtures(self) -> list[Mixture]:
        parts = [take(self.mixture_, self._owners == c) for c in range(self._owners[-1] + 1)]
        return [part.replace(weights=part.weights / part.weights.sum(), df=None) for part in parts]

    @property
    def covariances_(self) -> Array:
        """(K, d, d), over `kept_features_`; for Student-t components, the scale matrices."""
        self._require_fitted()
        if len(self.weights_) == len(self._owners):
            return self.mixture_.covariances
        return np.stack([part.covariance for part in self._class_mixtures()])

    def _decomposition(self) -> tuple[Array, ...]:
        self._require_fitted()
        return decompose(self._structure_, self.mixture_.covariances, self.mixture_.weights)

    @property
    def volumes_(self) -> Array:
        """``lambda_k = |Sigma_k|^(1/d)`` for each component of `mixture_`, (K,)."""
        return self._decomposition()[0]

    @property
    def shapes_(self) -> Array:
        """The diagonal of ``A_k``, with product 1, (K, d)."""
        return self._decomposition()[1]

    @property
    def orientations_(self) -> Array:
        """``D_k``, with the axes as columns, so that ``Sigma_k = lambda_k D_k A_k D_k'``."""
        return self._decomposition()[2]

    # New rows

    def _match(self, X: Any) -> Any:
        table = read_table(X, self._names_)
        if table.values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {table.values.shape[1]} features, but {type(self).__name__} is expecting"
                f" {self.n_features_in_} features as input."
            )
        return table

    def _read_checked(self, X: Any) -> Array:
        """Return new rows in the kept columns, in memory, in float64 and known to be finite."""
        self._require_fitted()
        values = np.asarray(self._match(X).values, dtype=np.float64)
        if len(self.kept_features_) < self.n_features_in_:
            values = values[:, self.kept_features_]
        require_finite(values, [self._column_names[j] for j in self.kept_features_])
        return values

    def _apply(self, function: Callable[[Array], Array], X: Any) -> Array:
        """Apply a predictor's method to new rows: at once, or lazily to a Dask array."""
        self._require_fitted()
        values = self._match(X).values
        if len(self.kept_features_) < self.n_features_in_:
            function = partial(_on_columns, function, self.kept_features_)
        if is_lazy(values):
            probe = function(np.full((1, self.n_features_in_), np.nan))
            return values.rechunk({1: -1}).map_blocks(
                function,
                drop_axis=[] if probe.ndim == 2 else 1,
                chunks=(values.chunks[0], *probe.shape[1:]),
                meta=probe[:0],
            )
        try:
            return function(values)
        except UnscorableRowError:
            self._read_checked(X)
            raise ValueError("A row of X is too far from the data to be scored.") from None

    @property
    def _rule(self) -> Predictor:
        """The predictor behind Bayes' rule."""
        self._require_fitted()
        return self._predictor_

    @property
    def _density(self) -> Predictor:
        """The predictor behind ``p(x)``."""
        self._require_fitted()
        return self._predictor_

    def predict(self, X: Any) -> Array:
        """Return the most probable class or component of each row, (n,)."""
        return self._apply(partial(_best_label, self._rule, self._labels), X)

    def predict_proba(self, X: Any) -> Array:
        """Return ``p(k | x) = pi_k p_k(x) / sum_j pi_j p_j(x)``, (n, K).

        A Bayesian fit puts the posterior means of ``pi_k p_k(x)`` into this rule. Missing cells
        are integrated out.
        """
        return self._apply(self._rule.proba, X)

    def predict_log_proba(self, X: Any) -> Array:
        """Return the log of `predict_proba`, accurate where that would underflow, (n, K)."""
        return self._apply(self._rule.log_proba, X)

    def score_samples(self, X: Any) -> Array:
        """Return ``log p(x)`` over `kept_features_`, (n,); predictive, for a Bayesian fit."""
        return self._apply(self._density.log_density, X)

    def sample(self, n_samples: int = 1, random_state: Any = None) -> tuple[Array, Array]:
        """Draw new rows (n, d), over `kept_features_`, and their labels (n,), in random order."""
        n_samples = require_count(n_samples, "n_samples", 0)
        density, rng = self._density, np.random.default_rng(random_state)
        require_memory("The sample", n_samples, len(self.kept_features_))
        X, components = density.stacked.flatten().sample(n_samples, rng)
        if density is not self._predictor_:  # draws of different sizes share no component names
            proba = self._predictor_.proba(X).cumsum(1)[:, :-1]
            return X, (proba < rng.random((n_samples, 1))).sum(1)
        return X, self._labels[self._owners[components % len(self._owners)]]

    def impute(
        self, X: Any, y: Any = None, *, n_draws: int | None = None, random_state: Any = None
    ) -> Array:
        """Fill the missing cells of X.

        Parameters
        ----------
        X : array-like or data frame of shape (n, d)
        y : array-like of shape (n,), optional
            For classifiers, labels to condition on as well.
        n_draws : int, optional
            Make this many random completions, each under its own posterior draw if the fit is
            Bayesian. By default cells get their conditional means.
        random_state : int or Generator, optional

        Returns
        -------
        ndarray of shape (n, d), or (n_draws, n, d)
            In the column order of the fit. Columns outside `kept_features_` are left as given.
        """
        values, whole = self._read_checked(X), np.array(self._match(X).values, dtype=np.float64)
        labels = None if y is None else self._encode(y, len(values))
        if n_draws is None:
            stacked = self._predictor_.stacked
            some = take(stacked, np.s_[:: -(-len(stacked.weights) // 100)])
            whole[:, self.kept_features_] = Predictor(some, self._owners).impute(values, labels)
            return whole
        require_memory("The imputations", require_count(n_draws, "n_draws"), *whole.shape)
        rng, draws = np.random.default_rng(random_state), self._few_draws(n_draws)
        completions = np.repeat(whole[None], n_draws, axis=0)
        for i, completion in enumerate(completions):
            predictor = Predictor(take(draws, np.s_[i : i + 1]), self._owners)
            completion[:, self.kept_features_] = predictor.impute(values, labels, rng)
        return completions

    def _few_draws(self, n: int) -> Mixture:
        """Return `n` sets of parameters; without a posterior, all are the estimate."""
        return take(self._predictor_.stacked, np.zeros(n, int))

    def _encode(self, y: Any, n_rows: int) -> Array:
        """Return the class numbers of new labels; None where there are no classes."""
        return None

    def _log_likelihoods(self, X: Any, y: Any = None) -> Array:
        """Return ``log p(x, y)`` for rows with a label and ``log p(x)`` for the others, (n,)."""
        values = np.asarray(self.score_samples(X))
        labels = None if y is None else self._encode(y, len(values))
        if labels is None:
            return values
        joint = np.asarray(self._apply(self._predictor_.log_joint, X))
        return np.where(labels >= 0, joint[np.arange(len(joint)), labels], values)


def _on_columns(function: Callable[[Array], Array], columns: Array, X: Array) -> Array:
    """Narrow X a slab at a time, so that a mapped file is never copied whole."""
    starts = range(0, max(len(X), 1), size := 2**22 // X.shape[1] + 1)
    return np.concatenate([function(X[start : start + size, columns]) for start in starts])


def _best_label(predictor: Predictor, labels: Array, X: Array) -> Array:
    return labels[predictor.best(X)]


def _has_gaps(names: list[Any], chunk: Chunk) -> bool:
    flat = chunk.X.ravel(order="K")
    with np.errstate(over="ignore", invalid="ignore"):
        if flat @ flat < LARGEST**2:
            return False
    require_finite(chunk.X, names)
    return bool(np.isnan(chunk.X).any())
