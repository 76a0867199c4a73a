"""The saved form of an estimator: its options and what it learned. docs/saving.md has the keys."""

from __future__ import annotations

from typing import Any

from sklearn import config_context

from bayesgda.estimators.base import Estimator
from bayesgda.estimators.bayesian_discriminant import BayesianGDA, BayesianLDA, BayesianQDA
from bayesgda.estimators.bayesian_gmm import BayesianGMM
from bayesgda.estimators.discriminant import GDA, LDA, QDA
from bayesgda.estimators.gda_search import GDASearch
from bayesgda.estimators.gmm import GMM
from bayesgda.estimators.gmm_search import GMMSearch
from bayesgda.estimators.holder import ModelHolder
from bayesgda.estimators.selection import VariableSelector
from bayesgda.io.distributions import distribution_records
from bayesgda.io.fits import read_fit, write_fit
from bayesgda.io.values import Fields, Record
from bayesgda.priors.function import FunctionPrior

ESTIMATORS: dict[str, type[Estimator]] = {
    kind.__name__: kind
    for kind in (
        *(GDA, LDA, QDA, BayesianGDA, BayesianLDA, BayesianQDA),
        *(GMM, BayesianGMM, GMMSearch, GDASearch, VariableSelector),
    )
}
_ROUTED_METHODS = "fit", "partial_fit", "score"  # those that take metadata, such as sample_weight
OUTPUT_CONFIG = "_sklearn_output_config"  # where `set_output` keeps its setting
_REQUESTS = "_metadata_request"  # and ``set_fit_request`` its own


def records() -> dict[str, Record]:
    """Return the tags of the current format."""
    estimator = Record(tuple(ESTIMATORS.values()), write_estimator, read_estimator)
    return distribution_records() | {"estimator": estimator}


def write_estimator(estimator: Estimator) -> Fields:
    """Return an estimator's keys. Parts that it does not have are left out."""
    options = estimator.get_params(deep=False)
    if callable(options.get("prior")):  # which is code, so only its name is kept
        options["prior"] = FunctionPrior.of(options["prior"])
    saved = {"name": type(estimator).__name__, "options": options} | _write_learned(estimator)
    if OUTPUT_CONFIG in vars(estimator):
        saved["output"] = vars(estimator)[OUTPUT_CONFIG].get("transform")
    if _REQUESTS in vars(estimator):
        routing = estimator.get_metadata_routing()
        requests = {method: dict(getattr(routing, method).requests) for method in _ROUTED_METHODS}
        saved["metadata_requests"] = {method: asked for method, asked in requests.items() if asked}
    # Whatever a copy rebuilt from those keys would lack, the user put there.
    known = {*vars(read_estimator(saved)), OUTPUT_CONFIG}
    if attributes := {name: value for name, value in vars(estimator).items() if name not in known}:
        saved["attributes"] = attributes
    return saved


def _write_learned(estimator: Any) -> Fields:
    if isinstance(estimator, ModelHolder):
        fit = estimator.held()
        return {} if fit is None else {"fit": write_fit(fit)}
    if hasattr(estimator, "best_estimator_"):
        search = {
            "results": estimator.results_,
            "best_params": estimator.best_params_,
            "best_score": estimator.best_score_,
            "best_estimator": estimator.best_estimator_,
        }
        return {"search": search}
    if hasattr(estimator, "support_"):
        selection = {
            "support": estimator.support_,
            "column_names": getattr(estimator, "feature_names_in_", None),
            "steps": estimator.steps_,
            "best_params": estimator.best_params_,
        }
        return {"selection": selection}
    return {}


def read_estimator(saved: Fields) -> Estimator:
    """Rebuild an estimator. Options that are newer than the file keep their defaults."""
    estimator: Any = ESTIMATORS[saved["name"]](**saved["options"])
    if "fit" in saved:
        estimator.hold(read_fit(saved["fit"], saved["name"]))
    if part := saved.get("search"):
        estimator.results_, estimator.best_estimator_ = part["results"], part["best_estimator"]
        estimator.best_params_, estimator.best_score_ = part["best_params"], part["best_score"]
    if part := saved.get("selection"):
        estimator.hold(part["support"], part["column_names"], part["steps"], part["best_params"])
    if saved.get("output") is not None:
        estimator.set_output(transform=saved["output"])
    with config_context(enable_metadata_routing=True):
        for method in _ROUTED_METHODS:
            if asked := saved.get("metadata_requests", {}).get(method):
                getattr(estimator, f"set_{method}_request")(**asked)
    vars(estimator).update(saved.get("attributes", {}))
    return estimator
