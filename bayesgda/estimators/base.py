"""What every estimator shares: all-or-nothing fits, and how a fitted one shows itself."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.base import BaseEstimator

from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.options import require_seed
from bayesgda.backend.threads import serial_blas
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.data.wild_rows import WildRowError, blame_wild_row
from bayesgda.report.page import Page


class Estimator(BaseEstimator):
    """An estimator whose `_fit` stores only at its last step, so a failure changes nothing."""

    def fit(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Fit the model. If this fails, any earlier fit is left whole.

        Parameters
        ----------
        X : array-like or data frame of shape (n, d)
            NaN and NA cells are treated as missing at random.
        y : array-like of shape (n,)
            Labels of any type. Mixtures ignore it.
        sample_weight : array-like of shape (n,), optional
            A weight of 3 is the same as three copies of the row. Weights that total 1 or less are
            relative, and are scaled to their effective sample size.
        """
        require_seed(getattr(self, "random_state", None))
        with serial_blas():
            try:
                self._fit(X, y, sample_weight)
            except (DegenerateFitError, np.linalg.LinAlgError) as error:
                if not isinstance(error, WildRowError):
                    blame_wild_row(error, X, sample_weight)
                raise
        return self

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        raise NotImplementedError

    # Once fitted, a summary. `repr`, and the diagrams of pipelines, stay scikit-learn's.

    def _page(self) -> Page | None:
        return None

    def __str__(self) -> str:
        page = self._page()
        return repr(self) if page is None else page.text()

    @property
    def _repr_html_(self) -> Any:
        diagram = super()._repr_html_  # an AttributeError under ``set_config(display="text")``
        page = self._page()
        return diagram if page is None else page.html

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        bundle = {"text/plain": str(self)}
        if get_config()["display"] == "diagram":
            bundle["text/html"] = self._repr_html_()
        return bundle
