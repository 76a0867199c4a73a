"""Name the row, often a fill value such as -9999 or 1e20, that stands in the way of a fit."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError, warn
from bayesgda.backend.trees import take
from bayesgda.core.moments import Moments
from bayesgda.data.bulk import WILD, Bulk, WildCells
from bayesgda.data.columns import Span, bulk_of
from bayesgda.data.dataset import Dataset, class_totals
from bayesgda.data.labels import read_weights
from bayesgda.data.tables import TableLike, read_table, row_index
from bayesgda.data.training import TrainingData

_SWAMPING = 1e7  # widths, whose square leaves a sum only two digits of an ordinary cell's
_ISOLATED = 1e3  # widths, from which a row would need a component of its own
_MOST_VALUES = 10  # far cells with more distinct values than this are a cluster or a tail,
_MOST_SHARE = 0.25  # and so are those in more than this share of their class
_N_PROBED = 8  # rows, whose differences are enough to clear a clean table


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


def require_no_swamping(
    training: TrainingData, X: TableLike, moments: Moments | None = None
) -> None:
    """Refuse a few rows so far out that the others vanish from a Gaussian's sums of squares.

    The classes' `moments`, over all columns, clear a clean table without a pass over it.
    """
    rows, n_classes = training.rows, max(len(training.schema.class_names), 1)
    if moments is None or _may_be_swamped(rows, moments.squares.sum(0)[training.schema.kept]):
        totals = class_totals(rows.classes, n_classes, rows.weights)
        _refuse_swamping(training, X, Bulk.of(rows), totals)


def require_no_swamping_batch(
    batch: TrainingData,
    X: TableLike,
    moments: Moments,
    earlier: Span | None,
) -> None:
    """Do the same for more rows, given the moments of all so far and the span of the others."""
    bulk = bulk_of(batch.rows, earlier)
    if _exceeds(moments.squares.sum(0), bulk.widths):
        _refuse_swamping(batch, X, bulk, moments.counts)


def warn_of_isolated_row(training: TrainingData, X: TableLike) -> None:
    """Name a row that may be why a search over mixtures excluded some of its candidates."""
    rows = training.rows
    totals = np.array([rows.total_weight])
    if description := _describe_strays(training, X, Bulk.of(rows), totals, _ISOLATED):
        warn(f"Candidates were excluded, perhaps for a wild row. {description}", UserWarning)


def _may_be_swamped(rows: Dataset, squares: Float[Array, " d"]) -> bool:
    probe = rows.load(slice(None, None, rows.n_rows // _N_PROBED + 1)).X
    gaps = np.abs(probe[1:] - probe[:-1])
    if len(probe) < _N_PROBED // 2:  # as rows of no weight were passed over
        return True
    return _exceeds(squares, gaps.min(0, initial=np.inf, where=gaps > 0))


def _exceeds(squares: Float[Array, " d"], widths: Float[Array, " d"]) -> bool:
    """Leave a factor of ten in hand, as the widths are rough."""
    return bool((np.sqrt(squares) > _SWAMPING / 10 * widths).any())


def _refuse_swamping(
    training: TrainingData, X: TableLike, bulk: Bulk, totals: Float[Array, " classes"]
) -> None:
    if description := _describe_strays(training, X, bulk, totals, _SWAMPING):
        raise WildRowError(
            f"A wild row leaves the others as rounding error in a Gaussian fit. {description}"
        )


def _describe_strays(
    training: TrainingData, X: TableLike, bulk: Bulk, totals: Float[Array, " classes"], reach: float
) -> str | None:
    """Describe the few rows, if any, that lie alone and over `reach` widths out."""
    rows = training.rows
    cells = _beyond_a_gulf(bulk.wild_cells(rows), reach)
    labels, weights = rows.classes[cells.rows], rows.counts[cells.rows]
    far_totals = class_totals(labels, len(totals), weights)
    is_stray = (labels < 0) | (far_totals[labels] <= _MOST_SHARE * totals[labels])
    cells = take(cells, is_stray)
    if not 0 < len(np.unique(cells.values)) <= _MOST_VALUES:
        return None
    return _describe(cells, bulk, X, rows.n_rows, training.schema.identify())


def _beyond_a_gulf(cells: WildCells, reach: float) -> WildCells:
    """Return the cells that are `reach` widths out, with no long tail that leads up to them."""
    ordered = np.sort(np.append(cells.distances, WILD))
    is_gulf = ordered[1:] / (reach / WILD) > ordered[:-1]
    return take(cells, cells.distances >= ordered[1:][is_gulf].min(initial=np.inf))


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
