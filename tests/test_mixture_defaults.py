"""What a Bayesian mixture does by default: its prior's scales, its starts, and an unknown size."""

import itertools

import arviz_stats
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score
from support import build_prior, load

import bayesgda as bg
from bayesgda.backend.random import Stream, new_key
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DenseScatter
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.dataset import Dataset
from bayesgda.mle.problem import Problem
from bayesgda.posterior.births import create_or_dissolve
from bayesgda.posterior.collapsed import move_rows
from bayesgda.posterior.rivals import replace_stragglers
from bayesgda.posterior.starts import rival_maxima

FEW = {"n_chains": 2, "n_draws": 150, "n_warmup": 100, "random_state": 0}
short_chains = pytest.mark.filterwarnings("ignore::bayesgda.SamplingWarning")


def correlated():
    """Return two clusters, 6 sds apart in one column, under a common factor with an sd of 50."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    X[100:, 0] += 6
    return X + 50 * rng.normal(size=(200, 1)), np.arange(200) // 100


def first_fit(X, y, code, n_subclasses, df=None):
    """Return the EM run from which a prior takes its scales."""
    spec = Specification(Structure(*code), n_subclasses, df)
    problem = Problem.of(Dataset(X, y, None, has_gaps=np.isnan(X).any()), spec)
    return rival_maxima(problem, spec, np.random.default_rng(0), 4)[0]


@short_chains
@pytest.mark.parametrize(
    "model",
    [
        bg.BayesianQDA(prior=bg.NormalInverseWishart(), df=4, **FEW),
        pytest.param(
            bg.BayesianQDA(prior=bg.StructuredPrior(), df=4, **FEW), marks=pytest.mark.slow
        ),
        bg.BayesianGDA("VVI", df=4, **FEW),
        bg.BayesianGMM(3, df=4, **FEW),
    ],
    ids=["conjugate", "structured", "diagonal", "mixture"],
)
@pytest.mark.slow
def test_a_wild_cell_leaves_student_t_scales_alone(model):
    X, y = load_iris(return_X_y=True)
    clean = np.sort(model.fit(X, y).mixture_.variances[:, 2])
    X[0, 2] = -9999
    assert_allclose(np.sort(model.fit(X, y).mixture_.variances[:, 2]), clean, rtol=0.35)


def test_a_wild_row_takes_no_student_t_component():
    X, y = load_iris(return_X_y=True)
    X[0] = 1e6
    assert adjusted_rand_score(y, bg.GMM(3, df=4, random_state=0).fit(X).predict(X)) > 0.8
    assert first_fit(X, None, "VVV", (3,), df=4).moments.overall()[1].max() < 4


def test_a_small_distant_cluster_is_not_taken_for_wild_rows():
    X = np.random.default_rng(0).normal(size=(410, 2))
    X += np.repeat([[0, 0], [8, 0], [0, 1e4]], [200, 200, 10], axis=0)
    assert bg.GMM(3, df=4, random_state=0).fit(X).means_.max() == pytest.approx(1e4, abs=2)


@pytest.mark.parametrize("hidden", ["cells", "labels"])
def test_a_first_fit_keeps_narrow_directions(hidden):
    X, y = correlated()
    if hidden == "cells":
        X[np.random.default_rng(1).random(X.shape) < 0.15] = np.nan
    else:
        y[np.arange(200) % 10 > 0] = -1
    spectra = np.linalg.eigvalsh(first_fit(X, y, "VVV", (1, 1)).mixture.covariances)
    assert_allclose(spectra[:, :4], 1, atol=0.6)


def test_a_first_fit_does_not_collapse_on_few_complete_rows():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((30, 10)) < 0.2, np.nan, rng.normal(size=(30, 10)))
    run = first_fit(X, np.arange(30) % 2, "EEE", (1, 1))
    assert np.linalg.eigvalsh(run.mixture.covariances).min() > 0.02


# The default prior


@short_chains
@pytest.mark.parametrize(
    "code", ["EEE", "VVV", *(pytest.param(code, marks=pytest.mark.slow) for code in ("VEE", "EVV"))]
)
@pytest.mark.slow
def test_a_linear_map_of_the_columns_changes_neither_clusters_nor_covariances(code):
    X, y = correlated()
    unmix = np.eye(5)
    unmix[4, :4] = -1  # which leaves the common factor in the last column only
    model = bg.BayesianGMM(2, covariance_type=code, **FEW)
    spreads = []
    for table, to_common in (X, unmix), (X @ unmix, np.eye(5)):
        labels = model.fit(table).predict(table)
        assert adjusted_rand_score(y, labels) > 0.95
        covariance = to_common.T @ model.mixture_.covariances[labels[0]] @ to_common
        spreads.append((np.diag(covariance), model.prior_.mean_strength))
    assert_allclose(spreads[0][0], spreads[1][0], rtol=0.05)
    assert spreads[0][1] == pytest.approx(spreads[1][1], rel=0.02)


@short_chains
@pytest.mark.slow
def test_subclasses_survive_correlated_columns():
    X, _ = correlated()
    model = bg.BayesianGDA("VVV", n_subclasses=2, **FEW).fit(X, np.arange(200) % 2)
    contrasts = model.mixture_.means[:, 0] - model.mixture_.means[:, 1]
    assert_allclose(np.sort(contrasts), [0, 0, 6, 6], atol=0.7)


def test_a_classifier_s_conjugate_prior_keeps_its_diagonal_scale():
    X, y = correlated()
    prior = bg.BayesianQDA(prior=bg.NormalInverseWishart()).fit(X, y).prior_
    assert_allclose(prior.scale, np.diag((X[:100].var(0) + X[100:].var(0)) / 2))


@pytest.mark.parametrize("floor", [np.ones((2, 2)), np.ones((3, 2, 2)), np.eye(3)])
def test_a_floor_that_is_a_matrix_is_checked(floor):
    X, y = correlated()
    with pytest.raises(ValueError, match="floor"):
        bg.BayesianQDA(prior=bg.StructuredPrior(floor=floor)).fit(X[:, :2], y)


# Rival modes


def in_a_row(n_groups, seed=1):
    """Return equally spaced groups, so that any two neighbours merge about equally well."""
    centres = 12 * (np.arange(n_groups) - (n_groups - 1) / 2)
    return (np.random.default_rng(seed).normal(size=30 * n_groups) + centres.repeat(30))[:, None]


def test_chains_start_from_both_ways_to_merge():
    model = bg.BayesianGMM(2, random_state=0)
    with pytest.warns(bg.SamplingWarning, match="different modes"):
        model.fit(in_a_row(3))
    assert (model.draws_.means.min((2, 3)) < -9).mean() == pytest.approx(0.5, abs=0.05)


def test_a_mode_with_a_hundredth_of_the_mass_does_not_get_half_of_the_draws():
    fit = bg.BayesianGMM(3, random_state=1).fit(load("galaxies")[0])
    # The 72 central galaxies, and the prior's two rows for each component.
    assert fit.weights_[0] == pytest.approx((72 + 2) / (82 + 6), abs=0.05)


def test_mirror_images_are_rivals():
    x = in_a_row(3)
    with pytest.warns(bg.SamplingWarning, match="different modes"):
        bg.BayesianGMM(2, random_state=0).fit(np.vstack([x, -x]))


def test_a_rival_that_gets_no_chain_is_still_reported():
    model = bg.BayesianGMM(2, n_chains=1, random_state=0)
    with pytest.warns(bg.SamplingWarning, match="different modes"):
        model.fit(in_a_row(3))
    assert model.draws_.shape == (1, 1000)


def test_rivals_are_judged_under_the_prior():
    prior = bg.NormalInverseWishart(mean=[[-12], [6]], mean_strength=5, df=3, scale=1)
    means = bg.BayesianGMM(2, prior=prior, random_state=0).fit(in_a_row(3)).means_
    assert_allclose(means[:, 0], [-12, 6], atol=0.5)


def test_only_chains_far_behind_are_replaced():
    log_masses = np.array([[0.0, 2], [-30, -25], [-9, -1], [-20, -21]])
    assert replace_stragglers(log_masses).tolist() == [0, 0, 2, 2]


# An unknown number of components


@pytest.mark.parametrize("move", ["rows", "births"])
def test_a_move_alone_visits_partitions_in_proportion(move):
    n, K, n_steps, log_opening = 5, 3, 40_000, 0.4
    rng = np.random.default_rng(0)
    x, patterns = 1.5 * rng.normal(size=(2, n)), rng.normal(-1, 1, size=(3, n))
    settings = bg.NormalInverseWishart([0.3, 0], 0.5, 4.5, [[2, 0.5], [0.5, 1]], 1.5)
    prior = build_prior(settings, "VVV", K, 2).closed_form()

    def log_posterior(moments):
        return prior.condition(moments).log_normaliser() + log_opening * (moments.counts > 0).sum()

    def step(members, key):
        if move == "rows":
            openings = jnp.full(K + 2, np.log(1.5) + log_opening).at[K:].set(-np.inf)
            members = move_rows(prior, jnp.asarray(x), members, openings, Stream(key))
        else:
            arguments = jnp.asarray(x), members, jnp.asarray(patterns), log_posterior
            members = create_or_dissolve(prior, *arguments, Stream(key))
        return members, members.T @ members

    labellings = itertools.product(range(K), repeat=n)
    is_first = lambda z: list(dict.fromkeys(z)) == list(range(max(z) + 1))  # noqa: E731
    partitions = np.array([np.eye(K)[list(z)].T for z in labellings if is_first(z)])
    scores = [log_posterior(Moments.of_shares(x, each, DenseScatter)) for each in partitions]
    expected = np.tensordot(special.softmax(scores), partitions.mT @ partitions, 1)
    with jax.enable_x64(True):
        _, together = jax.lax.scan(step, partitions[0], jax.random.split(new_key(0), n_steps))
    assert_allclose(np.mean(np.asarray(together), 0), expected, atol=0.025)


def separated(K, d, n, seed):
    """Return clusters with covariances of their own, whose means are at least 8 sds apart."""
    rng, y = np.random.default_rng(seed), np.arange(n) % K
    means = rng.normal(size=(K, d))
    means *= 8 / min(np.linalg.norm(a - b) for a, b in itertools.combinations(means, 2))
    roots = rng.uniform(0.6, 1.3, (K, d, 1)) * np.linalg.qr(rng.normal(size=(K, d, d)))[0]
    return means[y] + np.einsum("ni,nij->nj", rng.normal(size=(n, d)), roots[y]), y


@pytest.mark.slow
@pytest.mark.parametrize("name", ["correlated", "separated", "wine"])
def test_an_unknown_size_mixes(name):
    tables = {
        "correlated": (*correlated(), [2]),
        "separated": (*separated(3, 10, 300, seed=0), [3]),
        "wine": (*load_wine(return_X_y=True), [3, 4]),  # some ten wines are unlike their cultivar
    }
    X, y, sizes = tables[name]
    model = bg.BayesianGMM("auto", random_state=1).fit(X)
    assert model.diagnostics_.is_mixed
    assert model.n_components_ in sizes
    assert adjusted_rand_score(y, model.predict(X)) > 0.8


@pytest.fixture(scope="module")
def unsure():
    """Return rows that may be one cluster or two, a short fit to them, and its warning."""
    x = np.random.default_rng(0).normal(size=(60, 1)) + np.repeat([[0], [3.2]], 30, axis=0)
    model = bg.BayesianGMM("auto", n_components_prior=[1, 1, 1, 1], **FEW | {"n_draws": 40})
    with pytest.warns(bg.SamplingWarning) as caught:
        model.fit(x)
    return x, model, str(caught[0].message)


def test_an_unknown_size_is_not_advised_to_try_another(unsure):
    assert "components" not in unsure[2]


def test_every_draw_of_an_unknown_size_is_exported(unsure):
    x, model, _ = unsure
    tree, table = model.to_arviz(x), model.n_components_posterior_
    drawn = tree.posterior
    assert len(np.unique(drawn["n_clusters"])) > 1
    for name in "clusters", "components":
        assert_allclose([(drawn[f"n_{name}"] == k).mean() for k in table.index], table[name])
    assert_allclose(drawn["weights"].sum("component"), 1)
    assert (drawn["means"].notnull().sum(("component", "feature")) == drawn["n_components"]).all()
    modal = drawn["means"].where(drawn["n_clusters"] == model.n_components_).mean(("chain", "draw"))
    assert_allclose(modal[: model.n_components_], model.means_, atol=0.3)
    densities = np.exp(tree.log_likelihood["x"]).mean(("chain", "draw"))
    assert_allclose(np.log(densities), model.score_samples(x), atol=0.1)
    assert tree.posterior_predictive["x0"].shape == (*drawn["n_clusters"].shape, 60)
    assert np.isfinite(tree.posterior_predictive["x0"]).all()


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_of_an_unknown_size_survives_saving(unsure, tmp_path):
    x, model, _ = unsure
    bg.save(model, tmp_path / "fit.nc")
    tree, again = model.to_arviz(x), bg.load(tmp_path / "fit.nc").to_arviz(x)
    assert again["posterior"].equals(tree["posterior"])
    n_parameters = 11  # at most, each of which costs about 1
    assert -n_parameters < arviz_stats.loo(again).elpd - model.score_samples(x).sum() < 0
