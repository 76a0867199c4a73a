"""Read labels, row weights, and values given for each class."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from sklearn.utils import column_or_1d

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.options import require_count
from bayesgda.core.mixture import require_shares
from bayesgda.data.dataset import class_totals
from bayesgda.data.weights import WeightTotals

LabelsLike: TypeAlias = Any  # a list, an array or a column of labels of any type
# One number, one for each class in order, or a mapping or pandas Series keyed by class.
ByClass: TypeAlias = ArrayLike | Mapping[Any, float]

_HEAVIEST = 1e20  # leaves room to multiply the squares of the largest values allowed in X


def read_numbers(value: ArrayLike, name: str) -> Float[Array, " *shape"]:
    """Convert an argument to float64, with NaN where it is masked."""
    try:
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.filled(value.astype(np.float64), np.nan)
        return np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}.") from None


def read_weights(sample_weight: ArrayLike | None, n_rows: int) -> Float[Array, " n"] | None:
    """Return the result of `read_counts`, or None if no weights were given."""
    return None if sample_weight is None else read_counts(sample_weight, n_rows)


def read_counts(sample_weight: ArrayLike | None, n_rows: int) -> Float[Array, " n"]:
    """Return how many rows each row stands for, whether the weights are counts or relative."""
    weights = read_raw_weights(sample_weight, n_rows)
    return WeightTotals.of(weights).as_counts(weights)


def read_raw_weights(sample_weight: ArrayLike | None, n_rows: int) -> Float[Array, " n"]:
    """Return the rows' weights as they were given, or ones."""
    weights = read_numbers(1.0 if sample_weight is None else sample_weight, "sample_weight")
    weights = np.full(n_rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}; X has {n_rows} rows.")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero.")
    if weights.max() >= _HEAVIEST:
        raise ValueError(f"sample_weight counts rows, and its largest is {weights.max():g}.")
    return weights


def as_labels(y: LabelsLike) -> LabelsLike:
    """Return a one-dimensional array, of NumPy's or of pandas', in which no label changed type."""
    if type(y) is np.ndarray and y.ndim == 1 and y.dtype.isnative:
        return y
    if isinstance(y, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        y = y.to_numpy() if isinstance(y, pd.MultiIndex) else getattr(y, "array", y)
        # pandas 2 warns at factorising its own wrapper of a NumPy array.
        return y.to_numpy() if type(y) is pd.arrays.NumpyExtensionArray else y
    if isinstance(y, np.ma.MaskedArray):
        y = y.tolist()
    if isinstance(y, list | tuple):
        # Left to itself, NumPy would turn numbers and None into text, and tuples into rows.
        kinds = set(map(type, y))
        if len(kinds) > 1 or any(issubclass(kind, tuple | Enum) for kind in kinds):
            return np.fromiter(y, object, len(y))
    y = np.asarray(y)
    y = y.astype(y.dtype.newbyteorder("="), copy=False)
    return y if y.ndim == 1 else column_or_1d(y, warn=True)


def read_labels(
    y: LabelsLike, n_rows: int, unlabeled: object = None, weights: Float[Array, " n"] | None = None
) -> tuple[np.ndarray, Int[Array, " n"]]:
    """Return the sorted classes, and each row's position among them or -1 if it is unlabelled.

    A class whose rows all have weight zero is left out.
    """
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    y = as_labels(y)
    if len(y) != n_rows:
        raise ValueError(f"X has {n_rows} rows but y has {len(y)} labels.")
    try:
        codes, values = pd.factorize(y)
    except TypeError as error:
        raise ValueError(f"y must hold one label a row: {error}.") from None
    values = _as_numeric(np.asarray(values))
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
        used &= class_totals(codes, len(values), weights) > 0
    classes = sort_labels(values[used])
    return classes, np.append(positions(values, classes), -1)[codes]


def encode_labels(
    y: LabelsLike, n_rows: int, classes: np.ndarray, unlabeled: object
) -> Int[Array, " n"]:
    """Return each row's position among a fit's `classes`, or -1 if it is unlabelled."""
    present, codes = read_labels(y, n_rows, unlabeled)
    known = positions(present, classes)
    if (known < 0).any():
        raise ValueError(f"y has labels that the fit never saw: {present[known < 0].tolist()}.")
    return np.append(known, -1)[codes]


def read_classes(classes: LabelsLike, unlabeled: object) -> np.ndarray:
    """Return a list of classes sorted, without repeats or the marker of unlabelled rows."""
    values = np.asarray(pd.factorize(as_labels(classes))[1])
    if unlabeled is not None and not pd.isna(unlabeled):
        values = values[np.array([value != unlabeled for value in values.tolist()], dtype=bool)]
    return sort_labels(values)


def require_same_kind(present: np.ndarray, classes: np.ndarray) -> None:
    """Refuse labels that cannot be among `classes`, as only one of the two sets is text."""
    if not _kinds(present) & _kinds(classes):
        raise ValueError(
            f"y has labels such as {present.tolist()[0]!r}, but the fit's are of another type,"
            f" such as {classes.tolist()[0]!r}."
        )


def _kinds(labels: np.ndarray) -> set[tuple[bool, bool]]:
    return {(isinstance(label, str), isinstance(label, bytes)) for label in labels.tolist()}


def _as_numeric(values: np.ndarray) -> np.ndarray:
    is_boxed = values.dtype == object and all(
        type(v) in (bool, int, float) or isinstance(v, np.number | np.bool_) for v in values
    )
    return np.array(values.tolist()) if is_boxed else values


def join_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the sorted union of two sets of labels."""
    new = second[positions(second, first) < 0]
    if not len(new):
        return first
    is_alike = first.dtype.kind == new.dtype.kind
    return sort_labels(np.concatenate([first, new], dtype=None if is_alike else object))


def sort_labels(values: np.ndarray) -> np.ndarray:
    """Sort distinct labels, as numbers where they all are, and as text if types are mixed."""
    values = _as_numeric(values)
    try:
        return np.sort(values)
    except TypeError:
        return values[np.argsort([repr(value) for value in values])]


def positions(values: np.ndarray, classes: np.ndarray) -> Int[Array, " m"]:
    """Return where each value stands in `classes`, or -1."""
    if values.dtype.kind == classes.dtype.kind and values.dtype.kind in "mM":
        common = np.result_type(values, classes)  # or equal times in other units would differ
        values, classes = values.astype(common), classes.astype(common)
    index = {label: position for position, label in enumerate(classes.tolist())}
    return np.array([index.get(value, -1) for value in values.tolist()], dtype=np.intp)


def by_class(value: Any, classes: np.ndarray, name: str) -> Float[Array, " classes"]:
    """Read one number per class: in the order of `classes`, or keyed by label."""
    if isinstance(value, Mapping) or hasattr(value, "reindex"):
        value = dict(value)
        if absent := [label for label in classes.tolist() if label not in value]:
            raise ValueError(f"{name} has no entry for the classes {absent}.")
        value = [value[label] for label in classes.tolist()]
    value = read_numbers(value, name)
    if value.shape != classes.shape or not np.isfinite(value).all():
        raise ValueError(f"{name} needs one finite number for each of {classes.tolist()}.")
    return value


def read_class_prior(value: Any, classes: np.ndarray) -> Float[Array, " classes"] | None:
    """Return the ``class_prior`` option as a share for each class, or None."""
    if value is None:
        return None
    if isinstance(value, str):
        if value != "uniform":
            raise ValueError(f"class_prior must be 'uniform' or shares; got {value!r}.")
        return np.full(len(classes), 1 / len(classes))
    if isinstance(value, Sized) and len(value) > len(classes):
        raise DegenerateFitError(  # under partial_fit, the others may be yet to come
            f"class_prior has {len(value)} shares, but the classes are only {classes.tolist()}."
        )
    shares = by_class(value, classes, "class_prior")
    require_shares(shares, "class_prior")
    return shares


def read_subclasses(value: Any, classes: np.ndarray) -> tuple[int, ...]:
    """Return the ``n_subclasses`` option as a count for each class."""
    if np.isscalar(value):
        return (require_count(value, "n_subclasses"),) * len(classes)
    counts = by_class(value, classes, "n_subclasses").tolist()
    return tuple(require_count(int(n) if n.is_integer() else n, "n_subclasses") for n in counts)
