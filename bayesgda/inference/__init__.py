"""Fitting: starts, EM, model search, priors, and exact, Gibbs and NUTS posteriors."""
