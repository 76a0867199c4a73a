"""The model: covariances, moments, structures, mixtures, densities and the E-step."""
