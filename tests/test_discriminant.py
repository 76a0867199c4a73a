"""Maximum-likelihood classifiers against R, scikit-learn and closed forms."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.covariance import oas
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import train_test_split
from support import load, reference, two

import bayesgda as bg
from bayesgda.core.structures import CODES


@pytest.mark.parametrize("name", ["iris", "wine", "banknote", "diabetes", "Vehicle", "Satellite"])
@pytest.mark.parametrize("model", [bg.LDA, bg.QDA])
def test_probabilities_match_mass(name, model):
    X, y = load(name)
    expected = reference(name)["mass"][model.__name__.lower()]["proba_mle"]
    assert_allclose(model().fit(X[::2], y[::2]).predict_proba(X[1::2][:40]), expected, atol=1e-7)


def test_errors_on_the_wine_split():
    X, y = load("wine")
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.3, random_state=42, stratify=y)
    errors = [(m.fit(X, y).predict(X_test) != y_test).sum() for m in (bg.LDA(), bg.QDA())]
    assert errors == [1, 0]


@pytest.mark.parametrize("name", ["iris", "wine", "diabetes", "Vehicle"])
def test_all_structures_match_mclust_and_nest(name):
    X, y = load(name)
    fits = {code: bg.GDA(code).fit(X, y) for code in CODES}
    for code, fit in fits.items():
        expected = reference(name)["edda"][code]
        assert fit.n_parameters_ == expected["df"]
        if code in ("EVE", "VVE"):
            assert fit.log_likelihood_ > expected["loglik_attainable"] - 1e-5
        else:
            assert fit.log_likelihood_ == pytest.approx(expected["loglik"], abs=1e-3)
    for inner, outer in permutations(CODES, 2):
        if all("IEV".index(a) <= "IEV".index(b) for a, b in zip(inner, outer, strict=True)):
            assert fits[inner].log_likelihood_ <= fits[outer].log_likelihood_ + 1e-6


@pytest.mark.parametrize("code", CODES)
def test_covariances_satisfy_their_constraints(code):
    fit = bg.GDA(code).fit(*load("iris"))
    covariances = fit.covariances_
    volumes = np.linalg.det(covariances) ** (1 / 4)
    forms = covariances / volumes[:, None, None]
    spectra = np.linalg.eigvalsh(forms)
    assert np.allclose(volumes, volumes[0]) == (code[0] == "E")
    assert np.allclose(spectra, spectra[0]) == (code[1] != "V")
    assert np.allclose(spectra, 1) == (code[1] == "I")
    assert np.allclose(forms @ forms[0], forms[0] @ forms) == (code[2] != "V")
    assert np.allclose(forms, forms * np.eye(4)) == (code[2] == "I")
    scaled = fit.orientations_ * (fit.volumes_[:, None] * fit.shapes_)[:, None]
    assert_allclose(scaled @ fit.orientations_.mT, covariances, atol=1e-10)
    assert_allclose(fit.shapes_.prod(1), 1)


def test_criteria_and_scores_follow_their_definitions():
    X, y = two(30, 3)
    fit = bg.QDA().fit(X, y)
    normals = [
        stats.multivariate_normal(X[y == k].mean(0), np.cov(X[y == k].T, ddof=0)) for k in (0, 1)
    ]
    joint = np.column_stack([np.log(0.5) + normal.logpdf(X) for normal in normals])
    total = joint[np.arange(60), y].sum()
    assert_allclose(fit.log_likelihood_, total)
    assert_allclose([fit.bic(X, y), fit.aic(X, y)], -2 * total + 19 * np.array([np.log(60), 2]))
    assert_allclose(fit.icl(X), -2 * joint.max(1).sum() + 19 * np.log(60))
    assert_allclose(fit.score_samples(X), np.logaddexp(*joint.T))
    assert_allclose(fit.decision_function(X), joint[:, 1] - joint[:, 0])


@pytest.mark.parametrize("name", ["wine", "banknote"])
def test_lda_is_linear_and_projects_as_scikit_learn(name):
    X, y = load(name)
    ours, theirs = bg.LDA().fit(X, y), LinearDiscriminantAnalysis().fit(X, y)
    assert_allclose(ours.coef_, theirs.coef_, rtol=1e-7)
    assert_allclose(ours.intercept_, theirs.intercept_, rtol=1e-7)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-7)
    assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
    assert_allclose(np.abs(ours.transform(X)), np.abs(theirs.transform(X)), atol=1e-7)


@pytest.mark.parametrize("model", [bg.LDA, bg.QDA, bg.BayesianQDA])
def test_class_prior_changes_bayes_rule_and_nothing_else(model):
    X, y = load("diabetes")
    plain = model().fit(X, y)
    tilted = model(class_prior={"Overt": 0.7, "Normal": 0.2, "Chemical": 0.1}).fit(X, y)
    odds = plain.predict_proba(X) / plain.weights_ * [0.1, 0.2, 0.7]
    assert_allclose(tilted.predict_proba(X), odds / odds.sum(1, keepdims=True), atol=1e-12)
    assert_allclose(tilted.covariances_, plain.covariances_)
    assert_allclose(tilted.score_samples(X), plain.score_samples(X))


def test_shrinkage_scales_correlations():
    X, y = load("wine")
    plain, shrunk = bg.QDA().fit(X, y), bg.QDA(shrinkage=0.3).fit(X, y)
    assert_allclose(shrunk.covariances_, plain.covariances_ * (0.7 + 0.3 * np.eye(13)))
    # scikit-learn drops the formula's 2/d terms, so the two agree only roughly.
    theirs = [oas(stats.zscore(X[y == label]))[1] for label in plain.classes_]
    assert_allclose(bg.QDA(shrinkage="auto").fit(X, y).shrinkage_, theirs, rtol=0.05)


def test_subclasses_separate_what_one_gaussian_cannot():
    rng = np.random.default_rng(0)
    place = rng.integers(4, size=800)
    X, y = rng.normal(size=(800, 2)) + 6 * place[:, None] * [1, 0], place % 2
    fit = bg.GDA("EEE", n_subclasses=2, random_state=0).fit(X[:400], y[:400])
    assert fit.score(X[400:], y[400:]) > 0.98 > 0.8 > bg.QDA().fit(X, y).score(X, y)
    assert fit.mixture_.n_components == 4
    assert_allclose(fit.means_[1], X[:400][y[:400] == 1].mean(0), atol=1e-6)
    assert_allclose(fit.bic(X[:400], y[:400]), 14 * np.log(400) - 2 * fit.log_likelihood_)


def test_decisions_minimise_cost_and_abstain():
    X, y = two(gap=2)
    fit = bg.LDA().fit(X, np.array(["well", "ill"])[y])
    ill = fit.predict_proba(X)[:, 0]
    costs = pd.DataFrame([[0, 1], [9, 0]], ["well", "ill"], ["well", "ill"])
    assert ((fit.decide(X, costs) == "ill") == (ill > 0.1)).all()
    assert (fit.decide(X, reject_cost=0.2).isna() == (np.abs(ill - 0.5) < 0.3)).all()


def test_shifted_prevalence_is_recovered():
    fit = bg.LDA().fit(*two(2000, gap=1.5))
    X, y = two(4000, gap=1.5, seed=1)
    X, y = X[:4400], y[:4400]
    before, shares = fit.score(X, y), fit.estimate_class_prior(X)
    assert_allclose(shares, [10 / 11, 1 / 11], atol=0.02)
    assert fit.set_params(class_prior=shares).score(X, y) > before + 0.1
