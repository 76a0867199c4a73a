"""What a Bayesian mixture does by default: its prior's scales, its starts, and an unknown size."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

import bayesgda as bg
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.dataset import Dataset
from bayesgda.mle.problem import Problem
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
