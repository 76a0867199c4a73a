"""Timing, memory and reporting, shared by the benchmarks."""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import bayesgda as bg

HERE = Path(__file__).parent


def seconds(function, budget=1.0, compiles=True):
    """Return the best warm time of `function`, calling it until `budget` seconds are spent."""
    if compiles:
        function()
    times = []
    while sum(times) < budget and len(times) < 500:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def per_iteration(run, steps, timer=seconds):
    """Subtract a short run from a long one, so that no library is charged for setting up."""
    return (timer(partial(run, steps + 2)) - timer(partial(run, 2))) / steps


def em_steps(X, start, kind, steps):
    """Take exactly this many EM steps from a mixture."""
    model = bg.GMM(start.n_components, covariance_type=kind, init=start, tol=0, max_iter=steps)
    return model.fit(X)


def hardware_limits():
    """Return the FLOP/s of a large matrix product and the bytes a second of a large read."""
    square, long = np.random.default_rng(0).normal(size=(2000, 2000)), np.ones(2**26)
    return 2 * 2000**3 / seconds(lambda: square @ square), long.nbytes / seconds(
        lambda: long @ long
    )


def at_best_threads(function, budget=0.5):
    """Return a peer's time with whichever of one thread and all threads suits it."""
    with threadpool_limits(1):
        serial = seconds(function, budget, compiles=False)
    return min(serial, seconds(function, budget, compiles=False))


def in_fresh_process(setup, statement):
    """Return the seconds and the extra peak megabytes of a first call, with no disk cache."""
    program = f"""
import json, time, warnings
warnings.simplefilter("ignore")
def status(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if key in line) / 1024
{setup}
open("/proc/self/clear_refs", "w").write("5")
before, start = status("VmRSS"), time.perf_counter()
{statement}
print(json.dumps([time.perf_counter() - start, status("VmHWM") - before]))
"""
    env = {key: value for key, value in os.environ.items() if "COMPILATION_CACHE" not in key}
    run = subprocess.run(
        [sys.executable, "-c", program],
        capture_output=True,
        text=True,
        check=True,
        env=env,
        cwd=HERE,
    )
    return json.loads(run.stdout)


def in_r(task, X, *arguments, copies=1):
    """Run a task of peers.R on X, in several processes at once; return each one's numbers."""
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/X.csv", X, delimiter=",")
        command = ["Rscript", HERE / "peers.R", task, f"{folder}/X.csv", *map(str, arguments)]
        env = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
        runs = [
            subprocess.Popen(
                [*command, f"{folder}/{i}", str(i)], env=env, stdout=subprocess.DEVNULL
            )
            for i in range(copies)
        ]
        if any(run.wait() for run in runs):
            raise RuntimeError(f"R failed at {task}")
        return [np.fromfile(f"{folder}/{i}") for i in range(copies)]


def clusters(n, d, K, seed=0, spread=4.0):
    """Return rows from K correlated Gaussians whose means are about `spread` * sqrt(2) apart."""
    rng = np.random.default_rng(seed)
    y, X = rng.integers(K, size=n), rng.standard_normal((n, d))
    for k in range(K):
        mixing = np.eye(d) + 0.4 * rng.normal(size=(d, d)) / np.sqrt(d)
        for rows in np.array_split(np.flatnonzero(y == k), 1 + n // 100_000):
            X[rows] = X[rows] @ mixing
        X[y == k] += spread * rng.normal(size=d) / np.sqrt(d)
    return X, y


def load(name):
    """Return the complete rows of a data set, and their labels or None."""
    table = pd.read_csv(HERE.parent / "data" / f"{name}.csv").dropna()
    labels = table.pop("class").to_numpy(str) if "class" in table else None
    return table.to_numpy(float), labels


def report(title, rows, means=()):
    """Print a Markdown table, with the geometric means of some of its columns."""
    table = pd.DataFrame(rows)
    if means:
        summary = {name: np.exp(np.log(table[name].astype(float)).mean()) for name in means}
        table = pd.DataFrame([*rows, {table.columns[0]: "geometric mean", **summary}])

    def cell(value):
        if isinstance(value, float):
            return (
                "" if np.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
            )
        return str(value)

    print(f"\n### {title}\n")
    for line in list(table.columns), ["---"] * table.shape[1], *table.to_numpy(object):
        print("| " + " | ".join(map(cell, line)) + " |", flush=True)


def main(sections):
    """Run the sections named on the command line, or all of them."""
    os.environ["TQDM_DISABLE"] = "1"
    by_name = {section.__name__: section for section in sections}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"Unknown sections {sorted(unknown)}; choose from {list(by_name)}.")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
