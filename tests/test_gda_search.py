"""The search over discriminant models."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import load, two

import bayesgda as bg


# Two diagonal structures share one program, of which each shape of data needs its own.
@parametrize_with_checks([bg.GDASearch(["EII", "VVI"])])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_all_structures_are_ranked_by_their_bic():
    X, y = load("iris")
    search = bg.GDASearch().fit(X, y)
    assert is_classifier(search)
    assert search.best_params_ == {"covariance_type": "VEV", "n_subclasses": 1}
    assert len(search.results_) == 14
    assert search.results_.bic.is_monotonic_increasing
    for row in search.results_.itertuples():
        assert_allclose(row.bic, bg.GDA(row.covariance_type).fit(X, y).bic(X, y))
    assert type(search.best_estimator_) is bg.GDA
    assert_allclose(search.bic(X, y), search.best_score_)
    assert_allclose(search.predict_proba(X.iloc[:, ::-1]), bg.GDA("VEV").fit(X, y).predict_proba(X))


@pytest.mark.parametrize("criterion", ["bic", "cv"])
def test_each_class_gets_its_own_number_of_subclasses(criterion):
    rng = np.random.default_rng(0)
    centres = np.repeat([[0, 0], [-4, 0], [4, 0]], 60, axis=0)
    X, y = rng.normal(centres), np.repeat(["middle", "sides", "sides"], 60)
    search = bg.GDASearch(["EII", "EEI"], range(1, 4), criterion, 3, random_state=0).fit(X, y)
    assert search.score(X, y) > 0.9
    if criterion == "bic":
        assert search.best_params_ == {"covariance_type": "EII", "n_subclasses": (1, 2)}
        assert_allclose(clone(search.best_estimator_).fit(X, y).means_, search.means_)
        search.set_params(n_subclasses={"middle": 1, "sides": [1, 2]}).fit(X, y)
        assert set(search.results_.n_subclasses) == {1, (1, 2)}


def test_cross_validation_agrees_with_scikit_learn():
    X, y = load("iris")
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    options = {"shrinkage": 0.1, "class_prior": [0.2, 0.3, 0.5]}
    search = bg.GDASearch(["EEE", "VVV"], criterion="cv", cv=folds, **options).fit(X, y)
    assert search.results_.cv.is_monotonic_increasing
    for row in search.results_.itertuples():
        model = bg.GDA(row.covariance_type, **options)
        proba = cross_val_predict(model, X, y, cv=folds, method="predict_proba")
        assert_allclose(row.cv, -np.log(proba[y[:, None] == search.classes_]).mean())
        assert_allclose(row.error_rate, (search.classes_[proba.argmax(1)] != y).mean())


def test_candidates_without_a_fit_are_excluded_with_a_reason():
    X, y = two(n=20)
    search = bg.GDASearch(["VVV", "EEE"]).fit(X[:22], y[:22])
    assert search.results_.excluded.isna().tolist() == [True, False]
    assert "class 1 has 2" in search.results_.excluded[1]
    search.set_params(criterion="cv").fit(X[:23], y[:23])
    assert search.results_.excluded[1].startswith("In a fold")
    with pytest.raises(bg.DegenerateFitError, match=r"Every candidate.*BayesianGDA"):
        bg.GDASearch("VVV").fit(X[:22], y[:22])


def test_an_outlier_does_not_get_a_subclass():
    X, y = two(n=40)
    X[0] = 30.0
    search = bg.GDASearch("EII", [1, 2], random_state=0).fit(X, y)
    assert search.mixture_.weights.min() * 80 > 2.5
    assert search.results_.excluded.str.contains("distinct rows").any()


def test_options_reach_the_winner():
    X, y = two()
    X[::9, 1], y[::4] = np.nan, -1
    search = bg.GDASearch(["EII", "VVI"], criterion="cv", cv=2, df=5, unlabeled=-1).fit(X, y)
    assert search.classes_.tolist() == [0, 1]
    assert search.df_ == pytest.approx(5)
    search.set_params(class_prior=[1.0, 0.0])
    assert not search.predict(X).any()
    assert (search.decide(X) == 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"criterion": "aic"}, "criterion"),
        ({"covariance_types": []}, "empty"),
        ({"n_subclasses": [0, 1]}, "n_subclasses"),
        ({"n_subclasses": {0: 1}}, r"classes \[1\]"),
        ({"shrinkage": 2}, "shrinkage"),
        ({"criterion": "cv", "cv": 1}, "cv must"),
        ({"criterion": "cv", "cv": [(np.arange(50), np.arange(50, 100))]}, "without 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bg.GDASearch(**options).fit(*two())
