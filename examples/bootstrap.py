"""A bootstrap as one `vmap`: each resample is a vector of weights, so X is never resampled."""

import jax
import jax.numpy as jnp
import numpy as np

import linreg_flax as lf

X, y, _ = lf.make_regression(jax.random.key(0), 500, 3, noise=2.0)


def resampled_fit(key):
    draws = jax.random.randint(key, (len(X),), 0, len(X))
    return lf.fit_closed_form(X, y, weights=jnp.bincount(draws, length=len(X)))


fits = jax.jit(jax.vmap(resampled_fit))(jax.random.split(jax.random.key(1), 2000))
assert (fits.status == lf.Status.OK).all()

np.set_printoptions(precision=4)
print("bootstrap standard errors:", fits.coef.std(axis=0))
print("      HC3 standard errors:", lf.summarize(X, y, cov="HC3").stderr[1:])
