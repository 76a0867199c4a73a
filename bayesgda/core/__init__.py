"""The mathematics: moments, covariance structures, mixtures and the pass over rows."""
