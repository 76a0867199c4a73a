"""Give each feature a variable of its own, as ArviZ's predictive checks draw a panel a variable."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

import xarray as xr

CHECKED_GROUPS = "observed_data", "posterior_predictive", "prior_predictive"
_RESERVED = "chain", "draw", "row", "sample"  # dimensions, ours and the one that ArviZ makes


def by_feature(tree: dict[str, xr.Dataset], features: Sequence[Hashable]) -> dict[str, xr.Dataset]:
    """Return the groups that change when ``x``, over (row, feature), is split into its columns."""
    names = _variable_names(features)
    groups = {
        group: tree[group]["x"]
        .assign_coords(feature=names)
        .to_dataset("feature")
        .assign_attrs(tree[group].attrs)
        for group in CHECKED_GROUPS
        if group in tree
    }
    # To leave a row out, `loo_pit` looks its likelihood up under each feature's name. It finds a
    # coordinate too, while `loo` and `psense` still see one variable and count each row once.
    likelihood = tree["log_likelihood"]
    aliases = {name: likelihood["x"].variable for name in names if name != "x"}
    return groups | {"log_likelihood": likelihood.assign_coords(aliases)}


def _variable_names(features: Sequence[Hashable]) -> list[str]:
    """Return distinct names that a DataTree allows, and that netCDF keeps for coordinates."""
    names: list[str] = []
    for feature in features:
        name = re.sub(r"[\s/]", "_", str(feature))
        while name in names or name in _RESERVED or not name.strip("."):
            name += "_"
        names.append(name)
    return names
