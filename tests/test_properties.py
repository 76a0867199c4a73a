"""What must not change a fit, and what any table at all must lead to."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import bayesgda as bg
from bayesgda.core.structures import CODES

UNIT_BOUND = "EII", "VII", "EVE", "VVE", "EEV", "VEV"
CLASSIFIERS = [
    *(bg.GDA(code) for code in CODES),
    bg.LDA(shrinkage="auto"),
    bg.QDA(shrinkage=0.3),
    bg.QDA(df=4),
    bg.BayesianLDA(),
    bg.BayesianQDA(),
    bg.BayesianGDA("VVI"),
    bg.BayesianGDA("VII"),
]
MIXTURES = [
    *(bg.GMM(3, covariance_type=code, random_state=0) for code in ("VII", "VVI", "EEE", "VVV")),
    bg.GMMSearch([2, 3, 4], covariance_types=["EEE", "VVV"], random_state=0),
]


def each(estimators):
    return pytest.mark.parametrize("estimator", estimators, ids=lambda e: "".join(repr(e).split()))


def tables(n_tables=3):
    """Yield three unequal, correlated groups in three columns, and a generator to vary them."""
    for seed in range(n_tables):
        rng = np.random.default_rng(seed)
        y = rng.permutation(np.repeat([0, 1, 2], [60, 45, 30]))
        roots = np.eye(3) + 0.3 * rng.normal(size=(3, 3, 3))
        yield (
            np.einsum("nij,nj->ni", roots[y], rng.normal(size=(135, 3))) + 4 * np.eye(3)[y],
            y,
            rng,
        )


def proba(estimator, X, y, new=None, weights=None):
    return clone(estimator).fit(X, y, weights).predict_proba(X if new is None else new)


def assert_same(actual, expected):
    assert_allclose(actual, expected, atol=1e-4)


@each(CLASSIFIERS + MIXTURES)
def test_units_and_shifts(estimator):
    n_scales = 1 if getattr(estimator, "covariance_type", None) in UNIT_BOUND else 3
    for X, y, rng in tables():
        scales = 10.0 ** rng.uniform(-30, 30, n_scales) * rng.choice([-1, 1], 3)
        shifted = (X + rng.normal(size=3) * 1e5) * scales
        assert_same(proba(estimator, shifted, y), proba(estimator, X, y))


@each(CLASSIFIERS + MIXTURES)
def test_row_and_column_order(estimator):
    for X, y, rng in tables():
        rows, expected = rng.permutation(len(X)), proba(estimator, X, y)
        assert_same(proba(estimator, X[rows], y[rows], X), expected)
        assert_same(proba(estimator, X[:, [2, 0, 1]], y), expected)


@each(CLASSIFIERS)
def test_label_names(estimator):
    names = np.array(["c", "a", "b"])
    for X, y, _ in tables():
        assert_same(proba(estimator, X, names[y])[:, [2, 0, 1]], proba(estimator, X, y))


@each(CLASSIFIERS + MIXTURES)
def test_weights_against_repeats(estimator):
    for X, y, rng in tables():
        weights = rng.integers(0, 4, len(X))
        repeated = proba(estimator, X.repeat(weights, axis=0), y.repeat(weights), X)
        assert_same(proba(estimator, X, y, weights=weights), repeated)


@each([bg.LDA(), bg.QDA(), bg.GMM(3, random_state=0)])
def test_the_same_holds_with_missing_cells(estimator):
    for X, y, rng in tables():
        X[rng.random(X.shape) < 0.1] = np.nan
        weights = rng.integers(1, 4, len(X))
        rows = rng.permutation(np.arange(len(X)).repeat(weights))
        changed = (X[:, ::-1] + 1e4) * [1e-8, -1, 1e8]
        actual = proba(estimator, changed[rows], y[rows], changed)
        assert_allclose(actual, proba(estimator, X, y, weights=weights), atol=1e-3)


def degenerate_table(seed, widths=(1, 2, 3), gaps=False):
    """Return a small table with labels and weights, damaged in a few random ways."""
    rng = np.random.default_rng(seed)
    n, d = rng.choice([2, 3, 4, 6, 10, 30, 80]), rng.choice(widths)
    y = rng.integers(0, rng.integers(2, 4), n)
    X, weights = rng.normal(size=(n, d)) + y[:, None] * rng.choice([0, 3]), None
    for damage in rng.integers(0, 14, rng.integers(1, 4)):
        i, j, other = rng.integers(n), rng.integers(d), rng.integers(d)
        match damage:
            case 0:
                X[:, j] = 0.1
            case 1:
                X[:, j] = X[:, other] + rng.choice([0, 1e-12, 1e-8, 1e-5]) * rng.normal(size=n)
            case 2:
                X[:, j] = y
            case 3:
                X[y == y[i], j] = X[i, j]
            case 4:
                X[y == y[i]] = X[i]
            case 5:
                X = np.round(X)
            case 6:
                X = (X > 0.5) * 1.0
            case 7:
                X = X[rng.integers(0, min(n, 4), n)]
            case 8:
                X[:, j] *= 10.0 ** rng.integers(-40, 40)
            case 9:
                X[i, rng.choice([j, slice(None)])] = 10.0 ** rng.integers(3, 14)
            case 10:
                X[:, rng.choice([j, slice(None)])] += 10.0 ** rng.integers(6, 17)
            case 11:
                X += 10.0 ** rng.integers(3, 12) * y[:, None]
            case 12:
                y[i] = 3
            case 13:
                options = rng.integers(0, 4, n), rng.random(n) / n, rng.lognormal(0, 5, n)
                weights = options[rng.integers(3)]
    if gaps:
        X[rng.random(X.shape) < rng.choice([0.05, 0.4])] = np.nan
    return X, y, weights


def assert_fits_or_explains(estimator, X, y, weights):
    """Return whether the fit succeeded."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "A wild row distorts")
            model = clone(estimator).fit(X, y, weights)
    except bg.DegenerateFitError:
        return False
    except ValueError as error:
        assert type(error) is ValueError
        assert any(cause in str(error) for cause in ("distinct rows", "never observed", "is zero"))
        return False
    probabilities = model.predict_proba(X)
    assert_allclose(probabilities.sum(1), 1)
    assert (probabilities >= 0).all()
    assert np.isfinite(model.score_samples(X)).all()
    assert np.isfinite(model.covariances_).all()
    assert_array_equal(np.diagonal(model.covariances_, axis1=1, axis2=2) > 0, True)
    return True


@each(CLASSIFIERS + MIXTURES)
def test_degenerate_tables_fit_or_explain(estimator):
    fitted = [assert_fits_or_explains(estimator, *degenerate_table(s, [3])) for s in range(40)]
    assert any(fitted)


@each([bg.QDA(), bg.GMM(2, random_state=0)])
def test_degenerate_tables_with_missing_cells_fit_or_explain(estimator):
    damaged = (degenerate_table(seed, [2], gaps=True) for seed in range(20))
    assert sum(assert_fits_or_explains(estimator, *table) for table in damaged) > 0
