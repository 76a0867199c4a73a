"""How good the answers are. Usage: python benchmarks/accuracy.py [SECTION...]"""

import json
import warnings
from itertools import product

import numpy as np
import pandas as pd
from scipy import stats
from scipy.special import softmax
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import HERE, load, main, report

import bayesgda as bg

LABELLED = (
    "iris",
    "wine",
    "banknote",
    "diabetes",
    "Vehicle",
    "Sonar",
    "Satellite",
    "PimaIndiansDiabetes2",
)


def _scores(model, X, X_test, y, y_test):
    proba = model.fit(X, y).predict_proba(X_test)
    return log_loss(y_test, proba), np.mean(model.classes_[proba.argmax(1)] != y_test)


def few_rows():
    """Test log-loss and error with 5, 10 and 25 rows a class, over 10 seeds."""
    models = {
        "BayesianQDA": bg.BayesianQDA(),
        "logistic": make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        "shrunk LDA": LinearDiscriminantAnalysis("lsqr", "auto"),
    }
    bundled = {
        "breast cancer": load_breast_cancer(return_X_y=True),
        "digits": load_digits(return_X_y=True),
    }
    for title, sets in ("in data/", {n: load(n) for n in LABELLED}), ("from scikit-learn", bundled):
        rows = []
        for name, (X, y) in sets.items():
            results = []
            for size, seed in product((5, 10, 25), range(1000, 1010)):
                order = np.random.default_rng(seed).permutation(len(y))
                train = np.isin(np.arange(len(y)), [order[y[order] == c][:size] for c in set(y)])
                split = X[train], X[~train], y[train], y[~train]
                results.append([_scores(model, *split) for model in models.values()])
            losses, errors = np.moveaxis(results, 2, 0)
            loss = stats.gmean(losses)
            row = {
                "data": name,
                "log-loss": loss[0],
                "over logistic": loss[0] / loss[1],
                "over shrunk LDA": loss[0] / loss[2],
            }
            rows.append(
                row | {f"error, {m}": e for m, e in zip(models, errors.mean(0), strict=True)}
            )
        report(f"BayesianQDA on few rows, sets {title}", rows, list(rows[0])[1:])


def half():
    """Test log-loss with half of each set for training, over 5 seeds."""
    rows = []
    for name in LABELLED:
        X, y = load(name)
        splits = [
            train_test_split(X, y, test_size=0.5, stratify=y, random_state=s) for s in range(5)
        ]
        losses = []
        for model in bg.BayesianQDA(), bg.LDA(), bg.QDA():
            try:
                losses.append(stats.gmean([_scores(model, *split)[0] for split in splits]))
            except bg.DegenerateFitError:
                losses.append(np.inf)
        rows.append({"data": name, "over the better of LDA and QDA": losses[0] / min(losses[1:])})
    report("BayesianQDA on half the rows", rows, ["over the better of LDA and QDA"])


def _truth(kind, d, rng):
    """Return three Gaussians whose means are about three standard deviations apart."""
    draw = {
        "equal": lambda: [0.5 * np.eye(d) + 0.5] * 3,
        "uncorrelated": lambda: [np.diag(rng.lognormal(0, 0.5, d)) for _ in range(3)],
        "mildly unequal": lambda: stats.wishart(5 * d, (0.7 * np.eye(d) + 0.3) / (5 * d)).rvs(
            3, rng
        ),
        "unrelated": lambda: stats.wishart(d + 2, np.eye(d) / (d + 2)).rvs(3, rng),
    }[kind]
    return [stats.multivariate_normal(rng.normal(size=d) * 2 / np.sqrt(d), s) for s in draw()]


def coverage():
    """Coverage of default BayesianQDA's 90% intervals, over 100 simulations each."""
    rows = []
    for (d, n), kind in product(
        ((4, 10), (4, 40), (13, 10)), ("equal", "uncorrelated", "mildly unequal", "unrelated")
    ):
        rng, hits = np.random.default_rng(d * n), []
        for seed in range(100):
            truth = _truth(kind, d, rng)
            X, new = (np.vstack([normal.rvs(size, rng) for normal in truth]) for size in (n, 4))
            fit = bg.BayesianQDA(n_draws=250, random_state=seed).fit(X, np.repeat(range(3), n))
            draws, result = fit.draws_, fit.predict_uncertainty(new)
            proba = softmax(np.column_stack([normal.logpdf(new) for normal in truth]), axis=1)
            checks = [
                (np.quantile(draws.means, [0.05, 0.95], (0, 1)), [t.mean for t in truth]),
                (
                    np.quantile(draws.variances, [0.05, 0.95], (0, 1)),
                    [t.cov.diagonal() for t in truth],
                ),
                ((result.lower, result.upper), proba),
                ((result.lower - 0.001, result.upper + 0.001), proba),
            ]
            shares = [
                np.mean(np.asarray((low <= true) & (true <= high))) for (low, high), true in checks
            ]
            hits.append([*shares, float((result.typicality < 0.1).mean())])
        names = "means", "variances", "probabilities", "within 0.001", "typicality < 0.1"
        rows.append(
            {
                "d, rows a class": (d, n),
                "covariances": kind,
                **dict(zip(names, np.mean(hits, 0).round(2), strict=True)),
            }
        )
    report("Coverage of 90% intervals", rows)


def _correlations(kind, d):
    lags = np.abs(np.subtract.outer(range(d), range(d)))
    return {"none": 0.0**lags, "all 0.5": np.where(lags, 0.5, 1.0), "AR(1) 0.5": 0.5**lags}[kind]


def _reported(means, covariances):
    """Return what a paper reports of the first column, and of its correlation with the second."""
    variances = covariances[..., 0, 0]
    difference = means[..., 1, :] - means[..., 0, :]
    last = covariances[..., 1, :, :]
    return {
        "variance": variances[..., 1],
        "ratio": variances[..., 1] / variances[..., 0],
        "correlation": last[..., 0, 1] / np.sqrt(last[..., 0, 0] * last[..., 1, 1]),
        "difference": difference[..., 0],
        "coefficient": np.linalg.solve(last, difference[..., None])[..., 0, 0],
    }


def _interval_cell(n, d, kind, differing, n_simulations):
    """Return the coverage and median width of each interval, for one design."""
    rng = np.random.default_rng([n, d, len(kind), len(differing)])
    is_different = np.arange(d) < {"none": 0, "one": 1, "all": d}[differing]
    y, correlations = np.repeat([0, 1], n), _correlations(kind, d)
    means = np.outer([0, 1.5], is_different)
    for estimator, ratio, names in (
        (bg.BayesianQDA, 2.0, ("variance", "ratio", "correlation", "difference")),
        (bg.BayesianLDA, 1.0, ("variance", "correlation", "difference", "coefficient")),
    ):
        spreads = np.array([np.ones(d), np.where(is_different, ratio, 1.0)])
        truth, bounds = _reported(means, spreads[..., None] * correlations * spreads[:, None]), []
        for seed in range(n_simulations):
            noise = rng.multivariate_normal(np.zeros(d), correlations, 2 * n)
            fit = estimator(n_draws=100, random_state=seed).fit(means[y] + spreads[y] * noise, y)
            drawn = _reported(fit.draws_.means, fit.draws_.covariances)
            bounds.append([np.quantile(drawn[name], [0.05, 0.95]) for name in names])
        for name, (lower, upper) in zip(names, np.transpose(bounds, (1, 2, 0)), strict=True):
            scale = truth[name] if name in ("variance", "ratio") else 1.0
            yield {
                "fit": estimator.__name__,
                "quantity": name,
                "coverage": np.mean((lower <= truth[name]) & (truth[name] <= upper)),
                "width": np.median(upper - lower) / scale,
            }


def intervals():
    """Coverage and width of default 90% intervals for parameters, over 100 simulations a cell."""
    sizes = (25, 2), (25, 5), (50, 10), (100, 20), (200, 5), (200, 20), (25, 10), (25, 20)
    designs = product(sizes, ("none", "all 0.5", "AR(1) 0.5"), ("none", "one", "all"))
    cells = pd.DataFrame(
        {"n": n, "d": d, "correlations": kind, "differing": differing, **row}
        for (n, d), kind, differing in designs
        for row in _interval_cell(n, d, kind, differing, 100)
    )
    rows = []
    for (fit, quantity), own in cells.groupby(["fit", "quantity"], sort=False):
        is_ample, widths = own.n >= 5 * own.d, own.groupby(["n", "d"]).width.median()
        rows.append(
            {
                "fit": fit,
                "quantity": quantity,
                "mean coverage": round(own.coverage.mean(), 2),
                "least, 5 rows a feature or more": own.coverage[is_ample].min(),
                "least, fewer": own.coverage[~is_ample].min(),
                **{f"width, {n} x {d}": widths[n, d] for n, d in ((25, 5), (25, 20), (200, 20))},
            }
        )
    report("Coverage of 90% intervals for parameters", rows)
    report("The least covered cells", cells.nsmallest(8, "coverage").to_dict("records"))


def _n_behind(results, theirs):
    """Count the cells whose BIC is over 2 worse than mclust's."""
    cells = zip(results.covariance_type, results.n_components, results.bic, strict=True)
    return sum(bic > 2 - (theirs[code][size - 1] or np.nan) for code, size, bic in cells)


def search():
    """The default search's winner beside Mclust's, and the worst BIC over three seeds."""
    known, rows = json.loads((HERE.parent / "data" / "reference.json").read_text()), []
    for name in "iris", "wine", "faithful", "galaxies", "banknote", "diabetes", "Vehicle", "Sonar":
        (X, y), theirs = load(name), known[name]["search"]
        fits = [bg.GMMSearch(random_state=seed).fit(X) for seed in range(3)]
        ahead = [round(-theirs["bic"] - fit.best_score_, 2) + 0.0 for fit in fits]
        rows.append(
            {
                "data": name,
                "ours": "{covariance_type}, {n_components}".format(**fits[0].best_params_),
                "mclust": "{model}, {G}".format(**theirs),
                "BIC ahead": ahead[0],
                "worst of 3 seeds": min(ahead),
                "cells behind": _n_behind(fits[0].results_, theirs["bic_table"]),
                "upper bounds": int(fits[0].results_.upper_bound.sum()),
                "ARI": np.nan
                if y is None
                else round(adjusted_rand_score(y, fits[0].predict(X)), 2) + 0.0,
                "mclust's ARI": np.nan if y is None else round(float(theirs["ari"]), 2),
            }
        )
    report("Model search", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main([few_rows, half, intervals, coverage, search])
