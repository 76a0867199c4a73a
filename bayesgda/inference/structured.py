"""Independent priors on volume, shape and orientation, and Gibbs steps for each."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import linear_sum_assignment

from bayesgda.core.arrays import Array, diagonal, namespace
from bayesgda.core.linalg import cholesky
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.random import Stream, chi_square
from bayesgda.core.rotations import pair_terms, sweep
from bayesgda.core.structures import Structure, decompose
from bayesgda.inference.conjugate import Conjugate, Sites, added_scatter, relative_trace


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Structured:
    """`StructuredPrior`, filled in for one fit.

    The variables are ``volumes``, ``shapes`` and ``axes``, each with one entry if equal and K if
    variable. A shape is kept at the size it was drawn and divided by that when used: its size is
    the auxiliary variable that makes the prior conjugate.
    """

    concentration: Array  # (K,)
    mean: Array  # (K, d)
    strength: Array  # (K,)
    volume_df: Array
    volume_scale: Array
    shape_df: Array
    shape_scale: Array  # (d,), or (d, d) where the axes are implicit
    axes: Array  # (d, d)
    axes_concentration: Array
    floor: Array  # (d,)
    structure: Structure = field(metadata={"static": True})

    @property
    def is_diagonal(self) -> bool:
        """Whether columns are uncorrelated within components."""
        return self.structure.is_diagonal

    @property
    def has_axes(self) -> bool:
        """Whether orientations are variables of their own."""
        return self.structure.axes in ("own", "common")

    def copies(self, rule: str) -> int:
        """Return how many values a variable has under the rule E or V."""
        return len(self.concentration) if rule == "V" else 1

    def sites(self, mixture: Mixture) -> Sites:
        """Return the model's variables, other than the weights, at these parameters."""
        volume, shape, orientation = map(self.copies, self.structure)
        volumes, shapes, axes = decompose(self.structure, mixture.covariances, mixture.weights)
        sites = {"means": mixture.means, "volumes": volumes[:volume]}
        if self.has_axes:
            sites["axes"] = axes[:orientation]
        if self.structure.axes == "implicit":
            size = _determinant_root(np.linalg.cholesky(self.shape_scale)[None]) / self.wishart_df
            sites["shapes"] = (mixture.factor * np.sqrt(size / volumes)[:, None, None])[:shape]
        elif self.structure.shape != "I":
            size = _determinant_root(self.shape_scale[None] ** 0.5) / self.shape_df
            sites["shapes"] = np.sqrt(size * shapes[:shape])
        if self.has_axes:
            order = linear_sum_assignment(self._affinity(sites), maximize=True)[1]
            sites |= _in_order(sites, order)
        return sites

    def _affinity(self, sites: Sites) -> Array:
        """Return the log-prior, (d, d), of putting axis j and its variances in place i."""
        alignment = self.axes_concentration * ((self.axes.T @ sites["axes"]) ** 2).sum(0)
        return alignment - self.shape_scale[:, None] * (sites["shapes"] ** -2).sum(0) / 2

    @property
    def wishart_df(self) -> Array:
        """The shapes' degrees of freedom, as the inverse-Wishart counts them if it applies."""
        return self.shape_df + (self.mean.shape[-1] - 1) * (self.structure.axes == "implicit")

    def forms(self, sites: Sites) -> Array:
        """Return the Cholesky factors of ``D_k A_k D_k'``, which have determinant 1."""
        xp, (K, d) = namespace(sites["volumes"]), self.mean.shape
        forms = _unit(sites["shapes"]) if "shapes" in sites else xp.ones((1, d))
        if self.has_axes:
            roots = sites["axes"] * forms[:, None]
            forms = cholesky(roots @ roots.mT)
        return xp.broadcast_to(forms, (K, *forms.shape[1:]))

    def factor(self, sites: Sites) -> Array:
        """Return the Cholesky factors that the model's variables stand for."""
        forms = self.forms(sites)
        return forms * sites["volumes"].reshape(-1, *[1] * (forms.ndim - 1)) ** 0.5

    def update(self, sites: Sites, moments: Moments, rng: Stream) -> tuple[Sites, Conjugate]:
        """Draw orientations, shapes and volumes with the means integrated out, then the means."""
        moments = moments._replace(scatters=moments.scatters + moments.embed(self.floor))
        spreads = added_scatter(self.mean, self.strength, moments)
        spreads /= moments.expand(sites["volumes"])
        sites = dict(sites)
        if self.has_axes:
            sites |= self._swap(sites, rng)
            sites["axes"], spreads = self._turn(sites, spreads, rng)
        if "shapes" in sites:
            pooled = spreads.sum(0, keepdims=True) if self.structure.shape == "E" else spreads
            sites["shapes"] = self._reshape(sites["shapes"], pooled, rng)
        forms = self.forms(sites)
        posterior = Conjugate(
            self.concentration,
            self.mean,
            self.strength,
            self.volume_df * jnp.ones_like(self.strength),
            self.volume_df
            * self.volume_scale
            * (forms**2 if self.is_diagonal else forms @ forms.mT),
            shared=self.structure.volume == "E",
            form="scalar",
        ).condition(moments)
        factor = posterior.draw_factor(rng)
        sites["volumes"] = _determinant_root(factor)[: len(sites["volumes"])]
        sites["means"] = posterior.draw_means(factor, rng)
        return sites, posterior

    def _swap(self, sites: Sites, rng: Stream) -> Sites:
        """Let random pairs of axes trade places, each with its variances.

        Every order gives the same covariances but has its own prior, and so its own posterior
        mode. With more than a few rows, turning alone would never leave the first.
        """
        d = self.mean.shape[-1]
        index, uniforms, affinity = jnp.arange(d), rng.random((d + 1,)), self._affinity(sites)
        partners = ((d * uniforms[d]).astype(int) - index) % d
        gain = affinity[index, partners] - diagonal(affinity)
        is_swapped = uniforms[jnp.minimum(index, partners)] < jax.nn.sigmoid(gain + gain[partners])
        return _in_order(sites, jnp.where(is_swapped, partners, index))

    def _turn(self, sites: Sites, scatters: Array, rng: Stream) -> tuple[Array, Array]:
        """Turn each pair of axes by an angle from its von Mises conditional, by slice sampling."""
        n_sets, d, _ = sites["axes"].shape
        precisions, uniforms = _unit(sites["shapes"]) ** -2, rng.random((d, 2, n_sets, d))

        def angles(step: Array, partners: Array, axes: Array, projected: Array) -> Array:
            a, b = pair_terms(projected, precisions, partners)
            if n_sets == 1:
                a, b = a.sum(0, keepdims=True), b.sum(0, keepdims=True)
            cosines = self.axes.T @ axes
            own, cross = diagonal(cosines), cosines[:, jnp.arange(d), partners]
            along, across = (own**2 - cross**2) / 2, own * cross
            a += self.axes_concentration * (along + along[:, partners])
            b += self.axes_concentration * (across - across[:, partners])
            mode, (height, position) = jnp.arctan2(b, a), uniforms[step]
            reach = jnp.sin(mode / 2) ** 2 - jnp.log(height) / (2 * jnp.hypot(a, b))
            return mode / 2 + jnp.arcsin(jnp.sqrt(jnp.minimum(reach, 1.0))) * (2 * position - 1)

        # Rounding error would build up over a long chain; one Newton step restores orthogonality.
        axes = sites["axes"]
        return sweep(1.5 * axes - 0.5 * axes @ axes.mT @ axes, scatters, angles)

    def _reshape(self, shapes: Array, scatters: Array, rng: Stream) -> Array:
        """Draw forms C of determinant 1 from ``exp(-T/2)``, where ``T = tr(C^-1 B)``.

        An inverse-Wishart draw on v degrees of freedom, rescaled to determinant 1, has density
        ``T^(-vd/2)``. Matching the slopes at a typical T makes it a Metropolis proposal that is
        nearly always accepted, for any amount of data.
        """
        (n_sets, d), is_diagonal = shapes.shape[:2], shapes.ndim == 2
        current, ones = _unit(shapes), jnp.ones(n_sets)

        def expand(values: Array) -> Array:
            return values.reshape(-1, *[1] * (shapes.ndim - 1))

        precision = chi_square(rng, d * self.wishart_df * ones)
        precision /= relative_trace(current, self.shape_scale, is_diagonal)
        total = expand(precision) * self.shape_scale + scatters
        least = d * _determinant_root(jnp.sqrt(total) if is_diagonal else cholesky(total))
        n_free = d - 1 if is_diagonal else d * (d + 1) / 2 - 1
        df = jnp.maximum((least + n_free) / d, 1 if is_diagonal else d)
        form = "diagonal" if is_diagonal else "full"
        proposer = Conjugate(ones, self.mean[:n_sets], ones, df, total, form=form)
        proposal = _unit(proposer.draw_factor(rng))
        new, old = (relative_trace(form, total, is_diagonal) for form in (proposal, current))
        accept = jnp.log(rng.random((n_sets,))) < (df * d * jnp.log(new / old) - (new - old)) / 2
        return jnp.where(expand(accept), proposal, current) / expand(precision) ** 0.5


def _in_order(sites: Sites, order: Array) -> Sites:
    return {name: sites[name][..., order] for name in ("axes", "shapes")}


def _determinant_root(factor: Array) -> Array:
    """Return ``|Sigma|^(1/d)`` from Cholesky factors (G, d, d) or (G, d)."""
    xp = namespace(factor)
    return xp.exp(2 * xp.log(factor if factor.ndim == 2 else diagonal(factor)).mean(-1))


def _unit(factor: Array) -> Array:
    return factor / _determinant_root(factor).reshape(-1, *[1] * (factor.ndim - 1)) ** 0.5
