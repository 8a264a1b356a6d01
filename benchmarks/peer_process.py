"""Calls peers in their own virtual environments, by one line of JSON per request and response."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from functools import cache
from importlib.metadata import distributions

from benchmarks.workloads import ROOT

PEERS_VENV = ROOT / ".venv-peers"
SINGLE_THREAD_ENV = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1"
)


@cache
def get_version(venv, package):
    directories = [str(directory) for directory in venv.glob("lib/*/site-packages")]
    for distribution in distributions(name=package, path=directories):
        return distribution.version
    raise SystemExit(f"{package} is not in {venv}. `make benchmark-quality` installs it.")


def send_request(venv, module, *arguments):
    """Return the response to ``arguments`` of ``module``, a script that calls `serve_requests`."""
    process = _start_process(venv, module)
    print(json.dumps(arguments), file=process.stdin, flush=True)
    if not (response := process.stdout.readline()):
        raise RuntimeError(f"{module} exited with status {process.wait()}. Its error is above.")
    return json.loads(response)


def serve_requests(handle_request):
    """Respond to each request with ``handle_request(*arguments)``, until stdin is closed."""
    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            response = handle_request(*json.loads(line))
        print(json.dumps(response), flush=True)


@cache
def _start_process(venv, module):
    """Start ``module`` once. It exits with this process, which closes its stdin."""
    if not (python := venv / "bin" / "python").exists():
        raise SystemExit(f"{python} does not exist. `make benchmark-quality` creates it.")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = os.environ | SINGLE_THREAD_ENV
    return subprocess.Popen([python, "-m", module], cwd=ROOT, env=env, **pipes)
