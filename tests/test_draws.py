"""Draws give one result each, and a fit cannot be edited behind its back."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import two

import bayesgda as bg


@pytest.fixture(params=["VVV", "EEE", "VVI", "EII", "Student-t"])
def draws(request):
    code = "EEE" if request.param == "Student-t" else request.param
    fit = bg.BayesianGDA(code, n_chains=2, n_draws=3, random_state=0).fit(*two(10, 3, gap=2))
    if request.param == "Student-t":
        return fit.draws_.replace(df=np.arange(3.0, 15).reshape(2, 3, 2))
    return fit.draws_


def each(draws):
    """Yield each draw's place, and the mixture that its public attributes describe."""
    for place in np.ndindex(2, 3):
        df = None if draws.df is None else draws.df[place]
        yield (
            place,
            bg.Mixture(draws.weights[place], draws.means[place], draws.covariances[place], df),
        )


def test_every_method_gives_one_result_a_draw(draws):
    X = np.array([[0.5, 0.0, -1.0], [2.0, np.nan, 0.3]])
    methods = [
        lambda m: m.log_prob(X),
        lambda m: m.log_prob(X[0]),
        lambda m: m.marginal(0).cdf([[0.1, 2.0]]),
        lambda m: m.marginal(0).cdf(0.1),
        lambda m: m.marginal(1).quantile([0.05, 0.5, 0.99]),
        lambda m: m.condition([0, 2], [1.0, 0.5]).quantile(0.3),
        lambda m: m.condition(1, 0.5).weights,
        lambda m: m.condition(1, 0.5).covariances,
        lambda m: (np.array([1.0, -2, 0.5]) @ (2 * m - 1)).cdf(0.0),
        lambda m: m.covariance,
    ]
    for method in methods:
        together = method(draws)
        for place, mixture in each(draws):
            assert_allclose(together[place], method(mixture), rtol=1e-9, atol=1e-12, strict=True)
    assert isinstance(draws.marginal(0), bg.Draws)
    assert isinstance(draws.condition(0, 1.0), bg.Draws)


def test_each_draw_samples_from_itself(draws):
    points, labels = draws.sample(4000, random_state=0)
    assert points.shape == (2, 3, 4000, 3)
    for place, mixture in each(draws):
        assert stats.kstest(points[place][:, 0], mixture.marginal(0).cdf).pvalue > 1e-4
        assert labels[place].mean() == pytest.approx(mixture.weights[1], abs=0.035)


def test_indexing_picks_draws(draws):
    assert (draws.shape, draws[:, ::2].shape, draws[1].shape) == ((2, 3), (2, 2), (3,))
    assert type(draws[1, 2]) is bg.Mixture
    assert_array_equal(draws[1, 2].covariances, draws.covariances[1, 2])
    with pytest.raises(IndexError):
        draws[0, 0, 0]


@pytest.mark.parametrize("df", [None, 4.0])
@pytest.mark.slow
def test_gaps_are_integrated_out_under_tracing(df):
    mixture = bg.Mixture([0.4, 0.6], [[0, 1], [2, 0]], [[[1, 0.5], [0.5, 2]], np.eye(2)], df)
    X = np.array([[0.5, np.nan], [np.nan, np.nan], [1.0, 0.2]])
    expected = [mixture.marginal(0).log_prob(0.5), 0, mixture.log_prob(X[2])]
    with jax.enable_x64(True):
        assert_allclose(jax.jit(mixture.log_prob)(X), expected, atol=1e-12)
        assert_allclose(jax.jit(lambda m: m.log_prob(X))(mixture), expected, atol=1e-12)
        assert_allclose(jax.vmap(mixture.log_prob)(X), expected, atol=1e-12)
        assert_allclose(jax.jit(lambda s: (mixture + s).log_prob(X))(0.0), expected, atol=1e-12)
        slope = jax.grad(lambda shift: mixture.log_prob(X + shift).sum())(0.0)
    change = mixture.log_prob(X + 1e-6).sum() - mixture.log_prob(X - 1e-6).sum()
    assert_allclose(slope, change / 2e-6, rtol=1e-6)


def test_a_weight_of_zero_has_its_derivative():
    means, weights = np.array([-1, 0.5, 2]), jnp.array([0.6, 0, 0.4])
    slopes = jax.grad(lambda w: bg.Mixture(w, means, [1, 1, 1]).log_prob(0.8))(weights)
    densities = stats.norm.pdf(0.8, means)
    assert_allclose(slopes, densities / (densities @ weights), rtol=1e-5)


def test_a_weight_of_zero_does_not_hide_the_other_components():
    mixture = bg.Mixture([1, 0], [0, 100], [1, 1])
    assert_allclose(mixture.log_prob(100), stats.norm.logpdf(100))


@pytest.mark.parametrize("model", [bg.LDA(), bg.BayesianQDA(n_draws=5)], ids=str)
@pytest.mark.parametrize("name", ["weights_", "means_", "covariances_", "kept_features_"])
def test_fitted_attributes_cannot_be_changed(model, name):
    X, y = two()
    before = model.fit(X, y).predict_proba(X)
    for fit in model, pickle.loads(pickle.dumps(model)):
        with pytest.raises(AttributeError, match=name):
            setattr(fit, name, getattr(fit, name).copy())
        with pytest.raises(ValueError, match="read-only"):
            getattr(fit, name)[0] = 0
        with pytest.raises(ValueError, match="read-only"):
            fit.mixture_.means[0] = 0
        with pytest.raises(AttributeError, match="replace"):
            fit.mixture_.weights = np.array([0.9, 0.1])
        assert_array_equal(fit.predict_proba(X), before)


def test_a_search_cannot_be_edited_either():
    search = bg.GDASearch(["EEE", "VVV"]).fit(*two())
    with pytest.raises(AttributeError, match="means_"):
        search.means_ = np.zeros((2, 2))
