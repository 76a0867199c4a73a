"""`compare`, against scikit-learn's metrics and sums done by hand."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.exceptions import NotFittedError
from sklearn.metrics import brier_score_loss, log_loss
from sklearn.pipeline import make_pipeline
from support import load, two

import bayesgda as bg
from bayesgda.report.calibration import Outcomes, calibration_error


@pytest.fixture(scope="module")
def iris():
    """Both fits on six rows a class, and the other rows under an index of their own."""
    X, y = load("iris")
    X.index = [f"flower {i}" for i in range(len(X))]
    train = np.arange(len(X)) % 50 < 6
    mle, bayes = (m.fit(X[train], y[train]) for m in (bg.QDA(), bg.BayesianQDA(random_state=0)))
    return mle, bayes, X[~train], y[~train]


def test_parameters_come_from_the_rows_and_the_draws(iris):
    mle, bayes, _, _ = iris
    result = bg.compare(mle, bayes, prob=0.8)
    assert result.predictions is result.calibration is result.disagreements is None
    assert len(result.parameters) == 3 + 3 * 4 + 3 * 10
    row = result.parameters.loc["covariances[versicolor, Sepal.Length, Petal.Length]"]
    draws = bayes.draws_.covariances[..., 1, 0, 2].ravel()
    estimate = np.cov(load("iris")[0][50:56].T, bias=True)[0, 2]
    mean = bayes.covariances_[1, 0, 2]
    expected = [estimate, mean, draws.std(), *np.quantile(draws, [0.1, 0.9])]
    np.testing.assert_allclose(row[["mle", "mean", "sd", "lower", "upper"]], expected)
    assert row["gap"] == pytest.approx((estimate - mean) / draws.std())


def test_scores_match_scikit_learn(iris):
    mle, bayes, X, y = iris
    table = bg.compare(*iris).predictions
    for name, model in ("mle", mle), ("bayes", bayes):
        assert table.loc[name, "error"] == pytest.approx(np.mean(model.predict(X) != y))
        assert table.loc[name, "brier"] == pytest.approx(
            brier_score_loss(y, model.predict_proba(X))
        )
    assert table.loc["bayes", "log_loss"] == pytest.approx(log_loss(y, bayes.predict_proba(X)))


def test_log_loss_is_not_clipped():
    X, y = two(gap=60)
    result = bg.compare(bg.LDA().fit(X, y), bg.BayesianLDA().fit(X, y), X, 1 - y)
    assert 1000 < result.predictions.loc["mle", "log_loss"] < np.inf


def test_calibration_by_hand():
    proba = np.array([[0.5, 0.5], [0.62, 0.38], [0.32, 0.68], [0.0, 1.0], [0.9, 0.1]])
    table = Outcomes.of(proba, np.array([0, 1, 1, 1, -1])).calibration()
    np.testing.assert_allclose(table, [[0.5, 1, 1], [0.65, 0.5, 2], [1, 1, 1]])
    assert table.index.right.tolist() == [0.5, 0.7, 1.0]
    assert calibration_error(table) == pytest.approx((0.5 + 2 * 0.15) / 4)


def test_disagreements_keep_the_index(iris):
    mle, bayes, X, y = iris
    result, differ = bg.compare(*iris), mle.predict(X) != bayes.predict(X)
    table = result.disagreements
    assert differ.any()
    assert table.index.tolist() == X.index[differ].tolist()
    assert table["mle"].tolist() == mle.predict(X)[differ].tolist()
    assert table["truth"].tolist() == y[differ].tolist()
    np.testing.assert_allclose(table["bayes_proba"], bayes.predict_proba(X).max(1)[differ])
    assert result.calibration.loc["bayes", "n_rows"].sum() == len(X)
    assert table.index[0] in repr(result)
    unlabelled = bg.compare(mle, bayes, X)
    assert unlabelled.calibration is None
    pd.testing.assert_frame_equal(unlabelled.disagreements, table.drop(columns="truth"))


def test_unlabelled_rows_are_not_scored():
    X, y = two(gap=1.5)
    fits = bg.QDA(unlabeled=-1).fit(X, y), bg.BayesianQDA(unlabeled=-1).fit(X, y)
    known = np.arange(len(y)) % 3 > 0
    pd.testing.assert_frame_equal(
        bg.compare(*fits, X, np.where(known, y, -1)).predictions,
        bg.compare(*fits, X[known], y[known]).predictions,
    )


def test_columns_are_matched_by_name(iris):
    mle, bayes, X, y = iris
    whole, labels = load("iris")
    train = np.arange(150) % 50 < 6
    other = bg.QDA().fit(whole[train].iloc[:, [2, 0, 3, 1]], labels[train])
    expected = bg.compare(mle, bayes).parameters
    pd.testing.assert_frame_equal(bg.compare(other, bayes, X, y).parameters, expected)
    with pytest.raises(ValueError, match="different orders"):
        bg.compare(other, bayes, X.to_numpy(), y)


def test_components_are_matched_whatever_their_numbers():
    sizes, groups = [60, 40, 20], np.repeat([0, 1, 2], [60, 40, 20])
    X = np.random.default_rng(0).normal(size=(sum(sizes), 2)) + [0, 9] * groups[:, None]
    bayes = bg.BayesianGMM(3, random_state=0).fit(X)
    cycled = bg.GMM(3, init=(groups + 1) % 3).fit(X)
    search = bg.GMMSearch(3, covariance_types="VVV", random_state=0).fit(X)
    assert (cycled.predict(X) != bayes.predict(X)).all()
    for mle in cycled, search:
        result = bg.compare(mle, bayes, X, groups)
        assert result.parameters["gap"].abs().max() < 1
        assert result.disagreements.empty
        np.testing.assert_allclose(
            result.predictions["log_density"], [mle.score(X), bayes.score(X)]
        )
    with pytest.raises(ValueError, match="numbers of components: 1 and 3"):
        bg.compare(bg.GMM(1).fit(X), bayes)
    with pytest.raises(ValueError, match="classifier against a mixture"):
        bg.compare(bg.QDA().fit(X, groups), bayes)


@pytest.mark.slow
def test_subclasses_are_matched_within_their_class():
    groups = np.repeat([0, 1, 2, 3], [50, 30, 50, 30])
    X = np.random.default_rng(0).normal(size=(160, 2)) + [0, 9] * groups[:, None]
    mle = bg.GDA(n_subclasses=2, random_state=0).fit(X, groups // 2)
    bayes = bg.BayesianGDA(n_subclasses=2, random_state=0).fit(X, groups // 2)
    expected = bg.compare(mle, bayes).parameters
    assert expected["gap"].abs().max() < 1
    mle.hold(replace(mle.fitted_model(), point=mle.mixture_.select(np.array([1, 0, 2, 3]))))
    pd.testing.assert_frame_equal(bg.compare(mle, bayes).parameters, expected)
    with pytest.raises(ValueError, match="different subclasses"):
        bg.compare(bg.QDA().fit(X, groups // 2), bayes)


def test_mismatches_are_named(iris):
    mle, bayes, X, y = iris
    for error, message, arguments in [
        (TypeError, "and then a Bayesian one", (bayes, mle)),
        (TypeError, "last step", (make_pipeline(mle), bayes)),
        (NotFittedError, "QDA", (bg.QDA(), bayes)),
        (NotFittedError, "GMMSearch", (bg.GMMSearch(), bayes)),
        (ValueError, "Petal.Width", (bg.QDA().fit(X.iloc[:, :3], y), bayes)),
        (ValueError, "features: 3 and 4", (bg.QDA().fit(X.to_numpy()[:, :3], y), bayes)),
        (ValueError, "different classes", (bg.QDA().fit(X, y == "setosa"), bayes)),
        (ValueError, "Student-t", (bg.QDA(df=5).fit(X, y), bayes)),
        (ValueError, "without X", (mle, bayes, None, y)),
        (ValueError, "never saw", (mle, bayes, X, np.full(len(y), "rose"))),
        (ValueError, "prob", (mle, bayes, X, y, 90)),
    ]:
        with pytest.raises(error, match=message):
            bg.compare(*arguments)


def test_the_plot_shows_the_largest_gaps_once_each():
    X, y = two(8, 3)
    result = bg.compare(bg.LDA().fit(X, y), bg.BayesianLDA(random_state=0).fit(X, y))
    ax = result.plot(4, ax=Figure().subplots())
    shown = result.parameters.loc[[label.get_text() for label in ax.get_yticklabels()], "gap"]
    np.testing.assert_allclose(ax.lines[-1].get_xdata(), shown)
    np.testing.assert_allclose(shown.abs(), np.unique(result.parameters["gap"].abs())[::-1][:4])
