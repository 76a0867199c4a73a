"""Discriminant analysis by maximum likelihood."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from bayesgda.core.arrays import Array, take
from bayesgda.core.fisher import fisher_directions
from bayesgda.core.moments import Moments, oas_shrinkage
from bayesgda.estimators.classifier import Classifier
from bayesgda.estimators.errors import DegenerateFitError
from bayesgda.estimators.likelihood import MaximumLikelihood
from bayesgda.estimators.options import require_between, require_choice, require_count
from bayesgda.inference.dataset import Dataset
from bayesgda.inference.fitting import Explorer
from bayesgda.inference.prediction import Predictor
from bayesgda.inference.problem import Problem, slots_for
from bayesgda.inference.runs import TOL
from bayesgda.inference.supervised import Deficiency, find_deficiency, log_likelihood, maximise


class GDA(Classifier, MaximumLikelihood):
    """Gaussian discriminant analysis by maximum likelihood: ``p(x, k) = pi_k N(mu_k, Sigma_k)``.

    The estimates divide by n_k and n, and nothing is added to them unless `shrinkage` asks. Missing
    cells, unlabelled rows, subclasses and Student-t components are fitted by EM.

    Parameters
    ----------
    covariance_type : str, default "VVV"
        Volume, shape and orientation, each Equal, Variable or the Identity: EII, VII, EEI, VEI,
        EVI, VVI, EEE, VEE, EVE, VVE, EEV, VEV, EVV or VVV; "E" or "V" for one feature; or "full",
        "tied", "diag" or "spherical".
    n_subclasses : int, or a list or dict with one for each class, default 1
        The components within each class. The structure holds across all of them.
    shrinkage : float in [0, 1] or "auto", optional
        Multiplies the correlations by ``1 - shrinkage``; "auto" chooses it by the OAS formula.
    class_prior : "uniform", or a list or dict with a share for each class, optional
        Replaces `weights_` in Bayes' rule, and nowhere else. It may be set after fitting.
    df : float or "auto", optional
        Makes the components Student-t, which resists outliers; "auto" estimates it.
    unlabeled : optional
        The value in `y` that marks a row without a label; ``np.nan`` stands for any missing value.
    random_state : int or Generator, optional
        Seeds the starts for subclasses.

    Attributes
    ----------
    classes_ : ndarray of shape (K,)
    kept_features_ : ndarray of shape (d,)
        The positions of the columns modelled: all but the constant and exactly redundant ones.
    weights_ : ndarray of shape (K,)
    means_ : ndarray of shape (K, d)
    mixture_ : Mixture
        Holds every subclass; `weights_`, `means_` and `covariances_` are per class.
    log_likelihood_ : float
        The total, of x and y jointly.
    n_parameters_ : int
    shrinkage_ : ndarray of shape (K,)
        If `shrinkage` is set, the amount for each component.
    df_ : float
        If `df` is set.
    n_iter_ : int
    converged_ : bool

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.GDA("VEV").fit(X, y).n_parameters_
    38
    """

    def __init__(
        self,
        covariance_type: str = "VVV",
        *,
        n_subclasses: Any = 1,
        shrinkage: float | str | None = None,
        class_prior: Any = None,
        df: float | str | None = None,
        unlabeled: Any = None,
        random_state: Any = None,
    ) -> None:
        self.covariance_type = covariance_type
        self.n_subclasses = n_subclasses
        self.shrinkage = shrinkage
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled
        self.random_state = random_state

    def _fit_moments(self, moments: Moments, data: Dataset) -> None:
        shrinkage = self._shrinkage(moments)
        shrunk = moments if shrinkage is None else moments.shrink(*shrinkage)
        if deficiency := find_deficiency(self._structure_, shrunk):
            raise DegenerateFitError(self._explain(deficiency, moments))
        estimate = maximise(self._structure_, shrunk)
        if not (estimate.converged and np.isfinite(estimate.mixture.factor).all()):
            smallest = self.classes_.tolist()[moments.counts.argmin()]
            raise DegenerateFitError(
                f"No maximum of the {self._structure_.code} likelihood was found: the columns'"
                f" scales differ too much, or class {smallest!r} is too small. {self._remedy}"
            )
        value, owners = estimate.log_likelihood, np.arange(len(self.classes_))
        if shrinkage is not None:
            self.shrinkage_, value = shrinkage[0], log_likelihood(estimate.mixture, moments)
        self._set_estimate(estimate.mixture, owners, value, estimate.n_cycles, True)

    def _fit_rows(self, data: Dataset, n_subclasses: Array) -> None:
        self._require_subclass_rows(data, n_subclasses)
        self._require_spread(data)
        problem, K = self._problem(data), int(n_subclasses.sum())
        if problem.shrinkage:
            self.shrinkage_ = problem.shrinkage[0]
        rng = np.random.default_rng(self.random_state)
        fits = Explorer(problem, self._structure_, K, rng).run()
        self._adopt(fits, problem.owners(K), self._remedy, TOL)

    def _require_spread(self, data: Dataset) -> None:
        """Name a column whose observed cells do not vary where the structure needs them to."""
        if data.labels.min() < 0:  # unlabelled rows may yet supply the spread
            return
        low, high = data.extremes(len(self.classes_))
        counts = np.bincount(data.labels, data.weights)
        ranges = Moments(counts, low, (high - low) ** 2, counts)
        shrunk = (
            ranges if not self.shrinkage else ranges.shrink(np.ones_like(counts), ranges.within())
        )
        if deficiency := find_deficiency(self._structure_, shrunk):
            raise DegenerateFitError(self._explain(deficiency, ranges))

    def _problem(self, data: Dataset) -> Problem:
        """Set EM up for these rows."""
        n_subclasses = self._checked_subclasses()
        problem = Problem(data, self._structure_.is_diagonal, n_subclasses, self._checked_df())
        K = int(n_subclasses.sum())
        problem.slots = () if n_subclasses.max() == 1 else slots_for(data)
        if self.shrinkage is not None:
            groups = (
                data.moments(len(n_subclasses), problem.is_diagonal)
                if problem.is_large
                else problem.groups
            )
            problem.shrinkage = take(self._shrinkage(groups), problem.owners(K))
        return problem

    def _shrinkage(self, moments: Moments) -> tuple[Array, Array] | None:
        """Return the arguments of `Moments.shrink`, if there is any shrinkage."""
        if self.shrinkage is None:
            return None
        if isinstance(self.shrinkage, str):
            require_choice(self.shrinkage, "shrinkage", ("auto",))
            amount = oas_shrinkage(
                moments,
                pooled=self._structure_.axes == "implicit" and self._structure_.shape == "E",
            )
        else:
            amount = np.full_like(
                moments.counts, require_between(self.shrinkage, "shrinkage", 0, 1)
            )
        pooled = moments.within()[..., None, :]
        is_flat = moments.squares <= 1e-20 * moments.counts[..., None] * pooled
        return amount, pooled * (is_flat & (not self._structure_.is_shared))

    @property
    def _remedy(self) -> str:
        bayesian = f"Bayesian{type(self).__name__}"
        if self.shrinkage:
            return f"Use {bayesian}, or a simpler model."
        return f"Use shrinkage='auto', {bayesian}, or a simpler model."

    def _explain(self, deficiency: Deficiency, moments: Moments) -> str:
        k, d = deficiency.component, len(self.kept_features_)
        names = [self._column_names[j] for j in self.kept_features_[deficiency.columns]]
        listed = f"column {names[0]!r}" if len(names) == 1 else f"columns {names[:12]}"
        where = "any class" if k is None else f"class {self.classes_.tolist()[k]!r}"
        n_rows = moments.counts.sum() if k is None else moments.counts[k]
        needed = d + len(moments.counts) if k is None else self._structure_.rows_needed(d)
        remedy = self._remedy
        if n_rows < needed and (deficiency.collinear or k is not None):
            whose = "the classes have" if k is None else f"{where} has"
            cause = f"{whose} {n_rows:g} sample rows, and {d} features need {needed}"
        elif deficiency.collinear:
            cause = f"the {listed} are collinear within {'every class' if k is None else where}"
        else:
            cause = f"there is no spread in {listed} within {where}"
            remedy = remedy if k is not None else f"Drop it, or use Bayesian{type(self).__name__}."
        return f"The maximum-likelihood estimate does not exist: {cause}. {remedy}"


class QDA(GDA):
    """Quadratic discriminant analysis: `GDA` with a free covariance for each class (VVV).

    Parameters
    ----------
    shrinkage, class_prior, df, unlabeled
        As in `GDA`, which also lists the attributes.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.QDA().fit(X, y).score(X, y)
    0.98
    """

    covariance_type, n_subclasses, random_state = "VVV", 1, 0

    def __init__(
        self,
        *,
        shrinkage: float | str | None = None,
        class_prior: Any = None,
        df: float | str | None = None,
        unlabeled: Any = None,
    ) -> None:
        self.shrinkage = shrinkage
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled


class LDA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, GDA):
    """Linear discriminant analysis: `GDA` with one covariance for all classes (EEE).

    Parameters
    ----------
    n_components : int, default ``min(K - 1, d)``
        The dimensions that `transform` returns.
    shrinkage, class_prior, df, unlabeled
        As in `GDA`, which also lists the other attributes.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.LDA().fit(X, y).explained_variance_ratio_.round(3)
    array([0.991, 0.009])
    """

    covariance_type, n_subclasses, random_state = "EEE", 1, 0

    def __init__(
        self,
        *,
        n_components: int | None = None,
        shrinkage: float | str | None = None,
        class_prior: Any = None,
        df: float | str | None = None,
        unlabeled: Any = None,
    ) -> None:
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled

    def _set_estimate(self, *arguments: Any) -> None:  # type: ignore[override]
        super()._set_estimate(*arguments)
        most = min(len(self.classes_) - 1, len(self.kept_features_))
        asked = (
            most if self.n_components is None else require_count(self.n_components, "n_components")
        )
        if asked > most:
            raise DegenerateFitError(  # under partial_fit, more classes may be yet to come
                f"n_components can be at most min(K - 1, d) = {most}; got {asked}."
            )
        self._n_directions_ = asked

    @property
    def _n_features_out(self) -> int:
        return self._n_directions_

    def _linear_terms(self) -> tuple[Array, Array]:
        slopes, intercepts, origin = self._rule.linear_terms()
        coef = np.zeros((len(slopes), self.n_features_in_))
        coef[:, self.kept_features_] = slopes
        terms = coef, intercepts if origin is None else intercepts - slopes @ origin
        return terms if len(coef) > 2 else (np.diff(coef, axis=0), np.diff(terms[1]))

    @property
    def coef_(self) -> Array:
        """Slopes of `decision_function`, (K, all features); one row for two classes."""
        return self._linear_terms()[0]

    @property
    def intercept_(self) -> Array:
        """Intercepts of `decision_function`, (K,), or (1,) for two classes."""
        return self._linear_terms()[1]

    def _fisher(self) -> tuple[Array, Array]:
        self._require_fitted()
        directions, ratios = fisher_directions(self.mixture_)
        return directions[:, : self._n_directions_], ratios[: self._n_directions_]

    @property
    def scalings_(self) -> Array:
        """Fisher's directions over `kept_features_`, (d, n_components)."""
        return self._fisher()[0]

    @property
    def explained_variance_ratio_(self) -> Array:
        """Each direction's share of the between-class variance, (n_components,)."""
        return self._fisher()[1]

    def transform(self, X: Any) -> Array:
        """Project rows on Fisher's directions, which have unit variance within classes.

        They maximise ``v' B v / v' Sigma v``, with B the covariance of the class means. Missing
        cells take their conditional means.
        """
        project = partial(_project, self._density, self.mixture_.mean, self.scalings_)
        return self._apply(project, X)


def _project(predictor: Predictor, centre: Array, directions: Array, X: Array) -> Array:
    X = np.asarray(X, dtype=np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        projected = (X - centre) @ directions
    if (unknown := ~np.isfinite(projected[:, 0])).any():
        predictor.log_density(X[unknown])  # raises if a row is infinite
        projected[unknown] = (predictor.impute(X[unknown], None) - centre) @ directions
    return projected
