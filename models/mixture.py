"""A Gaussian mixture in plain NumPyro: QDA with the labels summed out."""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_value


def model(X, n_components):
    """A normal-inverse-Wishart prior for standardised columns, and the likelihood of x."""
    n, d = X.shape
    weights = numpyro.sample("weights", dist.Dirichlet(jnp.ones(n_components)))
    with numpyro.plate("components", n_components):
        cholesky = numpyro.sample("cholesky", dist.InverseWishartCholesky(d + 2, jnp.eye(d)))
        numpyro.deterministic("covariances", cholesky @ cholesky.mT)
        centre = jnp.zeros((n_components, d))
        prior = dist.MultivariateNormal(centre, scale_tril=cholesky / jnp.sqrt(0.1))
        means = numpyro.sample("means", prior)
    components = dist.MultivariateNormal(means, scale_tril=cholesky)
    with numpyro.plate("rows", n):
        numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), components), obs=X)


if __name__ == "__main__":
    from sklearn.cluster import KMeans
    from sklearn.datasets import load_iris
    from sklearn.preprocessing import scale

    numpyro.enable_x64()
    X = scale(load_iris().data[:, :3])
    # NUTS stays in the mode it starts in. Several chains would also need relabelling.
    centres = KMeans(2, n_init=10, random_state=0).fit(X).cluster_centers_
    start = {"means": centres, "cholesky": jnp.stack([0.5 * jnp.eye(3)] * 2)}
    kernel = NUTS(model, init_strategy=init_to_value(values=start))
    mcmc = MCMC(kernel, num_warmup=500, num_samples=1000, progress_bar=False)
    mcmc.run(jax.random.key(0), X, 2)
    draws = mcmc.get_samples(group_by_chain=True)
    del draws["cholesky"]  # its fixed zeros have no R-hat
    numpyro.diagnostics.print_summary(draws)
    print("Divergences:", mcmc.get_extra_fields()["diverging"].sum())
