"""EM and the search over mixtures, against mclust, scikit-learn and known truth."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from support import load, reference, simulate_structure, two

import bayesgda as bg
from bayesgda.core.structures import CODES
from bayesgda.mle import em


@pytest.mark.parametrize("name", ["iris", "wine", "faithful", "galaxies", "diabetes"])
def test_em_from_labels_reaches_mclust(name):
    (X, y), known = load(name), reference(name)
    labels = known["init_labels"] if y is None else y
    for code, expected in known["em"].items():
        fit = bg.GMM(len(set(labels)), covariance_type=code, init=labels).fit(X)
        assert fit.converged_
        assert fit.n_parameters_ == expected["df"]
        assert fit.log_likelihood_ > expected["loglik"] - 1e-3, code
        assert_allclose(fit.log_likelihood_, fit.score_samples(X).sum(), rtol=1e-10)


@pytest.mark.filterwarnings("ignore:EM had not converged")
@pytest.mark.parametrize("code", CODES)
@pytest.mark.parametrize("tol", [0, 1e-12])
def test_em_never_lowers_the_likelihood(code, tol):
    X, _ = load("iris")
    options = {"covariance_type": code, "init": "kmeans" if tol else np.arange(150) % 3, "tol": tol}
    fits = [bg.GMM(3, max_iter=n, n_init=1, random_state=0, **options).fit(X) for n in range(1, 16)]
    values = [fit.log_likelihood_ for fit in fits]
    assert np.diff(values).min() > -1e-9
    assert values[-1] > values[0]
    assert tol or fits[-1].n_iter_ == 15


@pytest.mark.parametrize("n", [300, 6000])
@pytest.mark.parametrize("kind", ["full", "diag"])
def test_plain_steps_equal_scikit_learn(n, kind):
    X, _ = two(n, 2, gap=2)
    start = bg.Mixture([0.4, 0.6], [[-1, 1], [1, 0]], [np.eye(2)] * 2)
    ours = bg.GMM(2, covariance_type=kind, init=start, tol=0, max_iter=8).fit(X)
    theirs = GaussianMixture(2, covariance_type=kind, reg_covar=0, tol=0, max_iter=8)
    precisions = np.ones((2, 2)) if kind == "diag" else start.covariances
    theirs.set_params(
        weights_init=start.weights, means_init=start.means, precisions_init=precisions
    )
    with pytest.warns(ConvergenceWarning):
        theirs.fit(X)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-9)


def test_one_step_from_a_mixture_is_one_step_however_narrow_it_is():
    x = np.array([1000, 1100, 1250, 1300, 6000, 6400, 7100, 8000.0])
    start = bg.Mixture([0.5, 0.5], [1000, 8000], [1, 1])
    for options in {}, {"max_iter": 1, "tol": 0}:
        fit = bg.GMM(2, init=start, **options).fit(x[:, None])
        assert_allclose(fit.means_[:, 0], [1162.5, 6875])
        assert_allclose(fit.covariances_.ravel(), [x[:4].var(), x[4:].var()])
    assert fit.n_iter_ == 1


@pytest.mark.parametrize(
    "init", ["auto", "hierarchical", "kmeans", "divisive", "quantiles", "random"]
)
def test_every_kind_of_start_finds_the_geyser_s_two_modes(init):
    fit = bg.GMM(2, init=init, random_state=0).fit(load("faithful")[0])
    assert fit.log_likelihood_ == pytest.approx(
        reference("faithful")["em"]["VVV"]["loglik"], abs=1e-4
    )


def test_large_data_is_started_on_a_sample_and_finished_on_all():
    X, y = two(20_000, gap=3)
    fit = bg.GMM(2, random_state=0).fit(X)
    assert_allclose(fit.log_likelihood_, bg.GMM(2, init=y).fit(X).log_likelihood_, atol=0.01)


@pytest.mark.parametrize("name", ["iris", "wine", "faithful", "galaxies", "diabetes"])
@pytest.mark.slow
def test_search_is_at_least_as_good_as_mclust(name):
    X, _ = load(name)
    search = bg.GMMSearch(random_state=0).fit(X)
    assert search.best_score_ < -reference(name)["search"]["bic"] + 1e-3
    assert_allclose(search.best_score_, search.bic(X))
    assert_allclose(search.results_["icl"][0], search.icl(X))
    results = search.results_
    assert len(results) == 9 * (2 if name == "galaxies" else 14)
    assert (results["bic"].isna() == results["excluded"].notna()).all()


@pytest.mark.parametrize("code", CODES)
@pytest.mark.slow
def test_search_recovers_structure_and_size(code):
    X, y = simulate_structure(code, 200, seed=0)
    search = bg.GMMSearch(range(1, 6), random_state=0).fit(X)
    assert search.best_params_ == {"covariance_type": code, "n_components": 3}
    assert adjusted_rand_score(y, search.predict(X)) > 0.9


@pytest.mark.parametrize("d", [1, *(pytest.param(d, marks=pytest.mark.slow) for d in (2, 3))])
@pytest.mark.parametrize("rounded", [False, True])
def test_search_finds_one_gaussian(d, rounded):
    X = 1.5 * np.random.default_rng(d).normal(size=(200, d))
    search = bg.GMMSearch(random_state=0).fit(X.round() if rounded else X)
    assert search.best_params_["n_components"] == 1


@pytest.mark.slow
def test_searches_folds_and_tolerances_share_programs(monkeypatch):
    X = two(75, d=3)[0]
    monkeypatch.setattr("bayesgda.backend.programs.MOST_PROGRAMS", 10**9)
    monkeypatch.setattr("bayesgda.backend.programs._jitted", jitted := {})
    bg.GMMSearch(random_state=0).fit(X)
    programs = jitted[em.run_batch.__wrapped__]._cache_size
    after = programs()
    assert after == 8  # four kinds of axes, with four slots and with nine
    bg.GMMSearch(random_state=1).fit(X[:110])
    bg.GMM(5, covariance_type="VEE", tol=1e-5, random_state=0).fit(X[20:])
    assert programs() == after


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_merges_and_splits_reach_what_restarted_scikit_learn_does_on_rugged_data(seed):
    X = load("Vehicle")[0].to_numpy(float)
    peer = GaussianMixture(4, n_init=3, tol=1e-5, max_iter=2000, random_state=0).fit(X)
    assert bg.GMM(4, random_state=seed).fit(X).score(X) >= peer.score(X)
