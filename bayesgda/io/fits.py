"""The saved form of a `FittedModel`, key by key. docs/saving.md lists them.

Every key is written out here, so that renaming a class or a field cannot change the format.
"""

from __future__ import annotations

from dataclasses import replace

from bayesgda.core.moments import Moments
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.columns import Span
from bayesgda.data.pairs import UnseenPairs
from bayesgda.data.relations import Relations
from bayesgda.data.schema import Schema
from bayesgda.data.statistics import ClassStatistics
from bayesgda.data.weights import WeightTotals
from bayesgda.fitted.model import FittedModel, UnfinishedFit
from bayesgda.io.sizes import read_size, write_size
from bayesgda.io.stacks import read_stack, write_stack
from bayesgda.io.values import Fields
from bayesgda.mle.estimate import Estimate
from bayesgda.mle.plans import Starts
from bayesgda.posterior.diagnostics import Diagnostics
from bayesgda.posterior.exact import ConjugateMixture
from bayesgda.posterior.host_gibbs import HostSampler
from bayesgda.posterior.posterior import Posterior
from bayesgda.posterior.target import Chains


def write_fit(fit: FittedModel | UnfinishedFit) -> Fields:
    """Return a fit's keys. Parts that it does not have are left out."""
    saved: Fields = {"schema": _write_schema(fit.schema)}
    if fit.statistics is not None:
        saved["statistics"] = _write_statistics(fit.statistics)
    if isinstance(fit, UnfinishedFit):
        return saved | {"unfinished": fit.reason}
    saved |= {"model": _write_specification(fit.spec), "mixture": fit.mixture}
    if fit.estimate is not None:
        saved["maximum"] = _write_estimate(fit.estimate)
    if fit.posterior is not None:
        saved["posterior"] = _write_posterior(fit.posterior)
    if fit.stack is not None:
        saved["stack"] = write_stack(fit.stack)
    if (pairs := fit.unseen_pairs) is not None:
        saved["unseen_pairs"] = {"count": pairs.n_pairs, "first": pairs.first}
    return saved


def read_fit(saved: Fields, estimator: str) -> FittedModel | UnfinishedFit:
    """Rebuild a fit, for an estimator of this name."""
    schema = _read_schema(saved["schema"], estimator)
    if "unfinished" in saved:
        return UnfinishedFit(schema, _read_statistics(saved["statistics"]), saved["unfinished"])
    spec = _read_specification(saved["model"])
    statistics = _read_statistics(saved["statistics"]) if "statistics" in saved else None
    pairs = None
    if part := saved.get("unseen_pairs"):
        pairs = UnseenPairs(part["count"], part["first"])
    if "maximum" in saved:
        estimate = _read_estimate(saved["maximum"], saved)
        return replace(
            FittedModel.of_estimate(schema, spec, estimate, statistics), unseen_pairs=pairs
        )
    posterior = _read_posterior(saved["posterior"], spec, schema.n_features)
    stack = read_stack(saved["stack"], spec) if "stack" in saved else None
    return FittedModel(
        schema,
        spec,
        saved["mixture"],
        posterior=posterior,
        stack=stack,
        statistics=statistics,
        unseen_pairs=pairs,
    )


def _write_schema(schema: Schema) -> Fields:
    saved: Fields = {
        "n_columns": schema.n_columns,
        "column_names": schema.names,
        "kept_columns": schema.kept,
        "classes": schema.classes,
    }
    if (relations := schema.relations) is not None:
        saved["relations"] = {
            "columns": relations.columns,
            "intercepts": relations.intercepts,
            "tolerances": relations.tolerances,
            "relative_tolerance": relations.relative_tolerance,
            "term_relations": relations.term_relations,
            "term_sources": relations.term_sources,
            "term_slopes": relations.term_slopes,
            "term_is_precise": relations.term_is_precise,
        }
    return saved


def _read_schema(saved: Fields, estimator: str) -> Schema:
    relations = None
    if part := saved.get("relations"):
        relations = Relations(
            saved["n_columns"],
            part["columns"],
            part["intercepts"],
            part["tolerances"],
            part["relative_tolerance"],
            part["term_relations"],
            part["term_sources"],
            part["term_slopes"],
            part["term_is_precise"],
        )
    return Schema(
        estimator,
        saved["n_columns"],
        saved["column_names"],
        saved["kept_columns"],
        saved["classes"],
        relations,
    )


def _write_specification(spec: Specification) -> Fields:
    return {
        "covariance_type": spec.structure.code,
        "components_per_class": list(spec.n_subclasses),
        "df": spec.df,
        "shrinkage": spec.shrinkage,
    }


def _read_specification(saved: Fields) -> Specification:
    structure, counts = Structure(*saved["covariance_type"]), tuple(saved["components_per_class"])
    return Specification(structure, counts, saved["df"], saved["shrinkage"])


def _write_moments(moments: Moments) -> Fields:
    return {"counts": moments.counts, "means": moments.means, "scatters": moments.scatters}


def _read_moments(saved: Fields) -> Moments:
    return Moments(saved["counts"], saved["means"], saved["scatters"], masses=saved["counts"])


def _write_statistics(statistics: ClassStatistics) -> Fields:
    moments, span, totals = statistics
    saved = _write_moments(moments)
    saved["weights"] = {"largest": totals.largest, "sum": totals.total, "squares": totals.squares}
    if span is not None:
        saved["span"] = {
            "n_rows": span.n_rows,
            "mean": span.mean,
            "triangle": span.root,
            "row_hashes": span.fingerprints,
            "precision": span.precision,
        }
    return saved


def _read_statistics(saved: Fields) -> ClassStatistics:
    moments = _read_moments(saved)
    span, totals = None, WeightTotals.of_rows(float(moments.counts.sum()))
    if part := saved.get("span"):
        span = Span(
            part["n_rows"], part["mean"], part["triangle"], part["row_hashes"], part["precision"]
        )
    if part := saved.get("weights"):
        totals = WeightTotals(part["largest"], part["sum"], part["squares"])
    return ClassStatistics(moments, span, totals)


def _write_estimate(estimate: Estimate) -> Fields:
    return {
        "log_likelihood": estimate.log_likelihood,
        "n_iter": estimate.n_iter,
        "converged": estimate.converged,
        "shrinkage": estimate.shrinkage,
        "bounded_variances": estimate.is_bounded,
        "starts": None if estimate.starts is None else list(estimate.starts),
    }


def _read_estimate(saved: Fields, fit: Fields) -> Estimate:
    return Estimate(
        fit["mixture"],
        saved["log_likelihood"],
        saved["n_iter"],
        saved["converged"],
        saved["shrinkage"],
        is_bounded=saved.get("bounded_variances"),
        starts=Starts(*saved["starts"]) if saved.get("starts") else None,
    )


def _write_posterior(posterior: Posterior) -> Fields:
    saved: Fields = {
        "inference": posterior.method,
        "prior": posterior.prior,
        "prior_is_fixed": posterior.prior_is_fixed,
        "n_chains": posterior.shape[0],
        "n_draws": posterior.shape[1],
        "seed": posterior.seed,
        "log_evidence": posterior.log_evidence,
        "conjugate_mixtures": [
            {"distributions": mixture.conjugates, "shares": mixture.shares}
            for mixture in posterior.conjugate_mixtures
        ],
    }
    if (chains := posterior.chains) is not None:
        saved["chains"] = {
            "draws": chains.draws,
            "sample_stats": chains.stats,
            "counts": chains.counts,
            "variables": chains.sites,
        }
    if (sampler := posterior.deferred) is not None:
        saved["deferred"] = _write_moments(sampler.moments) | {"n_warmup": sampler.n_warmup}
    if (checks := posterior.diagnostics) is not None:
        saved["diagnostics"] = {
            "r_hat": checks.r_hat,
            "ess": checks.ess,
            "n_divergent": checks.n_divergent,
            "separate_modes": checks.separate_modes,
        }
    if posterior.size is not None:
        saved["size"] = write_size(posterior.size)
    return saved


def _read_posterior(saved: Fields, spec: Specification, n_features: int) -> Posterior:
    chains = diagnostics = size = deferred = None
    if part := saved.get("chains"):
        chains = Chains(
            part["draws"], part["sample_stats"], counts=part["counts"], sites=part["variables"]
        )
    if part := saved.get("diagnostics"):
        diagnostics = Diagnostics(
            part["r_hat"], part["ess"], part["n_divergent"], part["separate_modes"]
        )
    if part := saved.get("size"):
        size = read_size(part)
        spec = replace(spec, n_subclasses=(len(size.log_prior),))  # the prior allows for them all
    candidates = saved["prior"].build_candidates(spec, n_features)
    if part := saved.get("deferred"):
        moments = _read_moments(part)
        deferred = HostSampler(candidates.models[0], moments, part["n_warmup"], saved["seed"])
    return Posterior(
        method=saved["inference"],
        prior=saved["prior"],
        candidates=candidates,
        prior_is_fixed=saved["prior_is_fixed"],
        shape=(saved["n_chains"], saved["n_draws"]),
        seed=saved["seed"],
        conjugate_mixtures=[
            ConjugateMixture(part["distributions"], part["shares"])
            for part in saved["conjugate_mixtures"]
        ],
        chains=chains,
        diagnostics=diagnostics,
        size=size,
        log_evidence=saved["log_evidence"],
        deferred=deferred,
    )
