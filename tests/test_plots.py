"""What the plots draw, read back from their artists and held to independent calculations."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from matplotlib.contour import ContourSet
from matplotlib.text import Text
from scipy import stats
from sklearn.linear_model import LogisticRegression
from support import load, two

import bayesgda as bg

AWKWARD = r"<b>$\x_1$"  # typesetting this would raise


@pytest.fixture(autouse=True)
def unchanged_settings():
    plt.get_backend()
    before = dict(plt.rcParams)
    yield
    plt.close("all")
    assert dict(plt.rcParams) == before


@pytest.fixture(scope="module")
def iris():
    X, y = load("iris")
    return bg.QDA().fit(X, y), bg.BayesianQDA(random_state=0).fit(X, y), X, y


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def boundaries(ax):
    return [c.get_paths()[0] for c in ax.collections if isinstance(c, ContourSet)]


@pytest.mark.parametrize("n_classes", [2, 3, 10])
def test_every_plot_renders_names_as_typed_on_the_given_axes(n_classes):
    rng, codes = np.random.default_rng(0), np.arange(12 * n_classes) % n_classes
    X = 3 * rng.normal(size=(n_classes, 2))[codes] + rng.normal(size=(len(codes), 2))
    X = pd.DataFrame(X, columns=[AWKWARD, "_b"])
    y = np.array([AWKWARD, *(f"_{k}" for k in range(1, n_classes))])[codes]
    mle, bayes = bg.QDA().fit(X, y), bg.BayesianQDA(random_state=0).fit(X, y)
    X.iloc[0, 0] = np.nan
    named = {AWKWARD: mle, "_1": bayes}
    figure, axes = plt.subplots(3, 4)
    for ax, (plot, arguments) in zip(
        axes[:, :2].flat,
        [
            (bg.plot.decision_regions, (bayes, X, y)),
            (bg.plot.ellipses, ([mle, bayes], X, y)),
            (bg.plot.projection, (bayes, X, y)),
            (bg.plot.density, (bayes, X)),
            (bg.plot.reliability, (named, X, y)),
            (bg.plot.rejection, (named, X, y)),
        ],
        strict=True,
    ):
        assert plot(*arguments, ax=ax) is ax
        assert {AWKWARD, "_1"} <= set(legend(ax))
    assert (bg.plot.pairs(mle, X, y, ax=axes[:2, 2:]) == axes[:2, 2:]).all()
    assert bg.compare(mle, bayes).plot(ax=axes[2, 2]) is axes[2, 2]
    figure.canvas.draw()
    assert plt.get_fignums() == [figure.number]
    assert (axes[0, 0].get_xlabel(), axes[0, 0].get_ylabel()) == (AWKWARD, "_b")
    assert not any(text.get_parse_math() for text in figure.findobj(Text) if "$" in text.get_text())
    keys = axes[0, 0].get_legend().legend_handles[:n_classes]
    assert len({key.get_color() for key in keys}) == n_classes


def test_regions_integrate_out_the_other_features(iris):
    _, _, X, y = iris
    features, prior = ["Petal.Width", "Sepal.Width"], [0.1, 0.2, 0.7]
    ax = bg.plot.decision_regions(bg.QDA(class_prior=prior).fit(X, y), X, y, features=features)
    refit = bg.QDA(class_prior=prior).fit(X[features].to_numpy(), y)
    points = np.vstack([path.vertices for path in boundaries(ax)])
    top_two = np.sort(refit.predict_proba(points))[:, -2:]
    assert np.quantile(np.diff(top_two), 0.9) < 0.01  # the rest are cells where three classes meet

    image, (left, right, bottom, top) = ax.images[0].get_array(), ax.images[0].get_extent()
    for (u, v), key in zip(refit.means_, ax.get_legend().legend_handles, strict=False):
        cell = np.array([(v - bottom) / (top - bottom), (u - left) / (right - left)]) * len(image)
        tint, colour = 1 - image[*cell.astype(int)], 1 - np.array(to_rgb(key.get_color()))
        np.testing.assert_allclose(tint / tint.max(), colour / colour.max())


def test_boundary_draws_tighten_with_more_rows():
    spreads = []
    for n in 10, 1000:
        X, y = two(n)
        ax = bg.plot.decision_regions(bg.BayesianLDA(random_state=0).fit(X, y), n_draws=12)
        paths = boundaries(ax)
        assert len(paths) == 13
        spreads.append(np.std([path.vertices[:, 0].mean() for path in paths[1:]]))
    assert spreads[0] > 4 * spreads[1] > 0


def test_a_sampled_fit_is_drawn_close_to_its_predictive():
    X, _ = two(gap=4)
    model = bg.BayesianGMM(2, random_state=0).fit(X)
    (path,) = boundaries(bg.plot.decision_regions(model, X, n_draws=0))
    np.testing.assert_allclose(model.predict_proba(path.vertices), 0.5, atol=0.05)


def test_a_class_that_never_wins_has_no_boundary():
    assert not boundaries(bg.plot.decision_regions(bg.LDA(class_prior=[0, 1]).fit(*two())))


@pytest.mark.parametrize("df", [None, 4])
def test_ellipses_hold_the_stated_share(iris, df):
    model = bg.QDA(df=df).fit(*iris[2:])
    outlines = bg.plot.ellipses(model, features=[3, 0], prob=0.8).collections[0].get_segments()
    expected = stats.chi2(2).ppf(0.8) if df is None else 2 * stats.f(2, df).ppf(0.8)
    for outline, mean, scale in zip(outlines, model.means_, model.covariances_, strict=True):
        gaps, precision = outline - mean[[3, 0]], np.linalg.inv(scale[np.ix_([3, 0], [3, 0])])
        np.testing.assert_allclose((gaps @ precision * gaps).sum(1), expected)


def test_paired_ellipses_share_colours_across_numberings():
    groups = np.repeat([0, 1], [60, 30])
    X = np.random.default_rng(0).normal(size=(90, 2)) + 9 * groups[:, None]
    fits = bg.BayesianGMM(2, random_state=0).fit(X), bg.GMM(2, init=1 - groups).fit(X)
    mle, mean, draws = bg.plot.ellipses(fits, n_draws=5).collections
    np.testing.assert_allclose(*(np.mean(c.get_segments(), axis=1) for c in (mle, mean)), atol=0.3)
    assert len(draws.get_segments()) == 10


def test_projection_is_ldas_transform(iris):
    _, _, X, y = iris
    model, X = bg.LDA().fit(X, y), X.mask(np.eye(*X.shape, dtype=bool))
    ax = bg.plot.projection(model, X, y)
    points = np.vstack([c.get_offsets() for c in ax.collections[:3]])
    np.testing.assert_allclose(points, model.transform(X))
    assert ax.get_xlabel() == "Discriminant 1 (99.1%)"


def test_pairs_put_each_feature_on_its_axis(iris):
    mle, _, X, y = iris
    grid = bg.plot.pairs(mle, X, y, features=["Petal.Width", 0, 1])
    np.testing.assert_allclose(grid[2, 0].collections[0].get_offsets(), X.iloc[:50, [3, 1]])
    assert (grid[2, 0].get_xlabel(), grid[2, 0].get_ylabel()) == ("Petal.Width", "Sepal.Width")


def test_density_is_the_marginal_predictive_inside_its_band(iris):
    _, bayes, X, _ = iris
    ax = bg.plot.density(bayes, X, feature="Petal.Length", prob=0.8)
    x, height = ax.lines[-1].get_data()
    rows = np.where(np.arange(4) == 2, x[:, None], np.nan)
    np.testing.assert_allclose(height, np.exp(bayes.score_samples(rows)))

    draws, at = bayes.draws_, x[np.abs(x - 4.3).argmin()]
    parts = stats.norm.pdf(at, draws.means[..., 2], np.sqrt(draws.covariances[..., 2, 2]))
    band = ax.collections[0].get_paths()[0].vertices
    expected = np.quantile((draws.weights * parts).sum(-1), [0.1, 0.9])
    np.testing.assert_allclose(np.sort(band[band[:, 0] == at, 1]), expected, rtol=0.04)

    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1)
    np.testing.assert_allclose(edges * 10 % 1, 0.5)  # between the recorded tenths


def test_many_rows_are_thinned_but_a_rare_class_is_kept():
    X, y = two(20_000)
    X, y = X[:20_010], y[:20_010]
    common, rare, _ = bg.plot.ellipses(bg.QDA().fit(X, y), X, y).collections
    assert 2500 < len(common.get_offsets()) < 3500
    assert len(rare.get_offsets()) == 10


def test_reliability_tells_calibrated_from_overconfident():
    X, y = two(20_000, gap=1.5)
    models = [
        LogisticRegression().fit(X, y),
        bg.LDA().fit(X + 3 * y[:, None] * [1, 0] - [1.5, 0], y),
    ]
    ax = bg.plot.reliability(models, X, y)
    assert legend(ax) == ["LogisticRegression", "LDA", "Calibrated"]
    np.testing.assert_allclose(*ax.lines[0].get_data(), atol=0.02)
    assert np.subtract(*ax.lines[1].get_data()).max() > 0.1


def test_rejection_matches_decide():
    X, y = two(gap=1.5)
    X = X.round()  # so that rows tie
    model = bg.QDA().fit(X, y)
    rejected, error = bg.plot.rejection(model, X, y).lines[0].get_data()
    assert len(rejected) == len(np.unique(X, axis=0)) + 1
    for cost in 0.6, 0.3, 0.15:
        decisions = model.decide(X, reject_cost=cost)
        kept = decisions.notna()
        (step,) = np.flatnonzero(np.isclose(rejected, 1 - kept.mean()))
        assert error[step] == pytest.approx(np.mean(decisions[kept] != y[kept]))


def test_bic_curves_show_the_results():
    search = bg.GMMSearch(
        [1, 2, 3], covariance_types=["VVV", "EEE"], criterion="icl", random_state=0
    )
    results = search.fit(two(gap=8)[0]).results_
    ax = bg.plot.bic_curves(search)
    assert legend(ax) == ["EEE", "VVV", "Best: EEE, 2"]
    own = results[results["covariance_type"] == "VVV"].sort_values("n_components")
    np.testing.assert_allclose(ax.lines[1].get_xydata(), own[["n_components", "icl"]])
    assert bg.plot.bic_curves(results).get_ylabel().startswith("BIC")


def test_bad_input_is_named_and_leaves_no_figure(iris):
    mle, bayes, X, y = iris
    padded, plot = bg.QDA().fit(X.assign(site=1.0), y), bg.plot
    for message, call in [
        ("no feature 'stem'", lambda: plot.ellipses(mle, features=["stem", 0])),
        ("2 distinct", lambda: plot.decision_regions(mle, features=[1, "Sepal.Width"])),
        ("set aside", lambda: plot.density(padded, feature="site")),
        ("use density", lambda: plot.decision_regions(bg.QDA().fit(X.iloc[:, :1], y))),
        ("one list", lambda: plot.ellipses(mle, bayes)),
        ("one list", lambda: plot.rejection(mle, bayes, X)),
        ("and a Bayesian one", lambda: plot.ellipses([mle, mle])),
        ("not fitted", lambda: plot.pairs(bg.QDA())),
        ("4 x 4 axes", lambda: plot.pairs(mle, ax=[None])),
        ("needs classifiers", lambda: plot.reliability(bg.GMM(), X, y)),
        ("GMMSearch", lambda: plot.bic_curves(mle)),
        ("prob", lambda: plot.density(bayes, prob=90)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert not plt.get_fignums()
