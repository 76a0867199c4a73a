"""Name the row, often a fill value such as -9999 or 1e20, that stands in the way of a fit."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.trees import take
from bayesgda.core.moments import Moments
from bayesgda.data.bulk import WILD, Bulk, WildCells
from bayesgda.data.columns import Span, bulk_of
from bayesgda.data.dataset import Dataset, class_totals
from bayesgda.data.labels import read_weights
from bayesgda.data.tables import TableLike, read_table, row_index
from bayesgda.data.training import TrainingData

_DOMINANT = 1e3  # widths, at which a row weighs as much in a variance as half a million others
_SWAMPING = 1e7  # widths, whose square leaves a sum only two digits of an ordinary cell's
_ERASING = 1e12  # widths: a mean then moves so far that centring on it loses most digits
_MOST_VALUES = 10  # far cells with more distinct values than this are a cluster or a tail,
_MOST_SHARE = 0.25  # and so are those in more than this share of their class
_N_PROBED = 8  # rows, whose differences are enough to clear a clean table
_INFLATED = 30  # widths, which a standard deviation seldom exceeds unless a few rows set it


class WildRowError(DegenerateFitError):
    """A fit failed, and the message names the row that is probably at fault."""


def blame_wild_row(error: Exception, X: TableLike, sample_weight: ArrayLike | None) -> None:
    """Raise a fit's `error` anew with the name of the wildest row of X, if any row is wild."""
    table = read_table(X)
    n_rows, n_columns = table.values.shape
    rows = Dataset(table.values, weights=read_weights(sample_weight, n_rows))
    bulk = Bulk.of(rows)
    cells = bulk.wild_cells(rows)
    if 0 < len(cells.rows) <= _MOST_SHARE * n_rows:
        description = _describe(cells, bulk, X, n_rows, table.names or list(range(n_columns)))
        raise WildRowError(
            f"{str(error).rstrip('.')}. The cause may be a wild row. {description}"
        ) from error


def checked_for_gaussians(
    training: TrainingData, X: TableLike, moments: Moments | None = None
) -> TrainingData:
    """Refuse a few rows that would swamp a Gaussian fit, and note any that would dominate it.

    The classes' `moments`, over all columns, clear a clean table without a pass over it.
    """
    rows, n_classes = training.rows, max(len(training.schema.class_names), 1)
    if moments is not None:
        variances = moments.within()[training.schema.kept]
        if not _is_inflated(variances, _rough_widths(rows)):
            return training
    totals = class_totals(rows.classes, n_classes, rows.counts)
    return _checked(training, X, Bulk.of(rows), totals)


def checked_batch(
    batch: TrainingData, X: TableLike, moments: Moments, earlier: Span | None
) -> TrainingData:
    """Do the same for more rows, given the moments of all so far and the span of the others."""
    bulk = bulk_of(batch.rows, earlier)
    if not _is_inflated(moments.within(), bulk.widths):
        return batch
    return _checked(batch, X, bulk, moments.counts)


def earlier_wild_row(batch: TrainingData, moments: Moments) -> str | None:
    """Say so if a batch is rounding error beside a wild row that came too early to be known.

    The `moments` are of all rows so far.
    """
    (low,), (high,) = replace(batch.rows, labels=None).extremes(1)
    sizes, spreads = np.maximum(-low, high), np.sqrt(moments.overall()[1])
    columns = np.flatnonzero((sizes > 0) & (spreads > 0))
    if len(columns) < 2 or (spreads[columns] < _SWAMPING * sizes[columns]).any():
        return None
    name = batch.schema.identify(columns[:1])[0]
    return (
        "One of the first rows given to partial_fit was wild, and leaves the others as rounding"
        f" error: column {name!r} has a standard deviation of {spreads[columns[0]]:.3g}. Start"
        " again without it."
    )


def _rough_widths(rows: Dataset) -> Float[Array, " d"]:
    """Return a low difference between a few rows, which costs far less than a `Bulk`."""
    probe = rows.load(slice(None, None, rows.n_rows // _N_PROBED + 1)).X
    if len(probe) < _N_PROBED // 2:  # as rows of no weight were passed over
        return np.zeros(rows.n_features)
    gaps = np.abs(probe[1:] - probe[:-1])
    gaps[gaps == 0] = np.inf
    gaps.sort(axis=0)
    least, third = gaps[0], gaps[2]  # the least is often small by chance, but ties leave no third
    return np.where(third < np.inf, third, least)


def _is_inflated(variances: Float[Array, " d"], widths: Float[Array, " d"]) -> bool:
    return bool((variances > (_INFLATED * widths) ** 2).any())


def _checked(
    training: TrainingData, X: TableLike, bulk: Bulk, totals: Float[Array, " classes"]
) -> TrainingData:
    rows, names = training.rows, training.schema.identify()
    cells = bulk.wild_cells(rows)
    swamping = _strays(cells, _SWAMPING, rows, totals)
    if swamping and _loses_digits(swamping):
        raise WildRowError(
            "A wild row leaves the others as rounding error in a Gaussian fit."
            f" {_describe(swamping, bulk, X, rows.n_rows, names)}"
        )
    if dominant := _strays(cells, _DOMINANT, rows, totals):
        return replace(training, wild_row=_describe(dominant, bulk, X, rows.n_rows, names))
    return training


def _loses_digits(cells: WildCells) -> bool:
    """Two swamping cells lose their columns' correlation. One alone must be much further out."""
    return bool(cells.runners_up.max() > _SWAMPING or cells.distances.max() > _ERASING)


def _strays(
    cells: WildCells, reach: float, rows: Dataset, totals: Float[Array, " classes"]
) -> WildCells | None:
    """Return the cells over `reach` widths out, if they are few and no long tail leads to them."""
    ordered = np.sort(np.append(cells.distances, WILD))
    is_past_a_gulf = ordered[1:] / (reach / WILD) > ordered[:-1]
    cells = take(cells, cells.distances >= ordered[1:][is_past_a_gulf].min(initial=np.inf))
    if not len(cells.rows):
        return None
    labels = rows.classes[cells.rows]
    far_totals = class_totals(labels, len(totals), rows.counts[cells.rows])
    cells = take(cells, (labels < 0) | (far_totals[labels] <= _MOST_SHARE * totals[labels]))
    return cells if 0 < len(np.unique(cells.values)) <= _MOST_VALUES else None


def _describe(
    cells: WildCells, bulk: Bulk, X: TableLike, n_rows: int, names: list[Hashable]
) -> str:
    worst = cells.distances.argmax()
    (label,), column = row_index(X, n_rows)[[cells.rows[worst]]].tolist(), cells.columns[worst]
    others = f", and is the furthest of {len(cells.rows)} such rows" if len(cells.rows) > 1 else ""
    return (
        f"Row {label!r} has {cells.values[worst]:g} in column {names[column]!r}, where most cells"
        f" are near {bulk.centres[column]:.3g}{others}. If it stands for a missing value, make it"
        " NaN; otherwise drop the row, or use Student-t components (df=4)."
    )
