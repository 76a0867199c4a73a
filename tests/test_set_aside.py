"""Constant and redundant columns are set aside, and still count for new rows."""

import io

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from support import load, two

import bayesgda as bg

IRIS, y = load("iris")
IRIS.columns = list("abcd")
TABLE = IRIS.assign(mm=10 * IRIS.c, total=IRIS.a + IRIS.b - 3, site=7.0)
MODELS = [bg.LDA(), bg.BayesianQDA(random_state=0), bg.GDASearch(["EEE", "VVV"])]
each_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def without(*columns):
    return TABLE.assign(**dict.fromkeys(columns, np.nan))


@each_model
@pytest.mark.parametrize("gaps", [["c"], ["a"], ["b", "c", "site"]], ids=str)
def test_a_copy_or_a_sum_stands_in_for_a_gap(model, gaps):
    fitted = clone(model).fit(TABLE, y)
    assert_allclose(fitted.predict_proba(without(*gaps)), fitted.predict_proba(TABLE), atol=1e-9)
    assert_allclose(fitted.score_samples(without(*gaps)), fitted.score_samples(TABLE))
    assert_allclose(fitted.impute(without(*gaps)), TABLE)


def test_a_sum_with_two_gaps_determines_neither():
    fitted, plain = bg.LDA().fit(TABLE, y), bg.LDA().fit(IRIS, y)
    expected = plain.predict_proba(without("a", "b"))
    assert_allclose(fitted.predict_proba(without("a", "b")), expected, atol=1e-9)


def test_a_term_that_is_lost_in_the_rounding_of_its_sum_is_not_solved_for():
    table = IRIS.assign(total=IRIS.a + 2e-5 * IRIS.b).astype("f4")
    fitted, plain = bg.LDA().fit(table, y), bg.LDA().fit(IRIS, y)
    assert len(fitted.fitted_model().schema.relations.term_slopes) == 2
    gappy = table.assign(b=np.nan)
    assert_allclose(fitted.impute(gappy)[:, :4], plain.impute(gappy), 1e-5)


def test_one_filled_cell_leads_to_the_next():
    table = TABLE.assign(twice=2 * IRIS.a)
    assert_allclose(bg.LDA().fit(table, y).impute(table.assign(a=np.nan, b=np.nan)), table)


@pytest.mark.parametrize("model", [bg.QDA(), bg.BayesianQDA()], ids=repr)
def test_a_copy_stands_in_for_a_gap_in_training(model):
    table = TABLE.copy()
    table.loc[::3, "c"] = table.loc[1::7, "a"] = table.loc[1::3, "mm"] = np.nan
    before = table.copy()
    assert_allclose(clone(model).fit(table, y).covariances_, clone(model).fit(IRIS, y).covariances_)
    assert table.equals(before)


def test_a_filled_dummy_is_exactly_zero_or_one():
    flag = 1.0 * (np.arange(150) % 7 == 0)
    table = IRIS.assign(yes=flag, no=1 - flag)
    assert_array_equal(bg.LDA().fit(table, y).impute(table.assign(yes=np.nan))[:, 4], flag)


@pytest.mark.parametrize("n_draws", [None, 3])
def test_imputed_rows_obey_the_relations(n_draws):
    rows = without("a", "c", "mm", "total", "site")
    a, b, c, _, mm, total, site = bg.QDA().fit(TABLE, y).impute(rows, n_draws=n_draws).T
    assert_allclose([mm, total], [10 * c, a + b - 3], equal_nan=False)
    assert_array_equal(site, 7)


@each_model
def test_infinity_in_a_column_set_aside_is_an_error(model):
    fitted = clone(model).fit(TABLE, y)
    for method in fitted.predict, fitted.score_samples, fitted.impute:
        with pytest.raises(ValueError, match="'site' contains infinity"):
            method(TABLE.assign(site=np.inf))


@pytest.mark.parametrize("change", [{"site": 1e6}, {"site": 7.01}, {"mm": TABLE.mm + 1}], ids=list)
def test_a_row_that_breaks_a_relation_is_atypical_by_one_amount(change):
    broken = TABLE.assign(**change)
    for model in MODELS:
        fitted = clone(model).fit(TABLE, y)
        assert_allclose(fitted.score_samples(TABLE) - fitted.score_samples(broken), 708.4, 1e-4)
        assert_array_equal(fitted.predict_proba(broken), fitted.predict_proba(TABLE))
    assert fitted.bic(broken) - fitted.bic(TABLE) == pytest.approx(300 * 708.4, 1e-4)
    bayes = bg.BayesianLDA(random_state=0).fit(TABLE, y)
    typicality = bayes.predict_uncertainty(pd.concat([TABLE[:1], broken[:1]])).typicality
    assert typicality[0] > 0.1 and typicality[1] == 0


@pytest.mark.parametrize("seed", range(8))
def test_a_change_of_storage_breaks_no_relation(seed):
    rng = np.random.default_rng(seed)
    base, labels = two(100, 5, seed=seed)
    base = (base + rng.integers(100, size=5)) * 10.0 ** rng.integers(-2, 3, 5)
    table = np.column_stack([base, base[:, 1] / 2.54, base[:, 2:] @ rng.normal(size=3)])
    table = np.column_stack([table, np.full(200, 0.1)])
    training = table[::2].astype(["f8", "f4"][seed % 2])
    if seed % 4 > 1:
        training[rng.random(training.shape) < 0.05] = np.nan
    fitted = bg.GDA("VVI").fit(training, labels[::2])
    assert fitted.kept_features_.tolist() == [0, 1, 2, 3, 4]
    text = io.StringIO(pd.DataFrame(table).to_csv(float_format="%g", index=False))
    for stored in table.astype("f4"), pd.read_csv(text).to_numpy():
        assert_allclose(fitted.score_samples(stored), fitted.score_samples(table), atol=1)


def test_a_column_constant_in_one_fold_leaves_the_ranking_of_models():
    table, labels = two(50)
    flagged = np.column_stack([table, np.arange(100) == 0])

    def first_fold(rows):
        fits = [bg.GDA(code).fit(rows[10:], labels[10:]) for code in ("EEI", "VVV")]
        return np.array([fit.score_samples(rows[:10]).mean() for fit in fits])

    assert_allclose(first_fold(table) - first_fold(flagged), 70.84, 1e-4)


def test_wide_tables_keep_one_term_for_each_copy():
    wide, labels = two(5, 2000)
    table = np.column_stack([wide, 1 - 3 * wide, np.ones((10, 500))])
    fitted = bg.GDA("EEI").fit(table, labels)
    assert len(fitted.fitted_model().schema.relations.term_slopes) == 2000
    assert_allclose(fitted.impute(np.where(np.arange(4500) < 2000, np.nan, table)), table)


def test_relations_are_saved_and_follow_partial_fit(tmp_path):
    model = bg.QDA().partial_fit(TABLE[::2], y[::2]).partial_fit(TABLE[1::2], y[1::2])
    bg.save(model, tmp_path / "fit.nc")
    loaded, broken = bg.load(tmp_path / "fit.nc"), TABLE.assign(site=8)
    assert_allclose(loaded.impute(without("c", "a", "site")), TABLE)
    assert_array_equal(loaded.score_samples(broken), model.score_samples(broken))


def test_lazy_rows_get_the_same_treatment():
    fitted, rows = bg.QDA().fit(TABLE.to_numpy(), y), without("c").to_numpy(copy=True)
    rows[::2, -1] = 8
    assert_allclose(fitted.score_samples(da.from_array(rows, 40)), fitted.score_samples(rows))
