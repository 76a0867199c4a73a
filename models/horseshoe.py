"""A prior under which the classes' means differ in only a few features."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def prior(K, d):
    """A regularised horseshoe on the differences, in within-class standard deviations."""
    scales = numpyro.sample("scales", dist.LogNormal(0, 1).expand([d]))
    centre = numpyro.sample("centre", dist.Normal(0, 2).expand([d]))
    overall = numpyro.sample("overall", dist.HalfCauchy(0.1))
    local = numpyro.sample("local", dist.HalfCauchy(1).expand([d]))
    # Capping the width at 1 keeps the heavy tails from making NUTS diverge.
    width = (1 + (overall * local) ** -2) ** -0.5
    # Non-centred: NUTS moves a standard normal, which is then scaled.
    standard = numpyro.sample("standard", dist.ZeroSumNormal(1, (K,)).expand([d]))
    effects = numpyro.deterministic("effects", width * standard.T)
    return {"means": centre + scales * effects, "covariances": jnp.diag(scales**2)}


if __name__ == "__main__":
    import numpy as np

    import bayesgda as bg

    y = np.repeat([0, 1], 20)
    X = np.random.default_rng(0).normal(size=(40, 10))
    X[:, :2] += np.outer(y - 0.5, [1.5, -1.5])  # the other eight features are noise
    model = bg.BayesianLDA(prior=prior, random_state=0).fit(X, y)
    print("Differences between the means")
    print("sample:   ", (X[y == 1].mean(0) - X[y == 0].mean(0)).round(2))
    print("posterior:", (model.means_[1] - model.means_[0]).round(2))
    print(model.diagnostics_)
