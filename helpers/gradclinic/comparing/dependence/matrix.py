"""What dependence() found, as text and as a picture."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradclinic.inspecting.source import Site, place_name
from gradclinic.views import html
from gradclinic.views.picture import Picture, new_figure, picture
from gradclinic.views.style import ABSENT, FAULT, HEALTHY, INK, PAPER, SAVED
from gradclinic.views.text import text_form
from gradclinic.views.words import shorten, some_of

MAX_TICKS = 16
LEGEND = [("its own", HEALTHY), ("an earlier one", SAVED), ("a later one", FAULT)]


@dataclass(frozen=True, repr=False, eq=False)
class Dependence:
    moved: Tensor  # [row of the output, each of `tried`]; one row if the output lacks the axis
    tried: list[int]  # the rows of the input that were changed, one at a time
    rows: int
    axis: int
    changed: list[str]  # the tensors that those rows were changed in
    left: list[str]  # and the batch's others
    site: Site | None = None  # where two rows first meet
    operation: str = ""

    @property
    def has_rows(self) -> bool:
        """Whether the output has a row for each of the input's."""
        return len(self.moved) == self.rows

    @property
    def is_diagonal(self) -> bool:
        """Something moved, and each output depends on no row but its own."""
        return self.is_causal and not self.on_earlier.any()

    @property
    def is_causal(self) -> bool:
        """Something moved, and no output depends on a later row."""
        return self.has_rows and bool(self.moved.any()) and not self.on_later.any()

    @property
    def on_earlier(self) -> Tensor:
        return self.moved & (self._distance > 0)

    @property
    def on_later(self) -> Tensor:
        return self.moved & (self._distance < 0)

    @property
    def _distance(self) -> Tensor:
        outputs = torch.arange(len(self.moved), device="cpu")
        return outputs[:, None] - torch.tensor(self.tried, device="cpu")

    @property
    def file(self) -> str | None:
        return self.site.file if self.site else None

    @property
    def line(self) -> int | None:
        return self.site.line if self.site else None

    def __bool__(self) -> bool:
        raise TypeError("Ask for .is_diagonal across samples, or for .is_causal across time.")

    @property
    def _unit(self) -> str:
        """A reader thinks of the rows of a batch, but of the positions of a sequence."""
        return "position" if self.axis else "row"

    @property
    def summary(self) -> str:
        unit = self._unit
        if not self.moved.any():
            return f"No output moved, whichever {unit} was changed."
        if not self.has_rows:
            used = f"{int(self.moved.sum())} of the {len(self.tried)} {unit}s that were changed"
            return f"The output depends on {used}."
        if self.is_diagonal:
            return f"Each output depends only on its own {unit}."
        if self.is_causal:
            return f"Outputs depend on earlier {unit}s, and on no later one."
        if not self.on_earlier.any():
            return f"Outputs depend on later {unit}s, and on no earlier one."
        return f"Outputs depend on both earlier and later {unit}s."

    @property
    def _notes(self) -> list[str]:
        notes, unit = [], self._unit
        if site := self.site:
            event = f"A later {unit} first reaches an earlier one"
            if self.is_causal:
                event = f"{unit.capitalize()}s first meet"
            notes.append(f"{event} at {site.place}, in {self.operation}: `{shorten(site.code)}`")
            if site.library:
                code = shorten(Site(*site.library).code)
                notes.append(f"  inside {place_name(*site.library)}: `{code}`")
        elif not self.has_rows:
            notes.append(f"The output is drawn whole: it has no axis of length {self.rows}.")
        elif self.moved.any() and not self.is_diagonal:
            notes.append(f"The line at which {unit}s meet was not found.")
        if len(self.tried) < self.rows:
            notes.append(f"Only {len(self.tried)} of the {self.rows:,} {unit}s were changed.")
        if self.left:
            notes.append(f"Changed: {some_of(self.changed)}. Left alone: {some_of(self.left)}.")
        return notes

    @property
    def _grid(self) -> str:
        """Of a large batch it has the outputs of the rows that were tried, and a few that mix."""
        mixing = (self.on_earlier | self.on_later).any(1).nonzero()[:4, 0].tolist()
        shown = sorted({*self.tried, *mixing}) if self.has_rows else [0]
        labels = [str(row) if self.has_rows else "all" for row in shown]
        margin, width = max(map(len, labels)), len(str(self.tried[-1])) + 1
        lines = [" " * margin + "".join(f"{row:{width}}" for row in self.tried)]
        for label, row in zip(labels, shown, strict=True):
            cells = ("#" if each else "." for each in self.moved[row].tolist())
            lines.append(label.rjust(margin) + "".join(cell.rjust(width) for cell in cells))
        across = f"Across: the {self._unit} that was changed, along axis {self.axis}."
        return "\n".join([f"{across} Down: the output. # moved.", *lines])

    @text_form
    def __repr__(self) -> str:
        return "\n".join([self._grid, self.summary, *self._notes])

    def _repr_html_(self) -> str:
        notes = "".join(f"<div>{html.prose(note)}</div>" for note in self._notes)
        return f"<div>{self.picture()._repr_html_()}{notes}</div>"

    def picture(self) -> Picture:
        from matplotlib.colors import ListedColormap
        from matplotlib.patches import Patch

        columns, rows = len(self.tried), len(self.moved)
        figure = new_figure(5.4, 3.2 if self.has_rows else 1.3, layout="constrained")
        axes = figure.subplots()
        codes = self.moved.int()
        if self.has_rows:
            codes = codes + self.on_earlier + 2 * self.on_later
            patches = [Patch(color=colour, label=words) for words, colour in LEGEND]
            axes.legend(handles=patches, title="depends on", frameon=False, loc=(1.03, 0.6))
        colours = ListedColormap([PAPER, *(colour for _, colour in LEGEND)])
        edges = [each - 0.5 for each in range(max(rows, columns) + 1)]
        x, y = edges[: columns + 1], edges[: rows + 1]
        mesh = axes.pcolormesh(x, y, codes.tolist(), cmap=colours, vmin=0, vmax=3)
        if rows <= 2 * MAX_TICKS:
            mesh.set(edgecolor=ABSENT, linewidth=0.3)
        axes.invert_yaxis()
        ticks = range(0, columns, 1 if self.rows <= MAX_TICKS else -(-columns // 8))
        axes.set_xticks(ticks, [str(self.tried[each]) for each in ticks], size=8)
        ticks = range(0, rows, -(-rows // MAX_TICKS))
        axes.set_yticks(ticks, [str(each) if self.has_rows else "all" for each in ticks], size=8)
        axes.set_xlabel(f"{self._unit} that was changed (axis {self.axis})", color=INK)
        axes.set_ylabel("output that moved" if self.has_rows else "output", color=INK)
        return picture(figure, self.summary, self._grid)
