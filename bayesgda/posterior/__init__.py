"""Exact, Gibbs and NUTS posteriors, their relabelling, diagnostics and uncertainty."""
