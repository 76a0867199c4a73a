"""Quadratic discriminant analysis in plain NumPyro: a covariance for each class."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def model(X, y, n_classes):
    """A normal-inverse-Wishart prior for standardised columns, and the likelihood of (x, y)."""
    n, d = X.shape
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(n_classes)))
    with numpyro.plate("classes", n_classes):
        cholesky = numpyro.sample("cholesky", dist.InverseWishartCholesky(d + 2, jnp.eye(d)))
        numpyro.deterministic("covariances", cholesky @ cholesky.mT)
        centre = jnp.zeros((n_classes, d))
        prior = dist.MultivariateNormal(centre, scale_tril=cholesky / jnp.sqrt(0.1))
        means = numpyro.sample("means", prior)
    with numpyro.plate("rows", n):
        numpyro.sample("y", dist.Categorical(weights), obs=y)
        numpyro.sample("x", dist.MultivariateNormal(means[y], scale_tril=cholesky[y]), obs=X)


if __name__ == "__main__":
    from sklearn.datasets import load_iris
    from sklearn.preprocessing import scale

    numpyro.enable_x64()
    X, y = load_iris(return_X_y=True)
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), scale(X), y, 3)
    draws = mcmc.get_samples(group_by_chain=True)
    del draws["cholesky"]  # its fixed zeros have no R-hat
    numpyro.diagnostics.print_summary(draws)
    print("Divergences:", mcmc.get_extra_fields()["diverging"].sum())
