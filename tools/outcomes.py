"""The files behind the book's toggles. refresh.py writes them, and the book reads them.

A lesson has a folder in notebooks/outcomes/, with outcomes.json and the pictures that it names.
"""

import base64
import hashlib
import io
import json
import re
from pathlib import Path
from typing import Any, TypedDict

from nbformat import NotebookNode
from PIL import Image

from gradclinic.widgets.static import OUTCOMES

INDEX = "outcomes.json"
PNG = re.compile(r'(?<=<img src=")data:image/png;base64,([\w+/=]+)"')
PICTURE = re.compile(r'(?<=<img src=")\w+\.webp')
# Outcomes share most of their findings and tables, and steppers their script.
PIECE_START = re.compile(r"(?=<div|<pre|<table|<img| onload=)")


class Playground(TypedDict):
    cell: int  # the number beside it
    output: int  # which of that cell's outputs
    toggles: list[dict[str, Any]]
    pieces: list[str]  # of HTML, each once
    outcomes: dict[str, str]  # the positions of the lit buttons -> those of the outcome's pieces


def folder_of(lesson: Path) -> Path:
    return lesson.parent / "outcomes" / lesson.stem


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def fingerprint(notebook: NotebookNode) -> str:
    """Of the code and its outputs. Prose may change, and stamp.py rewrites the first cell."""
    cells = code_cells(notebook)
    content = [[cell.source for cell in cells[1:]], [cell.outputs for cell in cells]]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def take_from(notebook: NotebookNode) -> tuple[list[Playground], dict[str, bytes]]:
    """Move the outcomes out of a notebook that has just run. Pictures come apart, by file name."""
    pictures: dict[str, bytes] = {}

    def set_apart(found: re.Match[str]) -> str:
        png = base64.b64decode(found[1])
        name = f"{hashlib.sha256(png).hexdigest()[:12]}.webp"
        pictures[name] = png
        width, height = Image.open(io.BytesIO(png)).size  # So that nothing jumps as it loads.
        return f'{name}" width="{width}" height="{height}"'

    playgrounds = []
    for cell in code_cells(notebook):
        for position, output in enumerate(cell.outputs):
            if sent := output.get("data", {}).pop(OUTCOMES, None):
                pool: dict[str, int] = {}
                outcomes = {}
                for key, markup in sorted(sent["outcomes"].items()):
                    pieces = filter(None, PIECE_START.split(PNG.sub(set_apart, markup)))
                    outcomes[key] = ",".join(str(pool.setdefault(p, len(pool))) for p in pieces)
                playgrounds.append(
                    Playground(
                        cell=cell.execution_count,
                        output=position,
                        toggles=sent["toggles"],
                        pieces=list(pool),
                        outcomes=outcomes,
                    )
                )
    return playgrounds, pictures


def save(
    lesson: Path, notebook: NotebookNode, playgrounds: list[Playground], pictures: dict[str, bytes]
) -> None:
    folder = folder_of(lesson)
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / "draft.tmp"  # An interrupt must not leave half a file.
    for name, png in pictures.items():
        if not (folder / name).exists():  # WebP holds the same pixels in a third of the bytes.
            Image.open(io.BytesIO(png)).save(draft, "webp", lossless=True)
            draft.replace(folder / name)
    index = {"notebook": fingerprint(notebook), "playgrounds": playgrounds}
    text = json.dumps(index, indent=0, ensure_ascii=False)
    draft.write_text(text + "\n", encoding="utf-8", newline="\n")
    draft.replace(folder / INDEX)
    for picture in folder.glob("*.webp"):
        if picture.name not in pictures:
            picture.unlink()


def load(lesson: Path, notebook: NotebookNode) -> list[Playground] | None:
    """None if there is no file, or if it is from another run than the notebook's outputs."""
    path = folder_of(lesson) / INDEX
    if not path.exists():
        return None
    index = json.loads(path.read_bytes())
    return index["playgrounds"] if index["notebook"] == fingerprint(notebook) else None
