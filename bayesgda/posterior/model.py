"""The NumPyro model of a fit, from the parts that `bayesgda.numpyro` also gives to users."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Float, Int
from numpyro.infer.util import compute_log_probs

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.backend.devices import on_host
from bayesgda.backend.programs import jit
from bayesgda.backend.trees import take
from bayesgda.core.classes import restrict
from bayesgda.core.draws import Draws
from bayesgda.core.likelihood import log_likelihood
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scoring import score_traced
from bayesgda.posterior.handlers import own_handlers
from bayesgda.posterior.target import Target
from bayesgda.priors.defaults import DF_RATE, DF_SHAPE
from bayesgda.priors.protocol import PriorModel, Sites

LIKELIHOOD_SITE, DF_SITE = "log_likelihood", "df"


def model(target: Target) -> Mixture:
    """Sample the parameters and observe the data, with any unknown labels summed out."""
    mixture = sample_parameters(target.prior, "auto" if target.estimates_df else target.df)
    if isinstance(target.observed, Moments):
        numpyro.factor(LIKELIHOOD_SITE, log_likelihood(mixture, target.observed))
        return mixture
    total = jnp.zeros(())
    for rows in target.observed:  # each is one block, measured from its centre
        centred = mixture.replace(means=mixture.means - rows.centre)
        X, labels = rows.values[0].T, take(rows.labels, 0)
        values = row_log_likelihoods(centred, X, labels, target.component_class, rows.width)
        total += rows.block_weights(0) @ values
    numpyro.factor(LIKELIHOOD_SITE, total)
    return mixture


def sample_parameters(prior: PriorModel, df: Scalar | str | None) -> Mixture:
    """Sample a mixture from its prior, with its degrees of freedom too if they are "auto"."""
    mixture = prior.numpyro_model()
    if df is None:
        return mixture
    value = numpyro.sample(DF_SITE, dist.Gamma(DF_SHAPE, DF_RATE)) if isinstance(df, str) else df
    return mixture.replace(df=value * jnp.ones_like(mixture.weights))


def row_log_likelihoods(
    mixture: Mixture,
    X: Float[Array, "n d"],
    labels: Int[Array, " n"] | None,
    component_class: Int[Array, " K"],
    width: int | None = None,
) -> Float[Array, " n"]:
    """Return ``log p(x, y)`` of the cells and labels that were observed, differentiably."""
    log_joint = score_traced(mixture.density(), X, width)
    return jax.nn.logsumexp(restrict(log_joint, labels, component_class), axis=0)


@on_host
@jit
def log_prior(prior: PriorModel, draws: Draws, sites: Sites | None) -> Sites:
    """Return each variable's log-density, up to a constant, at draws on one leading axis."""

    def at(arguments: tuple[Draws, Sites | None]) -> Sites:
        draw, sites = arguments
        anchored, values = prior.anchored(
            sites or {**prior.variables(draw), "weights": draw.weights}
        )
        with own_handlers():
            return compute_log_probs(anchored.numpyro_model, (), {}, values)[0]

    return jax.lax.map(at, (draws, sites))
