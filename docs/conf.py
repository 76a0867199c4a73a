"""Sphinx settings."""

project = html_title = "bayesgda"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
default_role = "literal"
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 2
nb_execution_mode = "off"  # `make notebooks` runs them
napoleon_use_ivar = True
strip_signature_backslash = True  # keeps the underscore that ends a fitted attribute
napoleon_use_rtype = False
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator, TransformerMixin, _SetOutputMixin",
    "exclude-members": ", ".join(
        [f"set_{method}_request" for method in ("fit", "partial_fit", "score", "transform")]
        + ["get_metadata_routing", "tree_flatten", "tree_unflatten"]
        # What the package's own parts ask of one another.
        + ["hold", "held", "fitted_model", "of", "join", "from_mixture"]
        + ["fill", "build", "build_candidates", "left_out", "is_generative", "sets_covariances"]
    ),
}
