"""A wild row makes no column look redundant, and is named where it prevents a fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from support import load, two

import bayesgda as bg
from bayesgda.data.dataset import Dataset
from bayesgda.data.training import TrainingData
from bayesgda.mle.problem import Problem

IRIS, y = load("iris")
IRIS.index = [f"plant {i}" for i in range(150)]
GAUSSIAN = [
    bg.LDA(),
    bg.QDA(shrinkage="auto"),
    bg.GDA("EEI"),
    bg.GMM(3, random_state=0),
    bg.GMMSearch(random_state=0),
    bg.GDASearch(),
    bg.BayesianQDA(),
    bg.BayesianLDA(prior=bg.NormalInverseWishart()),
    bg.BayesianGMM(3),
    bg.VariableSelector(),
]


def spoiled(value, rows=70, columns=slice(None), dtype=float):
    table = IRIS.astype(dtype)
    table.iloc[rows, columns] = value
    return table


def kept(table):
    return TrainingData.read("", table, None, None).schema.kept.tolist()


@pytest.mark.parametrize("seed", range(24))
def test_wild_rows_change_no_verdict_on_the_columns(seed):
    rng = np.random.default_rng(seed)
    n, d = [(12, 30), (40, 3), (300, 8), (20_000, 4)][seed % 4]
    units = 10.0 ** rng.integers(-3, 4, d)
    table = (rng.normal(size=(n, d)) + rng.integers(10, size=d)) * units
    table[:, 1] = np.arange(n) % 3 == 0
    rows = rng.choice(n, rng.integers(1, 4), replace=False)
    table[rows] = rng.choice([-1e12, 1e20, 9.97e36], (len(rows), 1))
    if seed % 3 == 0 and n > d:
        table[rng.random((n, d)) < 0.05] = np.nan
    table = np.column_stack([table, 2.54 * table[:, 0], np.full(n, 7.0)])
    assert kept(table.astype(rng.choice(["f4", "f8"]))) == list(range(d))


@pytest.mark.parametrize("model", GAUSSIAN, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize(
    "table",
    [
        spoiled(1e20),
        spoiled(1e8, dtype="f4"),
        spoiled(1e20, [70, 3, 140]),
        spoiled(1e8, 70, [1, 2]),
        spoiled(1e20, 70, 2),
    ],
    ids=["1e20", "float32", "three rows", "two cells", "one cell"],
)
def test_a_row_that_swamps_the_others_is_named(model, table):
    with pytest.raises(bg.DegenerateFitError, match=r"Row 'plant (70|3)' has 1e\+(20|08) in col"):
        clone(model).fit(table, y)


def test_a_single_cell_is_named_and_a_row_of_no_weight_is_not():
    table, weights = spoiled(1e9, 70, 2).to_numpy(copy=True), np.arange(150) != 3
    table[3] = 1e30
    with pytest.warns(UserWarning, match=r"Row 70 has 1e\+09 in column 2"):
        assert bg.LDA().fit(table, y, weights).score(IRIS.to_numpy(), y) > 0.9


@pytest.mark.parametrize(("model", "value"), [(bg.QDA(), 1e7), (bg.GMM(3, random_state=0), -9999)])
def test_a_milder_row_is_named_where_the_fit_fails(model, value):
    with pytest.raises(bg.DegenerateFitError, match="Row 'plant 70'"):
        clone(model).fit(spoiled(value), y)


@pytest.mark.parametrize(
    "fit",
    [
        bg.LDA().fit,
        bg.LDA().partial_fit,
        bg.BayesianQDA(prior=bg.NormalInverseWishart()).fit,
        bg.GMMSearch([1, 3], covariance_types="VVV", random_state=0).fit,
        bg.GDASearch(["EEE", "VVV"]).fit,
        bg.VariableSelector("EEE").fit,
    ],
    ids=lambda fit: f"{type(fit.__self__).__name__}.{fit.__name__}",
)
def test_a_milder_row_is_named_in_a_warning_where_the_fit_succeeds(fit):
    with pytest.warns(UserWarning, match="Row 'plant 70' has -9999"):
        fit(spoiled(-9999), y)


def test_a_failure_on_tame_rows_blames_none():
    with pytest.raises(bg.DegenerateFitError) as error:
        bg.QDA().fit(IRIS[:53], y[:53])
    assert "wild" not in str(error.value)


def test_a_row_outside_the_sample_of_a_long_table_is_named():
    table, labels = two(20_000, 3)
    table[31_234] = 1e20
    for model in bg.LDA(), bg.BayesianQDA():
        with pytest.raises(bg.DegenerateFitError, match="Row 31234 "):
            model.fit(table, labels)


def test_a_far_class_is_not_wild():
    table, labels = two(100)
    labels[:6], table[:6] = 2, table[:6] + 1e9
    assert bg.QDA().fit(table, labels).score(table, labels) > 0.9
    pieces = bg.QDA().partial_fit(table[6:], labels[6:]).partial_fit(table[:6], labels[:6])
    assert pieces.score(table, labels) > 0.9


@pytest.mark.filterwarnings("ignore:A wild row")
def test_a_long_tail_is_not_refused():
    table, labels = two(100)
    table[:, 1] = np.exp(8 * table[:, 1])
    assert bg.LDA().fit(table, labels).score(table, labels) > 0.9


@pytest.mark.parametrize("edges", [[], [10], [70, 71], [68, 75]], ids=str)
def test_partial_fit_names_the_row_and_keeps_the_earlier_fit(edges):
    table, model = spoiled(1e20), bg.QDA()
    for rows in np.split(np.arange(150), edges):
        if 70 in rows:
            with pytest.raises(bg.DegenerateFitError, match="Row 'plant 70'"):
                model.partial_fit(table.iloc[rows], y[rows])
        model.partial_fit(IRIS.iloc[rows], y[rows])
    assert_allclose(model.covariances_, bg.QDA().fit(IRIS, y).covariances_)


@pytest.mark.parametrize("place", [0, 1, 2, 5])
def test_partial_fit_owns_up_to_a_row_that_came_too_early_to_be_known(place):
    order, model = np.random.default_rng(0).permutation(150)[:30], bg.LDA()
    table = spoiled(1e20, order[place])
    for row in order:
        model.partial_fit(table.iloc[[row]], y[[row]])
    with pytest.raises(NotFittedError, match="One of the first rows"):
        model.predict(IRIS)


@pytest.mark.filterwarnings("ignore:A wild row")
def test_partial_fit_keeps_the_columns_beside_a_row_that_it_can_fit():
    table = spoiled(-9999).to_numpy("f2")
    model = bg.LDA()
    for rows in np.split(np.arange(150), [70, 71]):
        model.partial_fit(table[rows], y[rows])
    assert model.kept_features_.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("value", [1e6, 1e20])
def test_student_t_components_discount_a_wild_row(value):
    fitted = bg.GMM(3, df=4, random_state=0).fit(spoiled(value))
    assert adjusted_rand_score(y, fitted.predict(IRIS)) > 0.85


@pytest.mark.slow
def test_shrinkage_and_a_rare_flag_leave_student_t_components_robust_on_a_long_table():
    table, labels = two(10_000, 3)
    table[:, 2] = np.arange(20_000) % 41 == 0
    wild = table.copy()
    wild[123] = 1e20
    model = bg.QDA(df=4, shrinkage="auto")
    for rows in slice(None), slice(None, None, 3):
        assert model.fit(wild[rows, :2], labels[rows]).score(table[:, :2], labels) > 0.95
    centre = Problem(Dataset(wild[::3]), df=4).centre
    assert np.abs(centre - table.mean(0)).max() < 0.2
