"""Ordinary inputs that are easy to refuse or to misfit in silence."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import adjusted_rand_score
from support import load, two

import bayesgda as bg

X, y = two()

MLE = [bg.LDA(), bg.QDA(), bg.GDA("VVI")]
BAYESIAN = [bg.BayesianLDA(), bg.BayesianQDA(), bg.BayesianGDA("VVI")]
MIXTURES = [
    bg.GMM(2, random_state=0),
    bg.GMMSearch([1, 2, 3], covariance_types=["EEE", "VVV"], random_state=0),
    bg.BayesianGMM(2, n_draws=500, n_warmup=100, random_state=0),
]
CLASSIFIERS = MLE + BAYESIAN
ALL = CLASSIFIERS + MIXTURES


def each(estimators):
    return pytest.mark.parametrize("estimator", estimators, ids=lambda e: type(e).__name__)


def fit(estimator, X, y=None, sample_weight=None):
    model = clone(estimator)
    if "random_state" in model.get_params():
        model.set_params(random_state=0)
    return model.fit(X, y, sample_weight)


def assert_same_fit(estimator, changed, labels=y, atol=1e-6):
    actual = fit(estimator, changed, labels).predict_proba(changed)
    assert_allclose(actual, fit(estimator, X, y).predict_proba(X), atol=atol)


@each(ALL)
@pytest.mark.parametrize("scale", [0.01, 1e-4, [1e-3, 1e4]], ids=str)
def test_units_do_not_matter(estimator, scale):
    assert_same_fit(estimator, X * scale)


@each(ALL)
def test_a_large_offset_costs_only_the_precision_of_the_input(estimator):
    assert_same_fit(estimator, X + 1e9, atol=1e-5)
    assert_same_fit(estimator, (X + 1e4).astype("float32"), atol=0.01)


@each(CLASSIFIERS)
def test_raw_breast_cancer_fits(estimator):
    features, labels = load_breast_cancer(return_X_y=True)
    model = fit(estimator, features, labels)
    assert len(model.kept_features_) == 30
    assert model.score(features, labels) > 0.93


@each(ALL)
@pytest.mark.parametrize(
    "extra", [np.full(100, 0.1), X[:, 0], X.sum(1)], ids=["constant", "copy", "sum"]
)
def test_a_redundant_column_changes_nothing(estimator, extra):
    assert_same_fit(estimator, np.column_stack([X, extra]))


@each(MLE)
def test_the_mle_names_a_column_equal_to_the_label(estimator):
    with pytest.raises(bg.DegenerateFitError, match="column 'leak'"):
        fit(estimator, pd.DataFrame(X, columns=["a", "b"]).assign(leak=y), y)


@each(BAYESIAN)
def test_a_posterior_uses_a_column_equal_to_the_label(estimator):
    leaky = np.column_stack([two(gap=0)[0], y])
    assert fit(estimator, leaky, y).score(leaky, y) == 1


@each([*BAYESIAN, bg.LDA(shrinkage="auto"), bg.QDA(shrinkage="auto"), bg.GDA("VEV", shrinkage=0.3)])
@pytest.mark.parametrize("data", [two(4, 6), (X[:51], y[:51])], ids=["wide", "lone row"])
def test_small_classes_fit_with_a_prior_or_shrinkage(estimator, data):
    model = fit(estimator, *data)
    assert len(model.kept_features_) == data[0].shape[1]
    assert_allclose(model.predict_proba(data[0]).sum(1), 1)
    assert model.score(*data) > 0.95


def test_plain_qda_names_the_class_that_is_too_small():
    with pytest.raises(bg.DegenerateFitError, match=r"class \d has 4 .*shrinkage.*BayesianQDA"):
        bg.QDA().fit(*two(4, 6))
    with pytest.raises(bg.DegenerateFitError, match="class 'rare' has 1 "):
        bg.QDA().fit(X[:51], ["common"] * 50 + ["rare"])


@each(CLASSIFIERS)
def test_one_class_is_refused(estimator):
    with pytest.raises(ValueError, match="two classes"):
        fit(estimator, X, np.zeros(100))


@each([bg.GMM(4), bg.GMMSearch(4), bg.BayesianGMM(4)])
def test_more_components_than_distinct_rows_are_refused(estimator):
    with pytest.raises(ValueError, match="distinct rows"):
        fit(estimator, np.tile(X[:3], (20, 1)))


@each(ALL)
@pytest.mark.parametrize("pattern", [[1, 3], [0, 1]], ids=str)
def test_weights_are_repeats(estimator, pattern):
    weights = np.tile(pattern, 50)
    repeated = fit(estimator, X.repeat(weights, axis=0), y.repeat(weights))
    weighted = fit(estimator, X, y, weights)
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-6)
    assert_allclose(weighted.covariances_, repeated.covariances_, atol=1e-6)


@each(ALL)
@pytest.mark.slow
def test_missing_cells_are_integrated_out(estimator):
    gappy = X.copy()
    gappy[::7, 1] = np.nan
    model = fit(estimator, gappy, y)
    assert adjusted_rand_score(model.predict(gappy), y) > 0.8
    grid = np.linspace(-12, 12, 241)
    line = model.score_samples(np.column_stack([np.full_like(grid, X[0, 0]), grid]))
    assert_allclose(np.exp(model.score_samples(gappy)[0]), np.exp(line).sum() * 0.1, rtol=1e-6)


def test_slow_em_reaches_the_maximum():
    x = np.random.default_rng(0).normal(np.repeat([0, 2], [1600, 400]))[:, None]
    model = bg.GMM(2, covariance_type="tied", random_state=0).fit(x)
    assert model.converged_
    assert model.log_likelihood_ == pytest.approx(-3265.57, abs=0.005)
    assert model.weights_[1] == pytest.approx(0.166, abs=0.001)


@pytest.mark.parametrize("seed", range(3))
def test_rounding_does_not_make_clusters(seed):
    x = np.round(1.5 * np.random.default_rng(seed).normal(size=(200, 1)))
    assert bg.GMMSearch(random_state=0).fit(x).best_params_["n_components"] == 1


@each([bg.GMM(3), bg.GMM(4), MIXTURES[1], bg.BayesianGMM(3)])
def test_a_repeated_row_does_not_become_a_component(estimator):
    iris, weights = load("iris")[0].to_numpy(), np.r_[30, np.ones(149, int)]
    repeated = fit(estimator, iris.repeat(weights, axis=0))
    assert np.linalg.eigvalsh(repeated.covariances_).min() > 1e-3
    assert_allclose(repeated.means_, fit(estimator, iris, None, weights).means_, atol=1e-6)


@each(ALL)
def test_tight_clusters_far_apart_are_sound(estimator):
    far, labels = two(200, 4, gap=1e8)
    model = fit(estimator, far, labels)
    assert adjusted_rand_score(model.predict(far), labels) == 1
    assert_allclose(np.diagonal(model.covariances_, axis1=1, axis2=2), np.ones((2, 4)), atol=0.25)


@pytest.mark.slow
def test_the_chosen_model_ignores_the_order_of_rounded_rows_and_columns():
    rounded = np.round(two(30, gap=3)[0])
    first, *others = (
        bg.GMMSearch(random_state=0).fit(table)
        for table in (rounded, rounded[::-1], rounded[:, ::-1])
    )
    assert first.best_params_["n_components"] == 2
    for other in others:
        assert other.best_params_ == first.best_params_
        assert other.best_score_ == pytest.approx(first.best_score_)


def test_relabelling_finds_groups_apart_only_in_the_last_column():
    means = fit(MIXTURES[2], two(100, 4, gap=6)[0][:, ::-1]).means_
    assert_allclose(means[means[:, -1].argsort()], [[0, 0, 0, 0], [0, 0, 0, 6]], atol=0.3)


def test_sampling_finds_the_iris_species():
    iris, species = load("iris")
    model = bg.BayesianGMM(3, random_state=0).fit(iris)
    assert model.diagnostics_.r_hat < 1.01
    assert adjusted_rand_score(model.predict(iris), species) > 0.88


@each(ALL)
def test_samples_are_shuffled_and_seeded_by_the_call(estimator):
    model = fit(estimator, X, y)
    rows, labels = model.sample(100, random_state=1)
    assert np.count_nonzero(np.diff(labels)) > 25
    assert (model.predict(rows) == labels).mean() > 0.9
    assert_array_equal(model.sample(100, random_state=1)[0], rows)
    assert (model.sample(100)[0] != model.sample(100)[0]).all()


@each(ALL)
def test_columns_are_matched_by_name(estimator):
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = fit(estimator, frame, y)
    assert_array_equal(model.predict_proba(frame[["b", "a"]]), model.predict_proba(frame))
    with pytest.raises(ValueError, match=r"lacks the columns \['a'\]"):
        model.predict(frame[["b"]])


@each(ALL)
def test_other_containers_give_the_same_fit(estimator):
    import polars as pl

    frame, words = pd.DataFrame(X, columns=["a", "b"]), np.array(["no", "yes"])[y]
    assert_same_fit(estimator, frame.astype("Float64"), y.astype(bool))
    assert_same_fit(estimator, pl.from_numpy(X), pl.Series(words))
    categorical = pd.Categorical(words, ["no", "unused", "yes"])
    assert_same_fit(estimator, frame.astype("float64[pyarrow]"), categorical)


@each(ALL)
def test_text_infinity_and_no_rows_are_named(estimator):
    frame = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match=r"'price' is not numeric.*1,5"):
        fit(estimator, frame.assign(price="1,5"), y)
    with pytest.raises(ValueError, match="'b' contains infinity"):
        fit(estimator, frame.assign(b=np.r_[np.inf, X[1:, 1]]), y)
    with pytest.raises(ValueError, match="0 rows"):
        fit(estimator, frame[:0], y[:0])


@each(BAYESIAN)
def test_markup_in_names_reaches_tables_as_typed(estimator):
    name = "<b>$x_1$"
    model = fit(estimator, pd.DataFrame(X, columns=[name, "b"]), np.array([name, "other"])[y])
    assert f"means[{name}, {name}]" in model.summary().index
    assert model.decide(X).iloc[0] == name
