"""Work out which constant, copy or sum each column set aside is."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import solve_triangular

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.data.columns import ROUNDING, Span, originals
from bayesgda.data.relations import Relations

_SIX_DIGITS = 1e-5  # of a cell: the error of a trip through single precision or "%g"
_STORAGE_STEPS = 10  # rounding errors, of numbers that were stored more coarsely still
_SPREAD_SHARE = 1e-3  # of a column's sd: the error of a text file with a few fixed decimals
_PRECISE = 30  # times the rounding of its sum, a term gives its own cell to a few percent of an sd
_ROUND_DIGITS = 9  # enough for any conversion factor, and few enough not to be met by chance
_FITTING_ERROR = 1e-13  # relative, in a slope that is found from exact cells


class Combination(NamedTuple):
    """One column as ``intercept + slopes @ x[sources]``, and its standard deviation."""

    column: int
    intercept: float
    spread: float = 0.0
    sources: Int[Array, " terms"] = np.zeros(0, int)
    slopes: Float[Array, " terms"] = np.zeros(0)
    is_precise: Bool[Array, " terms"] = np.zeros(0, bool)  # as in `Relations`

    def among(self, columns: Int[Array, " d"]) -> Combination:
        """Renumber it, given the positions in the table of the columns that it was found among."""
        return self._replace(column=int(columns[self.column]), sources=columns[self.sources])


def as_relations(found: list[Combination], n_columns: int, precision: Scalar) -> Relations:
    """Gather combinations, with tolerances that a change of storage will not exceed."""
    # Of several that fill a cell the last wins, and the shortest has the least rounding.
    found = sorted(found, key=lambda combination: -len(combination.sources))
    columns, intercepts, spreads, sources, slopes, is_precise = zip(*found, strict=True)
    relative = max(_SIX_DIGITS, _STORAGE_STEPS * float(np.max(precision)))
    return Relations(
        n_columns,
        np.array(columns),
        np.array(intercepts),
        tolerances=_SPREAD_SHARE * np.array(spreads),
        relative_tolerance=relative,
        term_relations=np.arange(len(found)).repeat(list(map(len, sources))),
        term_sources=np.concatenate(sources),
        term_slopes=np.concatenate(slopes),
        term_is_precise=np.concatenate(is_precise),
    )


def constants(values: Float[Array, " d"], is_constant: Bool[Array, " d"]) -> list[Combination]:
    """Return the marked columns as constants of these values."""
    return [Combination(j, float(values[j])) for j in np.flatnonzero(is_constant).tolist()]


def combinations(span: Span, kept: Int[Array, " kept"]) -> list[Combination]:
    """Express every other column of complete rows in the `kept` ones."""
    spreads, is_kept = span.spreads(), np.zeros(len(span.mean), bool)
    is_kept[kept] = True
    found = constants(span.mean, ~is_kept & (spreads == 0))
    aside = np.flatnonzero(~is_kept & (spreads > 0))
    if not len(aside):
        return found
    (units, noise), varying = span.units(), np.flatnonzero(spreads)
    sources = np.arange(len(spreads))
    sources[varying] = varying[originals(units[:, varying], noise[varying])]
    is_copy = is_kept[sources[aside]]
    for column in aside[is_copy].tolist():
        source = sources[[column]]
        found.append(
            _combination(span, spreads, column, source, units[:, column] @ units[:, source])
        )
    if is_copy.all():
        return found
    return found + _sums(span, kept, aside[~is_copy])


def _sums(span: Span, kept: Int[Array, " kept"], aside: Int[Array, " m"]) -> list[Combination]:
    """Regress columns on independent ones, leaving out each term that is only noise."""
    (units, noise), spreads = span.units(), span.spreads()
    basis, triangle = np.linalg.qr(units[:, kept])
    inverse = solve_triangular(triangle, np.eye(len(kept)))
    own_parts = 1 / np.linalg.norm(inverse, axis=1)  # of each column, which no other could supply
    found = []
    for column, slopes in zip(aside.tolist(), (inverse @ basis.T @ units[:, aside]).T, strict=True):
        signals = np.abs(slopes) * own_parts / (noise[column] + noise[kept] @ np.abs(slopes))
        is_term, terms = signals > 1, np.ones(len(kept), bool)
        if is_term.any() and not is_term.all():
            fewer = np.linalg.lstsq(units[:, kept[is_term]], units[:, column])[0]
            miss = np.linalg.norm(units[:, kept[is_term]] @ fewer - units[:, column])
            if miss < _SPREAD_SHARE / np.sqrt(span.n_rows):  # so no one row misses by that share
                terms, slopes = is_term, fewer
        combination = _combination(span, spreads, column, kept[terms], slopes)
        found.append(combination._replace(is_precise=signals[terms] > _PRECISE))
    return found


def _combination(
    span: Span, spreads: Array, column: int, sources: Array, unit_slopes: Array
) -> Combination:
    """Restore the units. Round numbers are made exact, so that filled cells tie with seen ones."""
    slopes = unit_slopes * spreads[column] / spreads[sources]
    slopes = np.array([_rounded(slope, _FITTING_ERROR * abs(slope)) for slope in slopes.tolist()])
    size = np.abs(slopes) @ (np.abs(span.mean[sources]) + spreads[sources]) + abs(span.mean[column])
    intercept = _rounded(span.mean[column] - slopes @ span.mean[sources], ROUNDING * size)
    return Combination(column, intercept, float(spreads[column]), sources, slopes, slopes != 0)


def _rounded(value: float, error: float) -> float:
    """Return zero or a short decimal if one is within `error` of the value, and else the value."""
    if abs(value) <= error:
        return 0.0
    short = float(f"{value:.{_ROUND_DIGITS}g}")
    return short if abs(short - value) <= error else value
