"""Runs the peers in a subprocess, and caches their selection for each case."""

import inspect

from benchmarks.peer_process import PEERS_VENV, get_version, send_request
from benchmarks.result_cache import load_or_compute
from benchmarks.selection.cases import CACHE_DIRECTORY
from benchmarks.selection.peer_selectors import PEERS


def select_with_peer(name, case):
    """Return the indices of the columns that peer ``name`` selects."""

    def request_selection():
        rows = case.x[case.train].tolist(), case.y[case.train].tolist()
        arguments = name, *rows, case.task == "regression", case.string_indices
        return send_request(PEERS_VENV, "benchmarks.selection.peer_selectors", *arguments)

    run_peer, packages = PEERS[name]
    versions = [get_version(PEERS_VENV, package) for package in packages]
    key = case.digest, inspect.getsource(run_peer), versions
    return load_or_compute(CACHE_DIRECTORY / "peers", key, request_selection)
