import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sparkfs

IMPORT = "from sparkfs._core.jit import kernel\n"
CALLEE = IMPORT + "@kernel\ndef multiply(x): return {} * x\n"
CALLER = (
    IMPORT
    + """
from sparkfs._core.callee import multiply
from sparkfs._core.offset import OFFSET
@kernel
def compute(x): return multiply(x) + OFFSET
"""
)
SCRIPT = """
from sparkfs._core.caller import compute
print(compute(21), sum(compute._dispatcher.stats.cache_hits.values()))
"""


def install_package(directory, zipped, factor=2, offset=0):
    """Install a copy of sparkfs with a kernel that depends on two other files. Return its path."""
    package = directory / "source/sparkfs"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(sparkfs.__file__).parent, package, ignore=ignore, dirs_exist_ok=True)
    (package / "_core/caller.py").write_text(CALLER)
    (package / "_core/callee.py").write_text(CALLEE.format(factor))
    (package / "_core/offset.py").write_text(f"OFFSET = {offset}\n")
    if zipped:
        return shutil.make_archive(directory / "sparkfs", "zip", package.parent)
    return package.parent


def run_kernel(path, home, **variables):
    """Return the kernel's result, and whether its machine code came from the cache."""
    defaults = {"PYTHONPATH": path, "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    environment = os.environ | {key: str(value) for key, value in (defaults | variables).items()}
    output = subprocess.check_output([sys.executable, "-BPc", SCRIPT], env=environment)
    result, cache_hits = map(int, output.split())
    return result, cache_hits > 0


@pytest.mark.slow
def test_an_upgrade_of_a_callee_or_a_constant_invalidates_the_cache(tmp_path):
    path, home = install_package(tmp_path, zipped=False), tmp_path / "home"
    assert run_kernel(path, home) == (42, False)
    assert run_kernel(path, home) == (42, True)
    install_package(tmp_path, zipped=False, factor=3)
    assert run_kernel(path, home) == (63, False)
    install_package(tmp_path, zipped=False, factor=3, offset=1)
    assert run_kernel(path, home) == (64, False)


@pytest.mark.slow
def test_a_zip_uses_numba_cache_dir_at_any_path_until_it_is_upgraded(tmp_path):
    home, cache = tmp_path / "home", {"NUMBA_CACHE_DIR": tmp_path / "cache"}
    first, second = (install_package(tmp_path / name, zipped=True) for name in ("app1", "app2"))
    assert run_kernel(first, home, **cache) == (42, False)
    assert run_kernel(second, home, **cache) == (42, True)
    install_package(tmp_path / "app2", zipped=True, factor=3)
    assert run_kernel(second, home, **cache) == (63, False)
    assert not home.exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_a_kernel_runs_where_no_cache_can_be_written(tmp_path, zipped):
    path = install_package(tmp_path, zipped)
    # A file in place of a directory stops even root from writing, which permissions would not.
    (tmp_path / "source/sparkfs/_core/__pycache__").touch()
    (tmp_path / "home").touch()
    assert run_kernel(path, tmp_path / "home") == (42, False)


def test_a_kernel_runs_with_the_compiler_disabled():
    command = [sys.executable, "-c", f"{CALLEE.format(2)}print(multiply(21))"]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    assert subprocess.check_output(command, env=environment).strip() == b"42"
