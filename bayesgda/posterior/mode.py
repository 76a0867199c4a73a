"""The posterior's mode given a start's moments, and its curvature there."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jaxtyping import Float
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer.util import potential_energy

from bayesgda.backend.arrays import Array, Flag
from bayesgda.backend.devices import on_host
from bayesgda.backend.programs import jit
from bayesgda.posterior.handlers import own_handlers
from bayesgda.posterior.metric import Root
from bayesgda.posterior.model import model
from bayesgda.posterior.target import Start, Target
from bayesgda.priors.protocol import PriorModel, Sites

_DENSE_LIMIT = 2000  # past this many variables, only their scales are corrected
_MOST_ROUNDS, _STEPS_A_ROUND = 30, 30  # of a new Hessian, and of L-BFGS under it
_CLOSE_ENOUGH = 0.5  # a round that gains less began within one posterior sd of the mode
_BARRIER = 1e300  # stands for an infinite potential, from which L-BFGS could not step back


class Mode(NamedTuple):
    """A mode, in the unconstrained variables of the prior as it was anchored there."""

    prior: PriorModel
    position: Sites
    potential: float  # less the log-density, up to a constant
    hessian: Array  # (P, P), or its diagonal, over the variables in the order of their names


def find_mode(target: Target, start: Start) -> Mode:
    """Alternate between taking the Hessian and running L-BFGS in the coordinates that it gives."""
    sites = on_host(target.prior.variables)(start.mixture)
    if sites:
        sites["weights"] = start.mixture.weights
    prior, sites = target.prior.anchored(sites)
    known = Target(prior, start.moments, target.component_class)
    template = _unconstrain(known, sites)
    position = np.concatenate([template[name].ravel() for name in sorted(template)])
    previous = np.inf
    for _ in range(_MOST_ROUNDS):
        value, _, hessian = _derivatives(known, template, position, True)
        if not np.isfinite(value):
            raise ValueError(
                "The posterior density is zero where sampling would start. Check that the prior"
                " gives positive-definite covariances and weights that sum to 1."
            )
        if previous - value < _CLOSE_ENOUGH:
            break
        position, previous = _descend(known, template, position, Root.of(hessian)), float(value)
    return Mode(prior, _unflatten(position, template), float(value), hessian)


def _descend(target: Target, template: Sites, start: Array, root: Root) -> np.ndarray:
    def objective(u: np.ndarray) -> tuple[float, Array]:
        value, gradient, _ = _derivatives(target, template, start + root.times(u), False)
        if not np.isfinite(value + gradient.sum()):
            return _BARRIER, np.zeros_like(u)
        return float(value), root.transposed().times(gradient)

    options = {"maxiter": _STEPS_A_ROUND}
    best = scipy.optimize.minimize(
        objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options
    )
    return np.asarray(start + root.times(best.x))


def _unflatten(position: Float[Array, " P"], template: Sites) -> Sites:
    names = sorted(template)
    parts = np.split(position, np.cumsum([template[name].size for name in names])[:-1])
    return {
        name: part.reshape(template[name].shape) for name, part in zip(names, parts, strict=True)
    }


@on_host
@jit
def _unconstrain(target: Target, sites: Sites) -> Sites:
    """Return every variable's unconstrained value: from `sites`, or else at its prior mean."""
    values: Sites = {}

    def place(site: dict[str, Any]) -> Array | None:
        if site["type"] != "sample" or site["is_observed"]:
            return None
        name, prior = site["name"], site["fn"]
        if prior.support.is_discrete:
            raise ValueError(f"NUTS cannot sample the discrete variable {name!r}.")
        transform = biject_to(prior.support)
        value = jnp.zeros(transform.inverse_shape(prior.shape(site["kwargs"]["sample_shape"])))
        # Not every distribution has a mean, and each has its own way to say so.
        with suppress(NotImplementedError, ZeroDivisionError), np.errstate(all="ignore"):
            given = sites.get(name)
            known = transform.inv(prior.mean if given is None else given)
            value += jnp.where(jnp.isfinite(known), known, 0.0)
        values[name] = value
        return transform(value)

    with own_handlers():
        handlers.substitute(model, substitute_fn=place)(target)
    return values


@on_host
@jit
def _derivatives(
    target: Target, template: Sites, position: Float[Array, " P"], with_hessian: Flag
) -> tuple[Array, Float[Array, " P"], Array]:
    """Return the potential, its gradient and, if asked, its Hessian, all from one program."""
    unravel, size = ravel_pytree(template)[1], len(position)
    is_dense = size <= _DENSE_LIMIT

    def potential(position: Array) -> Array:
        with own_handlers():
            return potential_energy(model, (target,), {}, unravel(jnp.asarray(position)))

    def add_column(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        direction = (jnp.arange(size) == i).astype(position.dtype)
        (value, gradient), (_, column) = jax.jvp(
            jax.value_and_grad(potential), (position,), (direction,)
        )
        return value, gradient, jnp.asarray(carry[2]).at[i].set(column if is_dense else column[i])

    blank = jnp.zeros(()), position, jnp.zeros((size, size) if is_dense else size)
    return jax.lax.fori_loop(0, jnp.where(with_hessian, size, 1), add_column, blank)
