"""ArviZ's predictive checks and sampler statistics, on exported trees."""

import arviz_plots
import arviz_stats
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import two

import bayesgda as bg

FEW = {"n_draws": 200, "n_warmup": 100, "n_chains": 2, "random_state": 0}
pytestmark = pytest.mark.filterwarnings(
    "ignore::bayesgda.SamplingWarning", "ignore:Estimated shape parameter of Pareto"
)


def exported(X, y, **options):
    model = bg.BayesianQDA(prior=bg.NormalInverseWishart(), **FEW | options).fit(X, y)
    return model.to_arviz(X, y, component_dim="group")


def classifier():
    X, y = two()
    return exported(pd.DataFrame(X, columns=["x", "y"]), np.array(["a", "b"])[y]), ["x", "y"]


def one_feature():
    return exported(*two(d=1)), ["x0"]


def gaps_and_partial_labels():
    X, y = two()
    X[::4, 0], X[1::5, 1], y[::3] = np.nan, np.nan, -1
    return exported(X, y, unlabeled=-1), ["x0", "x1"]


def mixture(size=2, **options):
    X, _ = two()
    return bg.BayesianGMM(size, **FEW | options).fit(X).to_arviz(X), ["x0", "x1"]


def unknown_size():
    return mixture("auto", n_components_prior=[1, 1, 1])


@pytest.mark.parametrize(
    "make",
    [
        classifier,
        one_feature,
        *(
            pytest.param(make, marks=pytest.mark.slow)
            for make in (gaps_and_partial_labels, mixture, unknown_size)
        ),
    ],
)
def test_predictive_checks_give_each_feature_a_panel(make):
    tree, features = make()
    for plot in arviz_plots.plot_ppc_dist, arviz_plots.plot_ppc_tstat, arviz_plots.plot_loo_pit:
        plot(tree)
        titles = [axes.get_title().removesuffix(" (median)") for axes in plt.gcf().axes]
        plt.close("all")
        assert titles == features
    for ranks in arviz_stats.loo_pit(tree).values():
        assert stats.kstest(ranks, "uniform").pvalue > 0.05
    assert arviz_stats.loo(tree).n_data_points == tree.observed_data.sizes["row"]


def test_rows_that_say_nothing_are_left_out():
    X, y = two()
    weights = np.where(np.arange(100) == 3, 0, 1)
    model = bg.BayesianQDA(prior=bg.NormalInverseWishart(), unlabeled=-1, **FEW).fit(X, y, weights)
    X[[5, 7]], y[5] = np.nan, -1  # row 7 still has its label
    tree, rows = model.to_arviz(X, y, weights), np.delete(np.arange(100), [3, 5])
    assert_array_equal(arviz_stats.loo_pit(tree)["row"], rows)
    assert_array_equal(tree.constant_data["x"], X[rows])
    assert_array_equal(tree.constant_data["y"], y[rows])
    assert_array_equal(tree.observed_data["x1"].sel(row=slice(8, None)), X[8:, 1])


def test_loo_pit_is_each_features_rank_with_the_whole_row_left_out():
    X, y = two(15)
    prior = bg.NormalInverseWishart(0, 0.1, 4, 1)
    model = bg.BayesianQDA(prior=prior, predictive="posterior", random_state=0)
    ranks = arviz_stats.loo_pit(model.fit(X, y).to_arviz(X, y))
    errors = []
    for row in range(30):
        draws = model.fit(np.delete(X, row, 0), np.delete(y, row)).draws_
        sds = np.sqrt(draws.covariances[:, :, y[row]].diagonal(axis1=-2, axis2=-1))
        expected = stats.norm.cdf(X[row], draws.means[:, :, y[row]], sds).mean((0, 1))
        errors.append([ranks["x0"][row], ranks["x1"][row]] - expected)
    assert np.abs(errors).mean() < 0.01


@pytest.mark.slow
def test_cells_missing_at_random_do_not_look_like_a_misfit():
    X, y = two(100)
    X[:, 1] += 2 * (X[:, 0] - 4 * y)
    X[X[:, 0] - 4 * y > 0.3, 1] = np.nan  # so the cells that remain are the low ones
    tree = exported(X, y)
    assert stats.kstest(arviz_stats.loo_pit(tree)["x1"], "uniform").pvalue > 0.05
    assert_array_equal(tree.constant_data["x"], X)
    is_seen = ~np.isnan(X[:, 1])
    assert_array_equal(tree.observed_data["x1"][is_seen], X[is_seen, 1])


def test_any_names_survive_a_file_and_each_row_counts_once(tmp_path):
    X, y = two(d=6)
    tree = exported(pd.DataFrame(X, columns=["a b", "a/b", "row", "sample", "x", "feature"]), y)
    names = ["a_b", "a_b_", "row_", "sample_", "x", "feature"]
    tree.to_netcdf(tmp_path / "tree.nc")
    alone = tree.copy()
    alone["log_likelihood"] = tree.log_likelihood.to_dataset().reset_coords(drop=True)
    for read in tree, xr.load_datatree(tmp_path / "tree.nc"):
        assert_array_equal(np.transpose([read.observed_data[name] for name in names]), X)
        assert list(arviz_stats.loo_pit(read)) == names
        assert arviz_stats.loo(read).elpd == arviz_stats.loo(alone).elpd
        got, expected = (
            arviz_stats.psense(each, var_names="means", group="likelihood")["means"]
            for each in (read, alone)
        )
        assert_allclose(got, expected)


@pytest.mark.slow
def test_nuts_reports_arvizs_usual_statistics():
    X, y = two()
    model = bg.BayesianGDA("VVI", prior=bg.NormalInverseWishart(), inference="nuts", **FEW).fit(
        X, y
    )
    seen = model.to_arviz().sample_stats
    assert_array_equal(seen["tree_depth"], np.floor(np.log2(seen["n_steps"])) + 1)
    assert not seen["reached_max_tree_depth"].any()
    assert 0.7 < seen["acceptance_rate"].mean() < 1
    assert (seen["step_size"] == seen["step_size"][:, 0]).all()
    kinetic = seen["energy"] + seen["lp"]  # half a chi-square, with a degree for each variable
    assert kinetic.min() > 0
    assert_allclose(kinetic.mean(), (1 + 4 + 4) / 2, rtol=0.2)
