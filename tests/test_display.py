"""What estimators and comparisons show as text and as HTML."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import load, two

import bayesgda as bg

AWKWARD = "<b>$x_1$"


def visible(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def test_a_fit_shows_its_summary_and_keeps_its_repr():
    X, y = load("iris")
    model = bg.QDA().fit(X.assign(site=1.0), y)
    assert repr(model) == "QDA()"
    bundle = model._repr_mimebundle_()
    assert bundle == {"text/plain": str(model), "text/html": model._repr_html_()}
    for text in str(model), visible(model._repr_html_()):
        for part in "VVV; 3 classes, 4 features", "44 parameters", "site (constant", "virginica":
            assert part in text
        assert f"{model.log_likelihood_:.2f}" in text
        assert re.search(r"mean Sepal.Length\s+5.006\s+5.936\s+6.588", text)


def test_without_a_fit_the_display_is_scikit_learns():
    for model in bg.BayesianQDA(), bg.GMMSearch(), bg.QDA().partial_fit([[0.0], [1.0]], [0, 0]):
        assert str(model) == repr(model)
        assert "sk-container" in model._repr_html_()


def test_pipelines_and_the_display_setting_still_work():
    pipeline = make_pipeline(StandardScaler(), bg.LDA()).fit(*two())
    assert "LDA()" in str(pipeline)
    assert "Estimates" not in str(pipeline)
    assert "sk-serial" in pipeline._repr_html_()
    with config_context(display="text"):
        assert not hasattr(pipeline[-1], "_repr_html_")
        assert list(pipeline[-1]._repr_mimebundle_()) == ["text/plain"]


def test_names_appear_as_typed():
    X, y = two(6, gap=1)
    X, y = (
        pd.DataFrame(X, columns=[AWKWARD, "b"]).assign(**{"<i>": 0.0}),
        np.array([AWKWARD, "c"])[y],
    )
    mle, bayes = bg.QDA().fit(X, y), bg.BayesianQDA().fit(X, y)
    for shown in mle, bayes, bg.compare(mle, bayes, X, y):
        markup = shown._repr_html_()
        assert AWKWARD in str(shown)
        assert AWKWARD in visible(markup)
        assert not re.search(r"<b>|<i>|\$[^<]*\$", markup)


def test_trouble_is_visible():
    X, _ = two(gap=1)
    with pytest.warns(bg.SamplingWarning):
        sampled = bg.BayesianGMM(2, n_draws=20, n_warmup=5, random_state=0).fit(X)
    assert "Gibbs sampling, 4 chains of 20 draws" in str(sampled)
    assert f"R-hat {sampled.diagnostics_.r_hat:.3f}" in str(sampled)
    assert "NOT mixed" in str(sampled)
    assert "NOT converged after 3" in str(bg.GMM(2, max_iter=3, tol=0, random_state=0).fit(X))


def test_a_search_shows_its_winner():
    search = bg.GMMSearch([1, 2], covariance_types="VVV", random_state=0).fit(two(gap=8)[0])
    assert "of 2 candidates" in str(search)
    assert "VVV; 2 components" in visible(search._repr_html_())


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e9), (1e-12, 0), (1e12, 0)])
def test_means_are_legible_in_any_units(scale, shift):
    X, y = two()
    model = bg.LDA().fit(X * scale + shift, y)
    shown = re.search(r"mean x0(.*)", str(model))[1].split()
    np.testing.assert_allclose(np.array(shown, float), model.means_[:, 0], rtol=0, atol=scale / 100)


def test_a_large_fit_stays_compact():
    X = np.random.default_rng(0).normal(size=(300, 100))
    lines = str(bg.GDA("VVI").fit(X, np.arange(300) % 30)).splitlines()
    assert len(lines) < 25
    assert max(map(len, lines)) < 100
