"""The 14 covariance structures ``Sigma_k = lambda_k D_k A_k D_k'`` and their M-steps.

Each is a rule for the volumes lambda_k, the shapes A_k (diagonal, determinant 1) and the
orientations D_k: E for equal, V for variable, I for the identity (Celeux and Govaert, 1995).
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesgda.core.arrays import Array, diagonal, safe_divide
from bayesgda.core.linalg import cholesky, eigenvectors, invert_lower
from bayesgda.core.moments import Moments
from bayesgda.core.rotations import pair_terms, sweep

CODES = (
    *("EII", "VII", "EEI", "VEI", "EVI", "VVI"),
    *("EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
)
ALIASES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}


class Structure(NamedTuple):
    """A covariance structure, as the letters for its volume, shape and orientation."""

    volume: str
    shape: str
    orientation: str

    @classmethod
    def parse(cls, name: str, n_features: int) -> "Structure":
        """Read a ``covariance_type``. In one dimension only the volume is left."""
        code = ALIASES.get(name, name) if isinstance(name, str) else None
        if n_features == 1 and code in (*CODES, "E", "V"):
            return cls(str(code)[0], "I", "I")
        if code not in CODES:
            raise ValueError(
                f"covariance_type must be one of {', '.join((*CODES, *ALIASES))}, or E or V for"
                f" one feature; got {name!r} with {n_features} features."
            )
        return cls(*str(code))

    @property
    def code(self) -> str:
        """The three letters."""
        return "".join(self)

    @property
    def is_diagonal(self) -> bool:
        """Whether columns are uncorrelated within components."""
        return self.orientation == "I"

    @property
    def is_shared(self) -> bool:
        """Whether all components have one covariance."""
        return "V" not in self

    @property
    def axes(self) -> str:
        """How orientations are found: ``"columns"``, ``"common"``, ``"own"``, or ``"implicit"``.

        When shape and orientation follow one rule, ``D A D'`` is any matrix of determinant 1.
        """
        if self.shape == self.orientation != "I":
            return "implicit"
        return {"I": "columns", "E": "common", "V": "own"}[self.orientation]

    @property
    def ignores_units(self) -> bool:
        """Whether rescaling one column leaves the model unchanged."""
        return self.shape != "I" and self.axes in ("columns", "implicit")

    @property
    def is_closed_form(self) -> bool:
        """Whether a single `update` reaches the maximum."""
        return self.axes != "common" and (self.volume, self.shape) != ("V", "E")

    @property
    def is_conjugate(self) -> bool:
        """Whether the covariances are all equal or all unrelated."""
        return not {"E", "V"} <= set(self)

    def rows_needed(self, n_features: int) -> int:
        """Return the distinct rows that a component needs for its own parameters."""
        if self.is_shared:
            return 1
        return n_features + 1 if not self.is_diagonal and "V" in self[1:] else 2

    def n_parameters(self, n_components: int, n_features: int, df: object = None) -> int:
        """Count the free weights, means and covariance parameters, and `df` if it is "auto"."""
        d, copies = n_features, {"I": 0, "E": 1, "V": n_components}
        sizes = 1, d - 1, d * (d - 1) // 2
        covariance = sum(copies[rule] * size for rule, size in zip(self, sizes, strict=True))
        return n_components - 1 + n_components * d + covariance + (df == "auto")

    @property
    def flags(self) -> tuple[bool, bool, bool]:
        """Whether volumes are equal, shapes are equal, and shapes are spherical."""
        return self.volume == "E", self.shape == "E", self.shape == "I"

    def rule(self) -> "Rule":
        """Return the structure as compiled code takes it."""
        return Rule(self.axes, np.array(self.flags))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rule:
    """A structure whose volume and shape rules are values, so 14 structures need 4 programs."""

    axes: str = field(metadata={"static": True})
    flags: Array  # (3,) as in `Structure.flags`


class Frame(NamedTuple):
    """What an iterative M-step carries from one call to the next."""

    volumes: Array  # (K,)
    axes: Array  # (1, d, d) under a common orientation, and otherwise None

    @classmethod
    def start(cls, structure: Structure, moments: Moments) -> "Frame":
        """Start from equal volumes and the axes of the pooled scatter."""
        axes = None
        if structure.axes == "common":
            axes = np.linalg.eigh(moments.scatters.sum(-3, keepdims=True))[1]
        return cls(np.ones_like(moments.counts), axes)


def update(rule: Rule, moments: Moments, frame: Frame) -> tuple[Array, Frame]:
    """Maximise over orientations, then shapes, then volumes; return the Cholesky factors.

    The objective is ``-sum_k (n_k log|Sigma_k| + tr(W_k Sigma_k^-1)) / 2``, which no call lowers.
    Empty components get the pooled covariance and have no influence.
    """
    equal_volumes, equal_shapes, spherical = rule.flags
    counts, axes = moments.counts, frame.axes
    shares = counts / counts.sum()
    covariances = jnp.where(
        moments.expand(counts > 0),
        safe_divide(moments.scatters, moments.expand(counts)),
        moments.scatters.sum(0) / counts.sum(),
    )

    def pool_volumes(volumes: Array) -> Array:
        return jnp.where(equal_volumes, (shares * volumes).sum(), volumes)

    def fit_variances(spreads: Array) -> tuple[Array, Array]:
        pooled = ((shares / frame.volumes)[:, None] * spreads).sum(0)
        shapes = jnp.where(spherical, 1.0, jnp.where(equal_shapes, pooled, spreads))
        shapes /= _geometric_mean(shapes)
        volumes = pool_volumes((spreads / shapes).mean(-1))
        return volumes, volumes[:, None] * shapes

    def own_forms() -> tuple[Array, Array]:
        factors = cholesky(covariances)
        sizes = _geometric_mean(diagonal(factors))
        return sizes[:, 0] ** 2, factors / sizes[..., None]

    def shared_form() -> tuple[Array, Array]:
        form = cholesky(jnp.tensordot(shares / frame.volumes, covariances, 1))
        form /= _geometric_mean(diagonal(form))
        whiten = invert_lower(form)
        volumes = (whiten.T @ whiten * covariances).sum(-1).mean(-1)
        return volumes, jnp.broadcast_to(form, covariances.shape)

    if rule.axes == "implicit":
        volumes, forms = jax.lax.cond(equal_shapes, shared_form, own_forms)
        volumes = pool_volumes(volumes)
        return jnp.sqrt(volumes)[:, None, None] * forms, Frame(volumes, None)
    if rule.axes == "columns":
        volumes, variances = fit_variances(covariances)
        return jnp.sqrt(variances), Frame(volumes, None)
    if rule.axes == "own":
        axes = eigenvectors(covariances)
        spreads = jnp.maximum((axes * (covariances @ axes)).sum(-2), 0.0)
    else:

        def best_angles(_: Array, partners: Array, __: Array, projected: Array) -> Array:
            precisions = shares[:, None] / fit_variances(diagonal(projected))[1]
            a, b = pair_terms(projected, precisions, partners)
            return jnp.arctan2(b.sum(0), jnp.abs(a.sum(0)))[None] / 2

        axes, spreads = sweep(axes, covariances, best_angles)
    volumes, variances = fit_variances(spreads)
    factor = cholesky((axes * variances[:, None]) @ axes.mT)
    return factor, Frame(volumes, None if frame.axes is None else axes)


def _geometric_mean(values: Array) -> Array:
    return jnp.exp(jnp.log(values).mean(-1, keepdims=True))


def decompose(structure: Structure, covariances: Array, weights: Array) -> tuple[Array, ...]:
    """Split covariances into volumes (K,), shapes (K, d) and orientations (K, d, d).

    Axes are columns, widest first (in the pooled covariance, if shared), each with its largest
    entry positive. Diagonal structures keep the order of the features.
    """
    volumes = np.exp(np.linalg.slogdet(covariances)[1] / covariances.shape[-1])
    forms = covariances / volumes[:, None, None]
    axes = np.eye(covariances.shape[-1])
    if not structure.is_diagonal:
        basis = forms if structure.orientation == "V" else np.tensordot(weights, forms, 1)
        axes = np.linalg.eigh(basis)[1][..., ::-1]
        axes = axes * np.sign(np.take_along_axis(axes, np.abs(axes).argmax(-2, keepdims=True), -2))
    axes = np.broadcast_to(axes, forms.shape).copy()
    return volumes, (axes * (forms @ axes)).sum(-2), axes
