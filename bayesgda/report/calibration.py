"""How sure a classifier is of each prediction, against how often it is right."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.data.labels import LabelsLike, encode_labels

N_BINS = 10


class Outcomes(NamedTuple):
    """The probability given to each labelled row's predicted class, and whether that was right."""

    confidence: Float[Array, " n"]
    is_right: Bool[Array, " n"]

    @classmethod
    def of(cls, proba: Float[Array, "n K"], truth: Int[Array, " n"]) -> Outcomes:
        """Judge probabilities against class numbers, in which -1 is unlabelled."""
        return cls(proba.max(1)[truth >= 0], (proba.argmax(1) == truth)[truth >= 0])

    def calibration(self, n_bins: int = N_BINS) -> pd.DataFrame:
        """Return ``confidence``, ``accuracy`` and ``n_rows`` for each occupied, equal-width bin."""
        edges = np.arange(n_bins + 1) / n_bins
        places = edges[1:-1].searchsorted(self.confidence)
        occupied, bins, sizes = np.unique(places, return_inverse=True, return_counts=True)
        table = {
            "confidence": np.bincount(bins, self.confidence) / sizes,
            "accuracy": np.bincount(bins, self.is_right) / sizes,
            "n_rows": sizes,
        }
        return pd.DataFrame(table, pd.IntervalIndex.from_breaks(edges, name="bin")[occupied])


def calibration_error(table: pd.DataFrame) -> float:
    """Return the mean over rows of the distance between their bin's confidence and accuracy."""
    gaps = (table["confidence"] - table["accuracy"]).abs()
    return float(np.average(gaps, weights=table["n_rows"]))


def read_truth(
    y: LabelsLike, n_rows: int, classes: np.ndarray, unlabeled: object
) -> Int[Array, " n"]:
    """Return each row's position in `classes`, or -1 if it is unlabelled."""
    truth = encode_labels(y, n_rows, classes, unlabeled)
    if truth.max() < 0:
        raise ValueError("No row of y has a label.")
    return truth
