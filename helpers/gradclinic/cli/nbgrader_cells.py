"""Notebook cells in nbgrader's format, which is metadata and two marker lines."""

import json
import textwrap
from typing import Any

Cell = dict[str, Any]
TEST_IMPORTS = "import sys\nfrom contextlib import redirect_stderr"


def prose(text: str) -> Cell:
    return {"cell_type": "markdown", "metadata": {}, "source": text}


def given(name: str, code: str) -> Cell:
    """Code that nbgrader puts back as it was, before it marks."""
    return _code(name, code, locked=True)


def answer(name: str, code: str) -> Cell:
    return _code(name, code, solution=True)


def test(name: str, exercise: str, attempt: str, first: str = "") -> Cell:
    """nbgrader gives the point unless the cell raises or writes to stderr, as a warning does."""
    code = (
        f"{first}with redirect_stderr(sys.stdout):\n"
        f"    reply = {exercise}.check({attempt})\n"
        "assert reply.passed, reply.message"
    )
    return _code(name, code, grade=True, locked=True, points=1)


def solution(code: str, indent: str = "") -> str:
    """In the students' version nbgrader puts `raise NotImplementedError()` in place of this."""
    return textwrap.indent(f"### BEGIN SOLUTION\n{code}\n### END SOLUTION", indent)


def notebook(cells: list[Cell], metadata: dict[str, Any]) -> bytes:
    numbered = [
        cell | {"id": f"cell-{number}", "source": cell["source"].splitlines(keepends=True)}
        for number, cell in enumerate(cells)
    ]
    content = {"cells": numbered, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}
    return (json.dumps(content, indent=1, ensure_ascii=False, sort_keys=True) + "\n").encode()


def _code(name: str, code: str, **role: object) -> Cell:
    plain = dict.fromkeys(["grade", "locked", "solution", "task"], False)
    return {
        "cell_type": "code",
        "execution_count": None,
        "metadata": {"nbgrader": {"grade_id": name, "schema_version": 3, **plain, **role}},
        "outputs": [],
        "source": code,
    }
