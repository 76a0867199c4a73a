"""Read feature tables as users hold them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd  # at once: Narwhals and scikit-learn would find it half imported by a thread
from jaxtyping import Float
from sklearn.utils import check_array

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.data.dataset import Matrix, is_lazy

TableLike: TypeAlias = Any  # an array of any library, a list of rows, or a data frame

LARGEST = 1e140  # beyond this, sums of squares overflow


class Table(NamedTuple):
    """A numeric matrix, not copied if it was one already, with NaN in missing cells."""

    values: Matrix
    names: list[Hashable] | None
    precision: Scalar  # relative, of all the numbers or of each column's


def read_table(X: TableLike, names: list[Hashable] | None = None) -> Table:
    """Read an array, a list of rows or a data frame, from which `names` picks columns if given."""
    if type(X).__module__.startswith("xarray."):  # whose objects all pass for Dask's
        if not hasattr(type(X), "data"):
            raise ValueError(
                f"X is an xarray {type(X).__name__}; pass a two-dimensional DataArray."
            )
        X = X.data
    if isinstance(X, np.ma.MaskedArray):
        X = _unmasked(X) if X.dtype.kind in "fiub" else np.array(X.tolist())
    X = np.asarray(X) if isinstance(X, np.matrix) else X
    if type(X) in (np.ndarray, np.memmap) or is_lazy(X):
        if hasattr(X, "dtype") and X.ndim == 2 and X.size > 0 and X.dtype.kind in "fiub":
            return Table(_plain_chunks(X) if is_lazy(X) else X, None, _precision(X.dtype))
        if is_lazy(X):
            raise ValueError("A Dask X must be a numeric, two-dimensional array with known chunks.")
    if nw.dependencies.is_polars_lazyframe(X):
        raise ValueError("X is a LazyFrame; collect() it first.")
    if nw.dependencies.is_into_dataframe(X):
        return _read_frame(nw.from_native(X, eager_only=True), names)
    if not hasattr(X, "shape"):
        X = np.array(X, dtype=object)
        if X.ndim == 1 and any(np.ndim(row) for row in X):
            raise ValueError("The rows of X differ in length.")
    cells = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    if cells.dtype.kind in "fiub":
        return Table(np.asarray(cells), None, _precision(cells.dtype))
    columns = [_as_numbers(column, index) for index, column in enumerate(cells.T)]
    return Table(np.column_stack(columns), None, _precision(np.dtype(float)))


def _unmasked(values: np.ndarray) -> np.ndarray:
    return np.where(np.ma.getmask(values), np.nan, np.ma.getdata(values))


def _plain_chunks(X: Matrix) -> Matrix:
    """Return a Dask array with no empty chunks, which filtering leaves, and with NaN for a mask."""
    if 0 in X.chunks[0] + X.chunks[1]:
        X = X.rechunk(tuple(tuple(size for size in sizes if size) for sizes in X.chunks))
    if isinstance(X._meta, np.ma.MaskedArray):  # Dask's example of a chunk
        X = X.map_blocks(_unmasked, meta=_unmasked(X._meta))
    return X


def _read_frame(frame: Any, names: list[Hashable] | None) -> Table:
    # Columns only numbered 0, 1, ... are matched by number if they can be, and else by position.
    if names is not None and names != frame.columns:
        places = {name: place for place, name in enumerate(frame.columns)}
        absent = [name for name in names if name not in places]
        if not absent:
            frame = frame[:, [places[name] for name in names]]
        elif not (_is_unnamed(names) or _is_unnamed(list(frame.columns))):
            raise ValueError(f"X lacks the columns {absent}, which the model was fitted with.")
    if 0 in frame.shape:
        raise ValueError(f"X has {frame.shape[0]} rows and {frame.shape[1]} columns.")
    kinds = list(frame.schema.values())
    is_numeric = all(kind.is_float() or kind.is_integer() for kind in kinds)
    values = frame.to_numpy() if is_numeric else None
    if values is None or values.dtype.kind not in "fiu":
        values = np.column_stack([_as_numbers(c.to_numpy(), c.name) for c in frame.iter_columns()])
    is_single = [kind == nw.Float32 for kind in kinds]
    precision = np.where(is_single, _precision(np.dtype("f4")), _precision(np.dtype("f8")))
    return Table(values, list(frame.columns), precision)


def _is_unnamed(names: list[Hashable]) -> bool:
    return names == list(range(len(names)))


def _as_numbers(column: np.ndarray, name: Hashable) -> Float[Array, " n"]:
    if column.ndim == 1 and column.dtype.kind in "fiub":
        return column.astype(np.float64, copy=False)
    try:
        if column.ndim > 1:
            raise ValueError("it holds several values a row")
        if column.dtype.kind in "mMc":
            raise ValueError(f"it holds {column.dtype}")
        return np.where(pd.isna(column), np.nan, column.astype(object)).astype(np.float64)
    except OverflowError:
        raise ValueError(f"Column {name!r} contains values too large.") from None
    except (TypeError, ValueError) as error:
        raise type(error)(f"Column {name!r} is not numeric: {error}.") from None


def _precision(dtype: np.dtype) -> float:
    return float(np.finfo(dtype if dtype.kind == "f" else np.float64).eps)


def require_finite(values: Float[Array, "n d"], names: list[Hashable]) -> None:
    """Name the first column of `values` that holds infinity, or numbers too large to square."""
    largest = np.fmax.reduce(np.abs(values), initial=0.0)
    if np.isinf(largest).any():
        raise ValueError(f"Column {names[np.isinf(largest).argmax()]!r} contains infinity.")
    if (largest > LARGEST).any():
        name = names[(largest > LARGEST).argmax()]
        raise ValueError(f"Column {name!r} contains values too large.")


def require_spread(spreads: Float[Array, " d"], names: list[Hashable]) -> None:
    """Name the first column that varies, but by too little to square."""
    if (columns := (spreads > 0) & (spreads < 1 / LARGEST)).any():
        raise ValueError(f"Column {names[columns.argmax()]!r} has values too small; rescale it.")


def row_index(X: TableLike, n_rows: int) -> pd.Index:
    """Return the index of a pandas X, and otherwise row numbers."""
    return X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(n_rows)
