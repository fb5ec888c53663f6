"""Count what XLA compiles."""

import contextlib
import re

import jax


@contextlib.contextmanager
def record_compilations():
    """The names of the programs that the block compiles, or loads from the cache on disk."""
    names = []

    def record_name(event, seconds, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name.removeprefix("jit(").removesuffix(")"))

    jax.monitoring.register_event_duration_secs_listener(record_name)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_name)


def lower_to_text(function, platform, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def find_64_bit_types(text):
    """Return the 64-bit tensor types of values. Attributes, such as paddings, are always i64."""
    values = re.sub(r"dense<[^>]*> : tensor<[\dx]*i64>", "", text)
    return re.findall(r"tensor<[\d?x]*(?:f|i|ui)64>", values)
