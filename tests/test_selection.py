"""Variable selection, on simulations in which the useful columns are known."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from support import two

import bayesgda as bg


# Several checks fit random labels, for which keeping no column is right.
@pytest.mark.filterwarnings("ignore:No features were selected")
@estimator_checks.parametrize_with_checks([bg.VariableSelector(["EEI", "VVI"])])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def simulate(seed, n=300):
    """Three groups that differ in a and b; every other column is noise or follows those."""
    rng = np.random.default_rng(seed)
    y = np.arange(n) % 3
    a, b = rng.normal(np.array([[0, 0], [5, 0], [0, 5]])[y]).T
    noise = rng.normal(size=n)
    columns = {"noise": noise, "constant": 7.0, "blend": rng.normal(a - b, 1.5), "a": a, "b": b}
    return pd.DataFrame(columns | {"echo": rng.normal(noise), "copy": 2 * a + 1}), y


def selected(selector):
    return selector.get_feature_names_out().tolist()


def test_supervised_selection_finds_the_truth():
    found = [selected(bg.VariableSelector().fit(*simulate(seed))) for seed in range(20)]
    assert all({"a", "b"} <= set(columns) for columns in found)
    assert sum(columns == ["a", "b"] for columns in found) >= 18


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_unsupervised_selection_finds_the_truth(seed):
    selector = bg.VariableSelector(n_components=[2, 3, 4], random_state=0).fit(simulate(seed)[0])
    assert selected(selector) == ["a", "b"]
    assert selector.best_params_ == {"covariance_type": "EEI", "n_components": 3}


@pytest.mark.parametrize("supervised", [True, False])
def test_units_do_not_matter(supervised):
    X, y = simulate(0)
    X, y = X[["noise", "a", "b"]], y if supervised else None
    selector = bg.VariableSelector(n_components=[3, 4], random_state=0)
    before = selector.fit(X, y).steps_
    after = selector.fit(X * [1e6, 1e-6, 1] + [0, 1, 1e3], y).steps_
    pd.testing.assert_frame_equal(before, after, atol=0.01)


@pytest.mark.parametrize("supervised", [True, False])
def test_nothing_is_kept_of_noise(supervised):
    X, y = simulate(1)
    selector = bg.VariableSelector(n_components=[2, 4], random_state=0)
    assert not selected(selector.fit(X[["noise", "echo"]], y if supervised else None))


def test_noise_stays_out_under_diagonal_structures():
    rng, y = np.random.default_rng(0), np.arange(300) % 2
    X = rng.normal(size=(300, 10))
    X[:, :5] += 1.5 * y[:, None]
    assert bg.VariableSelector("EEI").fit(X, y).get_support(indices=True).tolist() == [*range(5)]


def test_a_difference_in_spread_alone_counts():
    X, y = two(n=100, gap=0.0)
    X[:, 1] *= 1 + 2 * y
    assert bg.VariableSelector().fit(X, y).support_.tolist() == [False, True]


def test_the_steps_give_the_fall_in_bic():
    X, y = simulate(0)
    steps = bg.VariableSelector("EEE").fit(X, y).steps_
    first = X[[steps.added[0]]]
    labels_alone = 2 * 300 * np.log(3) + 2 * np.log(300)
    apart = bg.GMM(1).fit(first).bic(first) + labels_alone
    assert_allclose(steps.gain[0], apart - bg.LDA().fit(first, y).bic(first, y))
    assert (steps.accepted == (steps.gain > 0)).all()


def test_a_blend_that_enters_first_gives_way_to_its_sources():
    rng, y = np.random.default_rng(0), np.arange(2000) % 2
    a, b = rng.normal(1.5 * y, size=(2, 2000))
    X = pd.DataFrame({"blend": rng.normal(a + b, 0.5), "a": a, "b": b})
    selector = bg.VariableSelector("EEE").fit(X, y)
    steps = selector.steps_[selector.steps_.accepted]
    assert selected(selector) == ["a", "b"]
    assert steps.added[0] == "blend"
    assert steps.regressors[steps.removed == "blend"].tolist() == [("a", "b")]


def test_gaps_and_unlabelled_rows():
    X, y = simulate(0, n=600)
    X = X.mask(np.random.default_rng(0).random(X.shape) < 0.1).drop(columns="copy")
    y[::4] = -1
    selector = bg.VariableSelector(unlabeled=-1).fit(X, y)
    assert selected(selector) == ["a", "b"]
    assert selector.transform(X).shape == (600, 2)


def test_data_frames_keep_their_names_in_a_pipeline():
    X, y = simulate(0)
    pipeline = make_pipeline(bg.VariableSelector(), bg.QDA()).set_output(transform="pandas")
    assert pipeline.fit(X, y).score(X.iloc[:, ::-1], y) > 0.97
    assert pipeline[-1].feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="blend"):
        pipeline.predict(X.drop(columns="blend"))


@pytest.mark.parametrize("options", [{"n_components": 1}, {"covariance_types": "XYZ"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=r"n_components|covariance_type"):
        bg.VariableSelector(**options).fit(two()[0])
