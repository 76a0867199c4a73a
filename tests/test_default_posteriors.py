"""Under the default prior, parameters follow the data and their intervals mean what they say."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.datasets import load_iris
from support import load_table, two

import bayesgda as bg
from bayesgda.posterior.host_gibbs import HostSampler

IRIS = load_iris(return_X_y=True)


def covers(draws, truth):
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    return (lower <= truth) & (truth <= upper)


def test_a_variance_that_differs_between_classes_is_covered():
    y, hits = np.arange(200) % 2, []
    for seed in range(60):
        X = np.random.default_rng(seed).normal(size=(200, 8))
        X[y == 1, 0] *= 2
        fit = bg.BayesianQDA(n_draws=50, random_state=seed).fit(X + 1.5 * y[:, None], y)
        variances = fit.draws_.variances[..., 0]
        hits.append([*covers(variances, [1, 4]), covers(variances[..., 1] / variances[..., 0], 4)])
    assert (np.mean(hits, axis=0) > 0.75).all()
    assert np.mean(hits) < 0.97


def test_a_mean_difference_and_its_coefficient_are_both_mostly_covered():
    hits = []
    for seed in range(60):
        fit = bg.BayesianLDA(n_draws=50, random_state=seed).fit(*two(25, 20, 1.5, seed))
        difference = np.diff(fit.draws_.means, axis=2)[:, :, 0]
        slopes = np.linalg.solve(fit.draws_.covariances[:, :, 0], difference[..., None])[..., 0]
        hits.append([covers(difference[..., 0], 1.5), covers(slopes[..., 0], 1.5)])
    assert (np.mean(hits, axis=0) > [0.8, 0.6]).all()


def test_a_clinical_table_keeps_its_unequal_variances():
    X, y = load_table("pbc")
    j = list(X).index("bili")
    fit = bg.BayesianQDA(random_state=0).fit(X, y)
    assert_allclose(fit.covariances_[:, j, j], X["bili"].groupby(y).var(), rtol=0.15)


@pytest.mark.parametrize(("code", "d"), [("VVV", 3), ("VVV", 1), ("VVI", 3), ("VII", 3)])
def test_a_wide_class_does_not_swamp_a_narrow_one(code, d):
    X, y = two(40, d)
    X[y == 1] *= 10
    fit = bg.BayesianGDA(code, random_state=0).fit(X, y)
    expected = bg.GDA(code).fit(X, y).mixture_.variances
    assert_allclose(fit.mixture_.variances, expected, rtol=0.2)
    assert_allclose(fit.draws_.variances.mean((0, 1)), expected, rtol=0.2)


def test_many_small_classes_do_not_halve_the_shared_variance():
    rng, y = np.random.default_rng(0), np.arange(400) // 2
    X = 5 * rng.normal(size=(200, 2))[y] + rng.normal(size=(400, 2))
    unbiased = 2 * bg.LDA().fit(X, y).mixture_.variances[0]
    assert_allclose(bg.BayesianLDA(random_state=0).fit(X, y).mixture_.variances[0], unbiased, 0.05)


@pytest.mark.parametrize("estimator", [bg.BayesianLDA, bg.BayesianQDA])
def test_with_rows_to_spare_a_linear_map_changes_little(estimator):
    X, y = two(500, 4, gap=2)
    matrix = np.eye(4) + 50
    plain, mapped = (estimator(random_state=0).fit(rows, y) for rows in (X, X @ matrix))
    back = np.linalg.inv(matrix)
    assert_allclose(back @ mapped.covariances_ @ back, plain.covariances_, atol=0.04)
    assert np.abs(mapped.predict_proba(X @ matrix) - plain.predict_proba(X)).mean() < 0.02


@pytest.mark.parametrize("estimator", [bg.BayesianLDA, bg.BayesianQDA])
def test_fewer_rows_than_features_mix(estimator):
    fit = estimator(random_state=0).fit(*two(4, 24))
    assert fit.diagnostics_.is_mixed
    assert 0.4 < np.median(fit.draws_.variances) < 2.5


def test_a_column_tied_within_a_class_has_a_small_positive_variance():
    X, y = two(40, 3)
    X[y == 0, 2] = 1.0
    fit = bg.BayesianQDA(random_state=0).fit(X, y)
    assert fit.diagnostics_.is_mixed
    assert 1e-3 < fit.covariances_[0, 2, 2] < 0.05
    assert_allclose(fit.covariances_[1, 2, 2], X[y == 1, 2].var(), rtol=0.2)


def test_columns_collinear_within_a_very_large_class_can_be_sampled():
    X, y = two(20, 3)
    X[y == 0, 2] = X[y == 0, 0] - X[y == 0, 1]
    fit = bg.BayesianQDA(n_draws=20, random_state=0).fit(X, y, np.full(40, 1e8))
    assert_allclose(fit.draws_.covariances[0, -1, 0], np.cov(X[y == 0].T, bias=True), atol=1e-3)


@pytest.mark.slow
def test_a_wild_cell_does_not_set_the_scales_of_a_robust_fit():
    X, y = IRIS
    wild = X.copy()
    wild[0, 2] = -9999
    clean, robust = (bg.BayesianQDA(df=4, random_state=0).fit(rows, y) for rows in (X, wild))
    assert_allclose(robust.covariances_[:, 2, 2], clean.covariances_[:, 2, 2], rtol=0.4)
    assert robust.score(X, y) > 0.96


@pytest.mark.slow
def test_the_prior_has_half_t_spreads_and_uniform_correlations():
    prior = bg.HuangWandPrior(mean=0, mean_variance=1, df=2, scale=[4, 9], floor=0)
    draws = bg.BayesianQDA(prior=prior, random_state=0).fit(*two()).sample_prior(1500, 0)
    spreads = np.sqrt(draws.variances[0, :, 0])
    correlations = draws.covariances[0, :, 0, 0, 1] / spreads.prod(1)
    assert stats.kstest(spreads[:, 1] / 3, lambda x: 2 * stats.t.cdf(x, 2) - 1).pvalue > 0.001
    assert stats.kstest(correlations, stats.uniform(-1, 2).cdf).pvalue > 0.001


def test_fitting_predicting_and_showing_draw_nothing(monkeypatch):
    monkeypatch.delattr(HostSampler, "_sweeps")
    X, y = IRIS
    fit = bg.BayesianQDA().fit(X, y)
    fit.predict_proba(X), fit.score_samples(X), fit.predict_uncertainty(X[:2]), fit.sample(2)
    assert "stacked" in str(fit)
    with pytest.raises(AttributeError, match="_sweeps"):
        fit.summary()


def test_draws_that_waited_are_those_of_a_fit_that_did_not():
    X, y = IRIS
    waiting = bg.BayesianQDA(random_state=0).fit(X, y)
    copy = pickle.loads(pickle.dumps(waiting))
    for other in bg.BayesianQDA(inference="gibbs"), bg.BayesianQDA(prior=waiting.prior_):
        other.set_params(random_state=0).fit(X, y)
        assert_array_equal(other.draws_.covariances, waiting.draws_.covariances)
        assert_allclose(other.covariances_, waiting.covariances_, atol=0.004)
        assert_allclose(other.means_, waiting.means_, atol=0.005)
    assert_array_equal(copy.draws_.means, waiting.draws_.means)


def test_a_summary_warns_of_draws_that_fit_could_not_judge():
    fit = bg.BayesianQDA(n_draws=20, random_state=0).fit(*IRIS)
    with pytest.warns(bg.SamplingWarning, match="not mixed"):
        fit.summary()


def test_partial_fit_reaches_the_same_posterior():
    X, y = IRIS
    pieces = bg.BayesianQDA(random_state=0)
    for rows in np.array_split(np.random.default_rng(0).permutation(150), 7):
        pieces.partial_fit(X[rows], y[rows])
    whole = bg.BayesianQDA(random_state=0).fit(X, y)
    assert_allclose(pieces.covariances_, whole.covariances_, rtol=1e-6)
    assert np.abs(pieces.predict_proba(X) - whole.predict_proba(X)).mean() < 0.01


def test_exact_inference_takes_the_weak_conjugate_prior():
    X, y = IRIS
    fit = bg.BayesianQDA(inference="exact").fit(X, y)
    named = bg.BayesianQDA(prior=bg.NormalInverseWishart()).fit(X, y)
    assert (fit.inference_, fit.log_evidence_) == ("exact", named.log_evidence_)
    assert_array_equal(fit.predict_proba(X), bg.BayesianQDA().fit(X, y).predict_proba(X))


def test_a_prior_with_a_scale_for_each_class_is_refused_by_lda():
    with pytest.raises(ValueError, match="one covariance"):
        bg.BayesianLDA(prior=bg.BayesianQDA().fit(*IRIS).prior_).fit(*IRIS)
    with pytest.raises(ValueError, match="cannot serve VEV"):
        bg.BayesianGDA("VEV", prior=bg.HuangWandPrior()).fit(*IRIS)
