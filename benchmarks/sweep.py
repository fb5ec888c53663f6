"""Time each public function, through each interface and at each shape, beside its counterpart.

python benchmarks/sweep.py                      # everything
python benchmarks/sweep.py predict mse          # only these functions
python benchmarks/sweep.py small wide pandas    # only these shapes, through these interfaces

A ratio is the peer's time over ours. The peer gets the same input, or NumPy's where ours is JAX's.
Under `jit` it is the reference's own formula in JAX, if a user would write that one. An answer of
ours that is off the float64 reference stops the run.
"""

import statistics
import sys
import time
import warnings
from functools import partial

import jax
import numpy as np
import pandas as pd
import polars as pl
from counterparts import TASKS, Given
from problems import Problem, relative_to
from timing import SETTLE_SECONDS, time_once

SHAPES = {
    "small": (300, 4),
    "medium": (12_345, 12),
    "large": (300_000, 30),
    "wide": (150, 3000),
    "targets": (5000, 40, 60),
}
SECONDS = 0.03


def build_frame(library, values):
    if values.ndim == 1:
        return library.Series(np.float64(values))
    return library.DataFrame({f"c{j}": column for j, column in enumerate(np.float64(values).T)})


INTERFACES = {
    "jax": jax.device_put,
    "jit": jax.device_put,
    "float32": np.asarray,
    "float64": np.float64,
    "pandas": partial(build_frame, pd),
    "polars": partial(build_frame, pl),
}


def measure_seconds(run):
    """The median of some warm calls, or the time of one that is long."""
    times = [time_once(run)[0]]
    while sum(times) < SECONDS or (len(times) < 3 and sum(times) < 10 * SECONDS):
        times.append(time_once(run)[0])
    return statistics.median(times)


def compile_function(function, given):
    """`function(given)` under `jit`, with the rows and our fitted models as arguments."""
    function(given)  # This fits the models.
    arguments = {name: value for name, value in vars(given).items() if name in Given.TRACED}
    return partial(jax.jit(lambda own: function(given.replace(**own))), jax.device_put(arguments))


def build_contenders(task, p, interface, error):
    """Ours and the peer's, both warm, and a mark if the peer's answer is off."""
    given = Given(p, INTERFACES[interface])
    ours = partial(task.ours, given)
    peer = partial(task.peer, given)
    if interface in ("jax", "jit"):
        peer = partial(task.peer, Given(p, np.asarray))
    if interface == "jit":
        ours = compile_function(task.ours, given)
        peer = compile_function(task.exact, given) if task.by_hand else peer
    if not (found := error(ours())) <= task.allowed:
        raise AssertionError(f"{task.name} on {p.size} through {interface} is off by {found:.2g}")
    return ours, peer, "" if error(peer()) <= task.allowed else "†"


def measure_row(task, p, interfaces):
    """For each interface that the task has, our seconds, the peer's, and its mark."""
    error = relative_to(task.exact(Given(p, np.float64)))
    runs = {i: build_contenders(task, p, i, error) for i in interfaces if task.jits or i != "jit"}
    time.sleep(SETTLE_SECONDS)
    ours = {i: measure_seconds(run) for i, (run, _, _) in runs.items()}
    return {i: (ours[i], measure_seconds(peer), mark) for i, (_, peer, mark) in runs.items()}


def main(words):
    tables = [task.name for task in TASKS], SHAPES, INTERFACES
    if unknown := set(words).difference(*tables):
        sys.exit(f"{__doc__}\nUnknown: {sorted(unknown)}. Known: {[list(t) for t in tables]}")
    names, shapes, interfaces = ([w for w in table if w in words] or table for table in tables)
    warnings.simplefilter("ignore")  # From peers, whose answers are checked anyway.
    print(f"{'† the peer is off':34}", *(f"{name:>8}" for name in interfaces), "  ours, ms")
    results = []
    for shape in shapes:
        p = Problem(*SHAPES[shape])
        for task in (task for task in TASKS if task.name in names and shape in task.shapes):
            cells = dict.fromkeys(interfaces, "")
            own = []
            for interface, (ours, peer, mark) in measure_row(task, p, interfaces).items():
                cells[interface] = f"{mark}{peer / ours:.2f}"
                own.append(f"{1e3 * ours:.3g}")
                results.append((peer / ours, task, shape, interface, 1e3 * ours))
            ratios = (f"{cell:>8}" for cell in cells.values())
            print(f"{task.name:26}{shape:8}", *ratios, " ", *own, flush=True)
    losers = [result for result in results if result[0] < 1]
    print(f"\n{len(losers)} of {len(results)} lose")
    for ratio, task, shape, interface, ms in sorted(losers, key=lambda loser: -loser[0]):
        peer = "JAX by hand" if interface == "jit" and task.by_hand else task.against
        print(f"{ratio:.2f}× {peer}: {task.name}, {shape}, {interface}, {ms:.3g} ms")


if __name__ == "__main__":
    main(sys.argv[1:])
