"""The columns and classes of a fit: the one route by which new rows and labels are read."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.core.prediction import UnscorableRowError
from bayesgda.data.dataset import Matrix, is_lazy
from bayesgda.data.labels import LabelsLike, encode_labels
from bayesgda.data.relations import Relations
from bayesgda.data.tables import Table, TableLike, read_table, require_finite

_SLAB_CELLS = 2**22  # copied at a time, when only some columns of a mapped file are wanted
# A row that breaks a relation has density zero. The least positive factor keeps scores finite.
_LOG_BROKEN = float(np.log(np.finfo(float).tiny))


@dataclass(frozen=True, eq=False)
class Schema:
    """What the training table looked like.

    Attributes
    ----------
    estimator : str
        The name that errors about new rows use.
    names : list, optional
        Of all the columns, if they had any.
    kept
        The positions of the columns that are modelled.
    classes : optional
        The sorted labels; None for a mixture.
    relations : optional
        How the other columns follow from the kept ones. Old files have none.
    """

    estimator: str
    n_columns: int
    names: list[Hashable] | None
    kept: Int[Array, " d"]
    classes: np.ndarray | None = None
    relations: Relations | None = None

    @property
    def n_features(self) -> int:
        """d, the number of kept columns."""
        return len(self.kept)

    @property
    def keeps_all(self) -> bool:
        """Whether no column was set aside."""
        return len(self.kept) == self.n_columns

    @property
    def is_kept(self) -> Bool[Array, " columns"]:
        """A mask of the kept columns."""
        mask = np.zeros(self.n_columns, bool)
        mask[self.kept] = True
        return mask

    @property
    def has_text_names(self) -> bool:
        """Whether the columns have names that scikit-learn would accept."""
        return self.names is not None and all(isinstance(name, str) for name in self.names)

    @property
    def column_names(self) -> list[Hashable]:
        """The names of all the columns, for reports."""
        return self.names or [f"x{j}" for j in range(self.n_columns)]

    @property
    def feature_names(self) -> list[Hashable]:
        """The names of the kept columns, for reports."""
        names = self.column_names
        return [names[j] for j in self.kept]

    @property
    def known_classes(self) -> np.ndarray:
        """The `classes` of a classifier."""
        assert self.classes is not None
        return self.classes

    @property
    def class_names(self) -> list[Hashable]:
        """The classes as Python objects; none for a mixture."""
        return [] if self.classes is None else self.classes.tolist()

    def identify(self, features: ArrayLike | None = None) -> list[Hashable]:
        """Return how an error refers to some kept columns, or all: by name, or by position in X."""
        columns = self.kept if features is None else self.kept[np.asarray(features, int)]
        return [self.names[j] if self.names else j for j in columns.tolist()]

    def match(self, X: TableLike) -> Table:
        """Read a table with the fitted columns, all of them and in their order."""
        table = read_table(X, self.names)
        if table.values.shape[1] != self.n_columns:
            raise ValueError(
                f"X has {table.values.shape[1]} features, but {self.estimator} is expecting"
                f" {self.n_columns} features as input."
            )
        return table

    def read(self, X: TableLike) -> Float[Array, "n d"]:
        """Return new rows in the kept columns, in memory, in float64 and known to be finite."""
        values: Array = np.asarray(self.match(X).values, dtype=np.float64)
        if self.relations is not None:
            require_finite(values, self.names or list(range(self.n_columns)))
            values = self.relations.filled(values)
        if not self.keeps_all:
            values = values[:, self.kept]
        require_finite(values, self.identify())
        return values

    def breaks_a_relation(self, X: TableLike) -> Bool[Array, " n"]:
        """Mark the rows in which a column set aside is not what the kept ones imply."""
        values = np.asarray(self.match(X).values)
        if self.relations is None:
            return np.zeros(len(values), bool)
        return self.relations.broken(values)

    def apply(
        self, function: Callable[[Array], Array], X: TableLike, *, is_log_density: bool = False
    ) -> Array:
        """Apply a predictor's method to new rows, uncopied: at once, or lazily to a Dask array.

        If the result `is_log_density`, it is lowered for each row that breaks a relation.
        """
        values = self.match(X).values
        if not self.keeps_all:
            function = partial(self._on_kept, function, is_log_density)
        if is_lazy(values):
            probe = function(np.full((1, self.n_columns), np.nan))
            return values.rechunk({1: -1}).map_blocks(
                function,
                drop_axis=[] if probe.ndim == 2 else 1,
                chunks=(values.chunks[0], *probe.shape[1:]),
                meta=probe[:0],
            )
        try:
            return function(values)
        except UnscorableRowError:
            self.read(X)  # which names the column, if a cell is at fault
            raise ValueError("A row of X is too far from the data to be scored.") from None

    def _on_kept(
        self, function: Callable[[Array], Array], is_log_density: bool, X: Matrix
    ) -> Array:
        """Narrow X a slab at a time, so that a mapped file is never copied whole."""
        size, results = _SLAB_CELLS // X.shape[1] + 1, []
        for start in range(0, max(len(X), 1), size):
            slab = given = X[start : start + size]
            if self.relations is not None and not np.isfinite(slab).all():
                if np.isinf(slab).any():
                    raise UnscorableRowError
                slab = self.relations.filled(slab)
            result = function(slab[:, self.kept])
            if self.relations is not None and is_log_density:
                result[self.relations.broken(given)] += _LOG_BROKEN
            results.append(result)
        return np.concatenate(results)

    def encode(self, y: LabelsLike, n_rows: int, unlabeled: object) -> Int[Array, " n"] | None:
        """Return each row's class number, or -1 if it is `unlabeled`; None without y or classes."""
        if y is None or self.classes is None:
            return None
        return encode_labels(y, n_rows, self.classes, unlabeled)
