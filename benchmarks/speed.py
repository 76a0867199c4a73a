"""Time every public operation beside its peers. Usage: python benchmarks/speed.py [SECTION...]

gmmx, pomegranate and R (with mclust and bayesm) are used if they are installed. A column headed
"vs" holds the peer's time over ours.
"""

import shutil
import warnings
from functools import partial

import numpy as np
from mixtures import em_iteration, em_whole, gibbs, nuts, search
from profiles import profiles
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from timing import (
    at_best_threads,
    clusters,
    hardware_limits,
    in_fresh_process,
    load,
    main,
    report,
    seconds,
)

import bayesgda as bg


def classifiers():
    """LDA and QDA against scikit-learn's fastest solver for each operation."""
    sets = {"iris": load("iris")}
    shapes = (10_000_000, 1, 2), (2_000_000, 6, 3), (300_000, 40, 7), (40_000, 500, 4)
    peers = {
        bg.LDA: [LinearDiscriminantAnalysis(solver) for solver in ("svd", "lsqr", "eigen")],
        bg.QDA: [QuadraticDiscriminantAnalysis(solver=solver) for solver in ("svd", "eigen")],
    }
    rows, (peak, bandwidth) = [], hardware_limits()
    for shape in "iris", *shapes:
        X, y = sets[shape] if shape in sets else clusters(*shape)
        for model, rivals in peers.items():
            fit = seconds(partial(model().fit, X, y))
            theirs = min(at_best_threads(partial(rival.fit, X, y)) for rival in rivals)
            row = {
                "n, d, K": shape,
                "model": model.__name__,
                "fit, ms": 1e3 * fit,
                "fit vs": theirs / fit,
            }
            ours = model().fit(X, y)
            np.testing.assert_allclose(
                ours.predict_proba(X[:99]), rivals[0].predict_proba(X[:99]), atol=1e-7
            )
            for name, new in ("predict", X), ("one row", X[:1]):
                time = seconds(partial(ours.predict_proba, new))
                theirs = at_best_threads(partial(rivals[0].predict_proba, new))
                row |= {f"{name}, ms": 1e3 * time, f"{name} vs": theirs / time}
            # A fit needs half of X'X; a prediction, K triangular products or one thin one.
            (n, d), K = X.shape, len(ours.classes_)
            flops = {"fit": n * d * d, "predict": n * K * d * (d if model is bg.QDA else 2)}
            for name, moved in ("fit", X.nbytes + y.nbytes), ("predict", X.nbytes + 8 * n * K):
                least = max(flops[name] / peak, moved / bandwidth)
                row[f"{name}, % of limit"] = round(1e5 * least / row[f"{name}, ms"])
            rows.append(row)
    report("Classifiers against scikit-learn", rows)


def cold():
    """First calls in a fresh process, on 300 rows."""
    setup = "import bayesgda as bg, numpy as np\n" + (
        "y = np.arange(300) % 3\n"
        "X = np.random.default_rng(0).normal(size=(300, 5)) + 2 * y[:, None]"
    )
    calls = {"QDA()": 1, "BayesianQDA()": 1.5, "GMM(3)": 2, "BayesianGMM(3)": 6, "GMMSearch()": 10}
    rows = []
    for call, target in calls.items():
        times = [in_fresh_process(setup, f"bg.{call}.fit(X, y).predict(X)")[0] for _ in range(3)]
        rows.append({"call": call, "seconds": np.median(times), "target": float(target)})
    extra = [in_fresh_process("import jax, sklearn.base", "import bayesgda")[0] for _ in range(3)]
    rows.append(
        {"call": "import, after JAX and scikit-learn", "seconds": np.median(extra), "target": 0.3}
    )
    report("First call", rows)


def memory():
    """Peak memory beyond the data, and growth with ten times the rows."""
    calls = {
        "QDA fit": ("bg.QDA().fit(X, y)", "QDA().fit(X, y)"),
        "QDA predict_proba": ("fit.predict_proba(X)", "peer.predict_proba(X)"),
        "BayesianQDA fit": ("bg.BayesianQDA().fit(X, y)", None),
        "GMM, 5 passes": (
            "bg.GMM(4, init=fit.mixture_, tol=0, max_iter=4).fit(X)",
            "GaussianMixture(4, init_params='random_from_data', tol=0, max_iter=4).fit(X)",
        ),
    }
    setup = """
import bayesgda as bg
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis as QDA
from sklearn.mixture import GaussianMixture
from timing import clusters
X, y = clusters(10_000_000, 10, 4)
fit, peer = bg.QDA().fit(X[:999], y[:999]), QDA().fit(X[:999], y[:999])
"""
    X, y = clusters(10_000_000, 10, 4)
    names = {"bg": bg, "fit": bg.QDA().fit(X[:999], y[:999])}
    rows = []
    for name, (ours, theirs) in calls.items():
        small, large = (
            seconds(partial(eval, ours, {**names, "X": X[:n], "y": y[:n]})) for n in (10**6, 10**7)
        )
        peak = in_fresh_process(setup, ours)[1]
        peer = in_fresh_process(setup, theirs)[1] if theirs else np.nan
        rows.append(
            {
                "call": name,
                "seconds": large,
                "over 1M rows": large / small,
                "MB": peak,
                "scikit-learn MB": peer,
            }
        )
    report("Ten million rows of 10 features (763 MB), 4 classes", rows)


def others():
    """Operations with no peer."""
    import matplotlib.pyplot as plt

    plt.switch_backend("Agg")
    (X, y), wine = clusters(5000, 10, 3), load("wine")
    gappy = np.where(np.random.default_rng(0).random(X.shape) < 0.3, np.nan, X)
    mle, bayes = bg.QDA().fit(*wine), bg.BayesianQDA(random_state=0).fit(*wine)
    larger = bg.BayesianQDA(random_state=0).fit(X, y)

    def drawn(function, *arguments, **options):
        function(*arguments, **options)
        plt.gcf().canvas.draw()
        plt.close("all")

    calls = {
        "QDA, 30% of cells missing, 5,000 x 10": lambda: bg.QDA().fit(gappy, y),
        "its predict_proba": lambda: larger.predict_proba(gappy),
        "BayesianQDA on 500 of those rows": lambda: bg.BayesianQDA(random_state=0).fit(
            gappy[:500], y[:500]
        ),
        "GMM(3, df='auto'), 5,000 x 10": lambda: bg.GMM(3, df="auto", random_state=0).fit(X),
        "predict_uncertainty, 5,000 x 10": lambda: larger.predict_uncertainty(X),
        "BayesianGMM('auto'), iris": lambda: bg.BayesianGMM("auto", random_state=0).fit(
            load("iris")[0]
        ),
        "BayesianQDA, wine": lambda: bg.BayesianQDA().fit(*wine),
        "BayesianGDA('VVE'), wine": lambda: bg.BayesianGDA("VVE", random_state=0).fit(*wine),
        "summary, wine": bayes.summary,
        "to_arviz with data, wine": lambda: bayes.to_arviz(*wine),
        "compare, wine": lambda: bg.compare(mle, bayes, *wine),
        "rank_models of QDA and BayesianQDA, wine": lambda: bg.rank_models(
            {"a": mle, "b": bayes}, *wine
        ),
        "GDASearch, wine": lambda: bg.GDASearch().fit(*wine),
        "VariableSelector with labels, wine": lambda: bg.VariableSelector().fit(*wine),
        "VariableSelector without, wine": lambda: bg.VariableSelector(random_state=0).fit(wine[0]),
        "plot.decision_regions, wine": lambda: drawn(
            bg.plot.decision_regions, bayes, *wine, features=[0, 6]
        ),
    }
    report("Other operations, warm", [{"call": k, "seconds": seconds(v)} for k, v in calls.items()])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with_r = [search, gibbs] if shutil.which("Rscript") else []
    main([em_iteration, em_whole, classifiers, *with_r, nuts, cold, memory, others, profiles])
