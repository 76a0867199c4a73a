"""Move orthogonal axes by plane rotations, to a maximum or at random.

Turning axes i and j by t changes ``-sum_k tr(D' W_k D diag(1/v_k)) / 2`` by
``a (cos 2t - 1) + b sin 2t``, so the best angle is known, and a random one is von Mises.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, diagonal

# (round, partners (d,), axes, projected scatters) -> the angle (G, d) of each axis to its partner
Angles = Callable[[Array, Array, Array, Array], Array]


def sweep(
    axes: Float[Array, "G d d"], scatters: Float[Array, "K d d"], angles: Angles
) -> tuple[Float[Array, "G d d"], Float[Array, "K d"]]:
    """Turn every pair of axes once; return the axes and the scatters along them.

    G is 1 if the axes are shared, and else K. Round r pairs i with ``r - i`` modulo d, so each
    of the d rounds turns disjoint pairs at once.
    """
    d = axes.shape[-1]
    index = jnp.arange(d)

    def turn(step: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, projected = state
        partners = (step - index) % d
        angle = angles(step, partners, rows.mT, projected)
        angle = jnp.sign(partners - index) * angle[:, jnp.minimum(index, partners)]
        cos, sin = jnp.cos(angle)[..., None], jnp.sin(angle)[..., None]

        def rotate(matrices: Array) -> Array:
            return cos * matrices + sin * matrices[:, partners]

        # As a loop, the two sides cannot be fused into one that gathers every entry four times.
        return rotate(rows), jax.lax.fori_loop(0, 2, lambda _, side: rotate(side.mT), projected)

    # Axes are held as rows meanwhile, which are much quicker to gather than columns.
    rows, projected = jax.lax.fori_loop(0, d, turn, (axes.mT, axes.mT @ scatters @ axes))
    return rows.mT, diagonal(projected)


def pair_terms(
    projected: Float[Array, "K d d"], precisions: Float[Array, "#K d"], partners: Int[Array, " d"]
) -> tuple[Float[Array, "K d"], Float[Array, "K d"]]:
    """Return each component's a and b for turning each axis towards its partner."""
    contrast = (precisions[:, partners] - precisions) / 2
    squares = diagonal(projected)
    cross = projected[:, jnp.arange(len(partners)), partners]
    return contrast * (squares - squares[:, partners]) / 2, contrast * cross
