import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@parametrize_notebooks
def test_outputs_are_stripped(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in get_code_cells(notebook))


@pytest.mark.slow
@parametrize_notebooks
def test_runs_and_shows_its_plots(path, tmp_path, monkeypatch):
    # The kernel may be registered as a bare "python".
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")  # For `benchmarks`.
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    plots = [cell for cell in get_code_cells(notebook) if cell.source.endswith(".plot()")]
    assert plots
    assert all("image/png" in cell.outputs[-1].data for cell in plots)
