import os
from pathlib import Path

# Nearly all of the tests' time is compiling. As variables, these settings reach subprocesses too.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share one GPU.

import jax
import pytest
from hypothesis import HealthCheck, settings

from linreg_flax import use_compute_dtype
from linreg_flax._src.runtime.tuning import tuned_for_cpu

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
for name in ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"):
    value = os.environ[name.upper()]  # A plugin may have imported JAX already.
    jax.config.update(name, value if name.endswith("dir") else float(value))

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=30,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.register_profile("deep", settings.get_profile("quick"), max_examples=600)
settings.load_profile("quick")

# Each program maps memory, and Linux allows a process 65,530 mappings.
MAX_MAPPINGS = 40_000
MAPPINGS = Path("/proc/self/maps")


def pytest_addoption(parser):
    description = "run the code that is tuned for accelerators, on whatever device there is"
    parser.addoption("--accelerator-choices", action="store_true", help=description)
    parser.addoption("--compute-dtype", help="run every test under this `use_compute_dtype`")


@pytest.fixture(autouse=True)
def _set_compute_dtype(request):
    with use_compute_dtype(request.config.getoption("--compute-dtype", None)):
        yield


@pytest.fixture(autouse=True)
def _set_tuning(request):
    with tuned_for_cpu(False if request.config.getoption("--accelerator-choices", False) else None):
        yield


@pytest.fixture
def cpu_tuning():
    """For a bound on memory that one block of an accelerator would exceed."""
    with tuned_for_cpu(True):
        yield


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    with jax.enable_x64(request.param == "float64"):
        yield jax.numpy.dtype(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def _release_compiled_programs():
    yield
    if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > MAX_MAPPINGS:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def _set_optimization_level(request):
    """Without LLVM's optimisations, compiling takes a third less. But they change the rounding."""
    is_optimized = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_optimized)
