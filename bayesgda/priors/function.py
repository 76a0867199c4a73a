"""A prior that the user writes as a NumPyro function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import PriorUnavailableError
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import SUM_TOLERANCE, Mixture
from bayesgda.core.scatter import DenseScatter, Scatter
from bayesgda.core.specification import Specification
from bayesgda.priors.protocol import Prior, PriorModel, sample_weights, saved_as


@saved_as("function")
@dataclass(frozen=True, eq=False)
class FunctionPrior(Prior):
    """A function ``prior(K, d)``. A saved file holds no code, so it keeps only `name`."""

    name: str
    function: Callable[[int, int], object] | None = field(default=None, metadata={"saved": False})

    sets_covariances = True

    @classmethod
    def of(cls, function: Callable[[int, int], object]) -> FunctionPrior:
        """Wrap a function, or any other callable."""
        return cls(getattr(function, "__name__", type(function).__name__), function)

    def build(self, spec: Specification, n_features: int) -> FunctionModel:
        return FunctionModel(self, spec.n_components, n_features)


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class FunctionModel(PriorModel):
    """`FunctionPrior` for one fit. Each compiles anew, as what the function uses may change."""

    prior: FunctionPrior
    n_components: int
    n_features: int

    shows_variables = True

    @property
    def concentration(self) -> Float[Array, " K"]:
        return np.ones(self.n_components)

    @property
    def layout(self) -> type[Scatter]:
        return DenseScatter

    def numpyro_model(self) -> Mixture:
        from numpyro import handlers

        name, K, d = self.prior.name, self.n_components, self.n_features
        if self.prior.function is None:
            raise PriorUnavailableError(
                f"The prior was the function {name!r}, and a saved file holds no code. Give it"
                f" again with set_params(prior={name}), and fit."
            )
        with handlers.trace() as own_sites:
            drawn = self._checked(self.prior.function(K, d))
        if "weights" in drawn:
            # Traced values cannot raise, so wrong weights void the density, which NUTS reports.
            is_sound = jnp.abs(drawn["weights"].sum() - 1) < SUM_TOLERANCE
            weights: Array = jnp.where(is_sound, drawn["weights"], jnp.nan)
        else:
            is_taken = any(site.endswith("weights") for site in own_sites)  # under any scope
            weights = sample_weights(
                self.concentration, "component_weights" if is_taken else "weights"
            )
        covariances = DenseScatter(drawn["covariances"].reshape(-1, d, d))
        return Mixture.of(weights, drawn["means"], Covariance.of(covariances, K))

    def _checked(self, drawn: object) -> dict[str, Array]:
        """Return the function's result as arrays, if it has the right keys and shapes."""
        K, d = self.n_components, self.n_features
        shapes: dict[str, list[tuple[int, ...]]] = {
            "weights": [(K,)],
            "means": [(K, d)],
            "covariances": [(K, d, d), (d, d)],
        }
        if not isinstance(drawn, Mapping) or not {"means", "covariances"} <= set(drawn) <= set(
            shapes
        ):
            got = sorted(drawn) if isinstance(drawn, Mapping) else type(drawn).__name__
            raise ValueError(
                "A prior function must return a dict with 'means', 'covariances' and optionally"
                f" 'weights'; got {got}."
            )
        arrays: dict[str, Array] = {k: jnp.asarray(value, float) for k, value in drawn.items()}
        for name, array in arrays.items():
            if array.shape not in shapes[name]:
                raise ValueError(
                    f"The prior function returned {name} of shape {array.shape}; with K = {K}"
                    f" and d = {d} kept features it must be {' or '.join(map(str, shapes[name]))}."
                )
        return arrays
