"""The section of speed.py that shows where the time goes, in the operations that miss a target."""

import cProfile
import gzip
import json
import pstats
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import jax
from timing import clusters, em_steps, load, report

import bayesgda as bg

_EXPLORING = {
    "making starts": "fresh",
    "their moments": "start",
    "EM runs": "make_runs",
}
_CLASSIFYING = {
    "checking cells and labels": "_read_training",
    "class moments": "moments",
    "factorising": "fit_moments",
}


def _python_shares(function, parts):
    """Return the percentage of a warm call that the calling thread spends in each function."""
    function()
    with cProfile.Profile() as profile:
        for _ in range(5):
            function()
    stats, spent = pstats.Stats(profile), Counter()
    for (path, _, name), (*_, cumulative, _) in stats.stats.items():
        spent[name] = max(spent[name], cumulative * ("bayesgda" in path))
    return {part: round(100 * spent[name] / spent["fit"]) for part, name in parts.items()}


def _kernel_shares(function):
    """Return the percentage of compiled time in each kind of XLA kernel."""
    function()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            function()
        trace = json.loads(gzip.decompress(next(Path(folder).rglob("*.json.gz")).read_bytes()))
    spent = Counter({"products": 0, "exponentials": 0, "other loops": 0})
    for event in trace["traceEvents"]:
        name = event.get("args", {}).get("hlo_op", "while")
        if not name.startswith(("while", "cond", "call")):  # these hold other events
            is_product = "ynn" in name or "dot" in name
            kind = "products" if is_product else "exponentials" if "exp" in name else "other loops"
            spent[kind] += event.get("dur", 0)
    return {kind: round(100 * time / spent.total()) for kind, time in spent.items()}


def profiles():
    """Percentages of the time, from XLA's profiler and from cProfile."""
    rows = []
    shapes = (200_000, 1, 4), (100_000, 5, 6), (30_000, 70, 6), (12_000, 500, 3)
    for kind, shape in *(("full", shape) for shape in shapes), ("diag", (40_000, 400, 5)):
        X, y = clusters(*shape)
        run = partial(em_steps, X, bg.GDA(kind).fit(X, y).mixture_, kind, 3)
        rows.append({"pass": f"{kind}, {shape}", **_kernel_shares(run)})
    report("Where an EM pass goes, %", rows)

    rows = []
    for model, name in (
        (bg.GMM(3, random_state=0), "iris"),
        (bg.GMM(4, random_state=0), "Vehicle"),
    ):
        shares = _python_shares(partial(model.fit, load(name)[0]), _EXPLORING)
        rows.append({"fit": f"{type(model).__name__}, {name}", **shares})
    report("Where a small fit goes, %", rows)

    rows = []
    for shape in (5_000_000, 1, 2), (1_000_000, 6, 3), (40_000, 500, 4):
        shares = _python_shares(partial(bg.QDA().fit, *clusters(*shape)), _CLASSIFYING)
        rows.append({"n, d, K": shape, **shares})
    report("Where a QDA fit goes, %", rows)
