"""On many rows, starts see a sample; nothing else may depend on it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import two

import bayesgda as bg
from bayesgda.data.dataset import Dataset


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
