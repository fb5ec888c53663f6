"""Run a function of rows on each device's own rows."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jaxtyping import Array


class Placement(NamedTuple):
    """A mesh, and the axes of it along which rows are split. Hashable, so a static argument."""

    mesh: jax.sharding.AbstractMesh
    axes: tuple[str, ...]

    @property
    def device_count(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.axes)


def find_placement(X: Any) -> Placement | None:
    """Where the rows of `X` are, or `None` if it is on no mesh of several devices."""
    if not isinstance(X, jax.Array):
        return None
    traced = isinstance(X, jax.core.Tracer)
    sharding = jax.typeof(X).sharding if traced else X.sharding
    if not isinstance(sharding, NamedSharding) or sharding.mesh.size <= 1:
        return None
    mesh = sharding.mesh.abstract_mesh
    if mesh.manual_axes:  # Inside the caller's own `shard_map`, each device fits what it is given.
        return None
    if traced and not mesh.auto_axes and not any(sharding.spec):
        return None  # There is nothing to split, and a `vmap` may have taken all the axes.
    named = (sharding.spec[0] if len(sharding.spec) else None) or ()
    placement = Placement(mesh, (named,) if isinstance(named, str) else tuple(named))
    if traced and not placement.axes:
        # A tracer's type does not say how `Auto` axes are used, so use all that divide the rows.
        for axis in mesh.auto_axes:
            if len(X) % (placement.device_count * mesh.shape[axis]) == 0:
                placement = Placement(mesh, (*placement.axes, axis))
    return placement


def reshard_tree[T](tree: T, placement: Placement, spec: PartitionSpec) -> T:
    """Reshard along `Explicit` axes, which `shard_map` leaves to its caller."""
    if AxisType.Explicit not in placement.mesh.axis_types:
        return tree

    def select_explicit(axes: Any) -> tuple[str, ...] | None:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return tuple(name for name in names if name in placement.mesh.explicit_axes) or None

    target = NamedSharding(placement.mesh, PartitionSpec(*map(select_explicit, spec)))
    return jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, target), tree)


def join_leading_axes(values: Any, count: int) -> Any:
    """Reshape `count` leading axes into one, which is split along every `Explicit` axis that they
    were."""
    shape = math.prod(values.shape[:count]), *values.shape[count:]
    if not isinstance(values, jax.Array) or not any((sharding := jax.typeof(values).sharding).spec):
        return values.reshape(shape)
    spec = PartitionSpec(
        tuple(jax.tree.leaves(sharding.spec[:count])) or None, *sharding.spec[count:]
    )
    return values.reshape(shape, out_sharding=sharding.update(spec=spec))


def gather_by_id[T](stacked: T, ids: jax.Array) -> T:
    """Each id's element of a stacked pytree, or the nearest one. The result is split as the ids."""
    sharding = jax.typeof(ids).sharding

    def gather_leaf(leaf: jax.Array) -> jax.Array:
        own = sharding if sharding.mesh.explicit_axes else jax.typeof(leaf).sharding
        like_ids = own.update(spec=sharding.spec) if own.mesh.explicit_axes else None
        return leaf.at[ids].get(mode="clip", out_sharding=like_ids)

    return jax.tree.map(gather_leaf, stacked)


def run_on_each_device[T](
    function: Callable[..., T], placement: Placement | None, result: Any, dataset: Any, *shared: Any
) -> T:
    """`function(rows, axes, *shared)`, with each device seeing only its own rows.

    Passes over rows end in a sum along those mesh axes, so every device reaches the same result,
    unless the spec `result` says how it is split.
    """
    free_axes: set[str] = set()  # Empty, it stands for all axes.
    if placement is not None and (mesh := jax.sharding.get_abstract_mesh()).manual_axes:
        # A `vmap` has spread its elements along these axes, and the others are left for the rows.
        free_axes = {*mesh.auto_axes, *mesh.explicit_axes}
        placement = placement._replace(mesh=mesh) if free_axes else None
    if placement is None:
        return function(dataset, (), *shared)
    split = PartitionSpec(placement.axes or None)
    replicated = PartitionSpec()
    return jax.shard_map(
        lambda dataset, shared: function(dataset, placement.axes, *shared),
        mesh=placement.mesh,
        in_specs=(split, replicated),
        out_specs=result,
        axis_names=free_axes,
        check_vma=False,
    )(reshard_tree(dataset, placement, split), reshard_tree(shared, placement, replicated))


def is_plain_array(array: Array) -> bool:
    """Return whether `array` has a static size and no mesh, so that it can be cut into chunks."""
    mesh = jax.typeof(array).sharding.mesh
    return isinstance(array.size, int) and not (mesh.auto_axes or mesh.explicit_axes)
