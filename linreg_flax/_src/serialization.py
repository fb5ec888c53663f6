"""Results as plain dicts of arrays, which both `flax.serialization` and Orbax can store.

A stored class has a `_from_arrays(arrays, labels)`, which checks the migrated arrays.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, traverse_util

from linreg_flax._src.inputs.labels import Labels
from linreg_flax._src.runtime.double_float import DoubleFloat

FORMAT = 3
# Each brings the arrays of earlier formats up to date. `migrations.py`, which imports the stored
# classes, fills this list.
MIGRATIONS: list[Callable[[dict[str, Any]], dict[str, Any]]] = []


def convert_to_dict(result: Any) -> dict[str, Any]:
    """The result's arrays, and a header as JSON bytes, since Orbax stores no strings."""
    return _drop_absent(_to_state_dict(jax.device_get(result)))


def _to_state_dict(result: Any) -> dict[str, Any]:
    arrays = _get_arrays(vars(result))
    header = {"type": type(result).__name__, "format": FORMAT, "arrays": list(_drop_absent(arrays))}
    text = json.dumps(header | result.labels._asdict())
    return {"header": np.frombuffer(text.encode(), np.uint8).copy(), **arrays}


def _get_arrays(fields: Mapping[str, Any]) -> dict[str, Any]:
    return serialization.to_state_dict({name: fields[name] for name in fields if name != "labels"})


def restore_from_dict(stored: Mapping[str, Any], kind: Any) -> Any:
    """The result of this kind that `convert_to_dict` stored."""
    if not isinstance(stored, Mapping) or "header" not in stored:
        raise ValueError(f"This has no header, so it did not come from {kind.__name__}.to_dict().")
    labels = _read_header(stored, kind)
    return _restore_result(kind, jax.tree.map(_load_leaf, _check_numbers(stored)), labels)


def _read_header(stored: Mapping[str, Any], kind: type) -> Labels:
    """Check the type, the format and the list of arrays in the header, and return its labels."""
    try:
        encoded = np.asarray(stored["header"], np.uint8)
        header = json.loads(encoded[(0,) * (encoded.ndim - 1)].tobytes())  # It may be stacked.
        name = header["type"]
        number = header["format"]
        features, targets = (tuple(header[key] or ()) or None for key in ("features", "targets"))
        flags = header["vector_target"], header.get("fine_target", False)
    except (KeyError, TypeError, ValueError) as error:
        raise build_damage_error(f"its header cannot be read ({error!r})") from None
    if name != kind.__name__:
        raise ValueError(f"This holds a {name}. Use {name}.from_dict().")
    if number > FORMAT:
        raise ValueError(
            f"This has format {number}, and this linreg_flax reads up to {FORMAT}. Upgrade it."
        )
    if missing := [name for name in header.get("arrays", ()) if stored.get(name) is None]:
        raise build_damage_error(f"it lacks {missing}")
    return Labels(features, targets, *flags)


def _check_numbers(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries other than the header and absent fields, if each holds numbers."""
    arrays = {name: value for name, value in _drop_absent(stored).items() if name != "header"}
    for path, leaf in traverse_util.flatten_dict(arrays, sep="/").items():
        if not jnp.issubdtype(getattr(leaf, "dtype", type(leaf)), jnp.number):
            raise build_damage_error(
                f"its {path} is {leaf!r:.40}, where an array of numbers is needed"
            )
    return arrays


def _load_leaf(leaf: Any) -> jax.Array:
    require_usable_dtype(np.asarray(leaf).dtype)
    return jnp.array(leaf)


def require_usable_dtype(dtype: np.dtype) -> np.dtype:
    """Refuse a stored type that JAX would round."""
    if dtype == np.float64 and not jax.config.jax_enable_x64:
        raise ValueError(
            "This was stored in float64, and would lose digits. Turn on jax_enable_x64 to load it."
        )
    return dtype


def _drop_absent(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arrays.items() if value is not None}


def build_damage_error(cause: str) -> ValueError:
    return ValueError(f"This stored result is damaged: {cause}. Restore it from another copy.")


def restore_double_floats(arrays: dict[str, Any]) -> dict[str, Any]:
    is_double_float = lambda node: isinstance(node, Mapping) and set(node) == {"high", "low"}  # noqa: E731
    return {
        name: DoubleFloat(**value) if is_double_float(value) else value
        for name, value in arrays.items()
    }


def get_last_axes(arrays: dict[str, Any], name: str) -> tuple[int, ...]:
    """The last two sizes of the array from which the other shapes follow."""
    if name not in arrays:
        raise build_damage_error(f"it lacks {[name]}")
    return (0, 0, *jax.tree.leaves(arrays[name])[0].shape)[-2:]


def check_arrays(
    arrays: dict[str, Any],
    labels: Labels,
    d: int,
    k: int,
    shapes: Mapping[str, tuple[int, ...]],
    **optional: tuple[int, ...],
) -> dict[str, Any]:
    """Return `arrays` if they have these shapes after the axes of their status, and `labels` fits d
    and k."""
    if missing := [name for name in shapes if name not in arrays]:
        raise build_damage_error(f"it lacks {missing}")
    for name, shape in {**shapes, **optional}.items():
        expected = (*np.shape(arrays["status"]), *shape)
        if isinstance(arrays.get(name), Mapping):
            raise build_damage_error(f"its {name} lacks a part")
        if found := {np.shape(leaf) for leaf in jax.tree.leaves(arrays.get(name))} - {expected}:
            raise build_damage_error(
                f"its {name} has shape {found.pop()}, where {expected} is needed"
            )
    for names, size in ((labels.features, d), (labels.targets, k)):
        if names and len(names) != size:
            raise build_damage_error(f"it has {size} columns for the names {names}")
    return arrays


def register_storable[T](kind: type[T]) -> type[T]:
    """Make Flax's `from_bytes` and pickle check and migrate this class too."""
    cls: Any = kind

    def get_state(result: Any) -> dict[str, Any]:  # With x64 off, JAX unpickles float64 as float32.
        keep_float64 = lambda leaf: np.asarray(leaf) if leaf.dtype == np.float64 else leaf  # noqa: E731
        return vars(jax.tree.map(keep_float64, result))

    def set_state(result: Any, fields: dict[str, Any]) -> None:
        arrays = _check_numbers(_get_arrays(fields))
        vars(result).update(vars(_restore_result(cls, arrays, fields["labels"])))

    def from_state_dict(template: Any, stored: dict[str, Any]) -> Any:
        # Before format 3, Flax's bytes had no header, and so no column names.
        labels = _read_header(stored, cls) if "header" in stored else template.labels
        return _restore_result(cls, _check_numbers(stored), labels)

    cls.__getstate__ = get_state
    cls.__setstate__ = set_state
    serialization.register_serialization_state(cls, _to_state_dict, from_state_dict, override=True)
    return kind


def _restore_result(kind: Any, arrays: dict[str, Any], labels: Labels) -> Any:
    arrays = restore_double_floats(arrays)
    for migrate in MIGRATIONS:
        arrays = migrate(arrays)
    return kind._from_arrays(arrays, labels)
