"""Read the fits that a report is given, and line up a point estimate with a posterior."""

from typing import Any

import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.mixture import Mixture
from bayesgda.estimators.base import MixtureEstimator
from bayesgda.estimators.search import ModelSearch
from bayesgda.inference.relabel import match


def read_fit(model: Any, name: str = "model") -> Any:
    """Return a fitted estimator of this package; a search stands for its winner."""
    model = model._best if isinstance(model, ModelSearch) else model
    if not isinstance(model, MixtureEstimator):
        hint = " Pass its last step, with X transformed." if hasattr(model, "steps") else ""
        raise TypeError(f"{name} must be a bayesgda estimator; got {type(model).__name__}.{hint}")
    model._require_fitted()
    return model


def align(model: Any, reference: Any) -> tuple[Mixture, Array]:
    """Return the estimate of `model` in the column and component order of `reference`.

    Also return, (K,), the component of `model` that plays each of the reference's.
    """
    columns = _match_columns(model, reference)
    if hasattr(model, "classes_") != hasattr(reference, "classes_"):
        raise ValueError(
            f"Cannot set a classifier against a mixture: {type(model).__name__} and"
            f" {type(reference).__name__}."
        )
    both = model, reference
    if hasattr(model, "classes_"):
        _require_equal("classes", *(fit.classes_.tolist() for fit in both))
        _require_equal("subclasses", *(np.bincount(fit._owners).tolist() for fit in both))
        owners = reference._owners
    else:
        _require_equal("numbers of components", *(fit.mixture_.n_components for fit in both))
        owners = np.zeros_like(reference._owners)
    mixture = model.mixture_
    if (np.diff(columns) < 0).any():
        mixture = mixture.marginal(columns)
    order = match(take(mixture, None), reference.mixture_, owners)[0]
    return take(mixture, order), order


def _match_columns(model: Any, reference: Any) -> Array:
    """Match by name where both fits have names, and otherwise by position."""
    both = model, reference
    if all(hasattr(fit, "feature_names_in_") for fit in both):
        own, wanted = (fit._feature_names for fit in both)
    else:
        _require_equal("numbers of features", *(fit.n_features_in_ for fit in both))
        own, wanted = (fit.kept_features_.tolist() for fit in both)
    if unshared := sorted(set(own) ^ set(wanted)):
        raise ValueError(f"The fits cover different features: only one of them has {unshared}.")
    return np.array([own.index(name) for name in wanted])


def _require_equal(what: str, first: Any, second: Any) -> None:
    if first != second:
        raise ValueError(f"The fits have different {what}: {first} and {second}.")
