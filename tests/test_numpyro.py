"""The model's parts inside a user's own NumPyro program, against SciPy and known truth."""

import runpy

import jax
import numpy as np
import pytest
from calibration import CONJUGATE, Case, Parameters, draw_prior, log_likelihood, quantities
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, Predictive, init_to_median
from numpyro.infer.util import log_density
from scipy import stats
from support import ROOT, learned_prior, two

import bayesgda as bg
from bayesgda.core.structures import CODES

CASES = [
    *(Case(code, "nuts", prior="structured") for code in CODES),
    *(Case(code, "nuts", prior=prior) for code in CONJUGATE for prior in ("plain", "hierarchical")),
]
QUICK = {
    "EEV nuts classifier structured",
    "EEE nuts classifier",
    "VII nuts classifier hierarchical",
}


@pytest.mark.parametrize(
    "case",
    [case if str(case) in QUICK else pytest.param(case, marks=pytest.mark.slow) for case in CASES],
    ids=str,
)
def test_sampled_parameters_follow_the_documented_prior(case):
    def draw(key):
        sample = handlers.seed(bg.numpyro.sample_mixture, key)
        mixture = sample(2, 3, case.code, case.public_prior())
        return Parameters(mixture.weights, mixture.means, mixture.covariances)

    with jax.enable_x64(True):
        ours = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0, impl="philox4x32"), 3000))
        ours = jax.tree.map(np.asarray, ours)
    expected = draw_prior(case, 3000, np.random.default_rng(0))
    (names, first), (_, second) = quantities(case, ours), quantities(case, expected)
    p_values = stats.ks_2samp(first.round(6), second.round(6), method="asymp").pvalue
    assert p_values.min() > 1e-5, names[p_values.argmin()]


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("df", [None, 4.0])
def test_observed_rows_have_their_likelihood(traced, df):
    rng = np.random.default_rng(0)
    covariances = stats.invwishart(6, np.eye(3)).rvs(2, rng)
    mixture = bg.Mixture([0.3, 0.7], rng.normal(size=(2, 3)), covariances, df)
    X, y = rng.normal(size=(8, 3)), np.array([0, 1, -1, -1, 1, 0, -1, 1])
    X[0, 0] = X[2, 1:] = np.nan
    weights = np.arange(8) % 3

    def density(X, y):
        def model():
            bg.numpyro.observe(mixture, X, y, sample_weight=weights)

        return log_density(model, (), {}, {})[0]

    with jax.enable_x64(True):
        value = float((jax.jit(density) if traced else density)(X, y))
    truth = Parameters(mixture.weights, mixture.means, covariances, df and np.array(df))(None)
    expected = log_likelihood(truth, X.repeat(weights, axis=0), y.repeat(weights))
    assert_allclose(value, expected[0], rtol=1e-10)


def test_subclasses_and_missing_labels():
    mixture = bg.Mixture([0.2, 0.3, 0.5], [-1, 0, 2], [1, 1, 1])
    with jax.enable_x64(True), handlers.trace() as trace:
        bg.numpyro.observe(
            mixture, [[0.5]] * 3, [0, 1, np.nan], component_class=[0, 0, 1], name="a"
        )
        terms = np.asarray(trace["a"]["fn"].log_factor)
    joint = mixture.weights * stats.norm.pdf(0.5, [-1, 0, 2])
    assert_allclose(np.exp(terms), [joint[:2].sum(), joint[2], joint.sum()])


@pytest.mark.slow
def test_a_program_of_the_two_parts_has_the_estimator_s_posterior_in_float32():
    X, y = two(15, gap=2)
    exact = bg.BayesianQDA(prior=bg.NormalInverseWishart(), random_state=0).fit(X, y)

    def model():
        bg.numpyro.observe(bg.numpyro.sample_mixture(2, 2, X=X, y=y), X, y)

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = mcmc.get_samples()
    assert_allclose(draws["means"].mean(0), exact.means_, atol=0.03)
    assert_allclose(draws["means"].std(0), exact.draws_.means.std((0, 1)), rtol=0.1)
    assert_allclose(
        (draws["cholesky"] @ draws["cholesky"].mT).mean(0), exact.covariances_, atol=0.05
    )
    assert Predictive(model, num_samples=5)(jax.random.key(0))["means"].shape == (5, 2, 2)


@pytest.mark.slow
def test_the_example_finds_which_feature_varies_by_site():
    program = runpy.run_path(str(ROOT / "models" / "sites.py"))
    X, y, site, truth = program["simulate"](n_sites=5, n_rows=60, seed=1)
    kernel = NUTS(program["model"], init_strategy=init_to_median)
    mcmc = MCMC(kernel, num_warmup=300, num_samples=400, progress_bar=False)
    with jax.enable_x64(True):
        mcmc.run(jax.random.key(0), X, y, site, 2)
        draws = jax.tree.map(np.asarray, mcmc.get_samples())
    varying, steady = draws["between"].T
    realised = np.sqrt(truth[..., 0].var(0, ddof=1).mean())  # five sites need not have an sd of 1
    assert np.quantile(varying, 0.05) < realised < np.quantile(varying, 0.95)
    assert steady.mean() < 0.3 < varying.mean()
    errors = (draws["site_means"].mean(0) - truth) / draws["site_means"].std(0)
    assert np.abs(errors).max() < 4


def test_refusals():
    X, y = two()
    mixture = bg.QDA().fit(X, y).mixture_
    learned = learned_prior()
    for message, action in [
        ("leaves out mean, mean_strength, scale", lambda: bg.numpyro.sample_mixture(2, 2)),
        ("not one model", lambda: bg.numpyro.sample_mixture(2, 2, prior=learned)),
        (
            "StructuredPrior",
            lambda: bg.numpyro.sample_mixture(2, 2, "VEV", bg.HierarchicalPrior(), X=X),
        ),
        ("Column 1 of X does not vary", lambda: bg.numpyro.sample_mixture(2, 2, X=X * [1, 0])),
        (r"shape \(n, 2\)", lambda: bg.numpyro.observe(mixture, X[:, :1])),
        ("class numbers", lambda: bg.numpyro.observe(mixture, X, y + 1)),
        ("class numbers", lambda: bg.numpyro.observe(mixture, X, y.astype(str))),
        ("100 rows", lambda: bg.numpyro.observe(mixture, X, y[1:])),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
