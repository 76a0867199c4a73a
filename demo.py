"""Fit wine and iris by maximum likelihood and by posterior, and save a figure of the results.

Run it as ``python demo.py [figure.png]``.
"""

import argparse
from pathlib import Path

from matplotlib.figure import Figure
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import ConfusionMatrixDisplay, adjusted_rand_score
from sklearn.model_selection import train_test_split

import bayesgda as bg


def heading(text):
    print(f"\n{text}\n{'=' * len(text)}")


def classify_wine(figure):
    """Fit LDA and QDA both ways; draw their confusion matrices and how the QDA fits differ."""
    X, y = load_wine(return_X_y=True, as_frame=True)
    X = X.rename(columns={"od280/od315_of_diluted_wines": "od280/od315"})
    X_train, X_test, y_train, y_test = train_test_split(
        X, y, test_size=0.3, random_state=42, stratify=y
    )
    cultivars = {0: "Barolo", 1: "Grignolino", 2: "Barbera"}
    y_train, y_test = y_train.map(cultivars), y_test.map(cultivars)
    top, bottom = figure.subfigures(2, 1, height_ratios=[2, 3])

    heading(f"Wine: {len(X_train)} rows to fit, {len(X_test)} to test")
    models = [bg.LDA(), bg.QDA(), bg.BayesianLDA(random_state=0), bg.BayesianQDA(random_state=0)]
    for model, ax in zip(models, top.subplots(1, 4, sharey=True), strict=True):
        predicted = model.fit(X_train, y_train).predict(X_test)
        name, n_errors = type(model).__name__, (predicted != y_test).sum()
        result = f"{name}: {n_errors} error{'' if n_errors == 1 else 's'} in {len(y_test)}"
        print(result)
        ConfusionMatrixDisplay.from_predictions(
            y_test, predicted, cmap="Blues", colorbar=False, ax=ax
        )
        ax.set_title(result)
        ax.label_outer()

    heading("Wine: the MLE against the posterior")
    mle, bayes = models[1], models[3]
    comparison = bg.compare(mle, bayes, X_test, y_test)
    print(comparison)

    left, right = bottom.subplots(1, 2, width_ratios=[3, 2])
    features = ["flavanoids", "color_intensity"]
    bg.plot.ellipses([mle, bayes], X_train, y_train, features=features, ax=left)
    left.set_title("Wine: QDA's 90% ellipses")
    comparison.plot(12, ax=right).set_title("Wine: where the QDA fits differ most")


def cluster_iris(figure):
    """Cluster iris without its labels, by EM and by Gibbs sampling."""
    X, species = load_iris(return_X_y=True, as_frame=True)
    em = bg.GMM(3, random_state=0).fit(X)
    gibbs = bg.BayesianGMM(3, random_state=0).fit(X)
    for name, model in ("EM", em), ("Gibbs sampling", gibbs):
        heading(f"Iris: three clusters by {name}")
        print(model)
        agreement = adjusted_rand_score(species, model.predict(X))
        print(f"\nAdjusted Rand index against the species: {agreement:.3f}")
    print(f"\n{gibbs.summary().head(3).round(3).to_string()}")

    heading("Iris: the MLE against the posterior")
    print(bg.compare(em, gibbs, X))

    left, right = figure.subplots(1, 2)
    features = ["petal length (cm)", "petal width (cm)"]
    bg.plot.ellipses([em, gibbs], X, features=features, ax=left)
    left.set_title("Iris: EM against Gibbs sampling")
    bg.plot.density(gibbs, X, feature=features[0], ax=right).set_title("Iris: posterior density")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "output", nargs="?", default="demo.png", type=Path, help="the figure's path"
    )
    output = parser.parse_args().output
    if not output.parent.is_dir():
        parser.error(f"there is no directory {output.parent}")

    figure = Figure(figsize=(13, 12), layout="constrained")
    wine, iris = figure.subfigures(2, 1, height_ratios=[5, 3])
    classify_wine(wine)
    cluster_iris(iris)
    figure.savefig(output, dpi=130)
    print(f"\nSaved {output}")


if __name__ == "__main__":
    main()
