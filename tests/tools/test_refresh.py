import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tools"))
tool = runpy.run_path(str(ROOT / "tools/refresh.py"))

PICTURE = """
class Picture:
    def _repr_png_(self): return b"png"
    def _repr_html_(self): return '<img src="data:image/png;base64,cG5n">'
Picture()
"""


def write(path, *sources):
    nbformat.write(new_notebook(cells=[new_markdown_cell("é"), *map(new_code_cell, sources)]), path)
    return path


def test_two_runs_store_the_same_bytes(tmp_path):
    sources = [
        "import os; print(os.environ['GRADCLINIC_STATIC'], {'a', 'b', 'c'})",
        PICTURE,
        "1",
        "1",
    ]
    first, second = (write(tmp_path / name, *sources) for name in ("a.ipynb", "b.ipynb"))
    assert tool["refresh"](first) == tool["refresh"](second) == []
    assert first.read_bytes() == second.read_bytes()

    cells = nbformat.read(first, as_version=4).cells
    assert cells[1].outputs[0].text.startswith("1 {")
    assert sorted(cells[2].outputs[0].data) == ["text/html", "text/plain"]
    assert len({cell.id for cell in cells}) == len(cells)


@pytest.mark.parametrize(
    ("source", "reason"),
    [("1 / 0", "ZeroDivisionError"), ("print('/home/someone/train.py')", "local path")],
)
def test_a_bad_run_is_not_saved(tmp_path, source, reason):
    path = write(tmp_path / "a.ipynb", "print('fine')", source)
    before = path.read_bytes()
    assert reason in tool["refresh"](path)[0]
    assert path.read_bytes() == before


def test_an_edit_made_during_the_run_is_kept(tmp_path):
    path = tmp_path / "a.ipynb"
    write(path, f"import pathlib; pathlib.Path({str(path)!r}).write_text('edited');")
    assert tool["refresh"](path) == ["it was edited while it ran"]
    assert path.read_text() == "edited"


@pytest.mark.parametrize("content", [None, "", "not JSON", "[]", "{}"])
def test_what_is_not_a_notebook_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "a.ipynb").write_text(content)
    assert "cannot be read" in tool["refresh"](tmp_path / "a.ipynb")[0]


WIDGET = {"application/vnd.jupyter.widget-view+json": {"model_id": "0"}}


@pytest.mark.parametrize(
    ("output", "fault"),
    [
        (new_output("stream", name="stderr", text="UserWarning"), "stderr"),
        (new_output("error", ename="E", evalue="", traceback=[]), "stores an error"),
        (new_output("display_data", WIDGET), "stores a widget"),
        (new_output("display_data", {"text/html": r"C:\Users\me"}), "local path"),
    ],
)
def test_each_fault_is_noticed(output, fault):
    notebook = new_notebook(cells=[new_code_cell(execution_count=1, outputs=[output])])
    (found,) = tool["faults"](notebook)
    assert fault in found
