"""The search over discriminant models."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone, is_classifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import load, two

import bayesgda as bg
from bayesgda.data.training import Labels, TrainingData
from bayesgda.selection import classifiers, guard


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
        ({"cv": 1}, "cv must"),
        ({"criterion": "cv", "cv": 1}, "cv must"),
        ({"criterion": "cv", "cv": [(np.arange(50), np.arange(50, 100))]}, "without 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        bg.GDASearch(**options).fit(*two())


def rare_flags(n, seed):
    """Return 3 useful columns and ten 0/1 columns that are set 1% of the time."""
    rng, y = np.random.default_rng(seed), np.arange(n) % 2
    return np.c_[rng.normal(size=(n, 3)) + 1.4 * y[:, None], rng.random((n, 10)) < 0.01], y


def complete_rows(name):
    X, y = load(f"tables/{name}")
    is_complete = X.notna().all(axis=1)
    return pd.get_dummies(X[is_complete], drop_first=True).to_numpy(float), y[is_complete]


def held_out_loss(model, X, y):
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    return log_loss(y, cross_val_predict(model, X, y, cv=folds, method="predict_proba"))


def skewed(n=200):
    """Return two log-normal columns, on which VVI has a better BIC than LDA and predicts worse."""
    y = np.arange(n) % 2
    return np.exp(np.random.default_rng(0).normal(size=(n, 2)) + y[:, None]), y


@pytest.fixture
def fits(monkeypatch):
    """The structure and the total weight of every fit that a search makes."""
    seen, fit = [], classifiers.fit_classifier

    def spy(training, spec, seed):
        seen.append((spec.structure.code, training.rows.total_weight))
        return fit(training, spec, seed)

    monkeypatch.setattr(classifiers, "fit_classifier", spy)
    return seen


@pytest.mark.parametrize("seed", [0, 5, 9])
def test_rare_flags_do_not_mislead_the_default(seed):
    train, test = rare_flags(200, seed), rare_flags(4000, 99)
    accuracy = bg.GDASearch().fit(*train).score(*test)
    assert accuracy > 0.87
    assert bg.GDASearch(criterion="bic").fit(*train).score(*test) < accuracy - 0.05


def test_the_default_predicts_a_clinical_table_as_well_as_lda():
    X, y = complete_rows("pbc")
    lda = held_out_loss(bg.LDA(), X, y)
    assert held_out_loss(bg.GDASearch(), X, y) <= lda + 1e-9
    assert held_out_loss(bg.GDASearch(criterion="bic"), X, y) > 2 * lda


def test_the_default_keeps_a_freer_structure_that_predicts_better():
    X, y = complete_rows("mroz")
    assert held_out_loss(bg.GDASearch(), X, y) < 0.95 * held_out_loss(bg.LDA(), X, y)


def test_candidates_passed_over_are_shown_with_their_bics(tmp_path):
    X, y = skewed()
    search, by_bic = bg.GDASearch().fit(X, y), bg.GDASearch(criterion="bic").fit(X, y)
    results = search.results_.set_index("covariance_type")
    assert results.index[0] == search.best_params_["covariance_type"]
    assert_allclose(search.best_score_, search.bic(X, y))
    assert_allclose(results.bic[by_bic.results_.covariance_type], by_bic.results_.bic)
    assert results.bic.iloc[1:].is_monotonic_increasing
    assert results.excluded.isna().all()
    assert results.passed_over.notna().equals(results.bic < search.best_score_)
    assert results.cv.notna().equals(results.bic <= search.best_score_)
    bg.save(search, tmp_path / "search.nc")
    for shown in str(search), search._repr_html_(), str(bg.load(tmp_path / "search.nc")):
        assert f"{results.passed_over.count()} passed over" in shown
        assert f"{by_bic.best_score_:,.1f}" in shown
        assert "held-out log-loss is" in shown
    assert "passed_over" not in by_bic.results_


def test_the_guard_scores_the_folds_given_under_the_fitted_class_shares():
    X, y = skewed()
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    search = bg.GDASearch(["EEE", "VVI"], cv=folds, class_prior=[1.0, 0.0]).fit(X, y)
    assert_allclose(search.results_.cv[0], held_out_loss(bg.LDA(), X, y))


def test_the_guard_is_blind_to_row_order_and_takes_weights_as_repeats():
    X, y = skewed()
    rng = np.random.default_rng(0)
    weights = rng.integers(4, size=len(y))
    repeats = rng.permutation(np.repeat(np.arange(len(y)), weights))
    weighted = bg.GDASearch().fit(X, y, weights).results_
    assert weighted.passed_over.notna().any()
    pd.testing.assert_frame_equal(weighted, bg.GDASearch().fit(X[repeats], y[repeats]).results_)


def test_the_cells_of_a_contingency_table_are_shared_among_the_folds():
    X, y = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (2, 1)), np.repeat([0, 1], 4)
    counts = [90, 40, 30, 20, 20, 30, 50, 80]
    lda = bg.LDA().fit(X, y, counts)
    search = bg.GDASearch(["EEE", "EII"]).fit(X, y, counts)
    fitted = log_loss(y, search.predict_proba(X), sample_weight=counts)
    assert_allclose(search.results_.cv[0], fitted)
    assert fitted < log_loss(y, lda.predict_proba(X), sample_weight=counts) + guard.MARGIN


def test_a_hopeless_candidate_is_dropped_early(fits):
    bg.GDASearch(["EEE", "VEE"]).fit(*complete_rows("pbc"))
    codes = [code for code, _ in fits]
    assert codes.count("VEE") < codes.count("EEE") == 6


def test_the_guard_takes_gaps_unlabelled_rows_and_subclasses():
    X, y = skewed(400)
    X[::9, 1], y[::7] = np.nan, -1
    search = bg.GDASearch(["EEI", "VVV"], unlabeled=-1, random_state=0).fit(X, y)
    assert search.results_.passed_over.notna().tolist() == [False, True]
    X = np.random.default_rng(0).normal(np.repeat([[0, 0], [-4, 0], [4, 0]], 60, axis=0))
    search = bg.GDASearch("EII", [1, 2], random_state=0).fit(X, np.repeat([0, 1, 1], 60))
    assert search.best_params_["n_subclasses"] == (1, 2)


def test_without_lda_the_best_candidate_sets_the_standard(fits):
    X, y = skewed()
    search = bg.GDASearch(["VVI", "EEI"]).fit(X, y)
    assert search.best_params_["covariance_type"] == "EEI"
    assert "the best one's" in search.results_.passed_over[1]
    assert "EEE" not in dict(fits)  # which may cost far more than diagonal models
    X, y = complete_rows("pbc")
    results = bg.GDASearch(["VVI", "VEE"]).fit(X, y).results_  # both far behind LDA
    assert results.covariance_type.tolist() == ["VEE", "VVI"]
    assert results.bic[0] > results.bic[1]
    assert results.cv[0] > 1


def test_a_candidate_that_fails_in_a_fold_is_passed_over():
    X, y = two(n=20)
    X[20:23] = [[4, 0], [4.001, 0], [4, 0.001]]
    results = bg.GDASearch(["VVV", "EEE"]).fit(X[:23], y[:23]).results_
    assert results.covariance_type.tolist() == ["EEE", "VVV"]
    assert results.passed_over[1].startswith("It fails in a fold")


@pytest.mark.parametrize(
    ("y", "d"), [([0, 1, 0], 2), ([0, 1, 0, 1], 2), ([0, 1] * 10 + [2], 2), ([0, 1] * 5, 13)]
)
def test_tiny_tables_and_classes_of_one_row_have_a_winner(y, d):
    X = np.random.default_rng(0).normal(size=(len(y), d))
    search = bg.GDASearch().fit(X, y)
    assert np.isfinite(search.best_score_)
    assert pd.isna(search.results_.passed_over[0])


@pytest.mark.parametrize("lazy", [False, True])
def test_a_large_table_costs_one_more_fit_for_each_candidate_judged(lazy, fits):
    X, y = skewed(30_000)
    search = bg.GDASearch(["EEE", "VVI"]).fit(da.from_array(X, (10_000, 2)) if lazy else X, y)
    assert search.results_.passed_over.notna().tolist() == [False, True]
    assert [weight for _, weight in fits] == [30_000] * 2 + [30_000 - guard.ENOUGH_ROWS] * 2


def test_a_sample_stands_for_many_unlabelled_rows(monkeypatch):
    monkeypatch.setattr(guard, "ENOUGH_ROWS", 50)
    X, y = two(n=200)
    y[20:-20] = -1
    training = TrainingData.read("GDA", X, Labels(y, -1), None)
    splits = guard.read_splits(5, training)
    assert sum(len(split.test.X) for split in splits) == 40
    assert splits[0].training.rows.n_rows == 40 + 50
    assert_allclose(splits[0].training.rows.total_weight, 400 - 8)
