"""Read and check the data for a fit, and decide which of its columns to model."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.backend.errors import DegenerateFitError, require_memory
from bayesgda.core.specification import Specification
from bayesgda.data.chunk import Chunk
from bayesgda.data.columns import Span, span_of
from bayesgda.data.combinations import Combination, as_relations, combinations, constants
from bayesgda.data.dataset import Dataset, class_totals
from bayesgda.data.gappy_columns import ranges, redundant_with_gaps
from bayesgda.data.labels import LabelsLike, read_labels, read_raw_weights
from bayesgda.data.schema import Schema
from bayesgda.data.tables import LARGEST, TableLike, read_table, require_finite, require_spread
from bayesgda.data.weights import WeightTotals


class Labels(NamedTuple):
    """A classifier's `y`, and the value in it that marks a row without a label."""

    y: LabelsLike
    unlabeled: object = None


@dataclass(frozen=True)
class TrainingData:
    """Checked rows over the kept columns, with their schema.

    Attributes
    ----------
    precision
        The relative precision that the numbers were stored in.
    span : optional
        Of all the columns, once complete rows have been searched for redundant ones.
    totals : optional
        Of the weights as they were given, those of any earlier rows included.
    wild_row : optional
        Describes a row that would dominate a Gaussian fit, for a warning if the fit succeeds.
    """

    schema: Schema
    rows: Dataset
    precision: Scalar
    span: Span | None = None
    totals: WeightTotals | None = None
    wild_row: str | None = None

    @classmethod
    def read(
        cls, estimator: str, X: TableLike, labels: Labels | None, sample_weight: ArrayLike | None
    ) -> TrainingData:
        """Check a table, and set aside its constant and redundant columns."""
        training = cls.read_all_columns(estimator, X, labels, sample_weight).without_redundant()
        if labels is not None:
            require_classes(training.schema)
        return training

    @classmethod
    def read_all_columns(
        cls,
        estimator: str,
        X: TableLike,
        labels: Labels | None,
        sample_weight: ArrayLike | None,
        like: Schema | None = None,
        earlier: WeightTotals | None = None,
    ) -> TrainingData:
        """Check a table, which must have the columns of any earlier one that it is `like`.

        Whether its weights are counts is judged together with those of the `earlier` rows.
        """
        table = read_table(X) if like is None else like.match(X)
        n_rows, n_columns = table.values.shape
        weights, totals = _read_weights(sample_weight, n_rows, earlier)
        classes, codes = None, None
        if labels is not None:
            classes, codes = read_labels(labels.y, n_rows, labels.unlabeled, weights)
        require_memory("The search for redundant columns", min(n_rows, n_columns), n_columns)
        names = table.names if like is None else like.names
        schema = Schema(estimator, n_columns, names, np.arange(n_columns), classes)
        rows = _noting_gaps(Dataset(table.values, codes, weights), schema)
        return cls(schema, rows, table.precision, totals=totals)

    def without_redundant(self) -> TrainingData:
        """Set aside the constant and redundant columns, given data that has all of its own."""
        names = self.schema.identify()
        if not self.rows.has_gaps:
            span, kept = span_of(self.rows, self.precision)
            require_spread(span.spreads(), names)
            return self.keeping(kept, span)
        least, spreads = ranges(self.rows)
        if np.isnan(spreads).any():
            raise ValueError(f"Column {names[np.isnan(spreads).argmax()]!r} is never observed.")
        require_spread(spreads, names)
        redundant = redundant_with_gaps(self.rows, spreads.nonzero()[0], self.precision)
        return self._without(constants(least, spreads == 0) + redundant)

    def keeping(self, kept: Int[Array, " d"], span: Span) -> TrainingData:
        """Narrow complete rows to the columns that are independent in their span."""
        aside = [] if len(kept) == self.schema.n_columns else combinations(span, kept)
        return TrainingData(self.schema, self.rows, self.precision, span, self.totals)._without(
            aside
        )

    def _without(self, aside: list[Combination]) -> TrainingData:
        if not aside:
            return self
        n_columns = self.schema.n_columns
        if len(aside) == n_columns:
            raise DegenerateFitError("No column of X varies: it has 1 sample, or copies of one.")
        relations = as_relations(aside, n_columns, self.precision)
        kept = np.delete(np.arange(n_columns), relations.columns)
        schema = replace(self.schema, kept=kept, relations=relations)
        rows = replace(self.rows, columns=kept)
        if rows.has_gaps:  # which the columns set aside may hold, or fill
            rows = _noting_gaps(replace(rows, stand_ins=relations), schema)
        return replace(self, schema=schema, rows=rows)

    def reweighted(self, weights: Float[Array, " n"]) -> TrainingData:
        """Return the data under other weights, with which other columns may be redundant."""
        schema = replace(self.schema, kept=np.arange(self.schema.n_columns), relations=None)
        rows = _noting_gaps(Dataset(self.rows.X, self.rows.labels, weights), schema)
        return TrainingData(schema, rows, self.precision, totals=self.totals).without_redundant()

    def without_empty_rows(self, spec: Specification) -> TrainingData:
        """Drop the rows that have no cell, if nothing else in a fit would be latent.

        Their labels go too, so they stay unless that moves each class's count by under half of
        its sampling error.
        """
        rows = self.rows
        if not rows.has_gaps or spec.df is not None or spec.is_mixture:
            return self
        numbered = replace(rows, labels=np.arange(rows.n_rows))
        weights = np.array(rows.counts)
        weights[np.concatenate(numbered.map(_empty_rows))] = 0
        before = class_totals(rows.classes, spec.n_classes, rows.counts)
        lost = before - class_totals(rows.classes, spec.n_classes, weights)
        if (lost > np.sqrt(before) / 2).any():
            return self
        rest = _noting_gaps(replace(rows, weights=weights), self.schema)
        return self if what_is_latent(spec, rest) else self.reweighted(weights)

    def require_observed(self) -> None:
        """Name a column that some class never shows."""
        if not self.rows.has_gaps:
            return
        least, _ = self.rows.extremes(len(self.schema.class_names))
        for label, feature in np.argwhere(np.isnan(least)):
            raise DegenerateFitError(
                f"Column {self.schema.identify([feature])[0]!r} is never observed in"
                f" class {self.schema.class_names[label]!r}."
            )


def what_is_latent(spec: Specification, rows: Dataset) -> str | None:
    """Name what keeps the moments of each class from being all that a fit depends on."""
    if rows.has_gaps:
        return "missing cells"
    if rows.has_unlabelled_rows:
        return "unlabelled rows"
    if spec.df is not None:
        return "Student-t components"
    return "subclasses" if spec.n_components > spec.n_classes else None


def require_classes(schema: Schema) -> None:
    """Refuse to classify with fewer than two classes."""
    names = schema.class_names
    if len(names) < 2:
        raise DegenerateFitError(
            f"A classifier needs two classes or more; y has {len(names)} class, {names}."
        )


def _read_weights(
    sample_weight: ArrayLike | None, n_rows: int, earlier: WeightTotals | None
) -> tuple[Float[Array, " n"] | None, WeightTotals]:
    """Return the rows' counts, or None if all are 1, and the totals of all weights so far."""
    given = None if sample_weight is None else read_raw_weights(sample_weight, n_rows)
    totals = WeightTotals.of_rows(n_rows) if given is None else WeightTotals.of(given)
    if earlier is not None:
        totals = earlier.merge(totals)
    return None if given is None else totals.as_counts(given), totals


def _empty_rows(chunk: Chunk) -> Int[Array, " m"]:
    return chunk.classes[np.isnan(chunk.X).all(1)]


def _noting_gaps(rows: Dataset, schema: Schema) -> Dataset:
    """Check that every cell is finite or missing, and note whether any is missing."""
    has_gaps = any(rows.map(partial(_has_gaps, schema.identify())))
    return rows if has_gaps == rows.has_gaps else replace(rows, has_gaps=has_gaps)


def _has_gaps(names: list[Hashable], chunk: Chunk) -> bool:
    cells = chunk.X.ravel(order="K")
    with np.errstate(over="ignore", invalid="ignore"):
        if cells @ cells < LARGEST**2:  # one quick product clears a clean chunk
            return False
    require_finite(chunk.X, names)
    return bool(np.isnan(chunk.X).any())
