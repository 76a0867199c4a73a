"""Time and check large fits on a GPU against the same machine's processor.

Usage: python benchmarks/gpu.py. It needs a JAX that finds a GPU, and runs itself once for each.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from functools import partial

import jax
import numpy as np
from timing import clusters, em_steps, per_iteration, report, seconds

import bayesgda as bg

ITERATIONS = (
    ("full", (150_000, 10, 7)),
    ("full", (10_000_000, 1, 3)),
    ("full", (2_000_000, 10, 7)),
    ("full", (1_000_000, 20, 12)),
    ("full", (400_000, 60, 8)),
    ("full", (100_000, 500, 4)),
    ("diag", (200_000, 500, 6)),
)


def measure():
    """Yield each case's name, first and warm seconds, and fitted means."""
    n_steps = 20 if jax.default_backend() == "cpu" else 400  # enough to outweigh copying the rows
    for kind, shape in ITERATIONS:
        X, y = clusters(*shape)
        run, begun = (
            partial(em_steps, X, bg.GDA(kind).fit(X, y).mixture_, kind),
            time.perf_counter(),
        )
        means = run(5).means_
        first = time.perf_counter() - begun
        warm = per_iteration(run, n_steps, partial(seconds, compiles=False))
        yield f"an EM iteration, {kind}, {shape}", first, warm, means
    X, y = clusters(500_000, 8, 5, spread=6)
    gappy = np.where(np.random.default_rng(0).random(X.shape) < 0.1, np.nan, X)
    short = {"n_draws": 200, "n_warmup": 100, "random_state": 0}
    fits = {
        "GMM(5), (500000, 8)": partial(bg.GMM(5, random_state=0).fit, X),
        "the same, Student-t": partial(bg.GMM(5, df=5, random_state=0).fit, X),
        "QDA, 10% of those cells missing": partial(bg.QDA().fit, gappy, y),
        "1,200 Gibbs sweeps of those rows": partial(bg.BayesianGMM(5, **short).fit, X),
    }
    for name, fit in fits.items():
        begun = time.perf_counter()
        means = fit().means_
        yield name, time.perf_counter() - begun, seconds(fit, compiles=False), means


def on(platforms):
    """Return the measurements of a fresh process that may use these platforms."""
    env = {**os.environ, "JAX_PLATFORMS": platforms, "TQDM_DISABLE": "1"}
    return json.loads(subprocess.check_output([sys.executable, __file__, "measure"], env=env))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:]:
        if jax.default_backend() == "cpu" and not os.environ["JAX_PLATFORMS"]:
            sys.exit("JAX finds no GPU.")
        print(json.dumps([(*rest, means.tolist()) for *rest, means in measure()]))
        sys.exit()
    pairs = zip(on(""), on("cpu"), strict=True)
    rows = [
        {
            "operation": name,
            "first call, s": first,
            "GPU, ms": 1e3 * warm,
            "vs processor": theirs / warm,
            "means differ by": float(np.abs(np.subtract(means, expected)).max()),
        }
        for (name, first, warm, means), (*_, theirs, expected) in pairs
    ]
    report("GPU", rows)
