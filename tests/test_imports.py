"""Lazy imports defer what they should, and none is read where it cannot be resolved."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import sparkfs

FUNCTIONS = (ast.FunctionDef, ast.Lambda)


def find_unsafe_lazy_names(source):
    """cloudpickle and numba read a function's globals directly, and fail on an unresolved import.

    cloudpickle does so for lambdas and nested functions, and numba for kernels.
    """
    tree = ast.parse(source)
    imports = [node for node in tree.body if getattr(node, "is_lazy", False)]
    lazy_names = {(a.asname or a.name).partition(".")[0] for node in imports for a in node.names}
    functions = [node for node in ast.walk(tree) if isinstance(node, FUNCTIONS)]
    nested = {node for outer in functions for node in ast.walk(outer) if node is not outer}
    unsafe = [
        node
        for node in functions
        if isinstance(node, ast.Lambda)
        or node in nested
        or any("kernel" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]
    names = {node.id for body in unsafe for node in ast.walk(body) if isinstance(node, ast.Name)}
    return names & lazy_names


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("def f(): return a", set()),
        ("f = lambda: a", {"a"}),
        ("def f():\n def g(): return a.b", {"a"}),
        ("@kernel\ndef f(): return a", {"a"}),
    ],
)
def test_unsafe_uses_are_detected(function, expected):
    assert find_unsafe_lazy_names(f"lazy import a.b\n{function}") == expected


def test_no_closure_or_kernel_reads_a_lazy_import():
    files = Path(sparkfs.__file__).parent.rglob("*.py")
    assert {f: names for f in files if (names := find_unsafe_lazy_names(f.read_text()))} == {}


@pytest.mark.parametrize(
    ("statement", "deferred"),
    [
        ("import sparkfs; assert set(sparkfs.__all__) < set(dir(sparkfs))", "pyspark numpy jinja2"),
        ("import sparkfs._data.ingestion", "pyspark.ml scipy numba jinja2"),
        ("import sparkfs.job.cli", "pyspark.ml pandas scipy numba matplotlib"),
        ("from sparkfs import *", "numba matplotlib xgboost jinja2"),
    ],
    ids=["package", "worker", "command line", "public names"],
)
def test_slow_libraries_are_not_imported_early(statement, deferred):
    script = f"{statement}; import sys; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(imported) & set(deferred.split()) == set()
