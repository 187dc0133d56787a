import json
from pathlib import Path

import pytest

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
WARN = """
summary = nucfl.run(
    {"rounds": 1, "data.label": "diagnosis", "data": {"bounds": {"mean radius": [0, 18]}}},
    engine="inline",
    data=sites,
)
"""


def read_stream(cell, name):
    return "".join(output.text for output in cell.outputs if output.get("name") == name)


@pytest.mark.slow
def test_the_notebook_runs_and_shows_warnings_but_no_stray_output(tmp_path, monkeypatch):
    import nbformat
    from nbclient import NotebookClient

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(WARN))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    *cells, warned = (cell for cell in notebook.cells if cell.cell_type == "code")
    summary = json.loads((tmp_path / "runs/1/summary.json").read_text())
    assert summary["rounds"] == 12 and summary["calibrated"]["accuracy"] > 0.9
    assert list((tmp_path / "runs/1/tensorboard").iterdir())
    assert "malignant" in cells[-1].outputs[-1].data["text/plain"]
    printed = "".join(read_stream(cell, "stdout") for cell in cells)
    assert printed == "The report is runs/1/report.html\n"
    assert read_stream(warned, "stderr").count("north: Values outside data.bounds") == 1
    noticed = "".join(read_stream(cell, "stderr") for cell in cells[:-1])
    assert set(noticed.splitlines()) <= set(summary["notes"])
