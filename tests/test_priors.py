"""Priors that are functions, priors that name the components, and priors used out of place."""

import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from fixtures import make
from numpy.testing import assert_allclose
from support import ROOT, learned_prior, two

import bayesgda as bg

pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")

SHORT = {"n_chains": 2, "n_warmup": 150, "n_draws": 200, "random_state": 0}


def uncorrelated(K, d):
    means = numpyro.sample("means", dist.Normal(0, 10).expand([K, d]))
    variances = numpyro.sample("variances", dist.InverseGamma(1, 1).expand([K, d]))
    return {"means": means, "covariances": variances[..., None] * jnp.eye(d)}


@pytest.mark.slow
@pytest.mark.parametrize(("code", "d"), [("VVI", 2), ("VVI", 3), ("EEE", 2), ("VVV", 1)])
def test_a_function_alone_sets_the_covariances(code, d):
    X, y = two(400, d)
    X[y == 1] *= 3
    fit = bg.BayesianGDA(code, prior=uncorrelated, **SHORT).fit(X, y)
    assert_allclose(fit.mixture_.variances, [X[y == k].var(0) for k in (0, 1)], rtol=0.03)
    assert ("Gaussian, V;" if d == 1 else "Gaussian, VVI;") in str(fit)


def apart(means, sizes):
    rng = np.random.default_rng(0)
    return rng.normal(np.repeat(means, sizes))[:, None]


@pytest.mark.parametrize("sizes", [(60, 140), (140, 60)])
@pytest.mark.slow
def test_a_function_that_names_the_components_gets_them(sizes):
    def named(K, d):
        means = numpyro.sample("means", dist.Normal(np.array([[-5.0], [5.0]]), 0.3))
        return {"means": means, "covariances": numpyro.sample("v", dist.LogNormal()) * np.eye(1)}

    fit = bg.BayesianGMM(2, prior=named, **SHORT).fit(apart([-5, 5], sizes))
    assert_allclose(fit.means_[:, 0], [-5, 5], atol=0.25)
    assert_allclose(fit.weights_, np.array(sizes) / 200, atol=0.02)


@pytest.mark.slow
def test_an_ordering_names_the_components_too():
    def ordered(K, d):
        means = numpyro.sample(
            "means", dist.ImproperUniform(dist.constraints.ordered_vector, (), (K,))
        )
        return {"means": means[:, None], "covariances": np.eye(1)}

    fit = bg.BayesianGMM(4, prior=ordered, **SHORT).fit(apart([-9, -3, 3, 9], [30, 80, 20, 50]))
    assert_allclose(fit.means_[:, 0], [-9, -3, 3, 9], atol=0.5)


@pytest.mark.slow
def test_a_function_that_treats_components_alike_is_relabelled():
    fit = bg.BayesianGMM(3, prior=uncorrelated, **SHORT).fit(apart([-8, 0, 8], [30, 110, 60]))
    assert_allclose(fit.means_[:, 0], [0, 8, -8], atol=0.5)


@pytest.mark.parametrize("flip", [1, -1])
@pytest.mark.parametrize(
    "prior",
    [
        bg.NormalInverseWishart(mean=[[-5.0], [5.0]], mean_strength=5),
        bg.NormalInverseWishart(df=40, scale=[[[40.0]], [[360.0]]]),
        bg.NormalInverseWishart(concentration=[30, 70]),
    ],
    ids=["mean", "scale", "concentration"],
)
def test_any_setting_that_differs_names_the_components(prior, flip):
    rng = np.random.default_rng(0)
    X = np.r_[rng.normal(-10, 1, 60), rng.normal(10, 3, 140)][:, None]
    if np.ndim(prior.mean):
        prior = bg.NormalInverseWishart(mean=flip * np.array(prior.mean), mean_strength=5)
    fit = bg.BayesianGMM(2, prior=prior, **SHORT).fit(flip * X)
    assert_allclose(fit.weights_, [0.3, 0.7], atol=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("as_function", [False, True])
def test_components_that_a_prior_leaves_unnamed_are_still_relabelled(as_function):
    centres = np.array([[0.0], [-10.0], [0.0]])

    def function(K, d):
        return {"means": numpyro.sample("means", dist.Normal(centres, 2)), "covariances": np.eye(1)}

    prior = function if as_function else bg.NormalInverseWishart(centres, 0.25, df=200, scale=200)
    X = apart([-10, -1, 1], [30, 20, 20])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bg.SamplingWarning)
        means = bg.BayesianGMM(3, prior=prior, random_state=0).fit(X).means_[:, 0]
    assert means[1] == pytest.approx(-10, abs=0.5)
    assert abs(means[0] - means[2]) > 0.25  # left to switch, they agree to within 0.05


def test_a_learned_prior_serves_only_the_structures_that_it_can():
    (X, y), of_qda, of_lda = make.table(), learned_prior("learned_again"), learned_prior("learned")
    with pytest.raises(ValueError, match="its own covariance, but EEE has one"):
        bg.BayesianLDA(prior=of_qda).fit(X, y)
    for code in "VEE", "EEV", "VVI":
        with pytest.raises(ValueError, match=f"for EEE or VVV, not {code}"):
            bg.BayesianGDA(code, prior=of_lda).fit(X, y)
    again = bg.BayesianLDA(prior=of_lda).fit(X, y)
    saved = bg.load(ROOT / "tests" / "fixtures" / "format_1" / "learned.nc")
    assert_allclose(again.predict_proba(X), saved.predict_proba(X))


def test_a_sampled_conjugate_fit_reports_its_own_draws():
    X, y = two(8, gap=2)
    prior = bg.NormalInverseWishart()
    fit = bg.BayesianQDA(prior=prior, inference="gibbs", n_draws=2, random_state=0).fit(X, y)
    draws = fit.draws_
    assert_allclose(fit.means_, draws.means.mean((0, 1)))
    assert_allclose(fit.score_samples(X), np.log(np.exp(draws.log_prob(X)).mean((0, 1))))
    exact = bg.BayesianQDA(prior=prior).fit(X, y)
    assert np.abs(fit.predict_proba(X) - exact.predict_proba(X)).max() > 0.01
    assert fit.log_evidence_ == exact.log_evidence_


def tilted(K, d):
    means = numpyro.sample("means", dist.Normal(0, 5).expand([K, d]))
    numpyro.factor("pull", -(means**2).sum())
    return {"means": means, "covariances": np.eye(d)}


def improper(K, d):
    flat = dist.ImproperUniform(dist.constraints.real, (K, d), ())
    return {"means": numpyro.sample("means", flat), "covariances": np.eye(d)}


def masked(K, d):
    means = numpyro.sample("means", dist.Normal().mask(False).expand([K, d]))
    return {"means": means, "covariances": np.eye(d)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "reason"), [(tilted, "'pull'"), (improper, "improper"), (masked, "mask")]
)
def test_a_prior_that_cannot_be_simulated_says_so_and_still_exports(prior, reason):
    X, y = two()
    fit = bg.BayesianLDA(prior=prior, **SHORT).fit(X, y)
    with pytest.raises(ValueError, match=f"cannot be simulated.*{reason}"):
        fit.sample_prior()
    groups = set(fit.to_arviz(X, y).children)
    assert {"log_likelihood", "posterior_predictive", "log_prior"} <= groups
    assert not {"prior", "prior_predictive"} & groups


@pytest.mark.slow
def test_a_function_may_call_its_variables_anything():
    names = "x", "y", "tilt", "axes", "volumes", "weights", "feature", "draw"

    def prior(K, d):
        with numpyro.plate("parts", 3):
            parts = [
                numpyro.sample(name, dist.Normal().expand([K, d]).to_event(2)) for name in names
            ]
        return {"means": sum(parts).sum(0), "covariances": np.eye(d)}

    X, y = two(10)
    fit = bg.BayesianLDA(prior=prior, **SHORT).fit(X, y)
    tree = fit.to_arviz(X, y)
    for name in "x", "y", "tilt", "axes", "volumes", "feature_", "draw_":
        assert tree["posterior"][name].shape == (2, 200, 3, 2, 2)
        assert "row" not in tree["posterior"][name].dims
    assert tree["posterior"]["weights"].dims == ("chain", "draw", "component")
    tilt = tree["posterior"]["tilt"].to_numpy()
    assert_allclose(tree["log_prior"]["tilt"], -(tilt**2 + np.log(2 * np.pi)).sum((2, 3, 4)) / 2)
    assert fit.sample_prior(2000, 0).means.var() == pytest.approx(24, rel=0.1)
