"""Many features, where factorisations go in pieces and products in panels."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import two

import bayesgda as bg
from bayesgda.backend.linalg import cholesky
from bayesgda.posterior.model import log_prior


def test_large_stacks_never_reach_lapack_whole():
    roots = np.random.default_rng(0).normal(size=(3, 2, 40, 80))
    matrices = roots @ roots.mT
    with jax.enable_x64(True):
        assert_allclose(jax.jit(cholesky)(matrices), np.linalg.cholesky(matrices), atol=1e-10)
        program = jax.jit(cholesky).trace(matrices).lower(lowering_platforms=("cpu",)).as_text()
    assert re.findall(r"potrf.*?: \(tensor<(\w+)>", program) == ["1x40x40xf64"]


@pytest.mark.parametrize("n", [300, 5000])
def test_em_and_densities_match_scipy(n):
    X, y = two(n, 70, gap=12)
    fit = bg.GMM(2, init=y).fit(X)
    normals = [
        stats.multivariate_normal(X[y == k].mean(0), np.cov(X[y == k].T, ddof=0)) for k in (0, 1)
    ]
    expected = np.log(0.5) + np.logaddexp(*(normal.logpdf(X) for normal in normals))
    assert_allclose(fit.score_samples(X), expected, rtol=1e-7)
    assert_allclose(fit.log_likelihood_, expected.sum(), rtol=1e-9)


def test_the_prior_s_density_matches_scipy():
    prior = bg.NormalInverseWishart(mean=0, mean_strength=1, df=50, scale=9)
    fit = bg.BayesianQDA(prior=prior, random_state=0).fit(*two(50, 40))
    posterior = fit.fitted_model().posterior
    draw = posterior.few_draws(1)
    pairs = zip(draw.means[0], draw.covariances[0], strict=True)
    expected = sum(stats.multivariate_normal(cov=s).logpdf(m) for m, s in pairs)
    assert_allclose(log_prior(posterior.candidates.models[0], draw, None)["means"], expected)


@pytest.mark.parametrize(("noise", "is_kept"), [(0.0, False), (1e-9, True), (1e-3, True)])
def test_a_sum_among_many_columns_is_told_from_a_near_one(noise, is_kept):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(900, 50)).cumsum(1) * np.geomspace(1e-3, 1e3, 50)
    X[:, 40] = X[:, :40] @ rng.normal(size=40)
    X[:, 40] += noise * X[:, 40].std() * rng.normal(size=900)
    kept = bg.GDA("diag").fit(X, np.arange(900) % 2).kept_features_
    assert kept.tolist() == [j for j in range(50) if is_kept or j != 40]


@pytest.mark.slow
def test_a_wide_table_of_repeats_on_all_cores_equals_its_weighted_rows():
    rng = np.random.default_rng(0)
    labels = np.arange(3000) % 2
    X = rng.normal(size=(3000, 100)) + 0.3 * labels[:, None]
    options = {"n_components": 2, "tol": 0, "max_iter": 3}
    repeated = bg.GMM(init=np.tile(labels, 3), **options).fit(np.tile(X, (3, 1)))
    weighted = bg.GMM(init=labels, **options).fit(X, sample_weight=np.full(3000, 3.0))
    assert_allclose(repeated.covariances_, weighted.covariances_, atol=1e-10)
    assert_allclose(repeated.log_likelihood_, 3 * repeated.score_samples(X).sum())
