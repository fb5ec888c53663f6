"""oneDAL as a peer. It imports only on Python 3.14, so it runs in a subprocess.

`make onedal` creates its environment. Run as a script there, this file is the worker: it loads the
data once, and then answers each request with the time of one fit, which excludes the pipe.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

DEFAULT_VENV = Path(__file__).parents[1] / ".venv-onedal"
PYTHON = Path(os.environ.get("ONEDAL_VENV", DEFAULT_VENV)) / "bin" / "python"


def send_message(message, stream):
    pickle.dump(message, stream)
    stream.flush()


@contextlib.contextmanager
def start_worker(X, y):
    """Yield a function that returns the seconds, coefficients and intercept of one fit.

    Yield `None`, after a message, if oneDAL's environment is missing.
    """
    if not PYTHON.exists():
        print(f"Skipping oneDAL: {PYTHON} does not exist. `make onedal` creates it.")
        yield None
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PYTHON, __file__], **pipes) as worker:
        # Raw bytes are portable between the two environments' versions of NumPy.
        for array in (X, y):
            send_message((array.tobytes(), array.dtype.name, array.shape), worker.stdin)

        def request_fit():
            send_message("fit", worker.stdin)
            return pickle.load(worker.stdout)

        yield request_fit


def serve_requests(requests, responses):
    from sklearnex.linear_model import LinearRegression

    X, y = (
        np.frombuffer(data, dtype).reshape(shape).copy()
        for data, dtype, shape in (pickle.load(requests), pickle.load(requests))
    )
    with contextlib.suppress(EOFError):
        while pickle.load(requests):
            start = time.perf_counter()
            model = LinearRegression().fit(X, y)
            seconds = time.perf_counter() - start
            send_message((seconds, model.coef_.tolist(), float(model.intercept_)), responses)


if __name__ == "__main__":
    serve_requests(sys.stdin.buffer, sys.stdout.buffer)
