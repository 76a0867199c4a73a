"""`predict_uncertainty` against importance sampling, and its coverage under known truth."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import entr, softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import load, two

import bayesgda as bg


def reweighted(draws, x):
    """Return the class probabilities under each draw, and weights proportional to p(x | draw)."""
    seen = ~np.isnan(x)
    gaps = (x - draws.means)[..., seen]
    covariances = draws.covariances[..., seen, :][..., seen]
    distances = (gaps * np.linalg.solve(covariances, gaps[..., None])[..., 0]).sum(-1)
    joint = draws.weights * np.exp(-(distances + np.linalg.slogdet(covariances)[1]) / 2)
    joint = joint.reshape(-1, draws.n_components)
    return joint / joint.sum(1, keepdims=True), joint.sum(1) / joint.sum()


@pytest.mark.parametrize(
    ("code", "prior"),
    [(code, bg.NormalInverseWishart()) for code in ("VVV", "EEE", "VVI", "EEI", "VII", "EII")]
    + [("VVV", None), ("EVV", None)],
)
@pytest.mark.slow
def test_spread_equals_importance_sampling(code, prior, monkeypatch):
    monkeypatch.setattr("bayesgda.posterior.uncertainty.N_DRAWS", 100_000)
    monkeypatch.setattr("bayesgda.posterior.sampling.N_AVERAGED", 100_000)
    monkeypatch.setattr("bayesgda.posterior.fitting.N_AVERAGED", 100_000)
    X, y = two(7, 3, gap=2)
    fit = bg.BayesianGDA(code, prior=prior, predictive="posterior", n_draws=50_000, random_state=0)
    fit.fit(X, y)
    new, draws = np.array([[1.0, 1.5, -1.0], [2.5, np.nan, 1.5]]), fit.draws_
    result = fit.predict_uncertainty(new, prob=0.8)
    for i, x in enumerate(new):
        proba, weights = reweighted(draws, x)
        bounds = np.quantile(proba[:, 1], [0.1, 0.9], weights=weights, method="inverted_cdf")
        assert_allclose(result.proba[i], weights @ proba, atol=0.01)
        assert_allclose([result.lower[i, 1], result.upper[i, 1]], bounds, atol=0.02)
        assert_allclose(result.aleatoric[i], weights @ entr(proba).sum(1), atol=0.01)
    assert_allclose(result.aleatoric + result.epistemic, entr(result.proba).sum("label"))


def test_intervals_cover_under_the_prior_with_13_features_and_10_rows():
    rng, d, y = np.random.default_rng(0), 13, np.repeat([0, 1], 10)
    prior = bg.NormalInverseWishart(mean=0, mean_strength=2, df=d + 10, scale=9)
    covered, typical = [], []
    for seed in range(60):
        covariances = stats.invwishart(d + 10, 9 * np.eye(d)).rvs(2, rng)
        means = [rng.multivariate_normal(np.zeros(d), s / 2) for s in covariances]
        truth = [stats.multivariate_normal(m, s) for m, s in zip(means, covariances, strict=True)]
        X, new = (np.vstack([normal.rvs(n, rng) for normal in truth]) for n in (10, 8))
        fit = bg.BayesianQDA(prior=prior, class_prior="uniform", random_state=seed).fit(X, y)
        result = fit.predict_uncertainty(new)
        proba = softmax(np.column_stack([normal.logpdf(new) for normal in truth]), axis=1)
        least = proba.argmin(1)  # the smaller probability is the one held to full precision
        inside = ((result.lower <= proba) & (proba <= result.upper)).to_numpy()
        covered.append(inside[np.arange(16), least])
        typical.append(result.typicality)
    assert 0.85 < np.mean(covered) < 0.95
    assert_allclose(np.quantile(typical, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.06)


def test_typicality_is_uniform_on_fresh_rows_and_tiny_far_away():
    fit, (fresh, _) = bg.BayesianQDA(random_state=0).fit(*two(1000, 4)), two(200, 4, seed=1)
    assert stats.kstest(fit.predict_uncertainty(fresh).typicality, "uniform").statistic < 0.08
    assert fit.predict_uncertainty([[0, 10, 0, 0]]).typicality < 1e-10


def test_a_row_of_gaps_gets_the_class_shares():
    result = bg.BayesianLDA(random_state=0).fit(*two()).predict_uncertainty([[np.nan, np.nan]])
    assert_allclose(
        [result.lower[0, 0], result.upper[0, 0]], stats.beta(51, 51).ppf([0.05, 0.95]), atol=0.01
    )
    assert result.typicality[0] == 1


def test_the_default_beats_the_usual_choices_on_few_rows():
    rivals = (
        make_pipeline(StandardScaler(), LogisticRegression()),
        LinearDiscriminantAnalysis("lsqr", "auto"),
    )
    losses = []
    for name in "iris", "wine", "banknote", "diabetes", "Vehicle", "Sonar":
        X, y = load(name)
        for seed in range(5):
            order = np.random.default_rng(seed).permutation(len(y))
            train = np.isin(np.arange(len(y)), [order[y[order] == c][:10] for c in set(y)])
            fits = [model.fit(X[train], y[train]) for model in (bg.BayesianQDA(), *rivals)]
            losses.append([log_loss(y[~train], fit.predict_proba(X[~train])) for fit in fits])
    ours, logistic, shrunk = stats.gmean(losses)
    assert ours < 0.75 * min(logistic, shrunk)


def test_the_stack_pools_only_when_the_classes_agree():
    X, y = two(60, 4, gap=1)
    tables = [bg.BayesianQDA().fit(data, y).predictive_ for data in (X, X * (1 + 3 * y[:, None]))]
    same, different = (table["weight"] @ table["pooling"] for table in tables)
    assert same > 0.5 > 0.1 > different
