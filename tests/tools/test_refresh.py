import base64
import io
import runpy
import sys
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from PIL import Image

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tools"))
tool = runpy.run_path(str(ROOT / "tools/refresh.py"))
outcomes = tool["outcomes"]

PICTURE = """
class Picture:
    def _repr_png_(self): return b"png"
    def _repr_html_(self): return '<img src="data:image/png;base64,cG5n">'
Picture()
"""


def write(path, *sources):
    nbformat.write(new_notebook(cells=[new_markdown_cell("é"), *map(new_code_cell, sources)]), path)
    return path


def sending(*markups):
    """A cell that shows what a playground does, with no need to import torch."""
    sent = {"toggles": [], "outcomes": {str(i): markup for i, markup in enumerate(markups)}}
    return f"display({ {'text/html': 'table', outcomes.OUTCOMES: sent} }, raw=True)"


def picture(colour):
    Image.new("RGB", (3, 2), colour).save(png := io.BytesIO(), "png")
    return f'<img src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def stored(path):
    return outcomes.load(path, nbformat.read(path, as_version=4))


def files_of(path):
    return {file.name: file.read_bytes() for file in outcomes.folder_of(path).iterdir()}


def test_two_runs_store_the_same_bytes(tmp_path):
    sources = [
        "import os; print(os.environ['GRADCLINIC_STATIC'], {'a', 'b', 'c'})",
        PICTURE,
        "1",
        "1",
        sending(picture("red"), "WHERE").replace("'WHERE'", "repr(object())"),
    ]
    first, second = (write(tmp_path / name, *sources) for name in ("a.ipynb", "b.ipynb"))
    assert tool["refresh"](first) == tool["refresh"](second) == []
    assert first.read_bytes() == second.read_bytes()
    assert files_of(first) == files_of(second)

    cells = nbformat.read(first, as_version=4).cells
    assert cells[1].outputs[0].text.startswith("1 {")
    assert sorted(cells[2].outputs[0].data) == ["text/html", "text/plain"]
    assert len({cell.id for cell in cells}) == len(cells)


def test_outcomes_leave_the_notebook_share_their_parts_and_go_stale_with_its_code(tmp_path):
    shared = picture("#123456") + "<pre>same</pre>"
    path = write(
        tmp_path / "a.ipynb", "pass", sending(f"<b>one</b>{shared}", f"<b>two</b>{shared}")
    )
    outcomes.folder_of(path).mkdir(parents=True)
    (outcomes.folder_of(path) / "unused.webp").touch()
    assert tool["refresh"](path) == []

    notebook = nbformat.read(path, as_version=4)
    assert notebook.cells[2].outputs[0].data == {"text/html": "table"}
    assert stored(path)[0]["outcomes"] == {"0": "0,1,2", "1": "3,1,2"}
    (file,) = outcomes.folder_of(path).glob("*.webp")
    assert Image.open(file).tobytes() == bytes.fromhex("123456") * 6

    notebook.cells[0].source = notebook.cells[1].source = "prose, and the cell that is stamped"
    assert outcomes.load(path, notebook)
    notebook.cells[2].outputs[0].data["text/html"] = "another run's table"
    assert outcomes.load(path, notebook) is None
    path.write_bytes(path.read_bytes().replace(b"<b>two", b"<b>three"))
    assert stored(path) is None


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("print('/home/someone/train.py')", "local path"),
        (sending("fine", "/home/someone/train.py"), "an outcome of code cell 2 shows a local path"),
    ],
)
def test_a_bad_run_is_not_saved(tmp_path, source, reason):
    path = write(tmp_path / "a.ipynb", "print('fine')", source)
    before = path.read_bytes()
    assert reason in tool["refresh"](path)[0]
    assert path.read_bytes() == before and not outcomes.folder_of(path).exists()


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
