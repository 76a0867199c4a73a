"""Gaps that leave nothing to learn from: columns never seen together, and rows with no cell."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from support import two

import bayesgda as bg
from bayesgda.core.structures import Structure
from bayesgda.data.pairs import unseen_pairs
from bayesgda.data.training import Labels, TrainingData

X, y = two(50, 3)
FIXED = bg.NormalInverseWishart(mean=0, mean_strength=0.01, df=8, scale=1)


def apart(rows=slice(None)):
    """Return a table in which these rows have b or c, but never both."""
    table, chosen = X.copy(), np.arange(100)[rows]
    table[chosen[::2], 1] = table[chosen[1::2], 2] = np.nan
    return pd.DataFrame(table, columns=list("abc"))


@pytest.mark.parametrize(
    "model",
    [
        bg.LDA(),
        bg.QDA(),
        bg.GDASearch("EEE"),
        pytest.param(bg.GMM(2, random_state=0), marks=pytest.mark.slow),
        pytest.param(bg.GMMSearch(2, covariance_types="EEE"), marks=pytest.mark.slow),
        pytest.param(bg.BayesianLDA(n_draws=50, random_state=0), marks=pytest.mark.slow),
        pytest.param(bg.BayesianGMM(1, n_draws=50, random_state=0), marks=pytest.mark.slow),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_columns_never_observed_together_are_named(model, tmp_path):
    with pytest.warns(UserWarning, match=r"not identified: 'b' and 'c'\. "):
        bg.save(clone(model).fit(apart(), y), tmp_path / "fit.nc")
    assert "covariance of 'b' and 'c' (never" in str(bg.load(tmp_path / "fit.nc"))


def test_a_pair_is_needed_in_each_class_only_if_each_has_its_own_correlations():
    training = TrainingData.read("", apart(slice(50, None)), Labels(y), None)
    pairs = unseen_pairs(training, Structure(*"VVV"))
    assert pairs.describe(training.schema) == "'b' and 'c' in class 1"
    for code in "EEE", "VEE", "VVI":
        assert unseen_pairs(training, Structure(*code)) is None


@pytest.mark.parametrize(
    "model", [bg.BayesianQDA(), bg.BayesianGDA("VVI"), bg.BayesianLDA(prior=FIXED, unlabeled=-1)]
)
def test_rows_with_no_cell_leave_a_bayesian_classifier_its_closed_form(model):
    table = np.vstack([X, np.full((2, 3), np.nan)])
    labels = np.r_[y, 0, model.unlabeled or 1]
    actual, expected = clone(model).fit(table, labels), clone(model).fit(X, y)
    assert actual.fitted_model().posterior.chains is None
    assert_allclose(actual.predict_proba(table), expected.predict_proba(table), atol=1e-9)
    ranked = bg.rank_models({"model": actual}, table, labels, max_refits=3)
    assert np.isfinite(ranked.elpd).all()


@pytest.mark.slow
def test_many_rows_with_no_cell_still_count_towards_their_class():
    table, labels = np.vstack([X, np.full((len(X), 3), np.nan)]), np.r_[y, np.zeros(len(X), int)]
    fit = bg.BayesianGDA("VVI", random_state=0).fit(table, labels)
    assert fit.weights_[0] == pytest.approx((labels == 0).mean(), abs=0.02)
