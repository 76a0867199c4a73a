"""All that a classifier needs of complete, labelled, Gaussian rows, so that more can be added."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesgda.backend.errors import require_memory
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.data.columns import Span
from bayesgda.data.dataset import Dataset
from bayesgda.data.labels import join_labels, positions
from bayesgda.data.schema import Schema
from bayesgda.data.training import TrainingData
from bayesgda.data.weights import WeightTotals


class ClassStatistics(NamedTuple):
    """Each class's moments over all the columns, as later rows may make a redundant one needed."""

    moments: Moments
    span: Span | None  # None if a column that was set aside had gaps
    totals: WeightTotals  # of the weights as given; the moments hold the counts that they stand for

    @classmethod
    def of(cls, training: TrainingData, layout: type[Scatter], pooled: bool) -> ClassStatistics:
        """Summarise training data, keeping only the scatters that the model needs."""
        rows, schema = training.rows, training.schema
        n_classes = len(schema.class_names)
        require_memory(
            "The covariances", 1 if pooled else n_classes, *layout.shape(schema.n_columns)
        )
        all_columns = Dataset(rows.X, rows.labels, rows.weights, stand_ins=rows.stand_ins)
        totals = training.totals or WeightTotals.of_rows(rows.total_weight)
        return cls(all_columns.moments(n_classes, layout, pooled), training.span, totals)

    def kept_moments(self, schema: Schema) -> Moments:
        """Return the moments of the columns that are modelled."""
        moments = self.moments if schema.keeps_all else self.moments.select_features(schema.kept)
        if moments.counts.all():
            return moments
        # A class that is yet to come has no mean. The overall one at least follows the units.
        is_seen = moments.counts[:, None] > 0
        return moments._replace(means=np.where(is_seen, moments.means, moments.overall()[0]))

    def add_earlier(self, schema: Schema, earlier: ClassStatistics, its: Schema) -> ClassStatistics:
        """Merge in the statistics of earlier rows, whose classes are among those of `schema`.

        The span and the totals already cover those rows, as both judge new rows by them.
        """
        new, old = self.moments, earlier.moments
        if old.layout.is_diagonal and not new.layout.is_diagonal and schema.n_columns > 1:
            raise ValueError("partial_fit cannot go from a diagonal structure to a full one.")
        if old.is_pooled and not new.is_pooled:
            raise ValueError(
                "partial_fit kept only the pooled scatter of the earlier rows, but this structure"
                " or prior needs each class's. Use fit."
            )
        old = old.times(self.totals.growth_from(earlier.totals))
        old = old.padded(positions(its.known_classes, schema.known_classes), len(new.counts))
        moments = old.in_layout(new.layout, new.is_pooled).merge(new)
        return ClassStatistics(moments, self.span, self.totals)


def with_more_classes(training: TrainingData, others: np.ndarray) -> TrainingData:
    """Number the classes of a batch of rows among `others` too: earlier ones, or ones to come."""
    own, rows = training.schema.known_classes, training.rows
    classes = join_labels(others, own)
    return replace(
        training,
        schema=replace(training.schema, classes=classes),
        rows=replace(rows, labels=positions(own, classes)[rows.classes]),
    )
