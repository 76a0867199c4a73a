"""Read labels, row weights, and values given for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from bayesgda.core.arrays import Array


def read_weights(sample_weight: Any, n_rows: int) -> Array:
    """Return float64 weights (n,), or None if none were given."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, dtype=np.float64)
    weights = np.full(n_rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; X has {n_rows} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero.")
    return weights


def read_labels(
    y: Any, n_rows: int, unlabeled: Any = None, weights: Array = None
) -> tuple[Array, Array]:
    """Return the sorted classes, and each row's position among them or -1 if it is unlabelled.

    A class whose rows all have weight zero is left out.
    """
    import pandas as pd

    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    if type(y) is not np.ndarray or y.ndim != 1:
        if isinstance(y, pd.Series | pd.Index):
            y = y.array
        elif isinstance(y, list | tuple) and len(set(map(type, y))) > 1:
            y = np.array(y, dtype=object)  # or NumPy would turn numbers and None into text
        elif not isinstance(y, pd.api.extensions.ExtensionArray):
            y = np.asarray(y)
            y = y if y.ndim == 1 else column_or_1d(y, warn=True)
    if len(y) != n_rows:
        raise ValueError(f"X has {n_rows} rows but y has {len(y)} labels.")
    codes, values = pd.factorize(y)
    values = np.asarray(values)
    if codes.min() < 0 and not (unlabeled is not None and pd.isna(unlabeled)):
        raise ValueError(
            f"y contains NaN or a missing label, first in row {codes.argmin()}. To fit such rows as"
            " unlabelled, pass unlabeled=np.nan."
        )
    if values.dtype.kind == "f":
        if np.isinf(values).any():
            raise ValueError("y contains infinity.")
        if len(values) > max(2, n_rows / 2) and (values != values.round()).any():
            raise ValueError("Unknown label type: y looks continuous, not like classes.")
    used = np.ones(len(values), bool)
    if unlabeled is not None and not pd.isna(unlabeled):
        used = np.array([value != unlabeled for value in values.tolist()], dtype=bool)
    if weights is not None:
        used &= np.bincount(codes + 1, weights, len(values) + 1)[1:] > 0
    classes = sort_labels(values[used])
    return classes, np.append(positions(values, classes), -1)[codes]


def sort_labels(values: Array) -> Array:
    """Sort distinct labels, as numbers where they all are, and as text if types are mixed."""
    if values.dtype == object and all(isinstance(v, int | float | np.number) for v in values):
        values = np.array(values.tolist())
    try:
        return np.sort(values)
    except TypeError:
        return values[np.argsort([repr(value) for value in values])]


def positions(values: Array, classes: Array) -> Array:
    """Return where each value stands in `classes`, or -1."""
    index = {label: position for position, label in enumerate(classes.tolist())}
    return np.array([index.get(value, -1) for value in values.tolist()], dtype=np.intp)


def by_class(value: Any, classes: Array, name: str) -> Array:
    """Read one number per class: in the order of `classes`, or keyed by label."""
    if isinstance(value, Mapping) or hasattr(value, "reindex"):
        value = dict(value)
        if absent := [label for label in classes.tolist() if label not in value]:
            raise ValueError(f"{name} has no entry for the classes {absent}.")
        value = [value[label] for label in classes.tolist()]
    value = np.asarray(value, dtype=np.float64)
    if value.shape != classes.shape or not np.isfinite(value).all():
        raise ValueError(f"{name} needs one finite number for each of {classes.tolist()}.")
    return value
