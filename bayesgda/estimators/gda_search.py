"""Choose a classifier's structure and its numbers of subclasses."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_choice, require_counts, require_df, require_shrinkage
from bayesgda.backend.random import Seed
from bayesgda.core.structures import parse_structures
from bayesgda.data.labels import ByClass, LabelsLike, read_class_prior
from bayesgda.data.tables import TableLike
from bayesgda.data.training import Labels, TrainingData
from bayesgda.data.wild_rows import checked_for_gaussians
from bayesgda.estimators.cautions import with_cautions
from bayesgda.estimators.discriminant import GDA
from bayesgda.estimators.search import ModelSearch
from bayesgda.report.page import Page
from bayesgda.selection.classifiers import ClassifierSearch, SharedOptions
from bayesgda.selection.folds import read_folds
from bayesgda.selection.guard import read_splits

_PARAMETERS = "covariance_type", "n_subclasses"


class GDASearch(ModelSearch):
    """Search discriminant models of every structure, and predict as the best one does.

    Given several numbers of subclasses, every structure is tried with each number in all classes
    at once. For the four best structures, one class's number is then changed at a time until no
    change helps. A candidate that has no maximum, or a subclass on a handful of rows, is excluded.

    Parameters
    ----------
    covariance_types : str or iterable of str, default all 14
    n_subclasses : int, iterable of int, or a dict from class to either, default 1
        The numbers from which each class chooses its own, such as ``range(1, 4)``.
    criterion : {"auto", "bic", "cv"}, default "auto"
        "bic" is the BIC of x and y jointly, which counts parameters as if there were no
        `shrinkage`. "cv" is the log-loss, the cross-validated mean of ``-log p(y | x)``. Lower is
        better. "auto" ranks by BIC, but passes over a candidate whose log-loss exceeds LDA's by
        more than 0.05, or that cannot be fitted in a fold. If LDA has no fit, no candidate comes
        that near it, or all are diagonal, the candidate of lowest log-loss takes its place.
    cv : int, splitter or iterable of (train, test) rows, default 5
        A number gives fixed, shuffled, stratified folds. Unlabelled rows are never scored.
        Under "auto", a number keeps copies of a row in one fold unless they are a large share of
        the table, and scores only about 5,000 rows of a long one.
    shrinkage, class_prior, df, unlabeled, random_state
        As in `GDA`.

    Attributes
    ----------
    best_estimator_ : GDA
        Fitted to all rows. Its attributes and methods are available on the search too.
    best_params_ : dict
        ``covariance_type`` and ``n_subclasses``: one number if the classes agree, and otherwise a
        tuple in the order of `classes_`.
    best_score_ : float
        The winner's criterion; under "auto", its BIC.
    results_ : pandas.DataFrame
        One row a candidate, best first: the two parameters, ``bic``, ``log_likelihood``,
        ``n_parameters``, ``converged``, and ``excluded`` with any reason. Cross-validation adds
        ``cv`` and ``error_rate``. Under "auto" the winner comes first and the rest by BIC; only
        the winner and those of lower BIC have a ``cv``, and ``passed_over`` says why these lost.
        A hopeless candidate is dropped early, so its ``cv`` may be of the first folds only.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> bg.GDASearch().fit(*load_iris(return_X_y=True)).best_params_
    {'covariance_type': 'VEV', 'n_subclasses': 1}
    """

    def __init__(
        self,
        covariance_types: str | Iterable[str] | None = None,
        n_subclasses: int | Iterable[int] | Mapping[Any, int | Iterable[int]] = 1,
        criterion: str = "auto",
        cv: Any = 5,
        *,
        shrinkage: float | str | None = None,
        class_prior: ByClass | str | None = None,
        df: float | str | None = None,
        unlabeled: object = None,
        random_state: Seed = None,
    ) -> None:
        self.covariance_types = covariance_types
        self.n_subclasses = n_subclasses
        self.criterion = criterion
        self.cv = cv
        self.shrinkage = shrinkage
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        return GDA().__sklearn_tags__()

    @property
    def _best(self) -> Any:
        best = super()._best
        best.class_prior = self.class_prior  # which, as in GDA, may be set after fitting
        return best

    def decision_function(self, X: TableLike) -> Array:
        """Return the winner's `decision_function`, (n, K), or (n,) for two classes."""
        return self._best.decision_function(X)

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        criterion = require_choice(self.criterion, "criterion", ("auto", "bic", "cv"))
        training = TrainingData.read(GDA.__name__, X, Labels(y, self.unlabeled), sample_weight)
        if self.df is None:
            training = checked_for_gaussians(training, X)
        schema = training.schema
        options = SharedOptions(
            df=require_df(self.df),
            shrinkage=require_shrinkage(self.shrinkage),
            class_prior=read_class_prior(self.class_prior, schema.known_classes),
            seed=self._seed(),
        )
        names = parse_structures(self.covariance_types, schema.n_columns, schema.n_features)
        choices = self._subclass_choices(schema.class_names)
        folds = read_folds(self.cv, training) if criterion == "cv" else []
        splits = read_splits(self.cv, training) if criterion == "auto" else None
        result = ClassifierSearch(training, names, options, folds, splits).run(choices)
        result = result._replace(best=with_cautions(result.best, training))
        winner = GDA(
            shrinkage=self.shrinkage,
            class_prior=self.class_prior,
            df=self.df,
            unlabeled=self.unlabeled,
            random_state=options.seed,
        )
        self._adopt(result, winner, "cv" if criterion == "cv" else "bic", _PARAMETERS)

    def _page(self) -> Page | None:
        page = super()._page()
        if page is None or "passed_over" not in self.results_:
            return page
        passed = self.results_.dropna(subset="passed_over")
        if passed.empty:
            return page
        table = passed[list(_PARAMETERS)].assign(bic=passed.bic.map("{:,.1f}".format))
        table["reason"] = [reason.partition(". ")[0].rstrip(".") for reason in passed.passed_over]
        chosen = f"{page.facts['Chosen']}; {len(passed)} passed over"
        caption = f"Passed over, though the winner's BIC is {self.best_score_:,.1f}"
        return page._replace(
            facts=page.facts | {"Chosen": chosen}, tables={caption: table} | page.tables
        )

    def _seed(self) -> int:
        """Return one seed for all the fits, so that none depends on those before it."""
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(np.random.default_rng(self.random_state).integers(2**31))

    def _subclass_choices(self, classes: list[Hashable]) -> list[list[int]]:
        """Return the numbers of subclasses that each class may have."""
        asked = self.n_subclasses
        if not isinstance(asked, Mapping):
            return [require_counts(asked, "n_subclasses")] * len(classes)
        if absent := [label for label in classes if label not in asked]:
            raise ValueError(f"n_subclasses has no entry for the classes {absent}.")
        return [require_counts(asked[label], "n_subclasses") for label in classes]
