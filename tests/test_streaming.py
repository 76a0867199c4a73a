"""Fitting in pieces: partial_fit, mapped files and Dask."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
from dask.distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from support import load, two

import bayesgda as bg

_TWO_THREADS = ThreadPoolExecutor(2)  # each thread holds a chunk, so the bound needs their number
FIXED = bg.NormalInverseWishart(mean=0, mean_strength=0.01, df=8, scale=1)
CLASSIFIERS = [bg.LDA(), bg.QDA(shrinkage="auto"), bg.GDA("VEI"), bg.BayesianQDA(prior=FIXED)]


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_partial_fit_equals_one_fit(model):
    X, y = load("iris")
    X["sum"] = X.sum(axis=1)
    weights, pieces = 1 + np.arange(150) % 3, clone(model)
    for rows in np.split(np.arange(150)[::-1], [1, 4, 70, 71]):
        pieces.partial_fit(X.iloc[rows], y[rows], sample_weight=weights[rows])
    whole = clone(model).fit(X, y, weights)
    assert pieces.kept_features_.tolist() == [0, 1, 2, 3]
    assert_allclose(pieces.predict_log_proba(X), whole.predict_log_proba(X), rtol=1e-6, atol=1e-9)


def test_partial_fit_says_what_it_still_lacks():
    X, y = two()
    model = bg.QDA().partial_fit(X[:52], y[:52])
    with pytest.raises(NotFittedError, match="class 1 has 2"):
        model.predict(X)
    with pytest.raises(ValueError, match="missing cells"):
        model.partial_fit([[np.nan, 0.0]], [1])
    assert_allclose(model.partial_fit(X[52:], y[52:]).means_, bg.QDA().fit(X, y).means_)


@pytest.mark.parametrize("model", [bg.QDA(), bg.GMM(2, covariance_type="VVI", random_state=0)])
def test_a_mapped_file_is_streamed(model, tmp_path, monkeypatch):
    monkeypatch.setattr("bayesgda.backend.threads._pool", lambda _: _TWO_THREADS)
    X, y = two(300_000, 20, gap=12)
    np.save(tmp_path / "X.npy", X.astype("f4"))
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    expected = clone(model).fit(np.array(mapped), y).means_
    tracemalloc.start()
    fitted = clone(model).fit(mapped, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_allclose(fitted.means_, expected, atol=1e-8)
    assert peak < X.nbytes / 2


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options)
    with cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("model", [bg.QDA(), bg.BayesianLDA(), bg.GMM(2, random_state=0)])
@pytest.mark.slow
def test_dask_gives_the_same_fit_and_predicts_lazily(client, model):
    X, y = two(6000, 3)
    lazy = da.from_array(X, chunks=(3500, 2))
    fitted, expected = clone(model).fit(lazy, da.from_array(y, 3500)), clone(model).fit(X, y)
    proba, labels = fitted.predict_proba(lazy), fitted.predict(lazy)
    assert isinstance(proba, da.Array)
    assert_allclose(proba.compute(), expected.predict_proba(X), atol=1e-8)
    assert (labels.compute() == expected.predict(X)).all()


@pytest.mark.slow
def test_a_worker_lost_in_the_middle_of_em_changes_nothing(client, tmp_path):
    X, y = two(6000, 3)
    log = tmp_path / "loads"

    def load_block(block):
        with log.open("a") as file:
            file.write(".")
        if log.stat().st_size >= 30 and not (marker := tmp_path / "lost").exists():
            marker.touch()
            os._exit(1)
        return block

    lazy = da.from_array(X, chunks=(3000, 3)).map_blocks(load_block, meta=X[:0])
    model = bg.GMM(2, init=y, tol=0, max_iter=8)
    assert_allclose(clone(model).fit(lazy).means_, clone(model).fit(X).means_, atol=1e-10)
    assert (tmp_path / "lost").exists()


@pytest.mark.parametrize("model", [*CLASSIFIERS, bg.BayesianLDA(), bg.LDA(class_prior="uniform")])
def test_a_declared_class_has_its_column_before_its_rows(model, tmp_path):
    X, y = load("iris")
    names, model = np.unique(y), clone(model)
    bg.save(model.partial_fit(X[50:100], y[50:100], classes=names[::-1]), tmp_path / "fit.nc")
    with pytest.raises(NotFittedError, match="two classes"):
        model.predict(X)
    bg.save(bg.load(tmp_path / "fit.nc").partial_fit(X[100:], y[100:]), tmp_path / "fit.nc")
    model = bg.load(tmp_path / "fit.nc")
    assert model.classes_.tolist() == names.tolist()
    assert model.means_.shape == (3, 4) and model.decision_function(X).shape == (150, 3)
    rest = clone(model).partial_fit(X[50:100], y[50:100]).partial_fit(X[100:], y[100:])
    assert_allclose(model.predict_proba(X[50:])[:, 1:], rest.predict_proba(X[50:]), atol=0.05)
    assert model.weights_[0] < 0.01
    assert model.estimate_class_prior(X[50:]).iloc[0] < 0.01
    model.partial_fit(X[:50], y[:50])
    assert_allclose(model.covariances_, clone(model).fit(X, y).covariances_, rtol=1e-6)


def test_maximum_likelihood_gives_a_class_without_rows_no_probability():
    X, y = load("iris")
    model = bg.QDA(shrinkage="auto").partial_fit(X[50:], y[50:], classes=np.unique(y))
    expected = bg.QDA(shrinkage="auto").fit(X[50:], y[50:])
    assert_allclose(model.predict_proba(X), np.c_[np.zeros(150), expected.predict_proba(X)])
    assert_allclose(model.shrinkage_[1:], expected.shrinkage_)
