"""The manual's code runs. `make docs` checks its links."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

import sparkfs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_python_blocks(p)], ids=lambda page: page.name
)
def test_code_blocks_run(spark, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"spark": spark, "__name__": "manual"}
    for block in find_python_blocks(page):
        # The JVM would resolve a relative path against its initial working directory.
        block = re.sub(r'\.(save|load)\("(?!\w+:)', rf'.\1("{tmp_path}/', block)
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize(
    "name", [name for name in sparkfs.__all__ if name.endswith(("Filter", "Selector", "Evaluator"))]
)
def test_docstring_examples_run(spark, name):
    result = doctest.testmod(
        importlib.import_module(getattr(sparkfs, name).__module__), extraglobs={"spark": spark}
    )
    assert result.attempted
    assert not result.failed
