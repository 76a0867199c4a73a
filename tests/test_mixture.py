"""`Mixture` against SciPy, simulation and numerical integration."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import bayesgda as bg


def random_mixture(K, d, seed, df=None):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(K, d, d + 2))
    weights = rng.dirichlet(np.full(K, 3.0))
    return bg.Mixture(weights, 2 * rng.normal(size=(K, d)), roots @ roots.mT / d, df)


def scipy_density(mixture, x):
    parts = zip(mixture.weights, mixture.means, mixture.covariances, strict=True)
    if mixture.df is None:
        return sum(w * stats.multivariate_normal(m, s).pdf(x) for w, m, s in parts)
    return sum(w * stats.multivariate_t(m, s, mixture.df[0]).pdf(x) for w, m, s in parts)


@pytest.mark.parametrize("df", [None, 3.0])
def test_density_matches_scipy(df):
    mixture, x = random_mixture(3, 4, 0, df), np.random.default_rng(1).normal(size=(5, 7, 4))
    values = mixture.log_prob(x.tolist())
    assert isinstance(values, np.ndarray)
    assert_allclose(values, np.log(scipy_density(mixture, x)), rtol=1e-12)


@pytest.mark.parametrize("df", [None, 3.0])
@pytest.mark.parametrize("d", [5, 30])
def test_missing_cells_are_integrated_out(df, d):
    mixture, rng = random_mixture(2, d, 0, df), np.random.default_rng(1)
    x = np.where(rng.random((20, d)) < 0.5, np.nan, rng.normal(size=(20, d)))
    x[:, 0] = 1.0
    expected = [
        scipy_density(mixture.marginal(np.flatnonzero(~np.isnan(row))), row[~np.isnan(row)])
        for row in x
    ]
    assert_allclose(mixture.log_prob(x), np.log(expected), rtol=1e-9)
    assert_allclose(mixture.log_prob(np.full(d, np.nan)), 0, atol=1e-10)


@pytest.mark.parametrize("df", [None, 12.0])
def test_samples_have_the_stated_moments(df):
    mixture = random_mixture(3, 2, 2, df)
    x, labels = mixture.sample(200_000, random_state=0)
    assert_allclose(x.mean(0), mixture.mean, atol=0.03)
    assert_allclose(np.cov(x.T), mixture.covariance, atol=0.1)
    assert_allclose(np.bincount(labels[:20_000]) / 20_000, mixture.weights, atol=0.015)


@pytest.mark.parametrize("df", [None, 4.0])
def test_marginal_integrates_and_conditional_divides(df):
    mixture = random_mixture(3, 2, 3, df)
    area = integrate.quad(lambda t: scipy_density(mixture, [t, 0.7]), -np.inf, np.inf)[0]
    assert_allclose(np.exp(mixture.marginal(1).log_prob(0.7)), area, rtol=1e-7)
    joint = scipy_density(mixture, [-0.4, 0.7])
    assert_allclose(np.exp(mixture.condition(1, 0.7).log_prob(-0.4)), joint / area, rtol=1e-7)


def test_linear_combination_is_a_convolution():
    a, b = random_mixture(2, 1, 4), random_mixture(3, 1, 5)
    total = 2 * a - 0.5 * b + 1
    assert_allclose(total.weights, np.kron(a.weights, b.weights))

    def integrand(t):
        return scipy_density(a, (0.3 - 1 + 0.5 * t) / 2) / 2 * scipy_density(b, t)

    assert_allclose(np.exp(total.log_prob(0.3)), integrate.quad(integrand, -40, 40)[0], rtol=1e-7)


def test_algebra_agrees_with_simulation():
    a, b = random_mixture(2, 3, 6), random_mixture(3, 3, 7)
    row = np.array([1.0, -2.0, 0.5])
    simulated = (3 * a.sample(20_000, 0)[0] - b.sample(20_000, 1)[0] / 2) @ row
    assert stats.kstest(simulated, (row @ (3 * a - b / 2)).cdf).pvalue > 0.01


@pytest.mark.parametrize("df", [None, 2.0])
def test_cdf_integrates_and_quantile_inverts(df):
    mixture = random_mixture(3, 1, 8, df)
    area = integrate.quad(lambda t: scipy_density(mixture, t), -np.inf, 0.5)[0]
    assert_allclose(mixture.cdf(0.5), area, rtol=1e-7)
    levels = np.array([1e-12, 0.01, 0.5, 0.999])
    assert_allclose(mixture.cdf(mixture.quantile(levels)), levels, rtol=1e-9)
    assert mixture.quantile([0, 1]).tolist() == [-np.inf, np.inf]


def test_methods_work_under_jit_vmap_and_grad():
    def at(shift, like=jnp):
        a = bg.Mixture([0.3, 0.7], like.array([[0.0, 1.0], [2.0, 0.0]]) * shift, [np.eye(2)] * 2)
        b = (shift * a + a).condition(1, shift)
        return b.log_prob(0.5) + b.cdf(shift) + b.quantile(0.3) + a.marginal(0).covariance[0, 0]

    values = jax.jit(jax.vmap(jax.value_and_grad(at)))(jnp.array([1.0, 1.5]))
    assert values[0].dtype == jnp.float32
    assert_allclose(values[0], [at(1.0, np), at(1.5, np)], rtol=1e-4)
    assert_allclose(values[1][1], (at(1.501, np) - at(1.499, np)) / 0.002, rtol=1e-3)


def test_a_mixture_passes_through_jit_and_to_numpyro():
    mixture = random_mixture(3, 2, 9)
    x, _ = jax.jit(lambda m, key: m.sample(20_000, key))(mixture, jax.random.key(0))
    assert_allclose(x.mean(0), mixture.mean, atol=0.1)
    assert_allclose(mixture.to_numpyro().log_prob(x[:5]), mixture.log_prob(x[:5]), rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bg.Mixture([0.5, 0.6], [0, 1], [1, 1]), "sum to 1"),
        (lambda: bg.Mixture([1.5, -0.5], [0, 1], [1, 1]), "non-negative"),
        (lambda: bg.Mixture([1], [[0, 0]], [[[1, 2], [2, 1]]]), "positive definite"),
        (lambda: bg.Mixture([1], [[0, 0]], [[[1, 0.5], [0, 1]]]), "symmetric"),
        (lambda: bg.Mixture([1], [[0, 0]], [1]), "shapes"),
        (lambda: 0 * random_mixture(2, 2, 0), "full rank"),
        (lambda: random_mixture(2, 2, 0, 3.0) + random_mixture(2, 2, 0), "Student-t"),
        (lambda: random_mixture(1001, 1, 0) + random_mixture(1000, 1, 0), "limit is 1,000,000"),
        (lambda: random_mixture(2, 2, 0).cdf(0), "one dimension"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
