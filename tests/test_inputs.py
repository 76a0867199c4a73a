"""Tables and labels as users hold them, bad input, and the limits of a fit."""

import datetime
import enum
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import multivariate_normal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from support import two

import bayesgda as bg

X, y = two()
WHOLE = np.round(10 * X + 50)  # exact in every numeric dtype
GAPS = np.arange(200).reshape(100, 2) % 13 == 0
SAMPLED = bg.BayesianGMM(2, n_draws=500, n_warmup=100, random_state=0)
ESTIMATORS = [
    bg.LDA(),
    bg.QDA(),
    bg.GDA("VVI"),
    bg.GMM(2, random_state=0),
    bg.GMMSearch(2, covariance_types="VVV", random_state=0),
    bg.BayesianLDA(random_state=0),
    bg.BayesianQDA(random_state=0),
    bg.BayesianGDA("VVI", random_state=0),
    SAMPLED,
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)


def frame(values=X):
    return pd.DataFrame(values, columns=list("abcdefgh")[: values.shape[1]])


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


def arrow(values):
    return pa.Table.from_pandas(frame(values))


# Containers

WITH_GAPS = {
    "lists": lambda v: [[None if np.isnan(cell) else cell for cell in row] for row in v],
    "objects": lambda v: np.where(np.isnan(v), pd.NA, v),
    "read-only": read_only,
    "Fortran": np.asfortranarray,
    "strided": lambda v: np.repeat(v[::-1], 2, axis=1)[::-1, ::2],
    "big-endian": lambda v: v.astype(">f8"),
    "half": lambda v: v.astype(np.float16),
    "long": lambda v: v.astype(np.longdouble),
    "matrix": lambda v: v.view(np.matrix),
    "masked": lambda v: np.ma.array(np.nan_to_num(v).astype(np.int16), mask=np.isnan(v)),
    "JAX": jax.numpy.asarray,
    "pandas": frame,
    "nullable": lambda v: frame(v).astype({"a": "Int64", "b": "Float32"}),
    "Arrow-backed": lambda v: frame(v).astype({"a": "int32[pyarrow]", "b": "double[pyarrow]"}),
    "sparse columns": lambda v: frame(v).astype(pd.SparseDtype(float)),
    "two-level names": lambda v: pd.DataFrame(v, columns=[["a", "a"], ["x", "y"]]),
    "Arrow": arrow,
    "Polars": lambda v: pl.from_arrow(arrow(v)).cast({"a": pl.UInt8}),
    "Polars decimals": lambda v: pl.from_arrow(arrow(v)).cast(pl.Decimal(10, 2)),
}
COMPLETE = {
    **WITH_GAPS,
    "bytes": lambda v: v.astype(np.uint8),
    "decimals": lambda v: [[Decimal(cell) for cell in row] for row in v],
}


@pytest.mark.parametrize("estimator", [bg.LDA(), bg.QDA(), ESTIMATORS[3]], ids=repr)
@pytest.mark.parametrize("kind", COMPLETE)
def test_any_container_is_read_like_an_array(estimator, kind):
    tables = [WHOLE, np.where(GAPS, np.nan, WHOLE)] if kind in WITH_GAPS else [WHOLE]
    for values in tables:
        table = COMPLETE[kind](values)
        actual, expected = clone(estimator).fit(table, y), clone(estimator).fit(values, y)
        assert type(actual.means_) is np.ndarray and actual.means_.dtype == np.float64
        for method in {"predict_proba", "score_samples", "impute", "transform"} & set(dir(actual)):
            result = getattr(actual, method)(table)
            assert type(result) is np.ndarray and result.dtype == np.float64
            assert_allclose(result, getattr(expected, method)(values), atol=1e-9)


def test_boolean_columns_are_zeros_and_ones():
    table = frame().assign(c=X[::-1, 1] > 0)
    expected = bg.LDA().fit(table.to_numpy(float), y).means_
    for variant in table, table.astype({"c": "boolean"}), pl.from_pandas(table):
        assert_allclose(bg.LDA().fit(variant, y).means_, expected)


@each_estimator
def test_the_arguments_are_neither_changed_nor_kept(estimator):
    values, weights = X.copy(), np.tile([1.0, 2.0], 50)
    model = clone(estimator).fit(values, read_only(y), weights)
    expected = model.predict_proba(values)
    assert_array_equal(values, X)
    assert_array_equal(weights, np.tile([1, 2], 50))
    values[:] = weights[:] = 0
    assert_array_equal(model.predict_proba(X), expected)


# Labels


class Answer(enum.Enum):
    NO = 0
    YES = 1


DAYS = np.array(["2020-01-01", "2021-01-01"], "M8[ns]")
LABELS = {
    "negative": np.array([-1, 1])[y],
    "fractions": np.array([0.5, 1.5])[y],
    "big-endian": y.astype(">i4"),
    "huge": [[2**70, 2**70 + 1][k] for k in y],
    "booleans": y == 1,
    "bytes": np.array([b"a", b"b"])[y],
    "text": [["", "é"][k] for k in y],
    "mixed": [[1, "1"][k] for k in y],
    "tuples": [("a", int(k)) for k in y],
    "enums": [Answer(k) for k in y],
    "dates": [datetime.date(2020, 1, 1 + k) for k in y],
    "times": DAYS[y],
    "pandas times": pd.Series(DAYS[y]).dt.tz_localize("UTC"),
    "intervals": pd.cut(y, 2),
    "nullable": pd.Series(y, dtype="Int8"),
    "nullable booleans": pd.Series(y == 1, dtype="boolean"),
    "Arrow text": pd.Series(np.array(["a", "b"])[y], dtype="string[pyarrow]"),
    "Polars categories": pl.Series(np.array(["a", "b"])[y]).cast(pl.Enum(["a", "b", "c"])),
}


@pytest.mark.parametrize("kind", LABELS)
def test_labels_come_back_as_given(kind):
    labels, plain = LABELS[kind], bg.QDA().fit(X, y)
    model = bg.QDA().fit(X, labels)
    assert list(model.predict(X)) == [list(labels)[50 * k] for k in plain.predict(X)]
    assert model.score(X, labels) == plain.score(X, y)
    assert model.bic(X, labels) == pytest.approx(plain.bic(X, y))
    assert list(model.decide(X)) == list(model.predict(X))
    pieces = bg.QDA().partial_fit(X[50:], labels[50:]).partial_fit(X[:50], labels[:50])
    assert list(pieces.classes_) == list(model.classes_)
    assert_allclose(pieces.covariances_, model.covariances_)


def test_times_match_in_any_unit():
    assert bg.LDA().fit(X, DAYS[y]).score(X, DAYS.astype("M8[D]")[y]) > 0.9


@pytest.mark.parametrize(
    "labels",
    [
        [None, *y[1:]],
        np.r_[np.nan, y[1:]],
        np.ma.array(y, mask=np.arange(100) == 0),
        pd.Series([None, *y[1:]], dtype="Int64"),
        pl.Series([None, *map(str, y[1:])]),
    ],
    ids=["None", "NaN", "masked", "NA", "null"],
)
def test_a_missing_label_is_named_unless_expected(labels):
    with pytest.raises(ValueError, match=r"missing label, first in row 0.*unlabeled"):
        bg.QDA().fit(X, labels)
    assert len(bg.QDA(unlabeled=np.nan).fit(X, labels).classes_) == 2


def test_a_class_of_weight_zero_is_dropped():
    labels = np.r_[[7] * 5, y[5:]]
    assert bg.QDA().fit(X, labels, labels != 7).classes_.tolist() == [0, 1]


def test_options_that_count_classes_wait_for_them_all():
    labels = np.arange(100) % 3
    for model in bg.LDA(n_components=2), bg.LDA(class_prior=[0.2, 0.3, 0.5]):
        model.partial_fit(X[labels < 2], labels[labels < 2])
        with pytest.raises(NotFittedError, match=r"n_components|class_prior"):
            model.predict(X)
        model.partial_fit(X[labels == 2], labels[labels == 2])
        assert_allclose(model.predict_proba(X), clone(model).fit(X, labels).predict_proba(X))


# Column names


@pytest.mark.parametrize("names", [["a", "b"], [7, 3], [0.5, "b"], [("a", 1), ("a", 2)]], ids=str)
def test_columns_are_picked_by_name(names):
    table = pd.DataFrame(X, columns=pd.Index(names, tupleize_cols=False))
    model = bg.QDA().fit(table, y)
    shuffled = table.iloc[:, ::-1].assign(note="text")
    assert_array_equal(model.predict_proba(shuffled), model.predict_proba(X))


def test_names_carry_across_libraries_and_a_missing_one_is_named():
    model = bg.QDA().fit(frame(), y)
    for table in pl.from_pandas(frame()[["b", "a"]]), arrow(X).select(["b", "a"]), pd.DataFrame(X):
        assert_array_equal(model.predict_proba(table), model.predict_proba(X))
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.predict(frame().rename(columns={"b": "B"}))
    wavelengths = pd.DataFrame(X, columns=[400, 500])
    with pytest.raises(ValueError, match=r"lacks the columns \[400\]"):
        bg.QDA().fit(wavelengths, y).predict(wavelengths.set_axis([500, 600], axis=1))
    assert not hasattr(model.fit(X, y), "feature_names_in_")


# Bad input

BAD_TABLES = {
    "Expected 2D": X[:, 0],
    "dim 3": X[:, :, None],
    "differ in length": [*X.tolist()[:-1], [1.0]],
    "0 feature": X[:, :0],
    "Complex": X + 1j,
    "Sparse": scipy.sparse.csr_array(X),
    "collect": pl.from_numpy(X).lazy(),
    "unique column names": pd.DataFrame(X, columns=["a", "a"]),
    "'b' is not numeric.*datetime": frame().assign(b=DAYS[y]),
    "'b' is not numeric.*'low'": frame().assign(b=pd.Categorical(["low"] * 100)),
    "'b' is not numeric.*several": pl.DataFrame({"a": X[:, 0], "b": X}),
    "1 is not numeric": [[1.0, "x"]] * 100,
    "'b' contains infinity": frame(np.where(GAPS, [np.nan, -np.inf], X)),
    "'b' contains values too large": frame(X * [1, 1e200]),
}


@pytest.mark.parametrize("cause", BAD_TABLES)
@pytest.mark.parametrize("estimator", [bg.LDA(), bg.BayesianQDA(), ESTIMATORS[3]], ids=repr)
def test_a_bad_table_is_refused_by_fit_and_by_predict(estimator, cause):
    model = clone(estimator).fit(frame(), y)
    with pytest.raises((ValueError, TypeError), match=cause):
        clone(estimator).fit(BAD_TABLES[cause], y)
    with pytest.raises((ValueError, TypeError), match=cause):
        model.score_samples(BAD_TABLES[cause])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((X, None), "requires y"),
        ((X, y[1:]), "100 rows but y has 99"),
        ((X, np.column_stack([y, y])), "1d array"),
        ((X, pd.Series([[k] for k in y])), "one label a row"),
        ((X, X[:, 0]), "continuous"),
        ((X, X[:, 0].astype(object)), "continuous"),
        ((X, y, np.ones(99)), "sample_weight has shape"),
        ((X, y, y - 0.5), "not negative"),
        ((X, y, np.ma.array(y + 1, mask=GAPS[:, 0])), "finite"),
        ((X, y, ["heavy"] * 100), "sample_weight must hold numbers"),
        ((X, y, np.full(100, 1e308)), "sample_weight counts rows"),
        ((np.ones((100, 2)), y), "No column of X varies"),
        ((frame(X * [1, 1e-200]), y), "'b' has values too small"),
        ((frame(np.where(GAPS, np.nan, X * [1, 1e-200])), y), "'b' has values too small"),
        ((frame(X * [1, np.nan]), y), "'b' is never observed"),
        ((frame().assign(b=np.where(y, np.nan, X[:, 1])), y), "'b' is never observed in class 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_training_data_is_named(arguments, cause):
    for estimator in bg.QDA(), bg.BayesianLDA():
        with pytest.raises(ValueError, match=cause):
            estimator.fit(*arguments)


BAD_OPTIONS = {
    "covariance_type": ["vvv", "E", None, ["VVV"]],
    "covariance_types": ["round", []],
    "criterion": ["BIC"],
    "n_components": [0, 1.5, "2", True],
    "n_components_prior": [[1, 1]],
    "n_subclasses": [0, 1.5, [1], {0: 1}, "two", None],
    "shrinkage": [-0.1, 2, "oas", True, np.nan],
    "class_prior": ["balanced", [1], [0.5, 0.6], [-1, 2], {0: 1.0}, [0.2, 0.3, 0.5], ["a", "b"]],
    "df": [0, "estimate", np.inf],
    "init": ["k-means++", y * 0],
    "n_init": [0],
    "max_iter": [0],
    "tol": [-1, None],
    "prior": ["flat"],
    "inference": ["mcmc"],
    "n_draws": [0],
    "n_warmup": [-1],
    "n_chains": [0],
    "random_state": [-1, "seed", 0.5],
}


@each_estimator
def test_a_bad_option_is_named(estimator):
    for name in BAD_OPTIONS.keys() & estimator.get_params().keys():
        for value in BAD_OPTIONS[name]:
            with pytest.raises(ValueError, match=name.removesuffix("s")):
                clone(estimator).set_params(**{name: value}).fit(X, y)


def test_scoring_labels_of_another_type_is_an_error_but_an_unseen_class_is_not():
    text = y.astype(str)
    for fitted, scored in (y, text), (text, y), (text, text.astype(bytes)):
        with pytest.raises(ValueError, match="another type"):
            bg.LDA().fit(X, fitted).score(X, scored)
    assert bg.LDA().fit(X, y).score(X, y + 2.0) == 0
    assert bg.LDA().fit(X, text).score(X, ["new"] * 100) == 0


def test_scoring_needs_a_label():
    with pytest.raises(ValueError, match="no labelled rows"):
        bg.QDA(unlabeled=-1).fit(X, y).score(X, np.full(100, -1))


@each_estimator
def test_nothing_works_before_fit(estimator):
    methods = {
        *("predict", "predict_proba", "predict_log_proba", "score_samples", "decision_function"),
        *("transform", "impute", "decide", "estimate_class_prior", "bic", "aic", "icl"),
        *("predict_uncertainty", "co_clustering", "to_arviz"),
    }
    for method in methods & set(dir(estimator)):
        with pytest.raises(NotFittedError):
            getattr(estimator, method)(X)
    for method in {"sample", "summary", "sample_prior"} & set(dir(estimator)):
        with pytest.raises(NotFittedError):
            getattr(estimator, method)()
    with pytest.raises(NotFittedError):
        estimator.score(X, y)


@each_estimator
def test_a_failed_fit_leaves_the_earlier_one_whole(estimator):
    model = clone(estimator).fit(frame(), y)
    before, expected = dict(vars(model)), model.predict_proba(X)
    with pytest.raises(ValueError, match=r"varies|class"):
        model.fit(np.ones((5, 3)), list("vwxyz"))
    assert vars(model).keys() == before.keys()
    assert all(vars(model)[name] is value for name, value in before.items())
    assert_array_equal(model.predict_proba(frame()), expected)


# Limits, seeds and settings


@each_estimator
def test_too_many_features_are_refused_with_the_memory_needed(estimator):
    refused = partial(clone(estimator).fit, *two(2, 40_000))
    if getattr(estimator, "covariance_type", None) == "VVI":  # which needs no matrix until asked
        refused = partial(getattr, refused(), "covariances_")
    with pytest.raises(MemoryError, match=r"GiB; the limit is 8 GiB"):
        refused()


def test_too_many_components_or_draws_are_refused():
    with pytest.raises(MemoryError, match="GiB"):
        bg.QDA().fit(*two(2, 30_000))
    with pytest.raises(MemoryError, match="GiB"):
        bg.GMM(10**9).fit(X)
    with pytest.raises(MemoryError, match="GiB"):
        bg.BayesianGMM(2, n_draws=10**9).fit(X)
    with pytest.raises(MemoryError, match="GiB"):
        bg.BayesianQDA(n_draws=10**9).fit(X, y).summary()
    with pytest.raises(MemoryError, match="GiB"):
        bg.QDA().fit(X, y).sample(10**12)


def outcome(estimator):
    model = clone(estimator).fit(X, y)
    return model.draws_.means if hasattr(type(model), "draws_") else model.predict_proba(X)


def test_the_same_seed_gives_the_same_result_in_any_thread():
    expected = [outcome(estimator) for estimator in ESTIMATORS]
    with ThreadPoolExecutor(4) as pool:
        for actual, alone in zip(pool.map(outcome, ESTIMATORS * 2), expected * 2, strict=True):
            assert_array_equal(actual, alone)
    assert (outcome(clone(SAMPLED).set_params(random_state=1)) != expected[-1]).all()


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, np.uint8])
def test_kinds_of_seed(make):
    first, second = (bg.GMM(2, init="random", random_state=make(3)).fit(X) for _ in range(2))
    assert_array_equal(first.means_, second.means_)


def test_importing_and_fitting_load_little_and_change_no_setting():
    script = """
import sys, warnings
import jax, numpy as np, scipy.special, scipy.linalg, sklearn.base
def settings():
    return dict(jax.config.values), np.geterr(), np.random.get_state()[1].tolist()
before, filters = settings(), list(warnings.filters)
import bayesgda as bg
assert warnings.filters == filters
X = np.random.default_rng(0).normal(size=(40, 2))
bg.QDA().fit(X, X[:, 0] > 0).predict(X)
bg.BayesianQDA().fit(X, X[:, 0] > 0).predict(X)
assert settings() == before
assert jax.numpy.ones(1).dtype == "float32"
assert not [name for name in sys.modules if name.startswith(("numpyro", "arviz", "matplotlib"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


# Tails


@pytest.mark.parametrize("estimator", [bg.LDA(), bg.QDA(), ESTIMATORS[3]], ids=repr)
def test_log_probabilities_are_accurate_far_in_the_tails(estimator):
    model = clone(estimator).fit(X, y)
    rows = np.array([[-10, 0], [30, 1], [-1e3, 5], [1e6, -1e6]])
    parts = zip(model.weights_, model.means_, model.covariances_, strict=True)
    joint = np.array([np.log(w) + multivariate_normal(m, c).logpdf(rows) for w, m, c in parts]).T
    assert_allclose(model.predict_log_proba(rows), -np.logaddexp(0, joint[:, ::-1] - joint), 1e-7)
    assert_allclose(model.score_samples(rows), np.logaddexp(*joint.T), 1e-10)


@each_estimator
def test_rows_absurdly_far_out_still_get_probabilities(estimator):
    model, rows = clone(estimator).fit(X, y), np.array([[1e100, 0], [-1e30, np.nan], [np.nan] * 2])
    assert np.isfinite(model.predict_log_proba(rows)).all()
    assert_allclose(model.predict_proba(rows).sum(1), 1)
    assert_allclose(model.predict_proba(rows)[2], model.weights_, atol=0.01)


def test_a_shared_covariance_stays_linear_at_any_distance():
    model = bg.LDA().fit(X, y)
    assert model.predict_log_proba([[1e20, 0]])[0, 0] == pytest.approx(-1e20 * model.coef_[0, 0])


# Constant and redundant columns


def kept(table, labels=y):
    return bg.GDA("EII").fit(table, labels).kept_features_.tolist()


def test_the_later_column_is_set_aside_in_any_units():
    a, b = X.T
    noisy_constant = np.where(y, 0.1 + 0.2, 0.3)
    table = np.column_stack([np.full(100, 1e18), a, 1e9 - 1e-3 * a, noisy_constant, b, a - 1e6 * b])
    assert kept(table) == [1, 4]
    table[::9, 1:3] = table[::9, 5] = np.nan
    assert kept(table) == [1, 4]


def test_redundancy_is_judged_at_each_columns_own_precision():
    single = X.astype(np.float32)
    assert kept(np.column_stack([single, single.sum(1)])) == [0, 1]
    assert kept(frame().assign(a=single[:, 0], b=X[:, 1] + 1e9)) == [0, 1]
    assert kept((X + np.array([1e7, 0])).astype(np.float32)) == [0, 1]
    assert kept(np.column_stack([X, X.sum(1) + 1e-9 * X[::-1, 1]])) == [0, 1, 2]


@pytest.mark.parametrize("estimator", [bg.LDA(), bg.QDA(), ESTIMATORS[3]], ids=repr)
def test_a_rounded_sum_is_kept_and_named_as_the_obstacle(estimator):
    with pytest.raises(bg.DegenerateFitError, match=r"\['a', 'b', 'total'\] are .*collinear"):
        clone(estimator).fit(frame().assign(total=X.sum(1).round(7)), y)


def test_one_row_in_thousands_keeps_a_column():
    table, labels = two(2000, 3)
    table[:, 2] = table[:, 0]
    assert kept(table, labels) == [0, 1]
    table[1234, 2] += 1
    assert kept(table, labels) == [0, 1, 2]
    table[1234, 1] = np.nan
    assert kept(table, labels) == [0, 1, 2]


@pytest.mark.parametrize("estimator", [bg.LDA(shrinkage="auto"), bg.BayesianQDA()], ids=repr)
def test_fewer_rows_than_columns_is_not_redundancy(estimator):
    wide, labels = two(4, 20)
    padded = np.column_stack([wide, 3 - 2 * wide[:, 5], np.ones(8)])
    model = clone(estimator).fit(padded, labels)
    assert model.kept_features_.tolist() == list(range(20))
    assert_allclose(model.predict_proba(padded), estimator.fit(wide, labels).predict_proba(wide))
    padded[0, 1] = padded[2, [5, 20]] = np.nan
    assert kept(padded, labels) == list(range(20))


def test_redundancy_is_found_where_no_row_is_complete():
    rng = np.random.default_rng(0)
    table, labels = two(50, 8)
    table[:, 3] = rng.random(100) < 0.5
    table[:, 6], table[:, 7] = table[:, 0] + table[:, 1], 1 - table[:, 3]
    table[np.arange(100), np.arange(100) % 8] = np.nan
    assert kept(table, labels) == list(range(6))


@each_estimator
def test_gaps_in_columns_set_aside_change_nothing(estimator):
    padded = np.column_stack([X, np.where(y, np.nan, 1.0), np.where(GAPS[:, 0], np.nan, X.sum(1))])
    actual = clone(estimator).fit(padded, y).predict_proba(padded)
    assert_allclose(actual, clone(estimator).fit(X, y).predict_proba(X), atol=1e-9)
