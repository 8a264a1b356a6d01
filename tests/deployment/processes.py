"""Runs subprocesses, and creates virtual environments that cannot import the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
APPS = Path(__file__).parent / "apps"
CLUSTER = "local-cluster[2,1,1024]"


def require_path(name):
    if not (ROOT / name).exists():
        pytest.fail(f"{name} is missing. `make test-deployment` fetches it.")
    return ROOT / name


def run_command(directory, *command, **env):
    process = subprocess.run(
        command,
        cwd=directory,
        env=os.environ | {key: str(value) for key, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-8000:]
    return process.stdout


def get_site_packages(environment):
    return Path(sysconfig.get_path("purelib", vars={"base": environment}))


def create_environment(directory, excluded_package="sparkfs"):
    """Create a venv that links to all packages but ``excluded_package``. Return its Python."""
    venv.create(directory, symlinks=True)
    for package in get_site_packages(sys.prefix).iterdir():
        if excluded_package not in package.name:
            (get_site_packages(directory) / package.name).symlink_to(package)
    return directory / "bin/python"
