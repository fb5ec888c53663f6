"""What results remember of the caller's columns."""

from typing import Any, NamedTuple

import jax
import numpy as np

type Names = tuple[str, ...] | None


class Labels(NamedTuple):
    """Static: it never enters a computation."""

    features: Names = None
    targets: Names = None
    vector_target: bool = False
    fine_target: bool = False  # Whether y was host data with more digits than the result's type.

    def without_names(self) -> Labels:
        return Labels(vector_target=self.vector_target)


def _has_labels(node: Any) -> bool:
    return isinstance(getattr(node, "labels", None), Labels)


def with_labels[T](result: T, labels: Labels) -> T:
    """Put the names back on a result that was computed without them."""
    if labels == labels.without_names():
        return result
    set_labels = lambda node: node.replace(labels=labels) if _has_labels(node) else node  # noqa: E731
    return jax.tree.map(set_labels, result, is_leaf=_has_labels)


def remove_names(result: Any) -> Any:
    """The result without its names. They are static, so `jit` would compile again for each."""
    labels = result.labels.without_names()
    return result if labels == result.labels else result.replace(labels=labels)


def merge_labels(
    first: Labels, second: Labels, d: int, width: int
) -> tuple[Labels, np.ndarray | None]:
    """Labels for two chunks together, and the order that aligns the second's columns, if any."""
    order: list[int] = []
    for kind, size in (("features", d), ("targets", width - d)):
        names = getattr(first, kind)
        others = getattr(second, kind)
        if names and others and set(names) != set(others):
            raise ValueError(f"These are of different {kind}, {names} and {others}.")
        indices = [others.index(name) for name in names] if names and others else range(size)
        order += [len(order) + index for index in indices]
    labels = Labels(
        first.features or second.features,
        first.targets or second.targets,
        first.vector_target and second.vector_target,
        first.fine_target or second.fine_target,
    )
    return labels, None if order == sorted(order) else np.array(order)
