"""What one run came to, as text and as HTML."""

import io
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, TextIO

from gradclinic.stepping.stepper import Stepper
from gradclinic.views.style import ABSENT, FAULT, HEALTHY, WRITTEN
from gradclinic.views.table import Mark
from gradclinic.views.text import text_form
from gradclinic.widgets.panels import (
    code_html,
    describe_warning,
    error_line,
    panel_html,
    shorten,
    value_html,
)

MAX_SUMMARY = 130


@dataclass(repr=False)
class Outcome:
    settings: dict[str, str]  # Each toggle's label.
    code: str = ""  # The plain PyTorch that the toggles stand for.
    value: Any = None  # What the function returned.
    error: BaseException | None = None
    error_line: str = ""
    text: str = ""  # What it printed, then what it returned apart from pictures and tables.
    views: list[Any] = field(default_factory=list)  # Those pictures and tables.
    warnings: list[str] = field(default_factory=list)
    findings: list[Any] = field(default_factory=list)
    cautions: list[Any] = field(default_factory=list)
    blind_spots: list[str] = field(default_factory=list)
    watched: bool = False
    refused: bool = False  # The device cannot run these settings, and `error` says why.

    def keep(self, value: Any) -> None:
        """Note what the function returned, while its device is still there to be read."""
        self.value = value
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, Stepper) and part.error is not None:  # It raises nothing itself.
                self.error, self.error_line = part.error, error_line(part.error)
            if hasattr(part, "_repr_html_"):
                self.views.append(part)
            elif part is not None:
                self.text += f"{part:.6g}\n" if isinstance(part, float) else f"{part!s}\n"

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep what the block prints, warns and raises. In a callback all three would be lost."""
        printed = _ThreadOutput(sys.stdout)
        with redirect_stdout(printed), warnings.catch_warnings(record=True) as caught:
            try:
                yield
            except (Exception, SystemExit) as error:
                self.error, self.error_line = error, error_line(error)
        self.text = (printed.getvalue() + self.text).rstrip()
        self.warnings = list(dict.fromkeys(describe_warning(str(w.message)) for w in caught))

    @property
    def verdict(self) -> Mark:
        if self.refused:
            return Mark(f"Not run: {self.settings['device']} does not support this", ABSENT)
        if self.error is not None:
            return Mark(f"Raises {type(self.error).__name__}", FAULT)
        if self.findings:
            return Mark("Runs, but with a finding", WRITTEN)
        if self.cautions:
            return Mark("Runs, but with a caution", WRITTEN)
        if self.blind_spots:
            return Mark("Runs, not fully checked", ABSENT)
        # A run with no findings can still be wrong, so it gets no tick.
        return Mark("Runs, no findings", ABSENT) if self.watched else Mark("Runs", HEALTHY)

    @property
    def summary(self) -> str:
        """One line, for a table of outcomes."""
        if self.error is not None:
            first_line = str(self.error).strip().partition("\n")[0]
            return shorten(re.split(r"(?<=[a-z)])\. ", first_line)[0], MAX_SUMMARY)
        words = self.text.replace("\n", "; ")
        if not words and self.views:
            view = self.views[0]
            words = getattr(view, "caption", "") or str(view).partition("\n")[0]
        return shorten(words, MAX_SUMMARY)

    @text_form
    def __repr__(self) -> str:
        verdict = self.verdict if self.watched or self.error else ""
        parts = [
            verdict,
            self._error_text(),
            self.text,
            *self.views,
            *self.findings,
            *self.cautions,
        ]
        return "\n".join(filter(None, map(str, [*parts, *chain(*self._notes()), self.code])))

    def _repr_html_(self) -> str:
        said = code_html(self.text) + code_html(self._error_text())
        simulated = "(on the simulated GPU)" if self.settings.get("device") == "simulated" else ""
        parts = [panel_html(self.verdict, simulated, said) if self.watched or self.error else said]
        parts += map(value_html, [*self.views, *self.findings, *self.cautions])
        parts += (code_html("\n".join(notes)) for notes in self._notes())
        if self.code:
            code = code_html(self.code, whole=True)
            parts.append(panel_html(Mark("In plain PyTorch", ABSENT), "", code))
        return "".join(parts)

    def _error_text(self) -> str:
        return "" if self.error is None else f"{str(self.error).strip()}\n{self.error_line}".strip()

    def _notes(self) -> tuple[list[str], list[str]]:
        blind = [f"Not seen: {spot}" for spot in self.blind_spots]
        return [f"Warning: {warning}" for warning in self.warnings], blind


class _ThreadOutput(io.StringIO):
    """Collects what this thread prints. sys.stdout is shared, so other threads pass through."""

    def __init__(self, elsewhere: TextIO) -> None:
        super().__init__()
        self._owner, self._elsewhere = threading.get_ident(), elsewhere

    def write(self, text: str) -> int:
        mine = threading.get_ident() == self._owner
        return super().write(text) if mine else self._elsewhere.write(text)
