"""Meshes for the tests, which give the CPU backend four devices."""

import math

import jax
import pytest


def get_devices(count):
    """Return `count` devices of the default backend, or skip the test."""
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    return jax.devices()[:count]


def make_mesh(shape, names, axis_types=None):
    return jax.make_mesh(shape, names, axis_types, devices=get_devices(math.prod(shape)))
