"""Discriminant analysis by maximum likelihood."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from bayesgda.backend.arrays import Array, read_only
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.options import require_count, require_shrinkage
from bayesgda.backend.random import Seed
from bayesgda.core.fisher import fisher_directions
from bayesgda.core.prediction import Predictor
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.data.labels import ByClass, LabelsLike
from bayesgda.data.schema import Schema
from bayesgda.data.statistics import ClassStatistics
from bayesgda.data.tables import TableLike
from bayesgda.data.training import TrainingData
from bayesgda.data.wild_rows import checked_for_gaussians
from bayesgda.estimators.cautions import with_cautions
from bayesgda.estimators.classifier import Classifier
from bayesgda.estimators.likelihood import MaximumLikelihood, warn_about_estimate
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.classifier import fit_classes_seen, fit_classifier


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
        n_subclasses: ByClass = 1,
        shrinkage: float | str | None = None,
        class_prior: ByClass | str | None = None,
        df: float | str | None = None,
        unlabeled: object = None,
        random_state: Seed = None,
    ) -> None:
        self.covariance_type = covariance_type
        self.n_subclasses = n_subclasses
        self.shrinkage = shrinkage
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled
        self.random_state = random_state

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        training = self._read_training(X, y, sample_weight)
        spec = self._specification(training.schema)
        estimate, statistics = fit_classifier(training, spec, self.random_state)
        if spec.df is None:
            moments = None if statistics is None else statistics.moments
            training = checked_for_gaussians(training, X, moments)
        model = FittedModel.of_estimate(training.schema, spec, estimate, statistics)
        warn_about_estimate(model)
        self.hold(with_cautions(model, training))

    def _fit_statistics(
        self,
        statistics: ClassStatistics,
        training: TrainingData,
        spec: Specification,
        earlier: FittedModel | None = None,
    ) -> FittedModel:
        schema = training.schema
        estimate = fit_classes_seen(statistics.kept_moments(schema), spec, schema)
        return FittedModel.of_estimate(schema, spec, estimate, statistics)

    def _scatters_needed(self, spec: Specification) -> tuple[type[Scatter], bool]:
        return spec.structure.layout, spec.structure.is_pooled

    def _specification(self, schema: Schema) -> Specification:
        return replace(super()._specification(schema), shrinkage=require_shrinkage(self.shrinkage))

    @property
    def shrinkage_(self) -> Float[Array, " K"]:
        """If `shrinkage` is set, the amount for each component, (K,)."""
        amounts = self._estimate.shrinkage
        if amounts is None:
            raise AttributeError("shrinkage_ exists only if shrinkage is set.")
        return read_only(amounts)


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
        class_prior: ByClass | str | None = None,
        df: float | str | None = None,
        unlabeled: object = None,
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
        class_prior: ByClass | str | None = None,
        df: float | str | None = None,
        unlabeled: object = None,
    ) -> None:
        self.n_components = n_components
        self.shrinkage = shrinkage
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled

    def _read_training(
        self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None
    ) -> TrainingData:
        training = super()._read_training(X, y, sample_weight)
        self._n_directions(training.schema)
        return training

    def _fit_statistics(
        self,
        statistics: ClassStatistics,
        training: TrainingData,
        spec: Specification,
        earlier: FittedModel | None = None,
    ) -> FittedModel:
        self._n_directions(training.schema)
        return super()._fit_statistics(statistics, training, spec)

    def _n_directions(self, schema: Schema) -> int:
        """Return `n_components`, if there are so many discriminant directions."""
        most = min(len(schema.known_classes) - 1, schema.n_features)
        if self.n_components is None:
            return most
        if require_count(self.n_components, "n_components") > most:
            raise DegenerateFitError(  # under partial_fit, more classes may be yet to come
                f"n_components can be at most min(K - 1, d) = {most}; got {self.n_components}."
            )
        return self.n_components

    @property
    def _n_features_out(self) -> int:
        return self._n_directions(self._model.schema)

    def _linear_terms(self) -> tuple[Array, Array]:
        """Return the slopes over all the columns and the intercepts, as scikit-learn has them."""
        model = self.fitted_model()
        slopes, intercepts, origin = model.predictor.with_class_prior(
            model.class_prior
        ).linear_scores()
        if origin is not None:
            intercepts = intercepts - slopes @ origin
        coef = np.zeros((len(slopes), model.schema.n_columns))
        coef[:, model.schema.kept] = slopes
        if len(coef) == 2:
            return read_only(np.diff(coef, axis=0)), read_only(np.diff(intercepts))
        return read_only(coef), read_only(intercepts)

    @property
    def coef_(self) -> Float[Array, "K columns"]:
        """Slopes of `decision_function`, (K, all features); one row for two classes."""
        return self._linear_terms()[0]

    @property
    def intercept_(self) -> Float[Array, " K"]:
        """Intercepts of `decision_function`, (K,), or (1,) for two classes."""
        return self._linear_terms()[1]

    def _fisher(self) -> tuple[Array, Array]:
        directions, shares = fisher_directions(self._model.mixture)
        n = self._n_features_out
        return read_only(directions[:, :n]), read_only(shares[:n])

    @property
    def scalings_(self) -> Float[Array, "d m"]:
        """Fisher's directions over `kept_features_`, (d, n_components)."""
        return self._fisher()[0]

    @property
    def explained_variance_ratio_(self) -> Float[Array, " m"]:
        """Each direction's share of the between-class variance, (n_components,)."""
        return self._fisher()[1]

    def transform(self, X: TableLike) -> Array:
        """Project rows on Fisher's directions, which have unit variance within classes.

        They maximise ``v' B v / v' Sigma v``, with B the covariance of the class means. Missing
        cells take their conditional means.
        """
        model = self._model
        project = partial(_project, model.predictor, model.mixture.mean, self.scalings_)
        return model.schema.apply(project, X)


def _project(predictor: Predictor, centre: Array, directions: Array, X: Array) -> Array:
    X = np.asarray(X, dtype=np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        projected = (X - centre) @ directions
    if (unknown := ~np.isfinite(projected[:, 0])).any():
        predictor.log_density(X[unknown])  # raises if a row is infinite
        projected[unknown] = (predictor.impute(X[unknown]) - centre) @ directions
    return projected
