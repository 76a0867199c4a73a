"""How components belong to classes: what a label rules out, and what a class prior changes.

``component_class`` gives each component's class, in rising order. A label of -1 is unknown.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array, namespace, safe_divide


def allowed_components(
    labels: Int[Array, " n"], component_class: Int[Array, " K"]
) -> Bool[Array, "K n"]:
    """Mark the components that each row may belong to: its class's, or any if it has no label."""
    return (labels < 0) | (labels == component_class[:, None])


def restrict(
    log_joint: Float[Array, "*batch K n"],
    labels: Int[Array, " n"] | None,
    component_class: Int[Array, " K"],
) -> Float[Array, "*batch K n"]:
    """Give probability zero to the components that a row's label rules out."""
    if labels is None:
        return log_joint
    xp = namespace(log_joint, labels)
    return xp.where(allowed_components(labels, component_class), log_joint, -np.inf)


def sum_by_class(
    values: Array, component_class: Int[Array, " K"], axis: int = 0, add: np.ufunc = np.add
) -> Array:
    """Add up each class's components along an axis; for logs, `add` is ``np.logaddexp``."""
    if component_class[-1] + 1 == len(component_class):
        return values
    firsts = np.flatnonzero(np.diff(component_class, prepend=-1))
    return add.reduceat(values, firsts, axis=axis)


def class_prior_ratios(
    weights: Float[Array, "*batch K"],
    component_class: Int[Array, " K"],
    class_prior: Float[Array, " classes"] | None,
) -> Float[Array, "*batch K"]:
    """Return what to multiply the weights by, for the classes to have the shares `class_prior`.

    A class of no weight has no estimate, and so stays impossible.
    """
    if class_prior is None:
        return np.ones_like(weights)
    ratios = safe_divide(class_prior, sum_by_class(weights, component_class, axis=-1))
    return ratios[..., component_class]
