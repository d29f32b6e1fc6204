"""Run lessons from top to bottom and store their outputs: python tools/refresh.py [NOTEBOOK ...]

With no arguments it refreshes every lesson. A run that fails, or that leaves anything in its
outputs which a reader should not meet, is reported and the notebook stays as it was.

What the book's toggles show goes to the folder outcomes/ beside the notebook. Commit both.
"""

import argparse
import hashlib
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import nbformat
import outcomes
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

ROOT = Path(__file__).resolve().parents[1]
CELL_SECONDS = 600
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
LOCAL_PATH = re.compile(r"/(?:root|home|work|tmp|opt|Users|var/folders)/[\w.-]+|\b[A-Z]:\\Users\\")
BASE64 = re.compile(r"base64,[\w+/=]+")
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,}(?=>|&gt;)")


def execute(notebook: NotebookNode) -> None:
    """Run in a new kernel of this very Python, in a new folder, with no user's settings."""
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs)
    client = NotebookClient(notebook, manager, timeout=CELL_SECONDS, coalesce_streams=True)
    client.force_raise_errors = client.owns_km = True
    with tempfile.TemporaryDirectory() as folder:
        if os.name == "posix":  # Socket files in a private folder, rather than open ports.
            manager.transport, manager.ip = "ipc", str(Path(folder, ".kernel"))
        for lesson in ROOT.glob("notebooks/*.ipynb"):  # Results link to lessons that lie near.
            Path(folder, lesson.name).touch()
        settings = {"GRADCLINIC_STATIC": "1", "IPYTHONDIR": str(Path(folder, ".ipython"))}
        settings |= {"PYTHONHASHSEED": "0", "JPY_SESSION_NAME": "", "GRADCLINIC_OUTCOMES": "1"}
        settings["OMP_NUM_THREADS"] = "1"  # Rounding, and so every stored number, depends on it.
        client.execute(cwd=folder, env=os.environ | settings)


def tidy(notebook: NotebookNode) -> None:
    """Drop whatever differs from one run to the next, so that a diff shows only real changes."""
    notebook.metadata, notebook.nbformat_minor = nbformat.from_dict(METADATA), 5
    seen: Counter[str] = Counter()
    for cell in notebook.cells:
        seen[cell.source] += 1
        cell.id = hashlib.sha256(f"{seen[cell.source]} {cell.source}".encode()).hexdigest()[:8]
        cell.metadata = {k: v for k, v in cell.metadata.items() if k in ("tags", "jupyter") and v}
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "data:image/png" in data.get("text/html", ""):
                data.pop("image/png", None)
                output.metadata.pop("image/png", None)
            if "text/plain" in data:
                data["text/plain"] = ADDRESS.sub("", data["text/plain"])
            shown = data.get(outcomes.OUTCOMES, {}).get("outcomes", {})
            shown.update({key: ADDRESS.sub("", markup) for key, markup in shown.items()})
            if "text" in output:
                output.text = ADDRESS.sub("", output.text)


def faults(notebook: NotebookNode) -> Iterator[str]:
    """What a reader of the stored notebook should never meet."""
    if "widgets" in notebook.metadata:
        yield "the notebook stores widget state"
    for number, cell in enumerate((c for c in notebook.cells if c.cell_type == "code"), 1):
        if cell.execution_count != number:
            yield f"code cell {number} is not from one top-to-bottom run"
        for output in cell.outputs:
            data = output.get("data", {})
            texts = [output.get("text", ""), *(v for k, v in data.items() if k.startswith("text/"))]
            text = BASE64.sub("", "\n".join(texts))
            if output.output_type == "error":
                yield f"code cell {number} stores an error: {output.ename}: {output.evalue}"
            if output.get("name") == "stderr":
                yield f"code cell {number} writes to stderr: {text.strip()[:300]}"
            if any("jupyter.widget" in kind for kind in data):
                yield f"code cell {number} stores a widget, which cannot be drawn without a kernel"
            if path := LOCAL_PATH.search(text):
                yield f"code cell {number} shows a local path: {path.group()}"


def faults_in_outcomes(playgrounds: list[outcomes.Playground]) -> Iterator[str]:
    for playground in playgrounds:
        if path := LOCAL_PATH.search(BASE64.sub("", "\n".join(playground["pieces"]))):
            yield f"an outcome of code cell {playground['cell']} shows a local path: {path.group()}"


def refresh(path: Path) -> list[str]:
    """Refresh one notebook. Returns the reasons why it was left as it was, if any."""
    try:
        before = path.read_bytes()
        notebook = nbformat.reads(before.decode(), as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        return [f"it cannot be read as a notebook: {error}"]
    try:
        execute(notebook)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        return [re.sub(r"\x1b\[[\d;]*m", "", str(error))]
    tidy(notebook)
    playgrounds, pictures = outcomes.take_from(notebook)
    if problems := [*faults(notebook), *faults_in_outcomes(playgrounds)]:
        return problems
    if path.read_bytes() != before:
        return ["it was edited while it ran"]
    outcomes.save(path, notebook, playgrounds, pictures)
    draft = path.with_suffix(".tmp")  # An interrupt must not leave half a notebook.
    draft.write_text(nbformat.writes(notebook) + "\n", encoding="utf-8", newline="\n")
    draft.replace(path)
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path)
    failed = False
    for path in parser.parse_args().notebooks or sorted((ROOT / "notebooks").glob("*.ipynb")):
        problems = refresh(path)
        result = "NOT saved" if problems else f"saved, with {outcomes.folder_of(path)}"
        print(f"{path.name}: {result}", *problems, sep="\n  ")
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
