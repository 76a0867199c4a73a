"""The 14 covariance structures ``Sigma_k = lambda_k D_k A_k D_k'``.

Each is a rule for the volumes lambda_k, the shapes A_k (diagonal, determinant 1) and the
orientations D_k: E for equal, V for variable, I for the identity (Celeux and Govaert, 1995).
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.core.covariance import Covariance
from bayesgda.core.scatter import DenseScatter, DiagonalScatter, Scatter

CODES = (
    *("EII", "VII", "EEI", "VEI", "EVI", "VVI"),
    *("EEE", "VEE", "EVE", "VVE", "EEV", "VEV", "EVV", "VVV"),
)
ALIASES = {"full": "VVV", "tied": "EEE", "diag": "VVI", "spherical": "VII"}
_FREEDOM = {"I": 0, "E": 1, "V": 2}


class Structure(NamedTuple):
    """A covariance structure, as the letters for its volume, shape and orientation."""

    volume: str
    shape: str
    orientation: str

    @classmethod
    def parse(cls, name: object, n_features: int) -> Structure:
        """Read a ``covariance_type``. In one dimension only the volume is left."""
        code = ALIASES.get(name, name) if isinstance(name, str) else ""
        if n_features == 1 and code in (*CODES, "E", "V"):
            return cls(code[0], "I", "I")
        if code not in CODES:
            raise ValueError(
                f"covariance_type must be one of {', '.join((*CODES, *ALIASES))}, or E or V for"
                f" one feature; got {name!r} with {n_features} features."
            )
        return cls(*code)

    @classmethod
    def parse_for(cls, name: object, n_columns: int, n_kept: int) -> Structure:
        """Read a ``covariance_type`` given for all columns, of which only some are modelled."""
        structure = cls.parse(name, n_columns)
        return cls.parse(structure.code, 1) if n_kept == 1 else structure

    @property
    def code(self) -> str:
        """The three letters."""
        return "".join(self)

    def name(self, n_features: int) -> str:
        """Return the code as users write it: for one feature, E or V."""
        return self.volume if n_features == 1 else self.code

    @property
    def is_diagonal(self) -> bool:
        """Whether columns are uncorrelated within components."""
        return self.orientation == "I"

    @property
    def layout(self) -> type[Scatter]:
        """The scatters that a fit needs."""
        return DiagonalScatter if self.is_diagonal else DenseScatter

    @property
    def is_shared(self) -> bool:
        """Whether all components have one covariance."""
        return "V" not in self

    @property
    def is_pooled(self) -> bool:
        """Whether one pooled scatter serves in place of K large ones, as it does for LDA."""
        return self.is_shared and not self.is_diagonal

    @property
    def axes(self) -> str:
        """How orientations are found: ``"columns"``, ``"common"``, ``"own"``, or ``"implicit"``.

        When shape and orientation follow one rule, ``D A D'`` is any matrix of determinant 1.
        """
        if self.is_diagonal:
            return "columns"
        if self.shape == self.orientation:
            return "implicit"
        return "common" if self.orientation == "E" else "own"

    @property
    def ignores_units(self) -> bool:
        """Whether rescaling one column leaves the model unchanged."""
        return self.shape != "I" and self.axes in ("columns", "implicit")

    @property
    def is_closed_form(self) -> bool:
        """Whether a single M-step reaches the maximum."""
        return self.axes != "common" and (self.volume, self.shape) != ("V", "E")

    @property
    def is_conjugate(self) -> bool:
        """Whether the covariances are all equal or all unrelated."""
        return self.is_shared or "E" not in self

    def is_within(self, other: Structure) -> bool:
        """Whether all covariances of this structure have the other's too."""
        return all(_FREEDOM[own] <= _FREEDOM[its] for own, its in zip(self, other, strict=True))

    def distance(self, other: Structure) -> int:
        """Count the steps from I to E to V that turn one code into the other."""
        return sum(abs(_FREEDOM[own] - _FREEDOM[its]) for own, its in zip(self, other, strict=True))

    def n_parameters(self, n_components: int, n_features: int, df: object = None) -> int:
        """Count the free weights, means and covariance parameters, and `df` if it is "auto"."""
        K, d = n_components, n_features
        copies = {"I": 0, "E": 1, "V": K}
        n_covariance = (
            copies[self.volume]
            + copies[self.shape] * (d - 1)
            + copies[self.orientation] * d * (d - 1) // 2
        )
        n_df = 1 if df == "auto" else 0
        return K - 1 + K * d + n_covariance + n_df

    def orientations(self, sigma: Covariance, weights: Float[Array, " K"]) -> Float[Array, "K d d"]:
        """Return the axes of covariances with this structure, as columns.

        They come widest first (in the pooled covariance, if shared), each with its largest entry
        positive. Diagonal structures keep the order of the features.
        """
        forms = sigma.matrices / sigma.volumes[:, None, None]
        axes = np.eye(forms.shape[-1])
        if not self.is_diagonal:
            basis = forms if self.orientation == "V" else np.tensordot(weights, forms, 1)
            axes = np.linalg.eigh(basis)[1][..., ::-1]
            largest = np.take_along_axis(axes, np.abs(axes).argmax(-2, keepdims=True), -2)
            axes = axes * np.sign(largest)
        return np.broadcast_to(axes, forms.shape).copy()

    def shapes(self, sigma: Covariance, weights: Float[Array, " K"]) -> Float[Array, "K d"]:
        """Return the variances along the `orientations`, rescaled to have product 1."""
        variances = sigma.variances
        if not self.is_diagonal:
            axes = self.orientations(sigma, weights)
            variances = (axes * (sigma.matrices @ axes)).sum(-2)
        return variances / sigma.volumes[:, None]


def parse_structures(
    names: str | Iterable[str] | None, n_columns: int, n_kept: int
) -> dict[Structure, str]:
    """Return the distinct structures that ``covariance_types`` stands for, each with its name."""
    if names is None:
        names = CODES
    listed = [names] if isinstance(names, str) else list(names)
    if not listed:
        raise ValueError("covariance_types is empty.")
    structures = [Structure.parse_for(name, n_columns, n_kept) for name in listed]
    return {structure: structure.name(n_columns) for structure in structures}


def layout_for(structures: Iterable[Structure]) -> type[Scatter]:
    """Return the least scatters that serve all of the structures."""
    return DiagonalScatter if all(s.is_diagonal for s in structures) else DenseScatter
