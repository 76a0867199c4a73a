"""Check options, with errors that name them."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

_DF_LIMITS = 0.1, 1e6  # beyond these a Student-t is all tail, or a Gaussian to working precision


def require_count(value: object, name: str, least: int = 1) -> int:
    """Return an option that must be a whole number."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, at least {least}; got {value!r}.")
    return int(value)


def require_choice(value: object, name: str, choices: tuple[str, ...]) -> str:
    """Return an option that must be one of some words."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def require_between(value: Any, name: str, low: float, high: float = np.inf) -> float:
    """Return an option that must be a finite number in ``[low, high]``."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and low <= value <= high):
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}; got {value!r}.")
    return float(value)


def require_df(value: object) -> float | str | None:
    """Return the ``df`` option: None for Gaussian components, a number, or "auto"."""
    if value is None:
        return None
    if isinstance(value, str):
        return require_choice(value, "df", ("auto",))
    return require_between(value, "df", *_DF_LIMITS)


def require_shrinkage(value: object) -> float | str | None:
    """Return the ``shrinkage`` option: None, a fraction, or "auto"."""
    if value is None:
        return None
    if isinstance(value, str):
        return require_choice(value, "shrinkage", ("auto",))
    return require_between(value, "shrinkage", 0, 1)


def require_counts(value: Any, name: str) -> list[int]:
    """Return the distinct counts in a number or an iterable of them, in rising order."""
    listed = value if np.iterable(value) else [value]
    counts = sorted({require_count(n, name) for n in listed})
    if not counts:
        raise ValueError(f"{name} is empty.")
    return counts


def require_seed(value: Any) -> None:
    """Check a ``random_state``, without drawing from it."""
    try:
        if value is not None and not (type(value) is int and value >= 0):
            np.random.default_rng(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"random_state must be None, a whole number from 0, or a Generator; got {value!r}."
        ) from None
