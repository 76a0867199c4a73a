"""On many rows, starts see a sample; nothing else may depend on it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import two

import bayesgda as bg
from bayesgda.data.dataset import Dataset
from bayesgda.mle.problem import Problem
from bayesgda.mle.rare import RareRows


def sampled(n, size=4096):
    """Return the rows that a sample of this size takes, and the others."""
    inside = Dataset(np.arange(n)[:, None]).sample(size).X[:, 0].astype(int)
    return inside, np.setdiff1d(np.arange(n), inside)


def test_a_cluster_that_is_thin_in_the_sample_can_win_a_search():
    X, (inside, outside) = two(20_000, gap=0)[0], sampled(40_000)
    X[np.r_[inside[:2], outside[:38]]] += 15
    search = bg.GMMSearch([1, 2], covariance_types="VVV", random_state=0).fit(X)
    assert_allclose(search.weights_, [0.999, 0.001], atol=1e-6)
    assert_allclose(search.results_["icl"][0], search.icl(X))


def test_a_flag_that_the_sample_misses_still_varies():
    X, y = two(20_000)
    X[:, 1] = np.isin(np.arange(40_000), sampled(40_000)[1][::1000])
    assert_allclose(bg.GMM().fit(X).covariances_[0], np.cov(X.T, ddof=0), rtol=1e-8)
    expected = bg.QDA().fit(X, y).covariances_
    X[0, 0] = np.nan
    assert_allclose(bg.QDA().fit(X, y).covariances_, expected, rtol=0.01, atol=2e-5)


def test_one_gap_leaves_the_shrinkage_alone():
    X, y = two(20_000)
    X[:, 1] += 0.05 * X[:, 0]
    expected = bg.QDA(shrinkage="auto").fit(X, y).shrinkage_
    X[0, 0] = np.nan
    assert_allclose(bg.QDA(shrinkage="auto").fit(X, y).shrinkage_, expected, rtol=0.01)


def test_repeats_do_not_count_as_distinct_rows():
    X, labels = two(150, gap=0)[0], np.arange(300) < 2
    X[labels] += 30
    with pytest.raises(bg.DegenerateFitError, match="fewer than 3 distinct rows"):
        bg.GMM(2, covariance_type="VEV", init=labels.repeat(40)).fit(X.repeat(40, axis=0))


def test_a_copy_that_differs_on_a_few_rows_is_kept():
    X, y = two(60_000)
    X = np.column_stack([X, X[:, 1]])
    X[sampled(120_000, 100_000)[1][::2500], 2] += 1
    X[0, 0] = np.nan
    assert bg.GDA("EEI").fit(X, y).kept_features_.tolist() == [0, 1, 2]


def with_rare(n, centres, n_rare, seed):
    """Return two large clusters, and `n_rare` rows at each of some further centres."""
    rng = np.random.default_rng(seed)
    z = rng.integers(2, size=n)
    z[: n_rare * len(centres)] = np.arange(2, 2 + len(centres)).repeat(n_rare)
    z = rng.permutation(z)
    return rng.normal(size=(n, 2)) + np.array([[0, 0], [6, 0], *centres])[z], z


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("centres", [[(0, 50)], [(3, -10)], [(0, 50), (40, 20)]], ids=str)
def test_one_row_in_twenty_thousand_is_found(centres, seed):
    X, _ = with_rare(300_000, centres, 15, seed)
    fit = bg.GMM(2 + len(centres), random_state=seed).fit(X)
    assert_allclose(fit.weights_[2:] * 300_000, 15, atol=0.01)


def test_lone_outliers_and_gaps_do_not_hide_a_rare_cluster():
    X, z = with_rare(100_000, [(0, 50)], 10, seed=0)
    X[np.flatnonzero(z == 0)[:3]] = [[-15, 0], [25, 0], [0, -15]]
    X[np.flatnonzero(z == 1)[::50], 1] = np.nan
    labels = bg.GMM(3, random_state=0).fit(X).predict(X)
    assert (labels[z == 2] == 2).all()
    assert (labels == 2).sum() <= 10 + 3


def test_a_search_finds_a_cluster_that_its_sample_lacks():
    X, _ = with_rare(200_000, [(0, 50)], 10, seed=1)
    search = bg.GMMSearch(range(1, 5), covariance_types="VVV", random_state=0).fit(X)
    assert_allclose(search.weights_[2:] * 200_000, [10], atol=0.01)


@pytest.mark.parametrize("seed", range(4))
def test_a_few_heavy_rows_are_found_in_any_order(seed):
    X, z = with_rare(80_000, [(3, 4)], 20, seed)
    weights = np.where(z == 2, 2000, 1)
    expected = bg.GMM(3, init=z).fit(X, sample_weight=weights).log_likelihood_
    assert bg.GMM(3, random_state=0).fit(X, sample_weight=weights).log_likelihood_ > expected - 0.1


def test_rows_that_follow_the_mixture_propose_nothing():
    X, _ = two(50_000, 5, gap=6)
    assert RareRows.find(Problem(Dataset(X)), bg.GMM(2, random_state=0).fit(X).mixture_) is None


def test_each_seed_draws_its_own_sample_which_is_fair_to_the_weights():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50_000, 1))
    data = Dataset(x, weights=np.exp(2 * x[:, 0]))
    samples = [Problem(data, rng=np.random.default_rng(seed)).sample for seed in range(2)]
    assert not np.array_equal(samples[0].X, samples[1].X)
    for sample in samples:
        expected = np.average(x[:, 0], weights=data.weights)
        assert np.average(sample.X[:, 0], weights=sample.weights) == pytest.approx(
            expected, abs=0.04
        )
