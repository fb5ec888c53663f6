"""Run Python scripts as users would."""

import os
import socket
import subprocess
import sys

ENVIRONMENT = {**os.environ, "MPLBACKEND": "agg", "PYTHONUTF8": "1"}


def run_python(*arguments, working_directory):
    """The script's output, if it succeeds."""
    result = subprocess.run(
        [sys.executable, *arguments], cwd=working_directory, env=ENVIRONMENT, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout.decode()


def run_two_processes(script, *arguments):
    """The last line from each of `script address *arguments number`, joined over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, script, f"127.0.0.1:{probe.getsockname()[1]}", *arguments]
    options = dict(env={**ENVIRONMENT, "JAX_PLATFORMS": "cpu"}, stdout=subprocess.PIPE, text=True)
    workers = [subprocess.Popen([*command, str(number)], **options) for number in range(2)]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    assert [worker.returncode for worker in workers] == [0, 0]
    return [output.splitlines()[-1] for output in outputs]
