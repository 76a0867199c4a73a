"""Every layout of `Covariance` against its matrices written out, and what a fit never builds."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import two

import bayesgda as bg
from bayesgda.core.covariance import DenseCovariance, DiagonalCovariance
from bayesgda.core.scatter import DenseScatter

K = 3


def example(layout, sharing, d, df=None):
    """Return a mixture, and its covariances (K, d, d) as NumPy alone gives them."""
    rng = np.random.default_rng(d)
    n = K if sharing == "own" else 1
    root = np.tril(rng.normal(size=(n, d, d)) / d, -1) * (layout == "dense")
    root += np.eye(d) * rng.uniform(0.5, 2, (n, 1, d))
    sizes = rng.uniform(0.5, 2, K) if sharing == "proportional" else None
    if layout == "dense":
        sigma = DenseCovariance(root, K // n, sizes)
    else:
        sigma = DiagonalCovariance(root.diagonal(axis1=1, axis2=2), K // n, sizes)
    matrices = (root @ root.mT) * (np.ones(K) if sizes is None else sizes**2)[:, None, None]
    df = None if df is None else np.full(K, df)
    return bg.Mixture.of(np.array([0.2, 0.3, 0.5]), rng.normal(size=(K, d)), sigma, df), matrices


def every_layout(test):
    test = pytest.mark.parametrize("layout", ["dense", "diagonal"])(test)
    test = pytest.mark.parametrize("sharing", ["own", "shared", "proportional"])(test)
    return pytest.mark.parametrize("d", [3, 20])(test)


@every_layout
def test_linear_algebra(layout, sharing, d):
    mixture, matrices = example(layout, sharing, d)
    sigma, rng = mixture.sigma, np.random.default_rng(0)
    lower, vectors = np.linalg.cholesky(matrices), rng.normal(size=(K, d, 5))
    assert_allclose(sigma.matrices, matrices, atol=1e-12)
    assert_allclose(sigma.cholesky, lower, atol=1e-12)
    assert_allclose(sigma.variances, matrices.diagonal(axis1=1, axis2=2))
    assert_allclose(sigma.log_determinants, np.linalg.slogdet(matrices)[1])
    assert_allclose(sigma.colour(vectors), lower @ vectors)
    assert_allclose(sigma.whiten(vectors), np.linalg.solve(lower, vectors))
    assert_allclose(sigma.unwhiten_slopes(vectors), np.linalg.solve(lower.mT, vectors))
    assert_allclose(sigma.precision().matrices @ matrices, [np.eye(d)] * K, atol=1e-10)
    scatters = vectors @ vectors.mT
    traces = np.trace(np.linalg.solve(matrices, scatters), axis1=1, axis2=2)
    assert_allclose(sigma.relative_trace(DenseScatter(scatters)), traces)
    assert_allclose(sigma.select(np.array([2, 0])).matrices, matrices[[2, 0]], atol=1e-12)


@every_layout
@pytest.mark.parametrize("df", [None, 5.0])
def test_densities_with_gaps_match_scipy(layout, sharing, d, df):
    (mixture, matrices), rng = example(layout, sharing, d, df), np.random.default_rng(0)
    X = rng.normal(size=(6, d))
    X[:3, 1:] = np.where(rng.random((3, d - 1)) < 0.6, np.nan, X[:3, 1:])
    family = stats.multivariate_normal if df is None else lambda *a: stats.multivariate_t(*a, df)
    for x, value in zip(X, mixture.log_prob(X), strict=True):
        seen = ~np.isnan(x)
        parts = [
            family(mean[seen], matrix[np.ix_(seen, seen)]).logpdf(x[seen])
            for mean, matrix in zip(mixture.means, matrices, strict=True)
        ]
        assert_allclose(value, special.logsumexp(parts, b=mixture.weights))
    assert_allclose(mixture.log_prob(X[3:]), mixture.log_prob(X)[3:])


@every_layout
def test_every_operation_equals_that_of_the_matrices_written_out(layout, sharing, d):
    mixture, matrices = example(layout, sharing, d)
    plain = bg.Mixture(mixture.weights, mixture.means, matrices)
    scale, matrix = np.linspace(-2.1, 2.5, d), np.random.default_rng(0).normal(size=(2, d))
    for operation in (
        lambda m: m.marginal([2, 0]),
        lambda m: m.condition([1], [0.3]),
        lambda m: m.affine(matrix, 1.0),
        lambda m: scale * m,
        lambda m: m + m,
        lambda m: m - plain,
    ):
        ours, expected = operation(mixture), operation(plain)
        for name in "weights", "means", "cholesky":
            assert_allclose(getattr(ours, name), getattr(expected, name), atol=1e-10)
    assert_allclose(mixture.sample(50, 0)[0], plain.sample(50, 0)[0])


def peak_megabytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "model", [bg.LDA(), bg.BayesianLDA(prior=bg.NormalInverseWishart())], ids=str
)
def test_a_shared_covariance_is_held_once(model):
    """A matrix for each of these classes would take 305 MB."""
    y = np.arange(2000) % 1000
    X = np.random.default_rng(0).normal(size=(2000, 200))
    gappy = np.where(np.eye(5, 200), np.nan, X[:5])

    def use():
        model.fit(X, y).partial_fit(X[:10], y[:10])
        model.predict_proba(X[:5]), model.score_samples(gappy), model.sample(5), model.volumes_

    assert peak_megabytes(use) < 100


@pytest.mark.parametrize("model", [bg.GDA("VVI"), bg.BayesianGDA("EEI", n_draws=5)], ids=str)
def test_a_diagonal_model_builds_no_matrix(model):
    """One matrix over these columns would take 191 MB."""
    X, y = two(10, 5000)
    gappy = np.where(np.eye(5, 5000), np.nan, X[:5])

    def use():
        model.fit(X, y)
        model.predict_proba(gappy), model.impute(gappy, n_draws=2), model.sample(5), str(model)
        model.volumes_, model.shapes_, (2 * model.mixture_).condition(0, 0.0)
        if hasattr(model, "draws_"):
            model.draws_.log_prob(X[:2])

    assert peak_megabytes(use) < 60


def test_pooled_moments_cannot_be_extended_with_a_covariance_for_each_class():
    model = bg.GDA("EEE").fit(*two())
    with pytest.raises(ValueError, match="only the pooled scatter"):
        model.set_params(covariance_type="VVV").partial_fit(*two(seed=1))
