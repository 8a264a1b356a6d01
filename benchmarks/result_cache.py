"""Caches results on disk. Concurrent processes may share a cache directory."""

import hashlib
import json
import os
from contextlib import contextmanager


@contextmanager
def write_atomically(path):
    """Yield a temporary path, then rename it to ``path``, so no reader sees a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}")
    yield temporary_path
    temporary_path.replace(path)


def load_or_compute(directory, dependencies, compute):
    """Return ``compute()``, cached as JSON in ``directory`` under a hash of ``dependencies``."""
    path = directory / f"{hashlib.sha256(repr(dependencies).encode()).hexdigest()[:32]}.json"
    if not path.exists():
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())
