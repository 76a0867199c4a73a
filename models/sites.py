"""Discriminant analysis across study sites, whose class means vary around common ones.

Each site's rows may have missing cells and missing labels. The package supplies the covariance
structure, its prior and the likelihood; the variation between sites is this program's own.
"""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

import bayesgda as bg


def model(X, y, site, n_classes):
    """Class k at site s has mean ``means[k] + between * z[s, k]``, with z standard normal."""
    n_sites, d = site.max() + 1, X.shape[1]
    common = bg.numpyro.sample_mixture(n_classes, d, "EEE", X=X, y=y)
    between = numpyro.sample("between", dist.HalfNormal(np.nanstd(X, axis=0)))
    z = numpyro.sample("z", dist.Normal().expand([n_sites, n_classes, d]))
    site_means = numpyro.deterministic("site_means", common.means + between * z)
    for s in range(n_sites):
        local = common.replace(means=site_means[s])
        bg.numpyro.observe(local, X[site == s], y[site == s], name=f"site {s}")


def simulate(n_sites, n_rows, seed=0):
    """Return rows in which only the first feature varies between sites, and the true means."""
    rng = np.random.default_rng(seed)
    means = np.array([[0.0, 0.0], [3.0, 2.0]]) + [1.0, 0.0] * rng.normal(size=(n_sites, 2, 2))
    site, y = np.repeat(np.arange(n_sites), n_rows), rng.integers(2, size=n_sites * n_rows)
    X = means[site, y] + rng.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], len(y))
    X[rng.random(X.shape) < 0.1] = np.nan
    y[rng.random(len(y)) < 0.3] = -1
    return X, y, site, means


if __name__ == "__main__":
    numpyro.enable_x64()
    X, y, site, truth = simulate(n_sites=6, n_rows=60)
    kernel = NUTS(model, target_accept_prob=0.9, init_strategy=init_to_median)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), X, y, site, 2)
    draws = mcmc.get_samples()
    low, high = np.quantile(draws["site_means"], [0.05, 0.95], axis=0)
    print("Sd between sites, truly 1 and 0:", np.asarray(draws["between"].mean(0)).round(2))
    print(f"90% intervals hold {np.mean((low < truth) & (truth < high)):.0%} of the sites' means.")
    print("Divergences:", mcmc.get_extra_fields()["diverging"].sum())
