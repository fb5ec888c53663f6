"""Time contenders side by side, and check what each returns."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

ROUNDS = 5
ROUND_SECONDS = 0.1
# BLAS and oneDAL threads spin for a while after a call. This keeps them off the next one's cores.
SETTLE_SECONDS = 0.15
# The call after that pause also wakes the cores, so it is dropped unless it is long.
WAKE_UP_MATTERS_SECONDS = 0.3
# A peer that takes longer than this, which no compilation does, is timed by its first call alone.
SLOW_SECONDS = 10.0


class Timed(NamedTuple):
    """A call's time and result. A contender in a subprocess returns this, and so times itself."""

    seconds: float
    result: object


class Contender(NamedTuple):
    """`run` is timed. `error` gets its result, and returns the distance from float64."""

    name: str
    run: Callable
    error: Callable


class Case(NamedTuple):
    """Our contender, its peers, and the largest error that counts as a right answer."""

    feature: str
    size: str
    ours: Contender
    peers: list[Contender]
    allowed: float = 1e-5


def time_once(run):
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return result if isinstance(result, Timed) else Timed(time.perf_counter() - start, result)


def measure_case(case):
    """One record for each peer. The first call, which compiles, is timed apart."""
    contenders = [case.ours, *case.peers]
    first = []
    errors = []
    for contender in contenders:
        seconds, result = time_once(contender.run)
        first.append(seconds)
        errors.append(float(contender.error(result)))
    if not errors[0] <= case.allowed:
        raise AssertionError(f"{case.feature} at {case.size} is off by {errors[0]:.2g}")

    rounds = [[] for _ in contenders]
    for _ in range(ROUNDS):
        for contender, medians, seconds in zip(contenders, rounds, first, strict=True):
            if contender is not case.ours and seconds > SLOW_SECONDS:
                medians.append(seconds)
                continue
            time.sleep(SETTLE_SECONDS)
            times = [time_once(contender.run)[0]]
            if times[0] < WAKE_UP_MATTERS_SECONDS:
                times = [time_once(contender.run)[0]]
            while sum(times) < ROUND_SECONDS:
                times.append(time_once(contender.run)[0])
            medians.append(statistics.median(times))
    seconds = [statistics.median(medians) for medians in rounds]
    return [
        {
            "feature": case.feature,
            "size": case.size,
            "peer": peer.name,
            "ours_ms": 1e3 * seconds[0],
            "peer_ms": 1e3 * seconds[i],
            "first_s": first[0],
            "peer_is_right": errors[i] <= case.allowed,
        }
        for i, peer in enumerate(case.peers, 1)
    ]
