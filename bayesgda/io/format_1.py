"""Read format 1, which held each object's attributes under the names that version 0.1 gave them.

Its estimators are rewritten with the keys of format 2, and then read as any other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.core.scatter import DenseScatter, DiagonalScatter, Scatter
from bayesgda.estimators.base import Estimator
from bayesgda.io.distributions import PRIOR_TAG, distribution_records
from bayesgda.io.estimators import ESTIMATORS, OUTPUT_CONFIG, read_estimator
from bayesgda.io.values import Fields, Record
from bayesgda.priors.conjugate import Conjugate, Location
from bayesgda.priors.function import FunctionPrior

_PRIORS = {
    "NormalInverseWishart": "normal_inverse_wishart",
    "HierarchicalPrior": "hierarchical",
    "StructuredPrior": "structured",
    "VolumePrior": "volume",
    "ShapePrior": "shape",
    "OrientationPrior": "orientation",
    "LearnedPrior": "learned",
    "Recipe": "recipe",
}
# Read as plain fields. The last two are priors as the samplers took them, which are built anew.
_PLAIN = (
    *("Moments", "Structure", "Span", "Predictor", "Posterior", "Atoms", "Chains", "Diagnostics"),
    *("Structured", "Hierarchical"),
)
_FITTED = {
    *("_names_", "n_features_in_", "feature_names_in_", "classes_", "kept_features_", "_span_"),
    *("_moments_", "_unfinished_", "_structure_", "mixture_", "_predictor_", "weights_", "means_"),
    *("df_", "log_likelihood_", "n_iter_", "converged_", "n_parameters_", "shrinkage_"),
    *("_n_directions_", "prior_", "_posterior_", "inference_", "diagnostics_", "log_evidence_"),
    *("n_components_", "_log_size_prior_", "results_", "best_params_", "best_estimator_"),
    *("best_score_", "support_", "steps_"),
}


def records() -> dict[str, Record]:
    """Return what each tag of format 1 now stands for."""
    current = distribution_records()
    readers: dict[str, Callable[[Fields], Any]] = {
        "Mixture": _mixture,
        "Conjugate": _conjugate,
        "UserPrior": lambda old: FunctionPrior(old["name"]),
    }
    readers |= dict.fromkeys(_PLAIN, dict)
    readers |= {tag: current[PRIOR_TAG + name].rebuild for tag, name in _PRIORS.items()}
    readers |= {name: partial(_estimator, name) for name in ESTIMATORS}
    return {tag: Record(kinds=(), fields=dict, rebuild=read) for tag, read in readers.items()}


def _matrices(values: np.ndarray, means: np.ndarray) -> Scatter:
    """Format 1 told a diagonal matrix by its having no more axes than the means."""
    return DiagonalScatter(values) if values.ndim == means.ndim else DenseScatter(values)


def _are_copies(matrices: Scatter) -> bool:
    """Format 1 held a shared covariance once for each component."""
    return bool((matrices.values == matrices.first().values).all())


def _mixture(old: Fields) -> Mixture:
    mixture = Mixture.from_factor(old["weights"], old["means"], old["factor"], old["df"])
    if _are_copies(_matrices(old["factor"], old["means"])):
        return mixture.replace(sigma=mixture.sigma.shared())
    return mixture


def _conjugate(old: Fields) -> Conjugate:
    scale = _matrices(old["scale"], old["mean"])
    if old["shared"] and _are_copies(scale):
        scale = scale.first()
    location = Location(old["concentration"], old["mean"], old["strength"])
    return Conjugate(location, old["df"], scale, old["shared"], old["form"])


def _estimator(name: str, old: Fields) -> Estimator:
    options = ESTIMATORS[name]().get_params(deep=False).keys() & old.keys()
    saved: Fields = {
        "name": name,
        "options": {option: old[option] for option in options},
        "output": old.get(OUTPUT_CONFIG, {}).get("transform"),
        "attributes": {key: old[key] for key in old.keys() - options - _FITTED - {OUTPUT_CONFIG}},
    }
    if "best_estimator_" in old:
        saved["search"] = {
            "results": old["results_"],
            "best_params": old["best_params_"],
            "best_score": old["best_score_"],
            "best_estimator": old["best_estimator_"],
        }
    elif "support_" in old:
        saved["selection"] = {
            "support": old["support_"],
            "column_names": old.get("feature_names_in_"),
            "steps": old["steps_"],
            "best_params": old["best_params_"],
        }
    elif "kept_features_" in old:
        saved["fit"] = _fit(old)
    return read_estimator(saved)


def _fit(old: Fields) -> Fields:
    fit: Fields = {
        "schema": {
            "n_columns": old["n_features_in_"],
            "column_names": old["_names_"],
            "kept_columns": old["kept_features_"],
            "classes": old.get("classes_"),
        }
    }
    if "_moments_" in old:
        fit["statistics"] = _statistics(old["_moments_"], old.get("_span_"))
    if "_unfinished_" in old:
        return fit | {"unfinished": old["_unfinished_"]}
    fit |= {"model": _model(old), "mixture": old["mixture_"]}
    if "_posterior_" in old:
        return fit | {"posterior": _posterior(old)}
    maximum = {
        "log_likelihood": old["log_likelihood_"],
        "n_iter": old["n_iter_"],
        "converged": old["converged_"],
        "shrinkage": old.get("shrinkage_"),
    }
    return fit | {"maximum": maximum}


def _statistics(moments: Fields, span: Fields | None) -> Fields:
    statistics = {
        "counts": moments["counts"],
        "means": moments["means"],
        "scatters": _matrices(moments["scatters"], moments["means"]),
    }
    if span is not None:
        statistics["span"] = {
            "n_rows": span["count"],
            "mean": span["mean"],
            "triangle": span["root"],
            "row_hashes": span["fingerprints"],
            "precision": span["epsilon"],
        }
    return statistics


def _model(old: Fields) -> Fields:
    """Format 1 kept no record of the options at the time of the fit, so read them off the fit."""
    letters, owners = old["_structure_"], old["_predictor_"]["owners"]
    df = None
    if "df_" in old:
        df = "auto" if isinstance(old["df"], str) else old["df_"]
    return {
        "covariance_type": letters["volume"] + letters["shape"] + letters["orientation"],
        "components_per_class": np.bincount(owners).tolist()
        if "classes_" in old
        else [len(owners)],
        "df": df,
        "shrinkage": old["shrinkage"] if "shrinkage_" in old else None,
    }


def _posterior(old: Fields) -> Fields:
    posterior, asked = old["_posterior_"], old["prior"]
    saved = {
        "inference": posterior["method"],
        "prior": old["prior_"],
        "prior_is_fixed": hasattr(asked, "left_out") and not asked.left_out(),
        "n_chains": posterior["shape"][0],
        "n_draws": posterior["shape"][1],
        "seed": posterior["seed"],
        "log_evidence": old.get("log_evidence_"),
        "conjugate_mixtures": [
            {"distributions": atoms["conjugates"], "shares": atoms["shares"]}
            for atoms in posterior["atoms"]
        ],
        "diagnostics": posterior["diagnostics"],
    }
    if chains := posterior["chains"]:
        saved["chains"] = {
            "draws": Draws.from_mixture(chains["draws"]),
            "sample_stats": chains["stats"],
            "counts": chains["counts"],
            "variables": chains["sites"],
        }
    if posterior["sizes"] is not None:
        saved["size"] = {
            "log_prior": old["_log_size_prior_"],
            "n_components": posterior["sizes"][0],
            "n_clusters": posterior["sizes"][1],
            "predictive": posterior["averaged"],
        }
    return saved
