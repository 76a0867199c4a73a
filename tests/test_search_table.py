"""A search's table is a result: its cells, their nesting, and what it says of its own limits."""

from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from support import load, reference, two

import bayesgda as bg

# Each structure, and those that have one restriction more.
WITHIN = {
    "VII": "EII",
    "EEI": "EII",
    "VEI": "VII EEI",
    "EVI": "EEI",
    "VVI": "VEI EVI",
    "EEE": "EEI",
    "VEE": "VEI EEE",
    "EVE": "EVI EEE",
    "VVE": "VVI VEE EVE",
    "EEV": "EEE",
    "VEV": "VEE EEV",
    "EVV": "EVE EEV",
    "VVV": "VVE VEV EVV",
}
TABLES = ["iris", pytest.param("faithful", marks=pytest.mark.slow)]


@cache
def searched(name):
    return bg.GMMSearch(random_state=0).fit(load(name)[0])


def cells(name):
    return searched(name).results_.set_index(["covariance_type", "n_components"]).sort_index()


@pytest.mark.parametrize("name", TABLES)
def test_no_cell_is_worse_than_mclust(name):
    table = cells(name)
    for code, values in reference(name)["search"]["bic_table"].items():
        for size, value in enumerate(values, 1):
            assert value is None or not table.bic[code, size] > 2 - value, (code, size)
    assert table.bic.notna().mean() > 0.95
    assert table.converged.mean() > 0.9


@pytest.mark.parametrize("name", TABLES)
def test_a_wider_model_never_has_a_lower_likelihood(name):
    table = cells(name).log_likelihood.unstack(0)
    assert not (table.diff() < -1e-4).any(axis=None)
    for outer, inners in WITHIN.items():
        for inner in inners.split():
            assert not (table[inner] > table[outer] + 1e-4).any(), (inner, outer)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:In the only fit found")
def test_cells_that_are_not_marked_are_as_good_as_direct_fits():
    X, table = load("iris")[0], cells("iris").query("not upper_bound and excluded.isna()")
    gaps = [
        bic - bg.GMM(size, covariance_type=code, random_state=0).fit(X).bic(X)
        for (code, size), bic in table.bic.items()
    ]
    assert len(gaps) > 70
    assert np.mean(np.array(gaps) > 2) < 0.05
    assert np.mean(gaps) < 0


def test_without_a_complete_table_the_winner_is_the_same_and_the_rest_are_marked():
    quick = bg.GMMSearch(complete_table=False, random_state=0).fit(load("iris")[0])
    assert quick.best_score_ == pytest.approx(searched("iris").best_score_)
    assert not quick.results_.upper_bound[0]
    assert quick.results_.query("n_components > 3").dropna(subset="bic").upper_bound.all()


def test_curves_mark_the_bounds():
    results, ax = searched("iris").results_, Figure().subplots()
    bg.plot.bic_curves(results, ax=ax)
    marked = np.vstack([points.get_offsets() for points in ax.collections])
    assert sorted(marked[:, 1]) == sorted(results.bic[results.upper_bound])
    assert "Upper bound" in [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.mark.parametrize("seed", range(3))
def test_clusters_of_shape_are_found_under_a_size_factor(seed):
    rng, z = np.random.default_rng(seed), np.arange(200) % 4
    shapes = np.array([[1, 1, 0, 0], [1, -1, 0, 0], [-1, 0, 1, 0], [-1, 0, -1, 0]])
    X = 2.5 * shapes[z] + rng.normal(size=(200, 4)) + 40 * rng.normal(size=(200, 1))
    search = bg.GMMSearch(range(1, 6), covariance_types=["EEE", "VVV"], random_state=0).fit(X)
    from_the_truth = bg.GMM(4, covariance_type="EEE", init=z).fit(X)
    assert search.best_score_ < from_the_truth.bic(X) + 0.01
    direct = bg.GMM(4, covariance_type="EEE", random_state=0).fit(X)
    assert adjusted_rand_score(direct.predict(X), from_the_truth.predict(X)) > 0.95


def test_a_winner_at_the_edge_of_the_grid_is_reported():
    x = (np.random.default_rng(0).normal(size=360) + 10 * (np.arange(360) % 12))[:, None]
    with pytest.warns(ConvergenceWarning, match="9 components, the most tried"):
        bg.GMMSearch(random_state=0).fit(x**3 / 1e4 + 20 * x)
    assert "most tried" in str(bg.GMMSearch([11, 12], random_state=0).fit(x))
    assert "fewest tried" in str(bg.GMMSearch([12, 16], random_state=0).fit(x))
    assert "Edge" not in str(bg.GMMSearch([11, 12, 16], random_state=0).fit(x))


def test_a_fit_counts_the_starts_that_reached_its_maximum(tmp_path):
    easy = bg.GMM(2, n_init=7, init="kmeans", random_state=0).fit(
        two(d=4, gap=0)[0] + 9 * two()[1][:, None]
    )
    assert (easy.n_starts_at_maximum_, easy.n_starts_) == (7, 7)
    bg.save(easy, tmp_path / "fit.nc")
    assert "7 of 7 reached" in str(bg.load(tmp_path / "fit.nc"))
    rugged = bg.GMM(7, random_state=0).fit(load("iris")[0])
    assert rugged.n_starts_at_maximum_ < 3 < rugged.n_starts_
    assert not hasattr(bg.QDA().fit(*two()), "n_starts_")
