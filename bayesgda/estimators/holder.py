"""An estimator that holds a `FittedModel`, and shows it as scikit-learn's fitted attributes.

They are read-only properties, so no edit can leave them at odds with the predictions.
"""

from __future__ import annotations

from typing import Self

import jax
import numpy as np
from jaxtyping import Float, Int
from sklearn.exceptions import NotFittedError

from bayesgda.backend.arrays import Array, read_only
from bayesgda.core.mixture import Mixture
from bayesgda.data.schema import Schema
from bayesgda.estimators.base import Estimator
from bayesgda.fitted.model import FittedModel, UnfinishedFit
from bayesgda.report.display import describe
from bayesgda.report.page import Page


class ModelHolder(Estimator):
    """An estimator whose whole fitted state is one object."""

    _fit_: FittedModel | UnfinishedFit

    def hold(self, fit: FittedModel | UnfinishedFit) -> Self:
        """Take on a fit: a new one, a search's winner, or one from a file."""
        self._fit_ = fit
        return self

    def held(self) -> FittedModel | UnfinishedFit | None:
        """Return what `hold` was last given."""
        return vars(self).get("_fit_")

    def fitted_model(self) -> FittedModel:
        """Return the fit under the estimator's present options, as reports take it."""
        return self._model

    @property
    def _model(self) -> FittedModel:
        fit = self.held()
        if isinstance(fit, FittedModel):
            return fit
        reason = "Call fit first." if fit is None else fit.reason
        raise NotFittedError(f"This {type(self).__name__} is not fitted yet. {reason}")

    @property
    def _schema(self) -> Schema:
        """The columns and classes, which even an unfinished fit knows."""
        return (self.held() or self._model).schema

    def __sklearn_is_fitted__(self) -> bool:
        return isinstance(self.held(), FittedModel)

    def _page(self) -> Page | None:
        return describe(self, self._model) if self.__sklearn_is_fitted__() else None

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training data."""
        return self._schema.n_columns

    @property
    def feature_names_in_(self) -> np.ndarray:
        """Their names, if all are text."""
        if not self._schema.has_text_names:
            raise AttributeError("feature_names_in_ exists only if the columns have text names.")
        return np.array(self._schema.names, dtype=object)

    @property
    def kept_features_(self) -> Int[Array, " d"]:
        """The positions of the columns modelled: all but the constant and the redundant."""
        return read_only(self._schema.kept)

    @property
    def mixture_(self) -> Mixture:
        """The fit as a distribution, with every subclass; if Bayesian, the posterior means."""
        return jax.tree.map(read_only, self._model.mixture)

    @property
    def weights_(self) -> Float[Array, " K"]:
        """The share of each class or component, (K,)."""
        return read_only(self._model.group_weights)

    @property
    def means_(self) -> Float[Array, "K d"]:
        """(K, d), over `kept_features_`."""
        return read_only(self._model.group_means)

    @property
    def covariances_(self) -> Float[Array, "K d d"]:
        """(K, d, d), over `kept_features_`; for Student-t components, the scale matrices."""
        return read_only(self._model.group_covariances)

    @property
    def volumes_(self) -> Float[Array, " K"]:
        """``lambda_k = |Sigma_k|^(1/d)`` for each component of `mixture_`, (K,)."""
        return read_only(self._model.mixture.sigma.volumes)

    @property
    def shapes_(self) -> Float[Array, "K d"]:
        """The diagonal of ``A_k``, with product 1, (K, d)."""
        structure, mixture = self._model.spec.structure, self._model.mixture
        return read_only(structure.shapes(mixture.sigma, mixture.weights))

    @property
    def orientations_(self) -> Float[Array, "K d d"]:
        """``D_k``, with the axes as columns, so that ``Sigma_k = lambda_k D_k A_k D_k'``."""
        structure, mixture = self._model.spec.structure, self._model.mixture
        return read_only(structure.orientations(mixture.sigma, mixture.weights))

    @property
    def df_(self) -> float:
        """The degrees of freedom, if `df` is set."""
        df = self._model.mixture.df
        if df is None:
            raise AttributeError("df_ exists only for Student-t components.")
        return float(df[0])
