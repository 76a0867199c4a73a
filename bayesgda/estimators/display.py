"""How a fitted estimator shows itself, in a notebook and under `print`."""

import html
import re
from typing import Any, NamedTuple

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator

from bayesgda.core.arrays import Array

_MOST_ROWS, _MOST_COLUMNS = 15, 10
_METHODS = {"exact": "exact posterior", "gibbs": "Gibbs sampling", "nuts": "NUTS"}


class Page(NamedTuple):
    """A title, named facts and captioned DataFrames, to be shown as text or as HTML."""

    title: str
    facts: dict[str, str]
    tables: dict[str, Any]

    def text(self) -> str:
        """Return the page as plain text."""
        width = max(map(len, self.facts), default=0)
        lines = [self.title, *(f"  {name:{width}}  {fact}" for name, fact in self.facts.items())]
        for caption, table in self.tables.items():
            lines += ["", caption, table.to_string(**_TABLE_OPTIONS)]
        return "\n".join(lines)

    def html(self) -> str:
        """Return the page as HTML in which every name appears as it was typed."""
        cell = "style='text-align: left; padding: 0.1em 1em 0.1em 0'"
        facts = "".join(
            f"<tr style='background: none'><th {cell}>{name}</th>"
            f"<td {cell}>{html.escape(fact)}</td></tr>"
            for name, fact in self.facts.items()
        )
        parts = [f"<p><code>{html.escape(self.title)}</code></p><table>{facts}</table>"]
        for caption, table in self.tables.items():
            parts += [f"<p><strong>{html.escape(caption)}</strong></p>"]
            parts += [table.to_html(border=0, **_TABLE_OPTIONS)]
        # Not every notebook honours the classes, but MathJax never pairs delimiters across tags.
        body = re.sub(r"[$\\]", r"<span>\g<0></span>", "".join(parts))
        return f"<div class='tex2jax_ignore mathjax_ignore'>{body}</div>"


_TABLE_OPTIONS = {
    "max_rows": _MOST_ROWS,
    "max_cols": _MOST_COLUMNS,
    "float_format": "{:.4g}".format,
}


class Display(BaseEstimator):
    """Show a summary once fitted. `repr`, and the diagrams of pipelines, stay scikit-learn's."""

    def _page(self) -> Page | None:
        own = vars(self)
        model = own.get("best_estimator_", self)
        if "mixture_" not in vars(model):
            return None
        facts = _describe(model) | _describe_fit(model)
        if model is not self:
            facts = {"Chosen": f"{model!r}, of {len(own['results_'])} candidates"} | facts
        return Page(title(self), facts, {"Estimates": _estimates(model)})

    def __str__(self) -> str:
        page = self._page()
        return repr(self) if page is None else page.text()

    @property
    def _repr_html_(self) -> Any:
        diagram = super()._repr_html_  # an AttributeError under ``set_config(display="text")``
        page = self._page()
        return diagram if page is None else page.html

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        bundle = {"text/plain": str(self)}
        if get_config()["display"] == "diagram":
            bundle["text/html"] = self._repr_html_()
        return bundle


def title(estimator: Any) -> str:
    """Return an estimator's `repr` on one line, with any function under its bare name."""
    named = re.sub(r"<function (\S+) at 0x\w+>", r"\1", repr(estimator))
    return re.sub(r"\n\s*", " ", named)


def to_resolution(value: float, spread: float) -> str:
    """Write a number to the third digit of its `spread`, so that no unit or offset hides it."""
    if not spread > 0 or not value:
        return f"{value:.4g}"
    decimals = 2 - int(np.floor(np.log10(spread)))
    if -6 <= decimals <= 6:
        return f"{value:.{max(decimals, 0)}f}"
    return f"{value:.{np.clip(decimals + int(np.floor(np.log10(abs(value)))), 0, 16)}e}"


def counted(n: int, noun: str) -> str:
    """Return, for instance, "1 class" or "3 classes"."""
    return f"{n:,} {noun}" + ("" if n == 1 else "es" if noun.endswith("s") else "s")


def _describe(model: Any) -> dict[str, str]:
    mixture, n_groups = model.mixture_, len(model.weights_)
    family = "Gaussian" if mixture.df is None else f"Student-t (df {model.df_:.3g})"
    sizes = [counted(n_groups, "class" if hasattr(model, "classes_") else "component")]
    if mixture.n_components > n_groups:
        sizes.append(counted(mixture.n_components, "subclass"))
    sizes.append(counted(mixture.n_features, "feature"))
    code = model._structure_.volume if mixture.n_features == 1 else model._structure_.code
    facts = {"Model": f"{family}, {code}; {', '.join(sizes)}"}
    if (aside := np.setdiff1d(np.arange(model.n_features_in_), model.kept_features_)).size:
        names = [model._names_[j] if model._names_ else f"x{j}" for j in aside[:_MOST_COLUMNS]]
        more = f" and {len(aside) - len(names)} more" * (len(aside) > len(names))
        facts["Set aside"] = f"{', '.join(map(str, names))}{more} (constant or redundant)"
    return facts


def _describe_fit(model: Any) -> dict[str, str]:
    if not hasattr(model, "inference_"):
        parameters = counted(model.n_parameters_, "parameter")
        facts = {"Log-likelihood": f"{model.log_likelihood_:,.2f} with {parameters}"}
        if model.n_iter_ > 1 or not model.converged_:
            outcome = "converged" if model.converged_ else "NOT converged"
            facts["Fit"] = f"{outcome} after {counted(model.n_iter_, 'iteration')}"
        if hasattr(model, "shrinkage_"):
            ends = dict.fromkeys(f"{end(model.shrinkage_):.2f}" for end in (min, max))
            facts["Shrinkage"] = " to ".join(ends)
        return facts
    facts = {"Inference": _METHODS[model.inference_]}
    if (checks := model.diagnostics_) is not None:
        n_chains, n_draws = model._posterior_.shape
        facts["Inference"] += f", {counted(n_chains, 'chain')} of {counted(n_draws, 'draw')}"
        facts["Diagnostics"] = f"R-hat {checks.r_hat:.3f}, effective sample size {checks.ess:,.0f}"
        if model.inference_ == "nuts":
            facts["Diagnostics"] += f", {counted(checks.n_divergent, 'divergence')}"
        if not checks.is_mixed:
            facts["Diagnostics"] += "; NOT mixed"
    if model._posterior_.sizes is not None:
        shares = model.n_components_posterior_["clusters"].nlargest(3)
        facts["Clusters"] = ", ".join(f"P({n}) = {p:.2f}" for n, p in shares[shares > 0].items())
    return facts


def _estimates(model: Any) -> Any:
    import pandas as pd

    spreads: Array = np.sqrt(model.mixture_.variances.min(0))
    rows = [[f"{weight:#.3g}" for weight in model.weights_]]
    rows += [
        [to_resolution(mean, spread) for mean in means]
        for means, spread in zip(model.means_.T, spreads, strict=True)
    ]
    index = ["weight", *(f"mean {name}" for name in model._feature_names)]
    kind = "class" if hasattr(model, "classes_") else "component"
    return pd.DataFrame(rows, index, pd.Index(map(str, model._labels.tolist()), name=kind))
