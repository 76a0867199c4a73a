"""Exact, Gibbs and NUTS posteriors against one another, and closed forms against SciPy."""

import itertools

import jax
import numpy as np
import pytest
from arviz_stats.base import array_stats
from calibration import CONJUGATE
from scipy import special, stats
from support import learned_prior, load, two

import bayesgda as bg
from bayesgda.backend.random import Stream, new_key
from bayesgda.priors.orientations import log_sign_share

MEAN, STRENGTH, DF, CONCENTRATION = np.array([0.5, -1.0, 0.0]), 0.4, 6.5, 1.5
SCALE = np.array([[2.0, 0.5, -0.3], [0.5, 1.0, 0.2], [-0.3, 0.2, 3.0]])
FIXED = bg.NormalInverseWishart(MEAN, STRENGTH, DF, SCALE, CONCENTRATION)


def summaries(model):
    """Return every parameter's draws, (parameter, chain, draw)."""
    draws = model.draws_
    parts = draws.weights, draws.means, draws.covariances
    return np.concatenate([p.reshape(*p.shape[:2], -1) for p in parts], axis=2).transpose(2, 0, 1)


def assert_same_posterior(first, second):
    """Compare each parameter's chance of lying below the pooled 10%, 50% and 90% points."""
    both = summaries(first), summaries(second)
    for level in 0.1, 0.5, 0.9:
        cut = np.quantile(np.concatenate(both, axis=2), level, axis=(1, 2), keepdims=True)
        below = [(values < cut).astype(float) for values in both]
        errors = [array_stats.mcse(values, method="mean") for values in below]
        gap = below[0].mean((1, 2)) - below[1].mean((1, 2))
        assert np.abs(gap / np.hypot(*errors)).max() < 4.5


def assert_same_predictions(exact, sampled, X):
    """They agree to within Monte Carlo error, of which a sampler's must have some."""
    assert 1e-4 < np.abs(sampled.predict_proba(X) - exact.predict_proba(X)).max() < 0.03


def fit_each(estimator, methods, *data):
    return [
        type(estimator)(**estimator.get_params() | {"inference": m, "random_state": i}).fit(*data)
        for i, m in enumerate(methods)
    ]


@pytest.mark.slow
def test_three_methods_agree_under_a_fixed_prior():
    X, y = two(n=8, d=3, gap=2.0)
    exact, *sampled = fit_each(bg.BayesianQDA(prior=FIXED), ["exact", "gibbs", "nuts"], X, y)
    for model in sampled:
        assert_same_posterior(exact, model)
        assert_same_predictions(exact, model, X)


@pytest.mark.slow
def test_three_methods_agree_under_a_learned_prior():
    X, y = two(n=8, gap=2.0)
    exact, *sampled = fit_each(
        bg.BayesianQDA(prior=learned_prior()), ["exact", "gibbs", "nuts"], X, y
    )
    assert len(exact.prior_.candidates) > 1
    for model in sampled:
        assert_same_posterior(exact, model)
        assert_same_predictions(exact, model, X)


@pytest.mark.slow
def test_gibbs_and_nuts_agree_under_the_default_prior():
    X, y = two(n=8, d=3, gap=2.0)
    X[y == 1] *= [1.0, 2.0, 0.5]
    gibbs, nuts = fit_each(bg.BayesianQDA(predictive="posterior"), ["gibbs", "nuts"], X, y)
    assert_same_posterior(gibbs, nuts)
    assert_same_predictions(gibbs, nuts, X)


@pytest.mark.slow
def test_gibbs_and_nuts_agree_on_orientations():
    # Two of iris's variances nearly tie, so their axes can turn all the way round.
    assert_same_posterior(*fit_each(bg.BayesianGDA("EEV"), ["gibbs", "nuts"], *load("iris")))


@pytest.mark.slow
def test_gibbs_and_nuts_agree_on_a_mixture():
    X = load("faithful")[0][:60]
    assert_same_posterior(*fit_each(bg.BayesianGMM(2), ["gibbs", "nuts"], X))


@pytest.mark.slow
def test_gibbs_visits_every_order_of_the_axes_in_proportion():
    """With the axes pinned by the rows, the two orders' odds are a one-dimensional integral."""
    X, y = two(n=200)
    X = (X - [4, 0] * y[:, None]) * [2.0, 1.0]
    scale = np.array([1.5, 1.0])
    prior = bg.StructuredPrior(shape=bg.ShapePrior(3.0, scale))
    model = bg.BayesianGDA("EEV", prior=prior, random_state=0).fit(X, y)
    shapes = model.fitted_model().posterior.chains.sites["shapes"][..., 0, :]
    ratio = (shapes.max(-1) / shapes.min(-1)) ** 2
    # A ratio of variances, over the ratio of their scales, is F(3, 3).
    usual, swapped = (stats.f(3, 3, scale=s).pdf(ratio) for s in (1.5, 1 / 1.5))
    expected = (usual / (usual + swapped)).mean()
    assert (shapes[..., 0] > shapes[..., 1]).mean() == pytest.approx(expected, abs=0.035)


def test_hierarchical_scale_settles_on_a_floor_far_above_the_data():
    prior = bg.HierarchicalPrior(scale=1.0, floor=100.0)
    model = bg.BayesianGDA("VVI", prior=prior, random_state=0).fit(*two())
    stretch = model.fitted_model().posterior.chains.sites["stretch"]
    assert stretch.min() > 100
    assert stretch.mean() < 103


def test_shares_of_a_rotations_reversed_copies_sum_to_one():
    cosines = np.diag(stats.special_ortho_group.rvs(4, random_state=0))
    signs = np.array([s for s in itertools.product([1, -1], repeat=4) if np.prod(s) == 1])
    with jax.enable_x64(True):
        assert np.exp(log_sign_share(signs * cosines)).sum() == pytest.approx(1)


def log_predictive(code, X, y, x, k):
    """Return ``log p(x, k | X, y)`` for two classes, from the textbook updates."""
    d, counts = len(x), np.bincount(y, minlength=2)
    strength = STRENGTH + counts
    means = [(STRENGTH * MEAN + X[y == c].sum(0)) / strength[c] for c in (0, 1)]
    sharing = [k] if "V" in code else [0, 1]
    n = counts[sharing].sum()
    added = sum(
        X[y == c].T @ X[y == c]
        + STRENGTH * np.outer(MEAN, MEAN)
        - strength[c] * np.outer(means[c], means[c])
        for c in sharing
    )
    df, widen = DF - d + 1 + (n * d if code[1] == "I" else n), 1 + 1 / strength[k]
    scale = SCALE + added
    if code[1] == "I":
        scale = (np.trace(SCALE) / d + np.trace(added)) * np.eye(d)
    if code[1:] in ("EI", "VI"):
        density = stats.t(df, means[k], np.sqrt(np.diag(scale) * widen / df)).logpdf(x).sum()
    else:
        density = stats.multivariate_t(means[k], scale * widen / df, df).logpdf(x)
    return density + np.log((CONCENTRATION + counts[k]) / (2 * CONCENTRATION + len(y)))


@pytest.mark.parametrize("code", CONJUGATE)
def test_predictive_is_scipys_student_t(code):
    X, y = (part[2:] for part in two(n=6, d=3, gap=2.0))
    model = bg.BayesianGDA(code, prior=FIXED).fit(X, y)
    new = np.random.default_rng(1).normal(0, 3, (5, 3))
    joint = np.array([[log_predictive(code, X, y, x, k) for k in (0, 1)] for x in new])
    np.testing.assert_allclose(model.score_samples(new), special.logsumexp(joint, 1), rtol=1e-10)
    np.testing.assert_allclose(model.predict_proba(new), special.softmax(joint, 1), rtol=1e-9)


@pytest.mark.parametrize("code", CONJUGATE)
def test_evidence_follows_the_chain_rule(code):
    X, y = (part[2:] for part in two(n=6, d=3, gap=2.0))
    steps = [log_predictive(code, X[:i], y[:i], X[i], y[i]) for i in range(len(y))]
    model = bg.BayesianGDA(code, prior=FIXED).fit(X, y)
    assert model.log_evidence_ == pytest.approx(sum(steps), rel=1e-11)


@jax.jit
def gammas(shapes):
    return Stream(new_key(0)).standard_gamma(shapes)


@pytest.mark.parametrize("shape", [0.05, 0.5, 1.0, 2.5, 40.0, 1e9])
def test_gamma_sampler_matches_scipy(shape):
    with jax.enable_x64(True):
        draws = np.asarray(gammas(np.full(200_000, shape)))
    assert stats.kstest(draws, stats.gamma(shape).cdf).pvalue > 0.001
