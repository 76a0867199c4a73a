"""Beside other libraries: threads, processes, JAX's settings, a full disk, xarray and Dask."""

import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import dask.array as da
import jax
import jax.numpy as jnp
import joblib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support import two
from threadpoolctl import threadpool_info, threadpool_limits

import bayesgda as bg
from bayesgda.backend import programs
from bayesgda.backend.threads import map_threads, n_cores, serial_blas

FEW = {"n_draws": 20, "n_warmup": 100, "n_chains": 1, "random_state": 0}
PATIENCE = 200  # seconds, after which a wait is a hang
few_draws = pytest.mark.filterwarnings("ignore::bayesgda.SamplingWarning")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc or file limits")


def run(script, *arguments):
    """Run a script in a new process, with X and y defined."""
    data = "import numpy as np; X = np.random.default_rng(0).normal(size=(60, 2)); y = X[:, 0] > 0"
    command = [sys.executable, "-c", f"{data}\n{script}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr[-3000:]


# NumPyro's handlers


def unit_prior(K, d):
    means = numpyro.sample("means", dist.Normal(0, 10).expand([K, d]))
    return {"means": means, "covariances": jnp.eye(d)}


@pytest.mark.slow
@few_draws
def test_numpyro_models_in_threads_never_overlap():
    X, y = two(20, 1)
    meeting, overlaps = threading.Barrier(2), []

    def prior(K, d):
        """Wait inside the model for the other thread, which must be kept out."""
        try:
            meeting.wait(0.3)
            overlaps.append(True)
        except threading.BrokenBarrierError:
            meeting.reset()
        return unit_prior(K, d)

    def fit(shift):
        return bg.BayesianLDA(prior=prior, n_chains=1, random_state=0).fit(X + shift, y)

    def export(model, shift):
        return model.to_arviz(X + shift, y)

    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(fit, [-5, 5]))
        trees = list(pool.map(export, models, [-5, 5]))
    assert not overlaps
    for shift, tree in zip([-5, 5], trees, strict=True):
        means = tree.posterior["means"].mean(("chain", "draw", "feature"))
        assert_allclose(means, shift + X.reshape(2, -1).mean(1), atol=0.1)
        assert set(tree.log_prior) == {"means", "weights"}
        assert_allclose(tree.prior["means"].std(), 10, rtol=0.2)


def test_the_callers_handlers_do_not_see_our_sites():
    X, y = two(d=13)  # a new width, as handlers see a model only while it is traced
    model = bg.BayesianGDA("EII", prior=bg.NormalInverseWishart(), **FEW).fit(X, y)
    with numpyro.handlers.trace() as sites, numpyro.handlers.scale(scale=3.0):
        model.to_arviz(X, y)
    assert not sites


# BLAS and the cores


def blas_threads():
    return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}


@pytest.fixture
def threaded_blas():
    """Give BLAS two threads, from a thread that ends and so cannot keep others from limiting it."""

    def limit(n):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(threadpool_limits, n, "blas").result()

    before = max(blas_threads())
    limit(2)
    assert blas_threads() == {2}
    yield
    limit(before)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_blas_is_restored_whichever_thread_leaves_first(threaded_blas, order):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        threads, scopes = [first, second], [ExitStack(), ExitStack()]
        for thread, scope in zip(threads, scopes, strict=True):
            thread.submit(scope.enter_context, serial_blas()).result()
            assert thread.submit(blas_threads).result() == {1}
        for i in order:
            work = threads[i].submit(map_threads, lambda _: blas_threads(), range(2))
            assert work.result() == [{1}, {1}]
            threads[i].submit(scopes[i].close).result()
        assert blas_threads() == {2}


def test_a_fit_leaves_other_threads_free_to_limit_blas(threaded_blas):
    def limited():
        with threadpool_limits(1, "blas"):
            return blas_threads()

    bg.QDA().fit(*two())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(limited).result() == {1}


@pytest.mark.parametrize(
    ("share", "expected"), [("3", 3), ("2,1", 2), ("99", 8), ("", 8), ("0", 8), ("all", 8)]
)
def test_a_process_keeps_to_its_share_of_the_cores(monkeypatch, share, expected):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", share)
    assert n_cores.__wrapped__() == expected


@pytest.mark.slow
def test_joblibs_workers_keep_to_their_share_and_give_the_same_fit():
    run("""
import joblib, bayesgda as bg
def fit():
    from bayesgda.backend.threads import n_cores
    return n_cores(), bg.GMM(2, covariance_type="VVI", random_state=0).fit(X).means_
with joblib.parallel_config("loky", inner_max_num_threads=1):
    [(cores, means)] = joblib.Parallel(2)([joblib.delayed(fit)()])
assert cores == 1
np.testing.assert_allclose(means, fit()[1])
""")


# Imports and forks


@pytest.mark.slow
def test_first_fits_and_reports_in_threads_meet_no_half_imported_package():
    run("""
import sys, threading, bayesgda as bg
from concurrent.futures import ThreadPoolExecutor
assert "pandas" in sys.modules  # which other libraries look up there, without waiting for it
model = bg.BayesianLDA(prior=bg.NormalInverseWishart(), n_draws=20).fit(X, y)
tasks = [
    lambda: bg.QDA().fit(X.tolist(), y).predict(X.tolist()),
    lambda: model.mixture_.to_numpyro(),
    lambda: model.to_arviz(X, y),
    lambda: (bg.numpyro, bg.plot),
    lambda: bg.rank_models({"bayes": model}, X, y),
    model.summary,
]
start = threading.Barrier(len(tasks))
with ThreadPoolExecutor(len(tasks)) as pool:
    list(pool.map(lambda task: (start.wait(), task()), tasks))
""")


@pytest.mark.slow
def test_numpyro_is_imported_once_after_arviz():
    run("""
import arviz_base, bayesgda as bg
bg.QDA().fit(X, y).mixture_.to_numpyro()
import numpyro
numpyro.factor("likelihood", 0.0)  # as NUTS does; it needs a submodule that a second copy lacks
""")


@pytest.mark.slow
@on_linux
def test_a_forked_fit_works_or_names_spawn():
    run("""
import multiprocessing, bayesgda as bg
def score(model):
    return model.fit(X, y).score(X, y)
def forked(model):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(score, [model]).get(60)
assert forked(bg.QDA()) == score(bg.QDA())
mixture = bg.GMM(2, covariance_type="VVI", n_init=1, random_state=0)
assert forked(mixture) == score(mixture)  # JAX starts in the parent only now
assert forked(bg.QDA()) == score(bg.QDA())
for model in mixture, bg.GMMSearch([1, 2]), bg.BayesianGMM(2):
    with np.testing.assert_raises_regex(RuntimeError, "spawn"):
        forked(model)
""")


# Saving


@pytest.mark.slow
@on_linux
def test_a_full_disk_raises_and_keeps_the_old_file(tmp_path):
    script = """
import errno, resource, sys, bayesgda as bg
bg.save(bg.GMM(7), sys.argv[1])
model = bg.QDA().fit(np.random.default_rng(0).normal(size=(300, 60)), np.arange(300) % 2)
for size in 0, 1000, 20_000:
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    with np.testing.assert_raises(OSError) as caught:
        bg.save(model, sys.argv[1])
    assert (caught.exception.errno, caught.exception.filename) == (errno.EFBIG, sys.argv[1])
"""
    run(script, tmp_path / "fit.nc")
    assert os.listdir(tmp_path) == ["fit.nc"]
    assert bg.load(tmp_path / "fit.nc").n_components == 7


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    bg.save(bg.GMM(7), "~/fit.nc")
    assert os.listdir(tmp_path) == ["fit.nc"]
    assert bg.load(Path("~/fit.nc")).n_components == 7


# Compiled programs


@pytest.mark.slow
@on_linux
def test_fits_at_ever_new_widths_free_their_programs_and_no_one_elses(monkeypatch):
    def maps_after_fitting(d):
        bg.GMM(2, covariance_type="VVI", n_init=1, random_state=0).fit(two(d=d)[0])
        gc.collect()
        return len(Path("/proc/self/maps").read_text().splitlines())

    traces = []
    users = jax.jit(lambda x: traces.append(x) or x + 1)
    users(1.0)
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 4)
    monkeypatch.setattr(programs, "_traces", count(1))
    monkeypatch.setattr(programs, "_jitted", {})
    first, second, third, past_the_limit = map(maps_after_fitting, range(2, 6))
    assert first < second < third
    assert past_the_limit < second
    users(1.0)
    assert len(traces) == 1


def test_a_program_is_reused_until_the_limit(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 3)
    monkeypatch.setattr(programs, "_traces", count(1))
    monkeypatch.setattr(programs, "_jitted", {})
    traced = []
    total = programs.jit(lambda x: traced.append(len(x)) or x.sum())
    for n in 1, 2, 1, 2, 3, 1, 1:
        assert total(np.ones(n)) == n
    assert traced == [1, 2, 3, 1]


# JAX's settings

SETTINGS = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_debug_key_reuse": True,
    "jax_check_tracer_leaks": True,
    "jax_disable_jit": True,
    "jax_default_matmul_precision": "BF16_BF16_F32",
    "jax_default_prng_impl": "rbg",
    "jax_threefry_partitionable": False,
    "jax_transfer_guard_host_to_device": "disallow_explicit",
}


@few_draws
@pytest.mark.parametrize(
    "model",
    [
        bg.GMM(2, random_state=0),
        pytest.param(bg.BayesianGMM(2, **FEW), marks=pytest.mark.slow),
        pytest.param(
            bg.BayesianGDA("VVI", prior=bg.NormalInverseWishart(), inference="nuts", **FEW),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["em", "gibbs", "nuts"],
)
def test_jax_settings_change_no_fit(model):
    def results():
        model.fit(X, y)
        own = [model.means_, model.predict_proba(X)]
        if hasattr(model, "draws_"):
            tree = model.to_arviz(X, y)
            own += [model.summary(), tree.prior["means"], tree.log_prior["means"]]
        return own

    X, y = two()
    before = {name: jax.config.values[name] for name in SETTINGS}
    try:
        for name, value in SETTINGS.items():
            jax.config.update(name, value)
        strict = results()
        assert {name: jax.config.values[name] for name in SETTINGS} == SETTINGS
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    for got, expected in zip(strict, results(), strict=True):
        assert_array_equal(got, expected)


# xarray and Dask


@pytest.mark.parametrize("hold", [np.asarray, lambda X: da.from_array(X, (30, 1))])
def test_a_data_array_is_an_array(hold):
    X, y = two()
    array = xr.DataArray(hold(X), dims=["row", "feature"])
    model, expected = bg.QDA().fit(array, xr.DataArray(y)), bg.QDA().fit(X, y)
    assert type(model.predict_proba(array)) is type(array.data)
    assert_allclose(model.predict_proba(array), expected.predict_proba(X), atol=1e-12)
    assert_array_equal(model.predict(array), expected.predict(X))
    assert_array_equal(model.decide(array), expected.decide(X))
    assert model.score(array, y) == expected.score(X, y)
    with pytest.raises(ValueError, match="pass a two-dimensional DataArray"):
        model.predict(array.to_dataset("feature"))


@pytest.mark.parametrize(
    "chunks", [((40, 0, 60), (2,)), ((0, 0, 100), (1, 0, 1)), ((99, 1, 0), (2,))]
)
def test_empty_dask_chunks_are_passed_over(chunks):
    X, y = two()
    lazy = da.from_array(X, chunks)
    assert lazy.chunks == chunks
    model, expected = bg.QDA().fit(lazy, y), bg.QDA().fit(X, y)
    assert_allclose(model.predict_proba(lazy), expected.predict_proba(X), atol=1e-12)
    assert_allclose(model.score_samples(lazy), expected.score_samples(X))
    assert_array_equal(model.predict(lazy), expected.predict(X))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
def test_a_masked_dask_array_has_gaps(dtype):
    X, y = two()
    X = (100 * X).astype(dtype)
    X[:30:3, 1] = -9999
    gappy = np.where(X == -9999, np.nan, X)
    expected = bg.QDA().fit(gappy, y)
    masked = da.ma.masked_equal(da.from_array(X, (30, 2)), -9999)
    for lazy in masked, da.concatenate([masked[:30], da.from_array(X[30:])]):
        model = bg.QDA().fit(lazy, y)
        assert_allclose(model.means_, expected.means_, rtol=1e-3)
        assert_allclose(expected.predict_proba(lazy), expected.predict_proba(gappy), atol=1e-12)
