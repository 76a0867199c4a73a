"""Tied values are data: a cluster may have them, and they do not make one."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.metrics import adjusted_rand_score
from support import load

import bayesgda as bg
from bayesgda.core.structures import CODES
from bayesgda.mle.rounding import _log_theta

rng = np.random.default_rng
FEW = {"covariance_types": ["EEI", "VVI", "EEE", "VVV"], "random_state": 0}


def rating_at_its_ceiling(seed):
    r = rng(seed)
    z = r.integers(3, size=600)
    X = r.normal(size=(600, 3)) + np.array([[0, 0, 0], [6, 6, 0], [0, 6, 6]])[z]
    return np.c_[X, r.normal(np.array([5.5, 3, 2])[z], 0.6).round().clip(1, 5)], z


def exact_zeros(seed=0):
    z = np.repeat([0, 1, 2], [80, 60, 60])
    x = np.array([0, 12, 30])[z] + np.array([0, 1.5, 3])[z] * rng(seed).normal(size=200)
    return x[:, None], z


def with_column(kind, seed, n=500):
    """Return two clusters four sds apart in the first column, and a last column with ties."""
    r = rng(seed)
    z = r.integers(2, size=n)
    X, weight = r.normal(size=(n, 3)), r.normal(70, 8, n)
    X[:, 0] += 4 * z
    columns = {
        "a flag": r.random(n) < 0.5,
        "a rare flag": r.random(n) < 0.05,
        "a rating": r.normal(4, 1, n).round().clip(1, 5),
        "a detection limit": r.normal(0.5, 1, n).clip(0),
        "heaps at tens": np.where(r.random(n) < 0.4, weight.round(-1), weight.round(1)),
        "the cluster's flag": z,
        "a flag in one cluster": z * (r.random(n) < 0.5),
        "zeros in one cluster": z * r.gamma(3, size=n),
        "a tie in mid-scale": np.where(z, 3, r.normal(3, 1.2, n).round()),
    }
    return np.c_[X, columns[kind]], z


def agreement(model, X, z):
    return adjusted_rand_score(z, model.fit(X).predict(X))


@pytest.mark.parametrize("seed", range(12))
def test_a_rating_at_its_ceiling_is_a_cluster(seed):
    assert agreement(bg.GMM(3, random_state=seed), *rating_at_its_ceiling(seed)) > 0.99


def test_the_summary_says_where_the_bound_holds_and_the_rest_is_the_mle(tmp_path):
    X, z = rating_at_its_ceiling(1)
    frame = pd.DataFrame(X, columns=["a", "b", "c", "rating"])
    fit = bg.GMM(3, random_state=0).fit(frame)
    order = [fit.predict(frame[z == k])[0] for k in range(3)]
    assert np.argwhere(fit.bounded_variances_).tolist() == [[order[0], 3]]
    expected = np.array([np.cov(X[z == k].T, ddof=0) for k in range(3)])
    expected[0, 3, 3] = 1 / 12
    assert_allclose(fit.covariances_[order], expected, atol=1e-4)
    assert_allclose(fit.log_likelihood_, fit.score_samples(frame).sum())
    bg.save(fit, tmp_path / "fit.nc")
    for model in fit, bg.load(tmp_path / "fit.nc"):
        assert f"rating in component {order[0]}" in str(model)
    assert "Bounded" not in str(bg.GMM(3, random_state=0).fit(load("iris")[0]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("df", [None, 5])
def test_exact_zeros_are_a_cluster(seed, df):
    X, z = exact_zeros(seed)
    fit = bg.GMM(3, df=df, random_state=seed).fit(X)
    assert_allclose(np.sort(fit.means_[:, 0]), [X[z == k].mean() for k in range(3)], atol=0.3)


def test_zeros_beside_a_skewed_amount_are_a_cluster():
    x = np.r_[np.zeros(80), rng(0).lognormal(size=120)]
    assert agreement(bg.GMM(2, random_state=0), x[:, None], x > 0) > 0.95


def test_a_saturated_reading_wins_a_search():
    X = np.r_[rng(0).normal(size=90), np.full(12, 9.0)][:, None]
    search = bg.GMMSearch(random_state=0).fit(X)
    assert search.best_params_["n_components"] == 2
    table = search.results_.set_index(["covariance_type", "n_components"])
    assert table.bic["E", 2] == pytest.approx(361.56, abs=0.01)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "kind",
    [
        *("a flag", "a rare flag", "a rating", "a detection limit", "heaps at tens"),
        *("the cluster's flag", "a flag in one cluster", "zeros in one cluster"),
        "a tie in mid-scale",
    ],
)
def test_a_tied_column_neither_hides_nor_replaces_the_clusters(kind, seed):
    assert agreement(bg.GMM(2, random_state=seed), *with_column(kind, seed)) > 0.8


@pytest.mark.parametrize("kind", ["a flag", "a rare flag", "heaps at tens", "zeros in one cluster"])
def test_no_spike_on_an_unrelated_column_wins_a_search(kind):
    X, _ = with_column(kind, 0)
    search = bg.GMMSearch(range(1, 5), **FEW).fit(X)
    assert search.bounded_variances_.any() == (kind == "zeros in one cluster")
    assert search.best_score_ == search.results_.bic.min()


@pytest.mark.parametrize("code", CODES)
@pytest.mark.slow
def test_every_structure_fits_a_column_that_is_constant_within_clusters(code):
    X, z = with_column("the cluster's flag", 0)
    assert agreement(bg.GMM(2, covariance_type=code, random_state=0), X * [1, 1, 1, 3], z) > 0.95


def test_columns_tied_to_each_other_in_one_cluster():
    r, z = rng(0), np.arange(400) % 2
    answers = r.normal(4, 1.5, (400, 2)).round()
    answers[z == 1, 1] = answers[z == 1, 0]
    X = np.c_[r.normal(size=(400, 2)) + 5 * z[:, None], answers]
    fit = bg.GMM(2, random_state=0)
    assert agreement(fit, X, z) > 0.99
    assert fit.bounded_variances_.sum(0).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("seed", range(3))
def test_bounded_fits_ignore_units_order_and_how_repeats_are_written(seed):
    (X, _), r = rating_at_its_ceiling(seed), rng(seed)
    counts, order, scale = r.integers(1, 4, 600), r.permutation(600), r.lognormal(0, 5, 4)
    fit = bg.GMM(3, random_state=0).fit(X, sample_weight=counts)
    other = bg.GMM(3, random_state=0).fit((X * scale + 7 * scale)[order].repeat(counts[order], 0))
    assert_array_equal(fit.bounded_variances_, other.bounded_variances_)
    assert_allclose(fit.covariances_ * np.outer(scale, scale), other.covariances_, rtol=1e-4)


@pytest.mark.parametrize("sd", [0.3, 0.5, 0.8, 1.5])
@pytest.mark.parametrize("n", [100, 3000])
def test_rounded_draws_from_one_gaussian_are_one_component(sd, n):
    for seed in range(3):
        x = rng(seed).normal(seed / 4, sd, (n, 1)).round()
        assert bg.GMMSearch(range(1, 8), random_state=0).fit(x).best_params_["n_components"] == 1


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_rounded_pairs_from_one_gaussian_are_one_component(correlation):
    X = rng(0).multivariate_normal([0, 0.3], [[1, correlation], [correlation, 1]], 1000).round()
    assert bg.GMMSearch(range(1, 6), **FEW).fit(X).best_params_["n_components"] == 1


@pytest.mark.parametrize("seed", range(6))
def test_a_row_repeated_within_the_data_is_never_a_spike(seed):
    X = rng(seed).normal(size=(150, 1 + seed % 2))
    typical = X[np.linalg.norm(X, axis=1).argsort()[20 * seed]]
    search = bg.GMMSearch([1, 2, 3], **FEW).fit(np.r_[X, np.tile(typical, (25, 1))])
    assert not search.bounded_variances_.any()
    assert search.mixture_.variances.min() > 0.01


def test_ties_in_a_large_table_and_in_subclasses():
    X, z = with_column("zeros in one cluster", 0, n=20_000)
    assert agreement(bg.GMM(2, random_state=0), X, z) > 0.99
    X, z = rating_at_its_ceiling(1)
    fit = bg.GDA(n_subclasses=[2, 1], random_state=0).fit(X, z == 2)
    assert_allclose(np.sort(fit.mixture_.means[:, 3]), [2, 3, 5], atol=0.1)


@pytest.mark.slow
def test_chains_start_from_the_tied_cluster_and_not_from_an_unrelated_flag():
    assert agreement(bg.BayesianGMM(3, random_state=0), *rating_at_its_ceiling(1)) > 0.99
    assert agreement(bg.BayesianGMM(3, random_state=0), *exact_zeros()) > 0.99
    assert agreement(bg.BayesianGMM(2, random_state=0), *with_column("a flag", 0)) > 0.8


def test_the_lattice_sum_matches_its_definition():
    variances, points = np.geomspace(1e-3, 2, 30), np.arange(-20, 21)[:, None]
    expected = np.log(stats.norm.pdf(points, 0, np.sqrt(variances)).sum(0))
    assert_allclose(_log_theta(variances), expected, atol=1e-4)


def test_a_turned_shape_has_no_maximum_when_every_class_is_flat_somewhere():
    X, y = rng(0).normal(size=(100, 3)), np.arange(100) % 2
    X[y == 0, 1], X[y == 1, 2] = 0, 0
    with pytest.raises(bg.DegenerateFitError, match="no spread in column 1 within class 0"):
        bg.GDA("VEV").fit(X, y)
