"""Every example runs, and prints what it should."""

import re
import runpy
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tables
from numpy.testing import assert_allclose
from processes import run_python, run_two_processes

import linreg_flax as lf

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path):
    def run_example(name, *arguments, pictures=0):
        output = run_python(EXAMPLES / f"{name}.py", *arguments, working_directory=tmp_path)
        assert len(list(tmp_path.glob("plots/*.png"))) == pictures
        return output.splitlines()

    return run_example


def parse_decimals(line):
    return [float(n) for n in re.findall(r"-?\d+\.\d*", line.replace("- ", "-").replace(",", ""))]


def test_synthetic(run):
    true, *fits = map(parse_decimals, run("synthetic", pictures=1)[:3])
    assert_allclose(fits, [[*true, 1]] * 2, atol=0.02)


def test_polynomial(run):
    assert_allclose(parse_decimals(run("polynomial", pictures=2)[0]), [2, 1, 0.5], atol=0.03)


def test_ridge(run):
    _, slopes, errors = np.transpose(
        [parse_decimals(line) for line in run("ridge", pictures=2)[:3]]
    )
    assert (np.diff(slopes) < 0).all() and (np.diff(errors) > 0).all()


def test_california(run):
    lines = run("california", tables.get_table_path("california_housing_train.csv"), pictures=2)
    assert_allclose(parse_decimals(lines[0])[0], 68_639.47, rtol=1e-4)
    assert_allclose(parse_decimals(lines[1])[1], 0.656798, atol=0.002)


def test_ridge_head(run):
    first, *_, last = (parse_decimals(line)[0] for line in run("ridge_head"))
    assert last < first / 20


def test_descent_path(run):
    exact, *descents = map(parse_decimals, run("descent_path", pictures=1)[:4])
    assert_allclose(exact, [4, 3], atol=0.3)
    assert_allclose(descents, [exact] * 3, atol=0.05)


@pytest.mark.optimized
def test_the_ridge_head_trains_as_well_as_a_hand_written_one():
    example = runpy.run_path(EXAMPLES / "ridge_head.py")

    class PlainHead(nn.Module):
        @nn.compact
        def __call__(self, X, y, X_query):
            alpha = jnp.exp(self.param("log_alpha", lambda _: jnp.log(example["ALPHA"])))

            def predict_task(X, y, X_query):
                mean = X.mean(0, keepdims=True)
                gram = (X - mean).T @ (X - mean) + alpha * jnp.eye(32)
                return (X_query - mean) @ jnp.linalg.solve(gram, y @ (X - mean)) + y.mean()

            return jax.vmap(predict_task)(X, y, X_query)

    heads = lf.RidgeHead(alpha=example["ALPHA"]), PlainHead()
    with jax.numpy_dtype_promotion("standard"):
        ours, theirs = (np.asarray(example["train_model"](head)) for head in heads)
    assert_allclose(ours[:10], theirs[:10], rtol=1e-2)
    assert ours[-50:].mean() < 1.05 * theirs[-50:].mean()


def test_bootstrap(run):
    assert_allclose([parse_decimals(line) for line in run("bootstrap")], 2 / 500**0.5, rtol=0.15)


def test_stream(tmp_path):
    # A child of this process would inherit its peak memory. A grandchild does not.
    relay = "import subprocess, sys; subprocess.run([sys.executable, sys.argv[1]], check=True)"
    rows, *_, error, peak = run_python(
        "-c", relay, EXAMPLES / "stream.py", working_directory=tmp_path
    ).splitlines()
    assert rows == "100,000,000 rows" and parse_decimals(error)[0] < 1e-3
    assert int(peak.split()[2]) < 1000


def test_hosts():
    assert run_two_processes(EXAMPLES / "hosts.py", "2") == ["y = 5.00 + 2.00*x1 - 3.00*x2"] * 2


def test_no_example_is_left_out():
    tests = "".join(path.read_text("utf-8") for path in Path(__file__).parent.rglob("test_*.py"))
    for script in EXAMPLES.glob("*.py"):
        assert script.stem == "saving" or re.search(rf'[("/]{script.stem}(\.py)?"', tests)


def test_linear_probe(run):
    first, *_, last = (parse_decimals(line)[0] for line in run("linear_probe", pictures=1)[:4])
    assert_allclose(first, 1, rtol=0.1)  # The variance of a product of two standard normals.
    assert last < 0.1


def test_bayesian_last_layer(run):
    evidence, noise, deviations = map(parse_decimals, run("bayesian_last_layer", pictures=1)[:3])
    assert evidence[1] > evidence[0] + 50
    assert_allclose(*noise, rtol=0.2)
    assert deviations[1] > 3 * deviations[0]


def test_accelerator_benchmark_runs_at_reduced_sizes(tmp_path):
    """It stops at a wrong answer."""
    output = run_python(
        EXAMPLES.parent / "benchmarks" / "accelerator.py", working_directory=tmp_path
    )
    assert output.count(" ms (first") >= 15
