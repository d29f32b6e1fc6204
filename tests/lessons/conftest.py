"""The `lesson` fixture: in test_NN.py it is notebooks/NN_*.ipynb, run once in this process.

    lesson["model"]                  a name that the lesson defined
    lesson.playground("train_step")  the playground or controls around that function
    lesson.sweep("train_step")       its Outcome for every combination of toggles
    lesson.run("source")             one more cell; returns its value
    lesson.check("03-round", "def round_through(x): ...")   the Reply to an answer's source
    lesson.output                    all that the lesson printed and displayed, as text

Every test_NN.py also gains tests, below, which share that one run: test_exercises, one for each
answer in its lists RIGHT and WRONG, and last of all test_cells_run_again.

    RIGHT = [("03-round", "def round_through(x): ...")]
    WRONG = [(("03-round", "def round_through(x): ..."), "words of the reply")]
"""

import ast
import difflib
import gc
import hashlib
import io
import itertools
import math
import re
import sys
from collections import namedtuple
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

import nbformat
import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gradclinic.course.exercises import exercise, exercises_of
from gradclinic.course.exercises.checking import Exercise
from gradclinic.course.shared import progress_bar
from gradclinic.widgets.controls import Controls
from gradclinic.widgets.toggles import Toggle

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
LESSON_TESTS = re.compile(r"test_(\d\d)\w*\.py")
# What may differ between two runs of a cell: addresses, durations, and remarks on a first time.
INCIDENTAL = re.compile(
    r"0x[0-9a-f]{6,}|[\d.]+ (?:ms|s|seconds)\b"
    r"|Compiling: .*|The \w+ extension is already loaded.*\n.*"
)
Cell = namedtuple("Cell", "number source result")


class Lesson:
    def __init__(self, number, shell):
        self.number, self.shell, self.namespace = number, shell, shell.user_ns
        self.playgrounds, self.replies, self.output = [], {}, ""
        self.cells = []

    def __getitem__(self, name):
        return self.namespace[name]

    def run(self, source):
        with redirect_stdout(io.StringIO()) as printed:
            result = self.shell.run_cell(source, store_history=True)
        self.output += printed.getvalue()
        result.raise_error()
        return result.result

    def playground(self, name):
        (found,) = [p for p in self.playgrounds if p.name == name]
        return found

    def sweep(self, name, **fixed):
        playground = self.playground(name)
        free = {n: t for n, t in playground.toggles.items() if n not in fixed}
        free = {n: t.labels for n, t in free.items() if isinstance(t, Toggle)}
        for labels in itertools.product(*free.values()):
            yield playground.run(**dict(zip(free, labels, strict=True)), **fixed)

    def check(self, name, source):
        """Check the last function or class in `source`, without disturbing the lesson's names."""
        namespace = dict(self.namespace)
        exec(source, namespace)
        defined = re.findall(r"^(?:def|class) (\w+)", source, re.MULTILINE)
        return exercise(name).check(namespace[defined[-1]])


def result_of_cell(lesson, source):
    """Run a cell as a reader does. Returns its text, with a digest in place of each picture."""
    start, digests = len(lesson.output), []
    format_ = lesson.shell.display_formatter.format

    def note_pictures(*args, **kwargs):
        data, metadata = format_(*args, **kwargs)
        for picture in re.findall(r"base64,([\w+/=]+)", data.get("text/html", "")):
            digests.append(f"picture {hashlib.sha256(picture.encode()).hexdigest()[:8]}")
        return data, metadata

    def show_first_setting(playground):
        lesson.playgrounds.append(playground)
        digests.append(repr(playground.run()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lesson.shell.display_formatter, "format", note_pictures)
        patch.setattr(Controls, "_ipython_display_", show_first_setting)
        patch.setattr(progress_bar, "SECONDS_BETWEEN_UPDATES", math.inf)
        lesson.run(source)
    text = INCIDENTAL.sub("", "\n".join([lesson.output[start:], *digests]))
    return [line for line in text.splitlines() if line.strip()]


def run_notebook(lesson, path):
    check = Exercise.check

    def note_reply(self, answer):
        reply = check(self, answer)
        lesson.replies.setdefault(self.name, reply)
        return reply

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Exercise, "check", note_reply)
        for cell in nbformat.read(path, as_version=4).cells:
            if cell.cell_type == "code":
                number = lesson.shell.execution_count
                lesson.cells.append(Cell(number, cell.source, result_of_cell(lesson, cell.source)))


def torch_modes():
    return {
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": torch.is_autocast_enabled("cpu"),
        "anomaly": torch.is_anomaly_enabled(),
        "dtype": torch.get_default_dtype(),
        "device": torch.get_default_device(),
    }


@pytest.fixture(scope="module")
def lesson(request, tmp_path_factory):
    number = LESSON_TESTS.fullmatch(request.path.name)[1]
    (path,) = NOTEBOOKS.glob(f"{number}_*.ipynb")
    folder, before, threads = (
        tmp_path_factory.mktemp("lesson"),
        torch_modes(),
        torch.get_num_threads(),
    )
    with pytest.MonkeyPatch.context() as patch, chdir(folder), torch.random.fork_rng(devices=[]):
        patch.setenv("IPYTHONDIR", str(folder))
        patch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it.
        shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
        shell.display_formatter.active_types = shell.display_formatter.format_types
        try:
            running = Lesson(number, shell)
            run_notebook(running, path)
            assert torch_modes() == before, "The lesson left a torch mode switched."
            yield running
        finally:
            shell.reset(new_session=False)
            InteractiveShell.clear_instance()
            torch.set_num_threads(threads)
            torch.set_printoptions(profile="default")
            gc.collect()


def check_exercises(lesson):
    """Each exercise is set or is an extra, its stub is unsolved, and its pasted solution passes."""
    exercises = exercises_of(lesson.number)
    statuses = {name: reply.status for name, reply in lesson.replies.items()}
    assert statuses == {name: "unsolved" for name, found in exercises.items() if not found.task}
    for name, found in exercises.items():
        if found.wants_code:
            reply = lesson.check(name, found.solution().code)
        else:
            reply = found.check(found.answer)
        assert reply.passed, reply


def check_right_answer(lesson, answer):
    reply = lesson.check(*answer)
    assert reply.passed, reply


def check_wrong_answer(lesson, answer, words):
    reply = lesson.check(*answer)
    assert reply.status == "wrong" and words in str(reply), reply


def names_in(lesson, source, context):
    """The names that a cell reads or sets. A function's own arguments are left out."""
    tree = ast.parse(lesson.shell.transform_cell(source.replace("%%", "# %%")))
    arguments = {
        name
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef | ast.Lambda)
        for name in ast.walk(function)
        if type(name) is ast.Name and name.id in [each.arg for each in function.args.args]
    }
    nodes = set(ast.walk(tree)) - arguments
    return {n.id for n in nodes if type(n) is ast.Name and type(n.ctx) is context}


def cells_that_borrow(lesson):
    """The cells that read a name which they do not set, and which a later cell sets."""
    set_later = set()
    for cell in reversed(lesson.cells):
        own = names_in(lesson, cell.source, ast.Store)
        if (names_in(lesson, cell.source, ast.Load) - own) & set_later:
            yield cell
        set_later |= own


def changes_when_run_again(lesson, cell):
    # Results name cells by their number, so the cell gets its old one back.
    lesson.shell.execution_count = cell.number
    history = lesson.shell.history_manager
    history.input_hist_raw = [""] * cell.number
    try:
        result = result_of_cell(Lesson(lesson.number, lesson.shell), cell.source)
    except Exception as error:
        return [f"raises {error!r}"]
    return list(difflib.unified_diff(cell.result, result, n=0, lineterm=""))[2:]


def check_cells_run_again(lesson):
    """Learners scroll back. After Run All, each cell from last to first does what it did before.

    Going backwards, one cell can happen to mend a name for the next. So the few cells that could
    be mended are first tried alone. All this repeats the lesson's work, but not its imports,
    builds and other first-time costs.
    """
    after_run_all, modes, faults = dict(lesson.namespace), torch_modes(), []
    for cells in [*([cell] for cell in cells_that_borrow(lesson)), lesson.cells[::-1]]:
        for cell in cells:
            if changes := changes_when_run_again(lesson, cell):
                how = "alone" if len(cells) == 1 else "going backwards"
                faults += [f"\nCode cell {cell.number}, {how}: {cell.source[:70]!r}", *changes]
        lesson.namespace.update(after_run_all)
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    assert torch_modes() == modes


class LessonTests(pytest.Module):
    def collect(self):
        yield from super().collect()
        for name, check in self.shared_tests():
            yield pytest.Function.from_parent(self, name=f"test_{name}", callobj=check)

    def shared_tests(self):
        if exercises_of(LESSON_TESTS.fullmatch(self.path.name)[1]):
            yield "exercises", check_exercises
        for number, answer in enumerate(getattr(self.obj, "RIGHT", ())):
            check = partial(check_right_answer, answer=answer)
            yield f"another_right_answer_passes[{answer[0]}-{number}]", check
        for number, (answer, words) in enumerate(getattr(self.obj, "WRONG", ())):
            check = partial(check_wrong_answer, answer=answer, words=words)
            yield f"a_wrong_answer_is_told_why[{answer[0]}-{number}]", check
        yield "cells_run_again", check_cells_run_again


def pytest_pycollect_makemodule(module_path, parent):
    if LESSON_TESTS.fullmatch(module_path.name):
        return LessonTests.from_parent(parent, path=module_path)
    return None
