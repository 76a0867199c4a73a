"""What a prior must provide, and what it may. Nothing else in the package names a kind of prior.

A prior is two classes in one file. Its `Prior` holds the settings that users write, in their own
units and with gaps for defaults. Its `PriorModel` holds the arrays that the samplers take.
Subclass both, to inherit the optional parts.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias, TypeVar, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.scales import PriorScales

Sites: TypeAlias = dict[str, Array]  # the values of a NumPyro model's variables, by name
Settings = TypeVar("Settings", bound=type)

SAVED_SETTINGS: dict[str, type] = {}


def saved_as(name: str) -> Callable[[Settings], Settings]:
    """Let a dataclass of settings be saved, as this name and its fields. Neither may change."""

    def register(kind: Settings) -> Settings:
        SAVED_SETTINGS[name] = kind
        return kind

    return register


@runtime_checkable
class Prior(Protocol):
    """A prior as the user writes it, and as `prior_` shows it."""

    # Whether it is one model of the data, and so has an evidence, or was fitted to them.
    is_generative: ClassVar[bool] = True
    # Whether it alone decides the form of the covariances, whatever `covariance_type` says.
    sets_covariances: ClassVar[bool] = False

    @abstractmethod
    def build(self, spec: Specification, n_features: int) -> PriorModel:
        """Return a filled-in prior for one model, or a ValueError if it cannot serve that one."""

    def left_out(self) -> list[str]:
        """Name the settings that `fill` would take from the data."""
        return []

    def fill(self, scales: PriorScales) -> Self:
        """Return this prior over the kept columns, with the defaults written out."""
        return self

    def build_candidates(self, spec: Specification, n_features: int) -> Candidates:
        """Return the priors whose posteriors are to be averaged: usually, only this one."""
        return Candidates([self.build(spec, n_features)], np.ones(1))


class PriorModel(Protocol):
    """A prior for K components in d dimensions. It must be a JAX pytree.

    The NumPyro model is all that NUTS needs. The Gibbs sampler also needs `variables`,
    `covariance` and `gibbs_step`, with `has_gibbs_step` set.
    """

    has_gibbs_step: ClassVar[bool] = False
    # Whether that step also runs in NumPy, on sites with a leading axis of chains.
    steps_on_host: ClassVar[bool] = False
    # Whether its variables mean something to the user, so that `to_arviz` exports them.
    shows_variables: ClassVar[bool] = False

    @property
    @abstractmethod
    def concentration(self) -> Float[Array, " K"]:
        """The parameters of the weights' Dirichlet prior."""

    @property
    @abstractmethod
    def layout(self) -> type[Scatter]:
        """Whether its covariances are dense or diagonal."""

    @abstractmethod
    def numpyro_model(self) -> Mixture:
        """Sample the weights, means and covariances with `numpyro.sample`."""

    def variables(self, mixture: Mixture) -> Sites:
        """Return the model's variables, but for the weights, at a start's parameters.

        NUTS starts any that are left out at their prior means. Gibbs needs all, with "means".
        """
        return {}

    def anchored(self, sites: Sites) -> tuple[Self, Sites]:
        """Return the same prior in the coordinates that suit NUTS near `sites`, and those too."""
        return self, sites

    def covariance(self, sites: Sites) -> Covariance:
        """Return the covariances that the variables stand for."""
        raise TypeError(_lacks(self, "covariance"))

    def gibbs_step(
        self, sites: Sites, moments: Moments, rng: Any
    ) -> tuple[Sites, Conjugate | None]:
        """Draw new variables, given the moments of completed rows.

        Also return the conjugate distribution that the draw came from, if it had one. Predictions
        then average over that exactly.
        """
        raise TypeError(_lacks(self, "gibbs_step"))

    def closed_form(self) -> Conjugate | None:
        """Return the prior as a conjugate distribution, if it is one."""
        return None

    def is_exchangeable(self) -> bool | None:
        """Whether it treats components alike; if not, it names them. None has it found by trial."""
        return None

    def affinity(self, start: Mixture) -> Float[Array, "K K"]:
        """Return the log-prior of giving place k to a start's component j, if it names them.

        Terms that depend on k or j alone may be left out.
        """
        raise TypeError(_lacks(self, "affinity"))


def _lacks(prior: PriorModel, method: str) -> str:
    return f"{type(prior).__name__} must define {method}, given what else it declares."


class Candidates(NamedTuple):
    """Priors, usually one, and the fixed share of each one's posterior."""

    models: list[PriorModel]
    shares: Float[Array, " candidates"]


def sample_weights(concentration: Float[Array, " K"], name: str = "weights") -> Float[Array, " K"]:
    """Sample the weights in a NumPyro model. A lone weight is 1, and no variable."""
    import numpyro
    import numpyro.distributions as dist

    if len(concentration) == 1:
        return jnp.ones(1)
    return numpyro.sample(name, dist.Dirichlet(concentration))


def are_alike(*settings: Array) -> bool:
    """Whether settings, with components on their first axis, are the same for all."""
    return all(bool((setting == setting[0]).all()) for setting in settings)
