"""Use the package with its arrays' annotations enforced: ``python tests/shapes.py``."""

import os
import re
import warnings

from beartype import beartype
from jaxtyping import TypeCheckError, install_import_hook


def check(function):
    """Check the arrays that functions take and return.

    Constructors are left alone, as JAX also builds our classes around things that are not arrays.
    """
    hints = {} if function.__name__ == "__init__" else function.__annotations__
    function.__annotations__ = {
        name: hint for name, hint in hints.items() if re.search(r"(Float|Int|Bool)\[", str(hint))
    }
    return beartype(function)


def main():
    os.environ["TQDM_DISABLE"] = "1"
    warnings.filterwarnings("ignore", "The chains")
    with install_import_hook("bayesgda", "shapes.check"):
        import numpy as np
        from support import two

        import bayesgda as bg

        X, y = two(20, 3)
        gappy = np.where(np.eye(40, 3), np.nan, X)
        few = {"n_draws": 10, "n_warmup": 10, "n_chains": 2, "random_state": 0}
        for model, rows in [
            (bg.LDA(shrinkage="auto", class_prior="uniform"), X),
            (bg.GDA("VVE"), X),
            (bg.GMM(2, covariance_type="VVI", df="auto", random_state=0), gappy),
            (bg.GMMSearch([1, 2], covariance_types="VVV", random_state=0), X),
            (bg.GMM(2, random_state=0), np.c_[X[:, :2], y]),
            (bg.BayesianQDA(**few), X),
            (bg.BayesianLDA(predictive="posterior", **few), X),
            (bg.BayesianQDA(**few), gappy),
            (bg.BayesianGDA("VEV", **few), X),
            (bg.BayesianLDA(prior=bg.HierarchicalPrior(), inference="nuts", **few), X),
            (bg.BayesianGMM("auto", n_components_prior=[1, 1, 1], **few), X),
        ]:
            model.fit(rows, y)
            model.predict_proba(gappy), model.impute(gappy, n_draws=2), model.sample(4), str(model)
            if hasattr(model, "draws_"):
                model.summary(), model.predict_uncertainty(gappy[:5]), model.to_arviz(X, y)
                model.draws_.condition(0, 1.0).marginal(0).quantile([0.1, 0.9])
        fixed = bg.BayesianQDA(prior=bg.NormalInverseWishart(0, 1, 5, 1))
        bg.rank_models({"mle": bg.QDA(), "bayes": fixed}, X, y)
        bg.compare(bg.QDA().fit(X, y), fixed.fit(X, y), X, y)
        try:
            bg.core.moments.Moments.of_rows(X, y[1:], None, 2)
        except TypeCheckError:
            return
    raise AssertionError("Labels of the wrong length passed, so nothing was being checked.")


if __name__ == "__main__":
    main()
