"""When to probe, and what the probes have found."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gradclinic.inspecting import values
from gradclinic.inspecting.source import Site
from gradclinic.internals import by_hand, modes
from gradclinic.internals.autograd import Node, sequence_number
from gradclinic.internals.batch_size import batch_size_of
from gradclinic.internals.by_hand import Edge
from gradclinic.internals.messages import is_device_error
from gradclinic.watching.loop.backward import Backward
from gradclinic.watching.loop.events import LoopListener
from gradclinic.watching.loop.forward import Forward
from gradclinic.watching.loop.infos import ModuleInfo
from gradclinic.watching.loop.journal import Journal
from gradclinic.watching.loop.probing import sending, tokens
from gradclinic.watching.loop.probing.passes import EntryPoint, ProbedPass, first_tensor, place_of
from gradclinic.watching.loop.probing.samples import SampleProbe
from gradclinic.watching.loop.probing.targets import NextTokenFacts, facts_of

STEPS_BETWEEN = 3  # A layer that starts at zero, as LoRA's does, hides everything at first.
MAX_PASSES, MAX_LOSSES = 16, 4
MIXING, LEAKS = "Whether samples mix", "Whether a position sees its own target"


class Probes(LoopListener):
    """Each model is probed in its first step with gradients, and once more a little later."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.next_token: dict[Site, NextTokenFacts] = {}  # by the line that calls backward
        self._due: WeakKeyDictionary[ModuleInfo, float] = WeakKeyDictionary()
        self._running: ProbedPass | None = None
        self._passes: list[ProbedPass] = []  # since the latest backward
        self._loader_rows: int | None = None
        self._failed: list[str] = []  # the questions whose probes raised, before this backward

    def note_batch(self, iterator: object, batch: object) -> None:
        first, size = first_tensor(batch), batch_size_of(iterator)
        self._loader_rows = size if first is not None and first.shape[0] == size else None

    def before_forward(self, forward: Forward) -> None:
        self._running, journal, info = None, self._journal, forward.info
        clock = journal.steps or journal.backwards // 8  # A program may have no optimizer.
        if clock < self._due.get(info, 0) or not (info.leaves and torch.is_grad_enabled()):
            return
        given = first_tensor([*forward.args, *forward.kwargs.values()])
        is_first = info not in self._due
        self._due[info] = clock + STEPS_BETWEEN if is_first else math.inf
        if given is not None and not modes.is_transforming():
            self._running = ProbedPass(journal.sites.here(), tuple(given.shape), self._loader_rows)
            if place := place_of(given):
                self._running.entries.append(EntryPoint(place, tuple(given.shape)))
            forward.shows_layers = True

    def layer_returned(
        self, forward: Forward, module: nn.Module, info: ModuleInfo, output: object
    ) -> None:
        if self._running and not modes.is_transforming():
            site = self._journal.sites.here()._replace(library=None)
            self._running.note_layer(module, info.name, forward.layer_args, output, site)

    def after_forward(self, forward: Forward) -> None:
        finished, self._running = self._running, None
        if finished is None:
            return
        module, output = forward.module, forward.output
        finished.note_layer(module, forward.info.name, forward.args, output, finished.site)
        if (result := first_tensor(output, with_history=True)) is not None:
            finished.output = place_of(result)
        self._passes = [*self._passes[1 - MAX_PASSES :], finished]

    def before_backward(self, backward: Backward) -> None:
        self._failed.clear()
        if not (self._passes and backward.fills_gradients and backward.losses):
            return
        passes, self._passes = self._passes, []
        nodes = {sequence_number(node): node for node in backward.nodes}
        with torch.no_grad(), values.unseen():
            for each in passes:
                self._ask(MIXING, self._probe_samples, each, nodes, backward)
            for loss, targets in list(tokens.losses_in(nodes))[:MAX_LOSSES]:
                self._ask(LEAKS, self._probe_tokens, loss, targets, passes, backward)

    def closing(self) -> None:
        self._running, self._passes = None, []

    def _probe_samples(
        self, during: ProbedPass, nodes: dict[int, Node], backward: Backward
    ) -> None:
        if during.output is None or during.output.node not in nodes:
            return
        first = min([during.first_node, *(entry.place.node for entry in during.entries)])
        own = {n: node for n, node in nodes.items() if first <= n <= during.output.node}
        probe = SampleProbe(during, Edge(nodes[during.output.node], during.output.result), own)
        if probe.has_suspects:
            device = _harmless_device(backward)
            if mixing := probe.run(device):
                self._journal.emit("samples_mixed", mixing, backward)

    def _probe_tokens(
        self, loss: Node, given: Tensor, passes: list[ProbedPass], backward: Backward
    ) -> None:
        lookups = tokens.lookups_behind(loss, passes)
        # A text classifier has one target for each row. Reading them would only wait for a GPU.
        if not any(1 / 2 <= given.numel() / each.tokens.numel() <= 2 for each in lookups):
            return
        targets = tokens.scored_targets(loss, given)
        if by_hand.is_unreduced(loss):
            _harmless_device(backward)
            targets = tokens.without_masked(targets, loss, backward.losses)
        if (found := tokens.match(lookups, targets)) is None:
            return
        lookup, fits = found
        if fits[0].shift:  # With no shift, only a probe can show that it predicts tokens in turn.
            self._note_facts(backward, facts_of(fits[0], fits[0].shift, self._journal.step))
        _harmless_device(backward)
        layers = [layer.nodes for each in passes for layer in each.sequence_layers]
        if (sight := tokens.probe(loss, lookup, fits, layers)) is None:
            return
        if sight.first < sight.last <= sight.target:
            shift = sight.target - sight.last
            self._note_facts(backward, facts_of(sight.alignment, shift, self._journal.step))
        self._journal.emit("target_probed", sight, backward)

    def _note_facts(self, backward: Backward, facts: NextTokenFacts) -> None:
        self.next_token[backward.site.own_line] = facts

    def _ask(self, question: str, probe: Callable[..., None], *args: object) -> None:
        """Run a probe, or say why it gave no answer.

        It is not a @contextmanager. On Python 3.13, an error that one of those catches ends up in
        a reference cycle, and its traceback would keep this step's tensors.
        """
        try:
            probe(*args)
        except sending.Declined as reason:
            self._journal.cannot_see(f"{question}: {reason}. Use dependence().")
        except torch.OutOfMemoryError:
            self._journal.cannot_see(f"{question}: {sending.LITTLE_MEMORY}. Use dependence().")
        except RuntimeError as error:
            if is_device_error(error):
                raise
            # If the graph is broken, the program's own backward will raise, and be explained.
            self._failed.append(question)

    def after_backward(self, backward: Backward) -> None:
        while self._failed:
            self._journal.cannot_see(f"{self._failed.pop()}: the probe failed. Use dependence().")


def _harmless_device(backward: Backward) -> torch.device:
    """The device to probe on. It raises Declined if there is any risk."""
    device = backward.losses[0].device
    if not values.is_readable(backward.losses[0]):
        raise sending.Declined("the loss is not an ordinary tensor")
    sending.require_harmless(backward.nodes, device)
    return device
