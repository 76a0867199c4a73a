"""The sections of speed.py that time EM, the search and the samplers."""

import shutil
import time
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS
from scipy.optimize import linear_sum_assignment
from sklearn.mixture import GaussianMixture
from timing import (
    at_best_threads,
    clusters,
    em_steps,
    hardware_limits,
    in_r,
    load,
    per_iteration,
    report,
    seconds,
)

import bayesgda as bg
from bayesgda.backend.threads import map_threads, n_cores


def _scikit_learn(X, start, kind, steps):
    precisions = np.linalg.inv(start.covariances) if kind == "full" else 1 / start.variances
    inits = {
        "weights_init": start.weights,
        "means_init": start.means,
        "precisions_init": precisions,
    }
    options = {
        "covariance_type": kind,
        "reg_covar": 1e-12,
        "tol": 0,
        "init_params": "random_from_data",
    }
    return GaussianMixture(start.n_components, max_iter=steps, **options, **inits).fit(X)


def _gmmx(X, start, kind, steps):
    from gmmx import EMFitter, GaussianMixtureModelJax

    covariances = start.covariances if kind == "full" else start.variances
    model = GaussianMixtureModelJax.from_squeezed(start.means, covariances, start.weights, kind)
    jax.block_until_ready(EMFitter(max_iter=steps, tol=-1.0).fit(X, model))


def _pomegranate(X, start, kind, steps):
    from pomegranate.distributions import Normal
    from pomegranate.gmm import GeneralMixtureModel

    covariances = start.covariances if kind == "full" else start.variances
    pairs = zip(start.means.astype("f4"), covariances.astype("f4"), strict=True)
    parts = [Normal(mean, covariance, covariance_type=kind) for mean, covariance in pairs]
    GeneralMixtureModel(parts, max_iter=steps, tol=-np.inf).fit(X)


def em_iteration():
    """An EM iteration from the same start; gmmx and pomegranate run in float32."""
    peak, bandwidth = hardware_limits()
    full = (
        (800_000, 1, 4),
        (400_000, 2, 5),
        (200_000, 5, 6),
        (100_000, 12, 9),
        (50_000, 25, 10),
        (30_000, 70, 6),
        (20_000, 180, 4),
        (12_000, 500, 3),
    )
    diagonal = (250_000, 9, 7), (40_000, 400, 5)
    for kind, shapes in ("full", full), ("diag", diagonal):
        rows = []
        for n, d, K in shapes:
            X, y = clusters(n, d, K)
            start = bg.GDA(kind).fit(X, y).mixture_
            n_steps = 40 if d < 100 or kind == "diag" else 12
            ours = per_iteration(
                partial(em_steps, X, start, kind), n_steps, partial(seconds, budget=3)
            )
            agreement = (
                em_steps(X, start, kind, 3).score(X),
                _scikit_learn(X, start, kind, 3).score(X),
            )
            np.testing.assert_allclose(*agreement, rtol=1e-8)
            peers = {
                "scikit-learn": per_iteration(
                    partial(_scikit_learn, X, start, kind), 4, at_best_threads
                )
            }
            if find_spec("gmmx") and K * d**3 < 2e6:  # beyond, it can deadlock under jaxlib 0.10
                peers["gmmx"] = per_iteration(partial(_gmmx, jnp.asarray(X), start, kind), 8)
            if find_spec("pomegranate"):
                peers["pomegranate"] = per_iteration(
                    partial(_pomegranate, X.astype("f4"), start, kind), 8
                )
            if shutil.which("Rscript"):
                peers["mclust"] = in_r("em", X, K, "VVV" if kind == "full" else "VVI", 6)[0][0]
            # The fewest multiply-adds that a pass can make: two products with the rows' features.
            flops = 4 * n * K * ((d + 1) * (d + 2) / 2 if kind == "full" else 2 * d + 1)
            row = {
                "n, d, K": (n, d, K),
                "ms": 1e3 * ours,
                **{f"vs {k}": t / ours for k, t in peers.items()},
            }
            least = max(flops / peak, X.nbytes / bandwidth)
            rows.append({**row, "% of limit": 100 * least / ours})
        title = f"EM, an iteration, {kind} ({peak / 1e9:.0f} GFLOP/s, {bandwidth / 1e9:.0f} GB/s)"
        report(title, rows, [name for name in rows[0] if name.startswith("vs")])


def em_whole():
    """A default fit, against the quickest scikit-learn setting to come within 1 of its own best."""
    sets = {name: (load(name)[0], K) for name, K in (("iris", 3), ("faithful", 3), ("Vehicle", 4))}
    shapes = (3000, 5, 4), (15_000, 40, 4), (25_000, 3, 7), (40_000, 8, 6), (300_000, 12, 5)
    sets |= {shape: (clusters(*shape)[0], shape[2]) for shape in shapes}
    rows = []
    for name, (X, K) in sets.items():
        ours, tried = bg.GMM(K, random_state=0), []
        own = seconds(partial(ours.fit, X))
        single = bg.GMM(K, n_init=1, random_state=0)
        once = seconds(partial(single.fit, X), 0.3)
        for n_init, tol in (1, 1e-3), (1, 1e-5), (1, 1e-7), (3, 1e-5):
            peer = GaussianMixture(K, n_init=n_init, tol=tol, max_iter=2000, random_state=0)
            tried.append((at_best_threads(partial(peer.fit, X), 0.2), peer.score(X) * len(X)))
        best = max(value for _, value in tried)
        theirs = min(time for time, value in tried if value > best - 1)
        rows.append(
            {
                "data": name,
                "ms": 1e3 * own,
                "vs scikit-learn": theirs / own,
                "log-likelihood ahead": round(ours.log_likelihood_ - best, 2),
                "one start: vs": theirs / once,
                "one start: ahead": round(single.log_likelihood_ - best, 2),
            }
        )
    report("EM, a whole fit", rows, ["vs scikit-learn", "one start: vs"])


def search():
    """The default search against Mclust's."""
    rows = []
    for name in "iris", "wine", "faithful", "galaxies", "banknote", "diabetes", "Vehicle", "Sonar":
        X, ours = load(name)[0], bg.GMMSearch(random_state=0)
        own, (theirs, bic) = seconds(partial(ours.fit, X)), in_r("search", X)[0]
        quick = bg.GMMSearch(complete_table=False, random_state=0)
        once = seconds(partial(quick.fit, X))
        rows.append(
            {
                "data": name,
                "seconds": own,
                "vs Mclust": theirs / own,
                "BIC ahead": round(bic - ours.best_score_, 2),
                "leaders only: vs": theirs / once,
                "leaders only: ahead": round(bic - quick.best_score_, 2),
            }
        )
    report("GMMSearch, warm", rows, ["vs Mclust", "leaders only: vs"])


def _effective_draws(values):
    """Return the median bulk ESS over parameters, from (chain, draw, ...)."""
    return np.median(array_stats.ess(np.moveaxis(values.reshape(*values.shape[:2], -1), 2, 0)))


def gibbs():
    """A whole fit of 4 x 1,500 sweeps, against bayesm making as many in one process a core."""
    sets = {"iris": (load("iris")[0], 3), "faithful": (load("faithful")[0], 2)}
    sets |= {
        shape: (clusters(*shape, spread=6)[0], shape[2]) for shape in ((2000, 4, 3), (20_000, 8, 5))
    }
    rows = []
    for name, (X, K) in sets.items():
        model = bg.BayesianGMM(K, random_state=0)
        own, sweeps = seconds(partial(model.fit, X)), 6000 // n_cores()
        runs = in_r("gibbs", X, K, sweeps, copies=n_cores())
        theirs, sizes = max(run[0] for run in runs), 0
        # bayesm's draws are relabelled free of charge, and its chains are not asked to agree.
        for means in (run[1:].reshape(sweeps, K, -1)[sweeps // 3 :] for run in runs):
            costs = ((means[:, None] - means[-1][:, None]) ** 2).sum(-1)
            aligned = [m[linear_sum_assignment(c)[1]] for m, c in zip(means, costs, strict=True)]
            sizes += _effective_draws(np.array(aligned)[None])
        gain = _effective_draws(model.draws_.means) / sizes
        rows.append(
            {
                "data": name,
                "seconds": own,
                "sweeps vs bayesm": theirs / own,
                "effective draws vs bayesm": gain * theirs / own,
            }
        )
    report("Gibbs", rows, ["sweeps vs bayesm", "effective draws vs bayesm"])


def _per_row_qda(X, y):
    K, d = 3, X.shape[1]
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(K)))
    root = numpyro.sample(
        "root", dist.InverseWishartCholesky(d + 2.0, scale_tril=jnp.eye(d)).expand([K])
    )
    means = numpyro.sample(
        "means", dist.MultivariateNormal(jnp.zeros((K, d)), scale_tril=10 * root)
    )
    numpyro.sample("y", dist.Categorical(weights), obs=y)
    numpyro.sample("x", dist.MultivariateNormal(means[y], scale_tril=root[y]), obs=X)


def nuts():
    """Wine QDA, standardised, against the same model per row; both warm, with a chain a core.

    Plain NumPyro gets 500 warm-up steps, as it must estimate its mass matrix.
    """
    X, labels = load("wine")
    X, y = (X - X.mean(0)) / X.std(0), np.unique(labels, return_inverse=True)[1]
    prior = bg.NormalInverseWishart(mean=0, mean_strength=0.01, df=15, scale=1)
    model = bg.BayesianQDA(prior=prior, inference="nuts", random_state=0)

    @jax.jit
    def compiled(key):
        mcmc = MCMC(NUTS(_per_row_qda), num_warmup=500, num_samples=1000, progress_bar=False)
        mcmc.run(key, X, y)
        return mcmc.get_samples()["means"]

    def chain(seed):
        with jax.enable_x64(True):
            return np.asarray(compiled(jax.random.key(seed)))

    chain(4)
    start = time.perf_counter()
    means = np.stack(map_threads(chain, range(4)))
    theirs = time.perf_counter() - start
    rows = [
        {
            "fit": "plain NumPyro, wine",
            "seconds": theirs,
            "effective draws a second": _effective_draws(means) / theirs,
        }
    ]
    source = bg.QDA().fit(X, y)
    for name, data in (
        ("wine", (X, y)),
        ("200 rows", source.sample(200, 0)),
        ("200,000 rows", source.sample(200_000, 0)),
    ):
        own = seconds(partial(model.fit, *data), 4)
        rows.append(
            {
                "fit": f"bayesgda, {name}",
                "seconds": own,
                "effective draws a second": _effective_draws(model.draws_.means) / own,
            }
        )
    report("NUTS", rows)
