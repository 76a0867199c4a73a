"""Missing cells, partial labels and outliers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import expit
from support import load, two

import bayesgda as bg
from bayesgda.core.structures import CODES


def with_gaps(X, share, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X)


def missing_at_random(n, seed):
    """Two classes; 30% of cells go missing, more often where the first column is high."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 2
    noise = rng.multivariate_normal(np.zeros(3), 0.3 * np.eye(3) + 0.7, n)
    X = noise + y[:, None]
    X[:, 1:][rng.random((n, 2)) < 0.9 * expit(2 * noise[:, :1])] = np.nan
    return X, y


def test_one_incomplete_column_has_anderson_s_closed_form():
    X, y = two(60)
    X[:, 1] += X[:, 0]
    X[::3, 1] = np.nan
    fit, (first, second) = bg.QDA().fit(X, y), X[y == 0].T
    seen = ~np.isnan(second)
    slope, intercept = np.polyfit(first[seen], second[seen], 1)
    residual = np.var(second[seen] - slope * first[seen])
    assert_allclose(fit.means_[0, 1], intercept + slope * first.mean(), atol=1e-4)
    assert_allclose(fit.covariances_[0, 1, 1], residual + slope**2 * first.var(), rtol=1e-3)
    assert_allclose(fit.impute(X, y)[:60, 1][~seen], intercept + slope * first[~seen], atol=1e-3)
    draws = fit.impute(X, y, n_draws=400, random_state=0)[:, :60, 1]
    assert_allclose(draws[:, ~seen].var(0).mean(), residual, rtol=0.06)
    assert (draws[:, seen] == second[seen]).all()


def test_estimates_are_unbiased_where_shortcuts_are_not():
    X, y = missing_at_random(6000, 0)
    assert 0.28 < np.isnan(X).mean() < 0.32
    complete = ~np.isnan(X).any(1)
    filled = np.where(np.isnan(X), np.nanmean(X, axis=0), X)
    fits = bg.QDA().fit(X, y), bg.QDA().fit(X[complete], y[complete]), bg.QDA().fit(filled, y)
    errors = [np.abs(fit.means_ - [[0], [1]]).max() for fit in fits]
    assert errors[0] < 0.06 < 0.3 < min(errors[1:])
    assert_allclose(fits[0].covariances_, [0.3 * np.eye(3) + 0.7] * 2, atol=0.1)


@pytest.mark.filterwarnings("ignore::bayesgda.SamplingWarning")  # the chains are short on purpose
@pytest.mark.slow
def test_intervals_keep_their_coverage_with_gaps():
    covered = []
    for seed in range(40):
        model = bg.BayesianQDA(
            prior=bg.NormalInverseWishart(), n_draws=300, n_warmup=50, n_chains=2
        )
        draws = model.set_params(random_state=seed).fit(*missing_at_random(200, seed)).draws_
        for values, truth in (draws.means, [[0], [1]]), (draws.variances, 1):
            low, high = np.quantile(values, [0.05, 0.95], axis=(0, 1))
            covered.append((low < truth) & (truth < high))
    assert 0.85 < np.mean(covered) < 0.95


@pytest.mark.parametrize("code", CODES)
@pytest.mark.slow
def test_every_structure_takes_gaps_partial_labels_and_tails_together(code):
    X, y = load("iris")
    X, partial = with_gaps(X.to_numpy(), 0.15), np.where(np.arange(150) % 2, y, "?")
    fit = bg.GDA(code, df=5, unlabeled="?").fit(X, partial)
    assert fit.score(X, y) > 0.85
    assert_allclose(fit.bic(X, partial), fit.n_parameters_ * np.log(150) - 2 * fit.log_likelihood_)


@pytest.mark.parametrize("model", [bg.QDA(), bg.BayesianQDA(random_state=0)])
@pytest.mark.slow
def test_pima_fits_as_it_is(model):
    X, y = load("PimaIndiansDiabetes2")
    assert model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.7


def test_student_t_estimate_maximises_scipy_s_likelihood():
    x = 3 + 2 * np.random.default_rng(0).standard_t(4, size=2000)
    fit = bg.GMM(df="auto").fit(x[:, None])
    best = optimize.minimize(
        lambda p: -stats.t.logpdf(x, *p).sum(), [4, 3, 2], method="Nelder-Mead"
    )
    assert_allclose(
        [fit.df_, fit.means_[0, 0], fit.covariances_[0, 0, 0] ** 0.5], best.x, rtol=2e-3
    )
    assert_allclose(fit.log_likelihood_, -best.fun, atol=1e-3)


@pytest.mark.parametrize("model", [bg.LDA, bg.QDA, bg.BayesianQDA])
@pytest.mark.slow
def test_student_t_resists_gross_outliers(model):
    (X, y), test = two(200, 4, gap=3), two(2000, 4, gap=3, seed=1)
    dirty = X.copy()
    dirty[::20] = 50 * np.random.default_rng(2).normal(size=(20, 4))
    robust = model(df="auto")
    robust.random_state = 0
    clean = model().fit(X, y).score(*test)
    assert robust.fit(dirty, y).score(*test) > clean - 0.02 > model().fit(dirty, y).score(*test)


@pytest.mark.filterwarnings("ignore::bayesgda.SamplingWarning")  # only predictions are needed
@pytest.mark.parametrize(
    "model",
    [
        bg.LDA(shrinkage="auto"),
        bg.QDA(shrinkage="auto"),
        bg.BayesianQDA(n_draws=100, n_chains=1, random_state=0),
    ],
)
@pytest.mark.slow
def test_unlabelled_rows_lower_the_error_on_wine(model):
    X, y = load("wine")
    model.set_params(unlabeled="?")
    alone, together = [], []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        known = np.isin(
            np.arange(len(y)),
            [rng.choice(np.flatnonzero(y == c), 5, False) for c in sorted(set(y))],
        )
        alone.append(model.fit(X[known], y[known]).score(X[~known], y[~known]))
        together.append(model.fit(X, np.where(known, y, "?")).score(X[~known], y[~known]))
    assert np.mean(together) > np.mean(alone)


def test_minus_one_is_a_class_unless_named():
    X, y = two()
    y[::5] = -1
    assert bg.LDA().fit(X, y).classes_.tolist() == [-1, 0, 1]
    assert bg.LDA(unlabeled=-1).fit(X, y).classes_.tolist() == [0, 1]


@pytest.mark.parametrize("gappy", [0, 1])
def test_a_class_without_spread_is_named_despite_gaps(gappy):
    X, y = two()
    X[y == 1, 1] = 0.1
    X[::5, gappy] = np.nan
    with pytest.raises(bg.DegenerateFitError, match="column 1 within class 1"):
        bg.QDA().fit(X, y)
    with pytest.raises(bg.DegenerateFitError, match=r"column 1 \(class 1\)"):
        bg.QDA(unlabeled=-1).fit(X, np.where(np.arange(100) == 1, -1, y))
    assert bg.QDA(shrinkage="auto").fit(X, y).score(X, y) > 0.9
