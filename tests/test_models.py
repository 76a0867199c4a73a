"""The packaged log-densities against the textbook programs, and priors written as functions."""

import runpy
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import stats
from support import ROOT, build_prior, two

import bayesgda as bg
from bayesgda.core.moments import Moments
from bayesgda.core.rows import pack
from bayesgda.posterior.model import model as packaged_model
from bayesgda.posterior.target import Target

K, D = 3, 2


def program(name):
    return runpy.run_path(str(ROOT / "models" / f"{name}.py"))


@pytest.mark.parametrize(
    ("name", "code", "by_row"),
    [("lda", "EEE", False), ("qda", "VVV", False), ("qda", "VVV", True), ("mixture", "VVV", True)],
)
def test_packaged_log_density_is_the_textbook_one(name, code, by_row):
    rng = np.random.default_rng(0)
    X, y = rng.normal(1, 2, (20, D)), rng.integers(K, size=20)
    moments = Moments.of_rows(X, y, None, K)
    prior = build_prior(bg.NormalInverseWishart(0, 0.1, D + 2, 1), code, K, D)
    labels = None if name == "mixture" else y
    target = Target(prior, pack(X, labels, None, X.mean(0)) if by_row else moments, np.arange(K))
    textbook, arguments = program(name)["model"], (X, K) if labels is None else (X, y, K)

    @jax.jit
    def both(values):
        own = {**values, "cholesky": values["cholesky"][0]} if name == "lda" else values
        packaged = log_density(packaged_model, (target,), {}, values)[0]
        return packaged, log_density(textbook, arguments, {}, own)[0]

    for _ in range(3):
        covariances = stats.invwishart(5, 4 * np.eye(D)).rvs(K, rng)[: 1 if name == "lda" else K]
        values = {
            "weights": rng.dirichlet(np.ones(K)),
            "means": rng.normal(size=(K, D)),
            "cholesky": np.linalg.cholesky(covariances),
        }
        with jax.enable_x64(True):
            packaged, expected = map(float, both(values))
        assert packaged == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize(
    ("name", "variable"), [("lkj", "scales"), ("pooled", "pooling"), ("horseshoe", "effects")]
)
@pytest.mark.slow
def test_example_prior_fits(name, variable):
    X, y = two(n=30, d=3, gap=2.0)
    model = bg.BayesianQDA(
        prior=program(name)["prior"], n_chains=2, n_warmup=200, n_draws=200, random_state=0
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The chains have not mixed")  # 400 draws are too few
        model.fit(X, y)
    assert model.inference_ == "nuts"
    assert model.diagnostics_.r_hat < 1.06
    assert model.diagnostics_.n_divergent == 0
    mle = bg.QDA().fit(X, y)
    np.testing.assert_allclose(model.means_, mle.means_, atol=0.3)
    assert np.abs(model.predict_proba(X) - mle.predict_proba(X)).mean() < 0.1
    assert variable in model.to_arviz().posterior


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"means": np.zeros(2)}, r"means of shape \(2,\).*must be \(2, 2\)"),
        ({"covariances": np.ones((2, 3, 3))}, r"covariances of shape.*\(2, 2, 2\) or \(2, 2\)"),
        ({"weights": np.ones(3) / 3}, r"weights of shape \(3,\).*must be \(2,\)"),
        ({"scales": np.ones(2)}, "must return a dict with 'means', 'covariances'"),
        ({"covariances": -np.eye(2)}, "positive-definite covariances"),
        ({"weights": np.ones(2)}, "weights that sum to 1"),
    ],
)
def test_prior_function_with_wrong_output_is_explained(changes, message):
    def prior(K, d):
        means = numpyro.sample("means", dist.Normal().expand([K, d]))
        return {"means": means, "covariances": jnp.eye(d), **changes}

    with pytest.raises(ValueError, match=message):
        bg.BayesianQDA(prior=prior).fit(*two())


def test_prior_function_that_returns_nothing_is_explained():
    with pytest.raises(ValueError, match=r"must return a dict.*got NoneType"):
        bg.BayesianQDA(prior=lambda K, d: None).fit(*two())


def test_discrete_variable_is_refused_by_name():
    def prior(K, d):
        switch = numpyro.sample("switch", dist.Bernoulli(0.5))
        return {"means": switch * jnp.ones((K, d)), "covariances": jnp.eye(d)}

    with pytest.raises(ValueError, match="discrete variable 'switch'"):
        bg.BayesianQDA(prior=prior).fit(*two())
