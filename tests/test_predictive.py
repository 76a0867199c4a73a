"""The stacked predictive: honest where the model is wrong, and the same through every method."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from support import load_table, simulate_structure, two

import bayesgda as bg
from bayesgda.core.moments import Moments
from bayesgda.core.structures import CODES, Structure
from bayesgda.data.training import Labels, TrainingData
from bayesgda.predictive import candidates
from bayesgda.predictive.fitting import fit_stack
from bayesgda.predictive.given_row import TemperedGivenRow
from bayesgda.priors.left_out import leave_out

IRIS = load_iris(return_X_y=True)


def loss(model, X, y):
    return log_loss(y, model.predict_proba(X))


def stack_of(estimator, X, y, sample_weight=None):
    """Learn an estimator's stack, without waiting for its posterior."""
    training = TrainingData.read("GDA", X, Labels(y, estimator.unlabeled), sample_weight)
    return fit_stack(training, estimator._specification(training.schema))


def test_probabilities_follow_from_the_table_of_what_was_learned():
    X, y = IRIS
    fit, expected = bg.BayesianQDA().fit(X[5::2], y[5::2]), 0
    parts = [X[5::2][y[5::2] == k] for k in range(3)]
    counts = np.array(list(map(len, parts)))
    scatters = np.array([len(part) * np.cov(part.T, bias=True) for part in parts])
    variances = np.diag(scatters.sum(0).diagonal()) / (counts - 1).sum()
    for weight, temperature, pooling, pseudo_rows, df, _ in fit.predictive_.to_numpy():
        scales = (1 - pooling) * scatters + pooling * scatters.sum(0) + pseudo_rows * variances
        rows = (1 - pooling) * (counts - 1) + pooling * (counts - 1).sum() + pseudo_rows
        heights = [
            stats.multivariate_t(part.mean(0), (1 + 1 / n) * scale / r, 1 / (1 / r + 1 / df))
            for part, n, scale, r in zip(parts, counts, scales, rows, strict=True)
        ]
        scores = np.log(counts + 1) + temperature * np.column_stack([t.logpdf(X) for t in heights])
        expected += weight * special.softmax(scores, axis=1)
    assert_allclose(fit.predict_proba(X), expected, atol=1e-6)
    assert_allclose(np.exp(fit.decision_function(X)), expected, atol=1e-6)
    assert_array_equal(fit.predict(X), expected.argmax(1))


@pytest.mark.parametrize("code", ["VVV", "VVI", "VII"])
@pytest.mark.parametrize("pooling", [0.0, 0.3, 1.0])
def test_leaving_a_row_out_equals_refitting_without_it(code, pooling, monkeypatch):
    monkeypatch.setattr(candidates, "_target", lambda _: np.ones(3))  # which stay fixed
    (X, y), structure, recipe = two(6, 3), Structure(*code), candidates.Recipe(pooling, 2.0)

    def conjugate(rows):
        moments = Moments.of_rows(X[rows], y[rows], None, 2, structure.layout)
        return recipe.conjugate(structure, moments)

    left = leave_out(conjugate(np.arange(12)), X, y, np.ones(12), pooling)
    for i in 0, 7:
        density = conjugate(np.delete(np.arange(12), i)).predictive(4.0).density().unweighted()
        assert_allclose(left.log_density(4.0)[:, i], density.score(X[i, :, None]).log_joint[:, 0])


def test_gaussian_rows_are_left_untempered_and_reach_the_bayes_rule():
    X, y = two(10_000, 3, gap=2)
    fit = bg.BayesianQDA().fit(X, y)
    assert np.abs(fit.predict_proba(X)[:, 1] - special.expit(2 * X[:, 0] - 2)).mean() < 0.015


def test_a_rare_class_in_a_long_table_keeps_its_share():
    rng = np.random.default_rng(0)
    y = (rng.random(200_000) < 0.002).astype(int)
    X = rng.normal(size=(200_000, 30))
    X[:, 0] += 2 * y
    assert bg.BayesianLDA().fit(X, y).predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), 0.15)


def test_copied_columns_are_tempered_by_their_number():
    X, y = two(1000, 1, gap=1.5)
    copies = X + 0.01 * np.random.default_rng(1).normal(size=(2000, 5))
    best = bg.BayesianGDA("EEI").fit(copies, y).predictive_.iloc[0]
    assert best["temperature"] == pytest.approx(1 / 5, rel=0.15)


def test_far_more_features_than_rows():
    X, y = np.random.default_rng(0).normal(size=(220, 200)), np.arange(220) % 2
    X[:, :30] += y[:, None]
    assert loss(bg.BayesianLDA().fit(X[:20], y[:20]), X[20:], y[20:]) < 0.3


def test_skewed_counts_are_predicted_as_well_as_by_logistic_regression():
    X, y = load_table("spam7")
    X = ((X - X.mean()) / X.std()).to_numpy()
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [600])
    ours, peer = (m.fit(X[train], y[train]) for m in (bg.BayesianQDA(), LogisticRegression()))
    assert loss(ours, X[test], y[test]) < 1.15 * loss(peer, X[test], y[test])


def test_features_that_say_nothing_leave_the_class_shares():
    X, y = np.random.default_rng(0).lognormal(size=(2060, 15)), np.arange(2060) % 2
    assert loss(bg.BayesianQDA().fit(X[:60], y[:60]), X[60:], y[60:]) < 1.05 * np.log(2)


@pytest.mark.filterwarnings("ignore:A wild row")
def test_a_wild_row_costs_no_more_than_it_costs_lda():
    X, y = IRIS
    wild = X.copy()
    wild[0] = -9999
    assert bg.BayesianLDA().fit(wild, y).score(X, y) > 0.94


@pytest.mark.parametrize("code", ["diag", "full"])
def test_rarely_set_columns_do_no_harm(code):
    y = np.arange(2200) % 2
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = np.c_[rng.normal(size=(2200, 3)) + 1.4 * y[:, None], rng.random((2200, 10)) < 0.01]
        assert bg.BayesianGDA(code).fit(X[:200], y[:200]).score(X[200:], y[200:]) > 0.85


def test_memory_does_not_grow_as_classes_times_rows_times_features():
    rng, y = np.random.default_rng(0), np.arange(30_000) % 100
    X = rng.normal(size=(30_000, 50)) + 0.5 * rng.normal(size=(100, 50))[y]
    tracemalloc.start()
    fit = bg.BayesianLDA().fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1500 < fit.fitted_model().stack.scores.n_rows[0] < 2500
    assert peak < 0.25 * 8 * 100 * X.size


@pytest.mark.parametrize("code", CODES)
def test_no_candidate_is_freer_than_its_structure(code):
    X, y = simulate_structure("VVV", 30, seed=0)
    stack = stack_of(bg.BayesianGDA(code), X / [1, 3, 5], y)
    for candidate in stack.candidates:
        conjugate = candidate.conjugate
        covariances = conjugate.scale.matrices / conjugate.tail_df[:, None, None]
        spectra = np.linalg.eigvalsh(covariances)
        volumes = spectra.prod(1, keepdims=True) ** (1 / 3)
        if code[0] == "E":
            assert_allclose(volumes, volumes[0, 0])
        if code[1] != "V":
            shapes = spectra / volumes
            assert_allclose(shapes, np.broadcast_to(1 if code[1] == "I" else shapes[0], (3, 3)))
        if code[2] != "V":
            axes = np.eye(3) if code[2] == "I" else np.linalg.eigh(covariances[0])[1]
            assert_allclose((axes.T @ covariances @ axes) * (1 - np.eye(3)), 0, atol=1e-8)


def overconfident(n, seed):
    """Return skewed rows, on which a Gaussian likelihood is far too sure."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    return np.exp(1.2 * rng.normal(size=(n, 6)) + 0.5 * y[:, None]), y


@pytest.mark.parametrize(
    "options", [{"gaps": 0.2}, {"unlabeled": -1}, {"df": 10}, {"n_subclasses": 2}], ids=str
)
@pytest.mark.slow
def test_what_is_latent_is_stacked_too(options):
    (X, y), (new, truth), options = overconfident(200, 0), overconfident(2000, 1), dict(options)
    X[np.random.default_rng(2).random(X.shape) < options.pop("gaps", 0)] = np.nan
    if "unlabeled" in options:
        y[100:] = -1
    proba = stack_of(bg.BayesianGDA(**options), X, y).rule.proba(new)
    plug_in = loss(bg.GDA(**options, random_state=0).fit(X, y), new, truth)
    assert log_loss(truth, proba) < min(np.log(2), 0.9 * plug_in)


@pytest.mark.parametrize(("code", "has_gaps"), [("VVV", False), ("VEE", False), ("VVV", True)])
def test_whole_weights_are_repeats_in_any_order(code, has_gaps):
    (X, y), rng = overconfident(60, 0), np.random.default_rng(0)
    if has_gaps:
        X[::7, 0] = np.nan
    weights = rng.integers(4, size=60)
    repeats = rng.permutation(np.arange(60).repeat(weights))
    weighted = stack_of(bg.BayesianGDA(code), X, y, weights)
    repeated = stack_of(bg.BayesianGDA(code), X[repeats], y[repeats])
    assert_allclose(weighted.rule.proba(X), repeated.rule.proba(X), atol=1e-6)


def test_rows_that_arrive_in_small_batches_still_set_the_temperature():
    (X, y), (new, truth) = overconfident(300, 0), overconfident(2000, 1)
    pieces = bg.BayesianQDA()
    for rows in np.array_split(np.arange(300), 100):
        pieces.partial_fit(X[rows], y[rows])
    assert loss(pieces, new, truth) < 1.05 * loss(bg.BayesianQDA().fit(X, y), new, truth)


def test_a_class_prior_reweights_the_probabilities_and_can_be_estimated():
    fit, (new, truth) = bg.BayesianQDA().fit(*overconfident(2000, 0)), overconfident(20_000, 1)
    proba, shifted = fit.predict_proba(new), new[(truth == 0) | (np.arange(20_000) < 5000)]
    shares = fit.estimate_class_prior(shifted)
    assert shares[0] > 0.7  # the truth is 0.8, and the training rows had a half
    assert_allclose(fit.set_params(class_prior=shares).predict_proba(shifted).mean(0), shares, 1e-4)
    odds = proba * [0.9, 0.1] / fit.weights_
    fit.set_params(class_prior=[0.9, 0.1])
    assert_allclose(fit.predict_proba(new), odds / odds.sum(1, keepdims=True))
    assert_array_equal(fit.decide(new), odds.argmax(1))


@pytest.mark.parametrize("class_prior", [None, np.array([0.8, 0.2])])
@pytest.mark.parametrize("columns", [np.arange(6), np.array([1, 4])])
def test_the_draws_behind_an_interval_average_to_the_probability(class_prior, columns):
    fit = bg.BayesianQDA(class_prior=class_prior).fit(*overconfident(60, 0))
    new = np.full((20, 6), np.nan)
    new[:, columns] = overconfident(20, 1)[0][:, columns]
    source = TemperedGivenRow(fit.fitted_model().stack, class_prior, 0, columns)
    log_proba, log_weights = source.draw(new[:, columns])
    mean = (np.exp(log_proba) * special.softmax(log_weights, axis=1)).sum(-1)
    assert_allclose(mean.T, fit.predict_proba(new), atol=1e-3)
    table = fit.predict_uncertainty(new)
    assert ((table.lower < table.proba) & (table.proba < table.upper)).all()


def test_more_rows_narrow_the_intervals():
    new, widths = overconfident(50, 1)[0], []
    for n in 60, 2000:
        table = bg.BayesianQDA(random_state=0).fit(*overconfident(n, 0)).predict_uncertainty(new)
        widths.append(float((table.upper - table.lower).mean()))
    assert widths[1] < widths[0] / 2


def test_densities_are_not_tempered():
    X, y = overconfident(200, 0)
    fit, grid = bg.BayesianQDA().fit(X[:, :1], y), np.linspace(-200, 200, 40_001)
    assert np.trapezoid(np.exp(fit.score_samples(grid[:, None])), grid) == pytest.approx(1, 1e-4)


def test_ranking_scores_the_probabilities_that_a_refit_would_give():
    X, y = overconfident(30, 0)
    refits = [bg.BayesianQDA().fit(np.delete(X, i, 0), np.delete(y, i)) for i in range(30)]
    scores = [fit.predict_log_proba(X[[i]])[0, y[i]] for i, fit in enumerate(refits)]
    table = bg.rank_models({"bayes": bg.BayesianQDA()}, X, y)
    assert table.loc["bayes", "elpd"] == pytest.approx(sum(scores))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "stacked"),
        ({"predictive": "posterior", "inference": "exact"}, "posterior predictive"),
        ({"prior": bg.NormalInverseWishart()}, "posterior predictive"),
        ({"prior": bg.NormalInverseWishart(), "predictive": "stacked"}, "stacked"),
    ],
)
def test_reports_say_which_predictive_is_used(options, words):
    fit = bg.BayesianQDA(**options, n_draws=20).fit(*IRIS)
    assert words in str(fit)
    assert words in repr(bg.compare(bg.QDA().fit(*IRIS), fit))
    assert fit.predictive_["weight"].sum() == pytest.approx(1)
    assert (len(fit.predictive_) > 1) == (words == "stacked")


def test_the_posterior_predictive_is_bayes_rule_on_expected_densities():
    X, y = IRIS
    fit = bg.BayesianQDA(predictive="posterior", random_state=0).fit(X[::5], y[::5])
    draws = fit.draws_.pooled()
    joint = [np.exp(draws.select(np.full((4000, 1), k)).log_prob(X)).mean(0) for k in range(3)]
    assert np.abs(fit.predict_proba(X) - np.transpose(joint / np.sum(joint, 0))).mean() < 0.005


def test_an_unknown_predictive_is_refused():
    with pytest.raises(ValueError, match="predictive"):
        bg.BayesianQDA(predictive="tempered").fit(*IRIS)
