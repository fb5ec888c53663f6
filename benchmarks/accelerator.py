"""Time large jobs on JAX's default device, and check every answer against float64 NumPy.

python benchmarks/accelerator.py             # full sizes on an accelerator, reduced ones on a CPU
python benchmarks/accelerator.py streams     # only these groups
"""

import argparse
import importlib.util
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import programs
import report
from problems import relative_to
from timing import Case, Contender, measure_case

import linreg_flax as lf
from linreg_flax._src.runtime.tuning import tuned_for_cpu

ROW_DIVISOR = 500 if jax.default_backend() == "cpu" else 1
RIDGE = programs.RIDGE


def make_rows(row_count, d):
    rng = np.random.default_rng(0)
    row_count = max(row_count // ROW_DIVISOR, 4 * d)
    X = rng.standard_normal((row_count, d), np.float32)
    return X, X @ np.float32(rng.normal(size=d)) + rng.standard_normal(row_count, np.float32)


def solve_in_numpy(X, y, ridge=0.0):
    """Return the intercept and the kernel, from a float64 Gram matrix that is summed in chunks."""
    gram = 0
    for start in range(0, len(X), 50_000):
        rows = np.float64(np.c_[X[start : start + 50_000], y[start : start + 50_000]])
        rows = np.c_[np.ones(len(rows)), rows]
        gram += rows.T @ rows
    return solve_gram(gram, ridge, np)


def solve_gram(gram, ridge, xp):
    penalty = xp.diag(xp.arange(len(gram) - 1) > 0) * gram[0, 0] * ridge / 2
    return xp.linalg.solve(gram[:-1, :-1] + penalty, gram[:-1, -1])


def format_size(X):
    return " × ".join(f"{size:,}" for size in X.shape)


def generate_cases_of_shape(row_count, d):
    X, y = make_rows(row_count, d)
    error = relative_to(solve_in_numpy(X, y)[1:])
    arrays = jnp.array(X), jnp.array(y)

    @jax.jit
    def solve_plain(X, y):
        X = X - X.mean(0)
        with jax.default_matmul_precision("highest"):
            return jnp.linalg.solve(X.T @ X, (y - y.mean()) @ X)

    solve_lstsq = jax.jit(lambda X, y: jnp.linalg.lstsq(X - X.mean(0), y - y.mean(), 1e-6)[0])
    plain = Contender("plain at full precision", lambda: solve_plain(*arrays), error)
    peers = [plain, Contender("jnp.linalg.lstsq", lambda: solve_lstsq(*arrays), error)]
    if jax.default_backend() == "gpu" and importlib.util.find_spec("torch"):
        import torch

        A, b = (torch.from_numpy(part).cuda() for part in (X, y[:, None]))
        solve_torch = lambda: torch.linalg.lstsq(A - A.mean(0), b - b.mean())[0].cpu().numpy()[:, 0]  # noqa: E731
        try:
            solve_torch()
            peers.append(Contender("torch.linalg.lstsq", solve_torch, error))
        except torch.linalg.LinAlgError as failure:  # cuSOLVER rejects ten million rows.
            print(f"torch.linalg.lstsq failed at {format_size(X)}: {failure}")
    for feature, fit, others in (
        ("fit_closed_form", lf.fit_closed_form, peers),
        ("fit_closed_form under jit", jax.jit(lf.fit_closed_form), [plain]),
    ):
        mine = Contender("ours", partial(fit, *arrays), lambda result: error(result.coef))
        yield Case(feature, format_size(X), mine, others)


def generate_closed_form_cases():
    for shape in ((10_000_000, 20), (2_000_000, 100), (1_000_000, 1000)):
        yield from generate_cases_of_shape(*shape)


def generate_small_fits_cases():
    yield programs.head_case(32, 50, 32, 1)
    yield programs.head_case(16, 25, 1600, 5)
    X, y = make_rows(2_000_000, 5)
    X = X.reshape(-1, 200, 5)
    y = y.reshape(-1, 200)
    error = relative_to(
        [programs.predict_plain(*map(np.float64, (A, b, A)), np) for A, b in zip(X, y, strict=True)]
    )
    arrays = jax.device_put((X, y, X))
    mine, peer = (
        Contender(name, partial(jax.jit(jax.vmap(head)), *arrays), error)
        for name, head in (("ours", programs.predict_ours), ("plain", programs.predict_plain))
    )
    yield Case("vmap of small fits", format_size(X), mine, [peer])


def generate_streams_cases():
    X, y = make_rows(1_000_000, 512)
    error = relative_to(solve_in_numpy(X, y, RIDGE)[1:])
    arrays = jnp.array(X.reshape(16, -1, 512)), jnp.array(y.reshape(16, -1))

    @jax.jit
    def fit_stream(X, y):
        def add_chunk(stats, chunk):
            return stats.merge(lf.sufficient_stats(*chunk)), None

        return (
            jax.lax.scan(add_chunk, lf.SufficientStats.empty(512), (X, y))[0]
            .solve(ridge=RIDGE)
            .coef
        )

    @jax.enable_x64()
    @jax.jit
    def fit_gram(X, y):
        def add_chunk(gram, chunk):
            rows = jnp.float64(jnp.c_[jnp.ones(y.shape[1]), *chunk])
            return gram + rows.T @ rows, None

        return solve_gram(jax.lax.scan(add_chunk, jnp.zeros((514, 514)), (X, y))[0], RIDGE, jnp)[1:]

    peer = Contender("float64 Gram sum", lambda: fit_gram(*arrays), error)
    yield Case(
        "stream of 16 chunks",
        format_size(X),
        Contender("ours", lambda: fit_stream(*arrays), error),
        [peer],
    )


def build_device_case(feature, function, X, y, error, allowed=1e-5):
    """The peer is the same call on this machine's CPU."""
    mine = Contender("ours", partial(function, *jax.device_put((X, y))), error)
    arrays = jax.device_put((X, y), jax.devices("cpu")[0])

    def run_on_cpu():
        with tuned_for_cpu(True):
            return function(*arrays)

    peer = Contender("ours on the CPU", run_on_cpu, error)
    return Case(feature, format_size(X), mine, [peer], allowed)


def generate_other_solvers_cases():
    X, y = make_rows(1_000_000, 5)
    count = len(X) // 100
    error = relative_to([solve_in_numpy(X[g::count], y[g::count])[1:] for g in range(count)])
    fit_groups = jax.jit(
        lambda X, y: (
            lf.sufficient_stats(X, y, groups=jnp.arange(len(X)) % count, num_groups=count)
            .solve()
            .coef
        )
    )
    yield build_device_case(f"fits of {count:,} groups", fit_groups, X, y, error)
    compare_window = relative_to(solve_in_numpy(X[-252:], y[-252:])[1:])
    yield build_device_case(
        "fit_rolling, window 252",
        partial(lf.fit_rolling, window=252),
        X,
        y,
        lambda fits: compare_window(fits.coef[-1]),
    )

    X, y = make_rows(1_000_000, 100)
    fit_ridge_cv = partial(lf.fit_ridge_cv, ridges=np.logspace(-4, 1, 50))
    yield build_device_case(
        "fit_ridge_cv, 50 penalties",
        fit_ridge_cv,
        X,
        y,
        lambda cv: relative_to(solve_in_numpy(X, y, float(cv.ridge))[1:])(cv.fit.coef),
    )

    def compute_optimality_error(cv):
        """The gradient is `lasso * sign(coef)` at a nonzero coefficient, and less elsewhere."""
        coef = np.float64(cv.fit.coef)
        centered = X - X.mean(0, np.float64)
        lasso = float(cv.lasso)
        gradient = 2 * (y - centered @ coef) @ centered / len(X)
        return np.where(
            coef != 0, abs(gradient - lasso * np.sign(coef)), abs(gradient) - lasso
        ).max()

    yield build_device_case(
        "fit_lasso_cv, 100 penalties", lf.fit_lasso_cv, X, y, compute_optimality_error
    )
    compare = relative_to(solve_in_numpy(X, y)[1:])
    yield build_device_case(
        "fit_sgd at its defaults", lf.fit_sgd, X, y, lambda fit: compare(fit.coef), 1e-3
    )


GROUPS = {
    group.__name__.removeprefix("generate_").removesuffix("_cases"): group
    for group in (
        generate_closed_form_cases,
        generate_small_fits_cases,
        generate_streams_cases,
        generate_other_solvers_cases,
    )
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", choices=GROUPS)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for name in parser.parse_args().groups or GROUPS:
        for case in GROUPS[name]():
            for record in measure_case(case):
                print(report.format_line(record), flush=True)


if __name__ == "__main__":
    main()
