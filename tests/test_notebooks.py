from pathlib import Path

import pytest


@pytest.mark.download
def test_the_by_hand_notebook_runs_accepts_drafts_and_keeps_the_text():
    import nbclient
    import nbformat

    notebook = nbformat.read(Path(__file__).parents[1] / "notebooks/one_step_by_hand.ipynb", 4)
    nbclient.execute(notebook, timeout=600)
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "kept ['" in printed
    assert "Same text: True" in printed
