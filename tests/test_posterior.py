"""Bayesian fits as users meet them: defaults, warnings, and ArviZ."""

import arviz_plots
import arviz_stats
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score
from support import load, two

import bayesgda as bg
from bayesgda.backend.trees import stack
from bayesgda.posterior.diagnostics import diagnose
from bayesgda.posterior.relabel import find_orders
from bayesgda.posterior.target import Chains


@pytest.fixture(scope="module")
def species():
    return bg.BayesianGMM(3, random_state=0).fit(load("iris")[0])


def test_three_components_find_the_iris_species(species):
    X, y = load("iris")
    table = species.summary()
    assert adjusted_rand_score(y, species.predict(X)) > 0.85
    assert table["r_hat"].max() < 1.01
    assert len(table) == 45
    assert not table.isna().any(axis=None)


def test_arviz_reads_the_export(species):
    X, _ = load("iris")
    tree = species.to_arviz(X)
    assert tree.posterior["covariances"].dims[2:] == ("component", "feature", "feature_bis")
    assert list(tree.posterior["feature"]) == list(X.columns)
    assert arviz_stats.summary(tree, var_names="means")["r_hat"].astype(float).max() <= 1.01
    one = species.draws_[1, 7]
    assert_allclose(tree.log_likelihood["x"][1, 7], one.log_prob(X))
    assert_allclose(
        [column.std() for column in tree.posterior_predictive.values()], X.std(), rtol=0.05
    )
    assert arviz_stats.psense(tree, var_names="means")["means"].shape == (3, 4)
    arviz_plots.plot_trace(tree, var_names="weights")
    arviz_plots.plot_rank(tree, var_names="weights")
    arviz_plots.plot_ppc_dist(tree, var_names=X.columns[2], num_samples=10)
    plt.close("all")


def test_arviz_loo_and_power_scaling_see_the_prior():
    X, y = two(40)
    strong = bg.NormalInverseWishart(mean=-3, mean_strength=40)
    trees = [
        bg.BayesianLDA(prior=p, random_state=0).fit(X, y).to_arviz(X, y, component_dim="group")
        for p in (bg.NormalInverseWishart(), strong)
    ]
    assert arviz_stats.loo(trees[0]).elpd > arviz_stats.loo(trees[1]).elpd + 20
    weak, heavy = (arviz_stats.psense_summary(t, var_names="means")["prior"].max() for t in trees)
    assert weak < 0.05 < heavy
    assert_allclose(trees[1].prior["means"].mean(), -3, atol=0.1)


def test_structural_zeros_are_left_out_of_the_summary():
    X, y = load("iris")
    table = bg.BayesianGDA("VVI", n_chains=1, random_state=0).fit(X, y).summary()
    assert len(table) == 3 + 12 + 12
    assert not table.isna().any(axis=None)
    assert table.loc["means[setosa, Petal.Width]", "mean"] == pytest.approx(0.246, abs=1e-3)


@pytest.mark.parametrize("code", ["VVE", "VEV"])
@pytest.mark.slow
def test_orientations_mix_in_raw_units(code):
    table = bg.BayesianGDA(code, random_state=0).fit(*load("wine")).summary()
    assert table["r_hat"].max() < 1.01
    assert table["ess_bulk"].min() > 400


def fake_draws(rng, centre):
    means = np.array([[0.0, 0.0], [0.0, centre]]) + 0.1 * rng.normal(size=(400, 2, 2))
    return bg.Draws.from_factor(rng.dirichlet([50, 50], 400), means, np.ones((400, 2, 2)))


def test_relabelling_undoes_switches_but_not_different_modes():
    rng = np.random.default_rng(0)
    chains = []
    for centre in 5.0, 9.0:
        switched = fake_draws(rng, centre).select(rng.permuted(np.tile([0, 1], (400, 1)), axis=1))
        aligned = switched.select(find_orders(switched, 0, np.zeros(2, int)))
        assert aligned.means.std(0).max() < 0.12
        chains.append(aligned)
    assert diagnose(Chains(stack(chains), stats={})).separate_modes


def test_short_chains_give_one_warning():
    with pytest.warns(bg.SamplingWarning, match="Raise n_draws") as caught:
        bg.BayesianGMM(3, n_draws=20, random_state=0).fit(load("iris")[0])
    assert len(caught) == 1


def test_empty_components_are_reported():
    X, model = two(75, 4, gap=12)[0], bg.BayesianGMM(3, n_draws=300, random_state=0)
    with pytest.warns(bg.SamplingWarning, match="fewer components|number of components"):
        model.fit(X)  # the default prior fills the spare component, differently in each chain
    with pytest.warns(bg.SamplingWarning, match="often empty"):
        model.set_params(prior=bg.NormalInverseWishart()).fit(X)


@pytest.mark.slow
def test_the_number_of_galaxy_groups_matches_richardson_and_green():
    x = load("galaxies")[0].replace(26.69, 26.96)
    prior = bg.HierarchicalPrior.richardson_green(x)
    fit = bg.BayesianGMM("auto", prior=prior, n_components_prior=np.ones(30), random_state=0).fit(x)
    published = [0.061, 0.128, 0.182, 0.199, 0.160, 0.109, 0.071]
    assert_allclose(fit.n_components_posterior_.loc[3:9, "components"], published, atol=0.03)
    grid = np.linspace(-100, 140, 4000)
    assert_allclose(np.trapezoid(np.exp(fit.score_samples(grid[:, None])), grid), 1, atol=0.005)
    together = fit.co_clustering(x)
    assert together[0, 1] > 0.9 > 0.05 > together[0, 40]


@pytest.mark.slow
def test_rounding_does_not_become_clusters():
    x = (1.5 * np.random.default_rng(0).normal(size=(200, 1))).round()
    assert bg.BayesianGMM("auto", random_state=0).fit(x).n_components_ == 1
