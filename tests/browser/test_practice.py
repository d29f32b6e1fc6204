"""Only a browser can show that a practice case arrives in a cell of its own."""

import nbformat
import pytest

from gradclinic.course import practice

expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect


def test_a_case_fills_a_new_cell_between_the_learners_own(lab, tmp_path):
    cells = ["from gradclinic.course import practice\npractice(3)", "mine = 1"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "case.ipynb")
    with lab.open_notebook(tmp_path / "case.ipynb") as page:
        lab.run_all(page)
        expect(page.locator(".jp-Cell")).to_have_count(3, timeout=120_000)
        sources = page.evaluate(f"{lab.NOTEBOOK}.model.sharedModel.cells.map(c => c.getSource())")
    assert sources[::2] == cells and sources[1].startswith(practice(3).script)
