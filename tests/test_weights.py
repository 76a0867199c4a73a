"""Weights that total one row or less are relative; all others count rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support import load

import bayesgda as bg
from bayesgda.data.labels import read_counts

X, y = load("iris")
X = X.to_numpy()
EQUAL = np.full(150, 1 / 150)
FIXED = bg.NormalInverseWishart(mean=0, mean_strength=0.01, df=8, scale=1)
CLOSED_FORM = [bg.LDA(shrinkage="auto"), bg.QDA(shrinkage="auto"), bg.BayesianQDA(prior=FIXED)]


def effective(weights):
    return weights * weights.sum() / (weights**2).sum()


@pytest.mark.parametrize(
    "weights",
    [EQUAL, EQUAL.astype("f4"), np.full(150, 1e-30), np.full(150, 1e-300)],
    ids=["normalised", "float32", "tiny", "too tiny to square"],
)
@pytest.mark.parametrize("model", [*CLOSED_FORM, bg.BayesianLDA(), bg.GDASearch(["EEE", "VVV"])])
def test_equal_relative_weights_give_the_unweighted_fit(model, weights):
    actual, expected = clone(model).fit(X, y, weights), clone(model).fit(X, y)
    assert_allclose(actual.predict_log_proba(X), expected.predict_log_proba(X), 1e-6, 1e-9)


def test_a_mixture_search_takes_relative_weights():
    search = bg.GMMSearch(range(1, 5), covariance_types="VVV", random_state=0).fit(X, None, EQUAL)
    assert search.best_params_["n_components"] == 2
    assert search.best_score_ == pytest.approx(search.bic(X))


def test_a_selector_takes_relative_weights():
    actual, expected = bg.VariableSelector().fit(X, y, EQUAL), bg.VariableSelector().fit(X, y)
    assert_allclose(actual.steps_.gain, expected.steps_.gain)


def test_equal_relative_weights_become_exactly_whole_as_gibbs_needs():
    assert_array_equal(read_counts(np.full(100, 0.007), 100), 1)


@pytest.mark.parametrize("seed", range(5))
def test_relative_weights_act_at_their_effective_size_and_counts_as_given(seed):
    rng = np.random.default_rng(seed)
    weights = rng.gamma(rng.uniform(0.5, 5), size=150) * (rng.random(150) > 0.1)
    relative = weights / weights.sum() * 10.0 ** -rng.integers(0, 40 * seed + 1)
    for model in CLOSED_FORM:
        actual, expected = (clone(model).fit(X, y, w) for w in (relative, effective(weights)))
        assert_allclose(actual.covariances_, expected.covariances_, 1e-9)
    model = bg.QDA().fit(X, y, relative)
    for criterion in model.bic, model.aic, model.icl:
        assert criterion(X, y, relative) == pytest.approx(criterion(X, y, effective(weights)))
    counts = 2 * weights / weights.sum()
    growth = 2 / effective(weights).sum()
    counted = bg.QDA().fit(X, y, counts)
    assert counted.log_likelihood_ == pytest.approx(growth * model.log_likelihood_)


def test_reports_take_relative_weights():
    models = {"mle": bg.LDA(), "bayes": bg.BayesianQDA(prior=FIXED, n_draws=5, random_state=0)}
    pd.testing.assert_frame_equal(bg.rank_models(models, X, y, EQUAL), bg.rank_models(models, X, y))
    bayes = models["bayes"].fit(X, y, EQUAL)
    actual, expected = (bayes.to_arviz(X, y, w)["log_likelihood"] for w in (EQUAL, None))
    assert actual.equals(expected)


@pytest.mark.parametrize("total", [1e-30, 1, 3, 500])
@pytest.mark.parametrize("model", CLOSED_FORM)
def test_partial_fit_judges_the_weights_of_all_its_calls(model, total, tmp_path):
    rng = np.random.default_rng(0)
    weights, pieces = total * rng.dirichlet(np.full(150, 2.0)), clone(model)
    for rows in np.split(rng.permutation(150), [1, 4, 40, 41, 100]):
        if len(rows) == 50:
            bg.save(pieces, tmp_path / "fit.nc")
            pieces = bg.load(tmp_path / "fit.nc")
        pieces.partial_fit(X[rows], y[rows], sample_weight=weights[rows])
    assert_allclose(pieces.covariances_, clone(model).fit(X, y, weights).covariances_, 1e-9)


def test_a_stack_rescales_its_earlier_scores():
    order, model = np.random.default_rng(0).permutation(150), bg.BayesianQDA()
    for rows in np.split(order, 3):  # relative weights, until the last call makes them counts
        model.partial_fit(X[rows], y[rows], sample_weight=1 if rows[-1] == order[-1] else 0.005)
    assert_array_equal(model.fitted_model().stack.scores.n_rows.round(6), 50.5)
