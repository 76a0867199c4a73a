"""Leave-one-out scores equal brute-force refitting, and track the scores on fresh data."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from support import learned_prior, two

import bayesgda as bg

pytestmark = pytest.mark.filterwarnings("ignore::bayesgda.SamplingWarning")

FIXED = bg.NormalInverseWishart(mean=0.0, mean_strength=0.1, df=5, scale=2.0)


def brute_force(model, X, y, rows=None):
    scores = []
    for i in range(len(X)) if rows is None else rows:
        fit = clone(model).fit(np.delete(X, i, 0), np.delete(y, i))
        if is_classifier(fit):
            scores.append(fit.predict_log_proba(X[[i]])[0, fit.classes_ == y[i]][0])
        else:
            scores.append(fit.score_samples(X[[i]])[0])
    return np.array(scores)


def ranked(model, *data, **options):
    return bg.rank_models({"only": model}, *data, **options).iloc[0]


@pytest.mark.parametrize(
    ("model", "method"),
    [
        (bg.LDA(), "exact"),
        (bg.QDA(shrinkage="auto", class_prior=[0.9, 0.1]), "exact"),
        (bg.LDA(shrinkage=0.3), "exact"),
        *[(bg.GDA(code), "exact") for code in ("VII", "VEI", "VEE", "VEV", "VVE")],
        *[(bg.BayesianGDA(code, prior=FIXED), "exact") for code in ("EII", "VVI", "EEE")],
        (bg.BayesianQDA(prior=FIXED, class_prior=[0.2, 0.8]), "exact"),
        (bg.BayesianQDA(), "refit"),
        (bg.BayesianGDA("VVI"), "refit"),
        (bg.GMM(1), "exact"),
    ],
    ids=lambda value: "".join(str(value).split())[:40],
)
def test_scores_equal_brute_force(model, method):
    X, y = two(n=12, gap=2.0)
    row, scores = ranked(model, X, y), brute_force(model, X, y)
    assert (row.method, row.refits) == (method, 24 * (method == "refit"))
    assert_allclose([row.elpd, row.se], [scores.sum(), scores.std(ddof=1) * 24**0.5], rtol=1e-6)


def test_a_prior_learned_elsewhere_is_fixed():
    model = bg.BayesianQDA(prior=learned_prior())
    X, y = two(n=8, gap=2.0)
    row = ranked(model, X, y)
    assert row.method == "exact"
    assert_allclose(row.elpd, brute_force(model, X, y).sum())


def test_em_equals_brute_force_and_skips_unlabelled_rows():
    X, y = two(n=15, gap=3.0)
    X[::7, 1], y[::5] = np.nan, -1
    model = bg.LDA(unlabeled=-1, class_prior=[0.3, 0.7])
    row = ranked(model, X, y)
    assert (row.method, row.refits) == ("EM", 24)
    assert_allclose(row.elpd, brute_force(model, X, y, np.flatnonzero(y >= 0)).sum(), rtol=1e-3)


def test_mixtures_are_scored_on_their_density():
    X, y = two(n=15, gap=7.0)
    models = {k: bg.GMM(k, covariance_type="EEE", random_state=0) for k in (1, 2)}
    table = bg.rank_models(models, X)
    assert table.index.tolist() == [2, 1]
    assert_allclose(table.elpd[2], brute_force(models[2], X, y).sum(), rtol=1e-4)
    assert ranked(models[2], X, max_refits=5).method == "EM in 5 folds"


@pytest.mark.slow
def test_importance_sampling_agrees_with_the_exact_answer(monkeypatch):
    X, y = two(n=40, gap=2.0)
    options = {"prior": FIXED, "class_prior": [0.3, 0.7], "random_state": 0}
    # A row with neither cells nor a label changes no posterior, but if kept calls for the sampler.
    keep = "bayesgda.data.training.TrainingData.without_empty_rows"
    monkeypatch.setattr(keep, lambda self, spec: self)
    padded = np.vstack([X, [np.nan, np.nan]]), np.append(y, -1)
    row = ranked(bg.BayesianQDA(unlabeled=-1, **options), *padded)
    assert row.method.startswith("PSIS")
    assert row.elpd == pytest.approx(ranked(bg.BayesianQDA(**options), X, y).elpd, abs=0.3)

    X[0] = padded[0][0] = 9.0, 12.0
    row = ranked(bg.BayesianQDA(unlabeled=-1, **options), *padded)
    assert row.method.startswith("PSIS, refit of")
    assert row.refits >= 1
    assert row.elpd == pytest.approx(ranked(bg.BayesianQDA(**options), X, y).elpd, abs=0.5)


@pytest.mark.slow
def test_a_sampled_fit_is_reused_only_for_its_own_data(monkeypatch):
    X, _ = two(n=40, gap=6.0)
    model = bg.BayesianGMM(2, n_draws=300, n_warmup=50, random_state=0)
    row = ranked(model, X)
    assert row.method.startswith("PSIS")
    assert row.elpd == pytest.approx(ranked(bg.GMM(2, random_state=0), X).elpd, abs=3)
    assert ranked(clone(model).fit(X[5:]), X).elpd == row.elpd
    fits, fit = [], bg.BayesianGMM._fit
    model.fit(X)
    monkeypatch.setattr(bg.BayesianGMM, "_fit", lambda *args: fits.append(fit(*args)))
    assert ranked(model, X).elpd == row.elpd
    assert len(fits) == row.refits


@pytest.mark.slow
def test_a_stacked_predictive_is_never_reweighted():
    X, y = two(n=20)
    X[0, 0] = np.nan
    model = bg.BayesianLDA(n_draws=100, n_warmup=20, random_state=0)
    assert ranked(model, X, y, max_refits=2).method == "refit in 2 folds"


def test_the_table_is_sorted_with_paired_errors():
    X, y = two(n=12, gap=2.0)
    models = {"qda": bg.QDA().fit(X[::2], y[::2]), "lda": bg.LDA(), "best": bg.GDASearch("EII")}
    table = bg.rank_models(models, pd.DataFrame(X), np.array(["a", "b"])[y])
    scores = {name: brute_force(model, X, y) for name, model in models.items()}
    gaps = np.array([scores[name] - scores[table.index[0]] for name in table.index])
    assert table.elpd.is_monotonic_decreasing
    assert_allclose(table.difference, gaps.sum(1))
    assert_allclose(table.difference_se, gaps.std(1, ddof=1) * 24**0.5)
    assert not hasattr(models["lda"], "classes_")


@pytest.mark.parametrize("model", [bg.QDA(), bg.BayesianQDA(), bg.LDA(df=4)], ids=str)
def test_weights_act_as_repeats(model):
    X, y = two(n=10, gap=2.0)
    weights = np.arange(20) % 3
    weighted = ranked(model, X, y, weights)
    repeated = ranked(model, X.repeat(weights, 0), y.repeat(weights))
    assert_allclose([weighted.elpd, weighted.se], [repeated.elpd, repeated.se], rtol=1e-4)


@pytest.mark.filterwarnings("ignore:A wild row")
def test_rows_that_the_fit_rests_on():
    X, y = two(n=10, gap=2.0)
    table = bg.rank_models({"qda": bg.QDA(), "lda": bg.LDA()}, X[:13], y[:13])
    assert table.index[0] == "lda"
    assert table.elpd["qda"] == -np.inf  # two rows cannot give a covariance in two dimensions
    lone = ranked(bg.LDA(), X[:11], y[:11])
    assert_allclose(lone.elpd, brute_force(bg.LDA(), X[:11], y[:11], range(10)).sum())
    X[0, 1] = 1e7
    row = ranked(bg.LDA(), X, y)
    assert row.method == "exact, refit of 1 row"
    assert_allclose(row.elpd, brute_force(bg.LDA(), X, y).sum())


def test_large_data_go_by_folds():
    X, y = two(n=2000, gap=2.0)
    table = bg.rank_models({"mle": bg.LDA(), "bayes": bg.BayesianLDA()}, X, y)
    assert table.method.to_dict() == {"mle": "exact", "bayes": "refit in 20 folds"}
    assert table.difference.min() > -3


def test_scores_track_fresh_data_where_training_scores_do_not():
    fresh, errors, optimism = two(n=2000, d=4, gap=2.0, seed=999), [], []
    for seed in range(60):
        X, y = two(n=20, d=4, gap=2.0, seed=seed)
        model = bg.BayesianQDA(prior=FIXED).fit(X, y)
        truth = model.predict_log_proba(fresh[0])[np.arange(4000), fresh[1]].mean()
        errors.append(ranked(model, X, y).elpd / 40 - truth)
        optimism.append(model.predict_log_proba(X)[np.arange(40), y].mean() - truth)
    margin = 3 * np.std(errors) / 60**0.5
    assert abs(np.mean(errors)) < margin < np.mean(optimism) / 2


@pytest.mark.parametrize(
    ("models", "error", "message"),
    [
        ({}, ValueError, "at least one"),
        ([bg.LDA()], ValueError, "dict"),
        ({"a": LogisticRegression()}, TypeError, "'a' is not"),
        ({"a": bg.LDA(), "b": bg.GMM()}, ValueError, "separately"),
        ({"a": bg.LDA(), "b": bg.LDA(unlabeled=2)}, ValueError, "same rows"),
        ({"a": bg.GDA("XYZ")}, ValueError, "from the model 'a'"),
    ],
)
def test_bad_requests_are_explained(models, error, message):
    X, y = two()
    y[:5] = 2
    with pytest.raises(error, match=message):
        bg.rank_models(models, X, y)
