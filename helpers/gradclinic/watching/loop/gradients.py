"""The ledger of gradients: for each weight, whether its .grad was filled, used or cleared."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from gradclinic.inspecting.source import Site
from gradclinic.watching.loop.backward import Backward
from gradclinic.watching.loop.infos import Leaf
from gradclinic.watching.loop.journal import Journal
from gradclinic.watching.loop.leaves import Leaves
from gradclinic.watching.loop.scaling import Scaling
from gradclinic.watching.loop.steps import ScalerCall, Step
from gradclinic.watching.loop.uses import ANY_OPTIMIZER, Update, Uses


@dataclass
class BackwardLine:
    """What became of the gradients from one line's backward passes.

    The counts leave out gaps, in which the program may have used gradients in a way of its own.
    """

    site: Site
    latest: set[Leaf] = field(default_factory=set)  # the weights that its latest pass reached,
    waiting: set[Leaf] = field(default_factory=set)  # and those that no update has taken yet
    ever_reached: set[Leaf] = field(default_factory=set)
    reaches_an_input: bool = False  # whose gradient may be all that the program wants
    summed: int = 0  # passes since the last update or clearing
    was_ever_used: bool = False
    times_used: int = 0
    times_wasted: int = 0  # Its gradients were cleared, unused and unread,
    cleared_at: Site | None = None  # most recently by this line,
    is_lost: bool = False  # and no step has come since.
    steps: int = 0  # of its weights,
    steps_without_it: int = 0  # and those that came straight after such a loss


class Discard(NamedTuple):
    """Gradients that were cleared before any update took them."""

    computed_at: Site
    cleared_at: Site
    leaves: set[Leaf]
    time: int


class Gradients:
    def __init__(self, journal: Journal, leaves: Leaves) -> None:
        self._journal, self._leaves = journal, leaves
        # At any time in the run:
        self.ever_filled: set[Leaf] = set()  # by a backward, or by the program with more than zeros
        self.ever_stepped: set[Leaf] = set()  # It had a gradient at a step.
        self.ever_discarded: set[Leaf] = set()  # Its gradient was cleared before any step took it.
        self.ever_assigned: set[Leaf] = set()  # The program put a tensor of its own in .grad.
        self.last_step_with_any = 0
        # Now:
        self.filled: set[Leaf] = set()  # since it was last cleared,
        self.unused: set[Leaf] = set()  # and no step has taken it
        self.read: set[Leaf] = set()  # by the program, since the last backward or step
        self.behind_a_flat_node: set[Leaf] = set()  # Only zeros reach it, as through round().
        self.uses = Uses(journal)
        self.scaling = Scaling(journal)

        self.lines: dict[Site, BackwardLine] = {}
        self.latest_line: BackwardLine | None = None
        self.last_backward: Site | None = None
        self.last_discard: Discard | None = None
        self._is_stepping = False  # LBFGS uses each gradient that its closure computes.
        self._steppers = 0

    def may_have_been_read(self, leaves: set[Leaf]) -> set[Leaf]:
        return leaves if self._journal.is_in_a_gap else leaves & self.read

    def backward_begins(self, backward: Backward) -> None:
        if backward.accumulates:
            self.uses.note_additions(backward)
            self.scaling.backward_begins(backward)

    def backward_ended(self, backward: Backward) -> None:
        backward.reached -= self.behind_a_flat_node & backward.reached
        self.ever_filled |= backward.reached
        if backward.outer is not None:
            backward.outer.reached |= backward.reached
        if not backward.accumulates:
            return
        self.read, self.last_backward = set(), backward.site
        self.unused |= backward.reached
        if backward.outer is None:
            self.scaling.backward_ended(backward)
            self._note_line(backward)

    def _note_line(self, backward: Backward) -> None:
        line = self.lines.get(backward.site) or BackwardLine(backward.site)
        self.lines[backward.site] = line
        weights = backward.reached & self._leaves.weights
        line.ever_reached |= weights
        if not self._is_stepping:
            self.filled |= backward.reached
            line.latest = line.waiting = weights
            line.reaches_an_input |= len(weights) < len(backward.reached)
            line.summed += 1
            self.latest_line = line

    def cleared(self, leaves: set[Leaf], site: Site) -> None:
        self.ever_discarded |= self.unused & leaves
        for line in self._lines_waiting_for(leaves):
            self.last_discard = Discard(line.site, site, line.latest, self._journal.time)
            line.waiting, line.summed = line.waiting - leaves, 0
            is_own_use = self.may_have_been_read(line.latest) or line.latest & self.ever_assigned
            if not (line.waiting or is_own_use):
                line.times_wasted, line.cleared_at, line.is_lost = line.times_wasted + 1, site, True
        self._drop(leaves)

    def assigned(self, leaf: Leaf) -> None:
        """What the program puts there may have been worked out from the backward, by hooks."""
        self.ever_assigned.add(leaf)
        for line in self._lines_waiting_for({leaf}):
            line.waiting = line.waiting - {leaf}
        self._drop({leaf})

    def scaler_called(self, call: ScalerCall) -> None:
        self.scaling.scaler_called(call)
        if call.optimizer:  # The scaler may skip their step, and rightly.
            for line in self._lines_waiting_for(call.optimizer.leaves):
                line.waiting = line.waiting - call.optimizer.leaves

    def may_all_have_changed(self) -> None:
        """The replay of a CUDA graph can overwrite any gradient unseen."""
        self.uses.clear()
        self.scaling.forget_what_may_have_been_cleared()

    def step_begins(self, step: Step) -> None:
        self._is_stepping = True
        self.ever_stepped |= step.leaves
        if step.leaves:
            self.last_step_with_any = self._journal.step
        self.uses.note_repeats(step.info, step.gradients)
        if unexplained := list(step.leaves - self.ever_filled):
            gradients = [step.gradients[leaf] for leaf in unexplained]
            self._journal.readings.sizes(gradients, partial(self._note_if_set, unexplained))
        for line in () if self._journal.is_in_a_gap else self.lines.values():
            if not line.latest.isdisjoint(step.info.leaves):
                line.steps += 1
                line.steps_without_it += line.is_lost
                line.is_lost = False

    def _note_if_set(self, leaves: list[Leaf], sizes: list[float]) -> None:
        self.ever_filled |= {leaf for leaf, size in zip(leaves, sizes, strict=True) if size}

    def closure_returned(self, step: Step) -> None:
        self.uses.mark(step.info, Update(step.site), step.gradients_now())

    def step_ended(self, step: Step) -> None:
        self._is_stepping, self.read = False, set()
        self._steppers += not step.info.steps
        self.unused -= step.leaves
        self.scaling.step_ended(step)
        self.uses.mark(step.info, self._update(step.site, step.leaves), step.gradients)
        line, self.latest_line = self.latest_line, None
        if line and self._steppers > 1:
            # A generator's loss also leaves gradients in the critic that it went back through.
            self.uses.mark(ANY_OPTIMIZER, Update(step.site, line.site), _gradients_of(line.latest))

    def used_by_hand(self, leaf: Leaf, gradient: Tensor, site: Site) -> None:
        self.uses.mark(site.own_line, self._update(site, {leaf}), {leaf: gradient})

    def _update(self, site: Site, leaves: set[Leaf]) -> Update:
        lines = self._lines_waiting_for(leaves)
        update = Update(site, passes=max((line.summed for line in lines), default=0))
        for line in lines:
            line.waiting, line.summed, line.was_ever_used = set(), 0, True
            line.times_used += not self._journal.is_in_a_gap
        return update

    def _lines_waiting_for(self, leaves: set[Leaf]) -> list[BackwardLine]:
        return [line for line in self.lines.values() if not line.waiting.isdisjoint(leaves)]

    def _drop(self, leaves: set[Leaf]) -> None:
        self.filled -= leaves
        self.unused -= leaves
        self.uses.drop(leaves)
        self.scaling.drop(leaves)

    def forget(self, leaves: set[Leaf]) -> None:
        self._drop(leaves)
        for kept in (
            self.ever_filled,
            self.ever_discarded,
            self.ever_assigned,
            self.behind_a_flat_node,
        ):
            kept -= leaves


def _gradients_of(leaves: Iterable[Leaf]) -> dict[Leaf, Tensor]:
    found = {leaf: getattr(leaf.tensor(), "grad", None) for leaf in leaves}
    return {leaf: gradient for leaf, gradient in found.items() if gradient is not None}
