"""Read feature tables as users hold them."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from bayesgda.core.arrays import Array
from bayesgda.inference.dataset import is_lazy

LARGEST = 1e140  # beyond this, sums of squares overflow


class Table(NamedTuple):
    """A numeric matrix, not copied if it was one already, with NaN in missing cells."""

    values: Array
    names: list[Any] | None
    epsilon: float  # the relative precision of the least precise column


def read_table(X: Any, names: list[Any] | None = None) -> Table:
    """Read an array, a list of rows or a data frame, from which `names` picks columns if given."""
    if isinstance(X, np.ma.MaskedArray):
        X = X.astype(np.result_type(X.dtype, np.float32)).filled(np.nan)
    if type(X) in (np.ndarray, np.memmap) or is_lazy(X):
        if X.ndim == 2 and X.size > 0 and hasattr(X, "dtype") and X.dtype.kind in "fiub":
            return Table(X, None, _epsilon(X.dtype))
        if is_lazy(X):
            raise ValueError("A Dask X must be a numeric, two-dimensional array with known chunks.")
    if nw.dependencies.is_into_dataframe(X):
        return _read_frame(nw.from_native(X, eager_only=True), names)
    cells = check_array(
        X if hasattr(X, "shape") else np.array(X, dtype=object), dtype=None, ensure_all_finite=False
    )
    if cells.dtype.kind in "fiub":
        return Table(np.asarray(cells), None, _epsilon(cells.dtype))
    columns = [_as_numbers(column, index) for index, column in enumerate(cells.T)]
    return Table(np.column_stack(columns), None, _epsilon(np.dtype(float)))


def _read_frame(frame: Any, names: list[Any] | None) -> Table:
    # Columns that are only numbered are matched by number if they can be, and else by position.
    if names is not None and names != frame.columns:
        absent = [name for name in names if name not in frame.columns]
        if not absent:
            frame = frame[:, [frame.columns.index(name) for name in names]]
        elif all(isinstance(name, str) for name in (names[0], *frame.columns[:1])):
            raise ValueError(f"X lacks the columns {absent}, which the model was fitted with.")
    if 0 in frame.shape:
        raise ValueError(f"X has {frame.shape[0]} rows and {frame.shape[1]} columns.")
    kinds = set(frame.schema.values())
    is_numeric = all(kind.is_float() or kind.is_integer() for kind in kinds)
    values = frame.to_numpy() if is_numeric else None
    if values is None or values.dtype.kind not in "fiu":
        values = np.column_stack([_as_numbers(c.to_numpy(), c.name) for c in frame.iter_columns()])
    return Table(values, frame.columns, _epsilon(np.dtype("f4" if nw.Float32 in kinds else "f8")))


def _as_numbers(column: Array, name: Any) -> Array:
    import pandas as pd

    try:
        if column.dtype.kind in "mMc":
            raise ValueError(f"it holds {column.dtype}")
        return np.where(pd.isna(column), np.nan, column.astype(object)).astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Column {name!r} is not numeric: {error}.") from None


def _epsilon(dtype: np.dtype) -> float:
    return float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)


def require_finite(values: Array, names: list[Any]) -> None:
    """Name the first column of `values` that holds infinity, or numbers too large to square."""
    for bad, what in (np.isinf, "infinity"), (lambda v: np.abs(v) > LARGEST, "values too large"):
        if (columns := bad(np.asarray(values, dtype=float)).any(0)).any():
            raise ValueError(f"Column {names[columns.argmax()]!r} contains {what}.")


def row_index(X: Any, n_rows: int) -> Any:
    """Return the index of a pandas X, and otherwise row numbers."""
    import pandas as pd

    return X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(n_rows)
