"""Draws from a fit's prior, by whichever route gives exactly that prior."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from bayesgda.backend.devices import on_host
from bayesgda.backend.errors import PriorUnavailableError
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.random import new_key, new_seed
from bayesgda.backend.trees import take
from bayesgda.core.covariance import Covariance
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.posterior import gibbs
from bayesgda.posterior.exact import draw_independently
from bayesgda.posterior.posterior import Posterior
from bayesgda.posterior.target import Start, Target
from bayesgda.priors.defaults import DF_RATE, DF_SHAPE
from bayesgda.priors.protocol import PriorModel

_WARMUP, _THINNING = 50, 10  # with no rows to hold it, a Gibbs chain mixes in a few sweeps


def sample_prior(
    posterior: Posterior, near: Mixture, df: float | str | None, n: int, rng: np.random.Generator
) -> Draws:
    """Draw `n` sets of parameters, with leading axes (1, n). `near` is any fit of the model."""
    prior, seed = posterior.candidates.models[0], new_seed(rng)
    if conjugates := posterior.conjugate_priors():
        draws = draw_independently(conjugates, posterior.candidates.shares, (1, n), rng).draws
    elif prior.has_gibbs_step:  # which honours floors and concentrated orientations too
        draws = _gibbs_without_rows(prior, near, n, seed)
    else:
        draws = take(_run_forwards(prior, n, seed), None)
    if df is None:
        return draws
    values = rng.gamma(DF_SHAPE, 1 / DF_RATE, (1, n, 1)) if isinstance(df, str) else df
    return draws.replace(df=values * np.ones_like(draws.weights))


def _gibbs_without_rows(prior: PriorModel, near: Mixture, n: int, seed: int) -> Draws:
    components = np.arange(len(prior.concentration))
    start = near.replace(df=None).select(components % near.n_components)
    sigma = Covariance.of(prior.layout.convert(start.sigma.scatter()), len(components))
    nothing = Moments.empty(len(components), start.n_features, prior.layout)
    target = Target(prior, nothing, components)
    state = gibbs.GibbsState.begin(target, Start(start.replace(sigma=sigma), nothing), seed)
    return gibbs.sample(target, [state], _WARMUP, n, _THINNING)[1].draws


@on_host
def _run_forwards(prior: PriorModel, n: int, seed: int) -> Draws:
    """Simulate the NumPyro model, unless that would pass over part of its density."""
    with IMPORT_LOCK:
        from numpyro import handlers

        from bayesgda.posterior.handlers import own_handlers

    def draw(key: jax.Array) -> Draws:
        checked = handlers.substitute(prior.numpyro_model, substitute_fn=_require_generative)
        try:
            with own_handlers():
                return Draws.from_mixture(handlers.seed(checked, key)())
        except NotImplementedError:
            raise _refusal(
                "has a variable that cannot be sampled, such as an improper one"
            ) from None

    # Not `programs.jit`, as this program is freed on return.
    return jax.jit(lambda seed: jax.vmap(draw)(jax.random.split(new_key(seed), n)))(seed)


def _require_generative(site: dict[str, Any]) -> None:
    from numpyro.distributions import MaskedDistribution

    if site["type"] != "sample":
        return
    distribution, is_masked = site["fn"], False
    while distribution is not None:
        is_masked |= isinstance(distribution, MaskedDistribution)
        distribution = getattr(distribution, "base_dist", None)
    # A plate gives its sites a scale of 1, or none.
    is_scaled = site["scale"] is not None and not np.array_equal(site["scale"], 1)
    if site["is_observed"] or is_masked or is_scaled:
        raise _refusal(f"weighs its draws at {site['name']!r}, by a factor, observation or mask")


def _refusal(reason: str) -> PriorUnavailableError:
    return PriorUnavailableError(f"The prior cannot be simulated: it {reason}.")
