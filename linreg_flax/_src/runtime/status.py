"""How a computation ended."""

import enum
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


class ConvergenceWarning(UserWarning):
    """`fit_sgd` or the lasso stopped short of the minimum. Its parameters are kept."""


class Status(enum.IntEnum):
    """The values of `fit.status`.

    Called on concrete arrays, a function raises or warns instead. Under `jit`, `vmap` and `grad`
    it cannot, so look here. Parameters are NaN unless the status is `OK` or `NOT_CONVERGED`.

    >>> int(Status.OK), Status(2).name
    (0, 'NO_DATA')
    """

    OK = 0
    NON_FINITE = 1
    NO_DATA = 2
    DIVERGED = 3
    NOT_CONVERGED = 4
    NEGATIVE_WEIGHT = 5
    INVALID_SETTING = 6
    OUT_OF_RANGE = 7


# An internal status, above all others: this result needs a fallback that its program lacks.
NEEDS_FALLBACK = 8


def flag_status(condition: Bool[Array, "..."], status: int) -> Int[Array, ""]:
    """`status` if `condition` holds anywhere, else `OK`."""
    return jnp.where(condition.any(), jnp.int32(status), jnp.int32(Status.OK))


def flag_invalid_hyperparameters(*settings: Array | None) -> Int[Array, ""]:
    """`INVALID_SETTING` unless every given ridge, rate or decay is finite and not negative."""
    bad = [~(jnp.isfinite(value) & (value >= 0)).all() for value in settings if value is not None]
    return flag_status(functools.reduce(jnp.logical_or, bad), Status.INVALID_SETTING)


def first_failure(*statuses: Int[Array, ""]) -> Int[Array, ""]:
    """The first status that is not `OK`: list causes before their effects."""
    result = statuses[-1]
    for status in reversed(statuses[:-1]):
        result = jnp.where(status != 0, status, result)
    return result


def has_result(status: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
    """Whether the result holds numbers."""
    return (status == int(Status.OK)) | (status == int(Status.NOT_CONVERGED))


def fill_failed[T](status: Int[Array, "*batch"], values: T, fill: float = float("nan")) -> T:
    """Replace the values of failed results.

    Being a select, this also stops NaN in their derivatives.
    """

    def fill_leaf(leaf: Array) -> Array:
        ok = jnp.expand_dims(has_result(status), tuple(range(jnp.ndim(status), leaf.ndim)))
        return jnp.where(ok, leaf, fill)

    return jax.tree.map(fill_leaf, values)
