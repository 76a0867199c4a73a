"""Take the `FittedModel` out of an estimator, and line up a point estimate with a posterior."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import take
from bayesgda.core.mixture import Mixture
from bayesgda.data.schema import Schema
from bayesgda.fitted.model import FittedModel
from bayesgda.posterior.relabel import match


@runtime_checkable
class HoldsModel(Protocol):
    """A classifier, mixture or search of this package: all that reports know of estimators."""

    def fitted_model(self) -> FittedModel:
        """Return the fit, or raise scikit-learn's ``NotFittedError``."""


def read_fit(estimator: object, name: str = "model") -> FittedModel:
    """Return the fit of an estimator of this package; a search stands for its winner."""
    if not isinstance(estimator, HoldsModel):
        hint = " Pass its last step, with X transformed." if hasattr(estimator, "steps") else ""
        raise TypeError(
            f"{name} must be a bayesgda estimator; got {type(estimator).__name__}.{hint}"
        )
    return estimator.fitted_model()


def winner(estimator: object) -> object:
    """Return a fitted search's best estimator, and any other estimator as it is."""
    return getattr(estimator, "best_estimator_", estimator)


def align(model: FittedModel, reference: FittedModel) -> tuple[Mixture, Int[Array, " K"]]:
    """Return the estimate of `model` in the column and component order of `reference`.

    Also return the component of `model` that plays each of the reference's.
    """
    columns = _match_columns(model.schema, reference.schema)
    if model.spec.is_classifier != reference.spec.is_classifier:
        raise ValueError(
            f"Cannot set a classifier against a mixture: {model.schema.estimator} and"
            f" {reference.schema.estimator}."
        )
    if model.spec.is_classifier:
        _require_equal("classes", model.schema.class_names, reference.schema.class_names)
        _require_equal(
            "subclasses", list(model.spec.n_subclasses), list(reference.spec.n_subclasses)
        )
    _require_equal("numbers of components", model.spec.n_components, reference.spec.n_components)
    mixture = model.mixture
    if (np.diff(columns) < 0).any():
        mixture = mixture.marginal(columns)
    order = match(take(mixture, None), reference.mixture, reference.spec.component_class)[0]
    return mixture.select(order), order


def _match_columns(schema: Schema, reference: Schema) -> Int[Array, " d"]:
    """Match by name where both fits have names, and otherwise by position."""
    if schema.has_text_names and reference.has_text_names:
        own, wanted = schema.feature_names, reference.feature_names
    else:
        _require_equal("numbers of features", schema.n_columns, reference.n_columns)
        own, wanted = schema.kept.tolist(), reference.kept.tolist()
    if unshared := sorted(set(own) ^ set(wanted), key=str):
        raise ValueError(f"The fits cover different features: only one of them has {unshared}.")
    return np.array([own.index(name) for name in wanted])


def _require_equal(what: str, first: object, second: object) -> None:
    if first != second:
        raise ValueError(f"The fits have different {what}: {first} and {second}.")
