"""Teach `jax.export` to serialise functions that take or return this package's results."""

import json
import sys
from typing import Any

import jax
import numpy as np
from flax import struct

_kinds: dict[str, Any] = {}


def register_for_export() -> None:
    """Register every pytree class that the package has imported, so that no list goes stale."""
    modules = {name: m for name, m in list(sys.modules.items()) if name.startswith("linreg_flax.")}
    for kind in {x for m in modules.values() for x in vars(m).values() if isinstance(x, type)}:
        if kind.__module__ not in modules or _get_name(kind) in _kinds:
            continue
        _kinds[_get_name(kind)] = kind
        if issubclass(kind, struct.PyTreeNode):
            jax.export.register_pytree_node_serialization(
                kind,
                serialized_name=_get_name(kind),
                serialize_auxdata=lambda static: json.dumps(_encode_static(static)).encode(),
                deserialize_auxdata=lambda text: _decode_static(json.loads(bytes(text))),
            )
        elif hasattr(kind, "_fields"):
            jax.export.register_namedtuple_serialization(kind, serialized_name=_get_name(kind))


def _get_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _encode_static(static: Any) -> Any:
    """Static fields, such as `Labels`, as JSON. Unlike a pickle, that runs no code on loading."""
    if isinstance(static, np.dtype):
        return {"dtype": static.name}
    if not isinstance(static, tuple | list):
        return static
    items = list(map(_encode_static, static))
    return {_get_name(type(static)): items} if hasattr(static, "_fields") else items


def _decode_static(stored: Any) -> Any:
    if isinstance(stored, dict):
        ((name, value),) = stored.items()
        return np.dtype(value) if name == "dtype" else _kinds[name](*_decode_static(value))
    return tuple(map(_decode_static, stored)) if isinstance(stored, list) else stored
