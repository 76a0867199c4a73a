"""What the mixtures fitted without labels share."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import Tags

from bayesgda.core.arrays import Array
from bayesgda.estimators.base import MixtureEstimator
from bayesgda.estimators.labels import read_labels, read_weights
from bayesgda.inference.dataset import Dataset


class Clusterer(MixtureEstimator):
    """A mixture fitted without labels."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "density_estimator"
        return tags

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Fit, and return the most probable component of each row, (n,)."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean of `score_samples`."""
        values = np.asarray(self.score_samples(X))
        return float(np.average(values, weights=read_weights(sample_weight, len(values))))

    def _require_rows(self, data: Dataset, n_components: int) -> None:
        self._require_size(n_components)
        for size in 4 * n_components + 50, 100_000:
            if (n_distinct := len(data.sample(size).distinct().X)) >= n_components:
                return
        raise ValueError(
            f"X has {n_distinct} distinct rows, too few for {n_components} components."
        )

    @staticmethod
    def _read_partition(labels: Any, data: Dataset) -> tuple[int, Dataset]:
        groups, codes = read_labels(labels, data.n_rows, weights=data.weights)
        return len(groups), replace(data, labels=codes)
