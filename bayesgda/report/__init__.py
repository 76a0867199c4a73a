"""Summaries, ArviZ, comparisons and plots of a `FittedModel`."""
