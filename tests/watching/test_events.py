"""What a listener is told about an ordinary training loop."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradclinic.watching.events import Listener
from gradclinic.watching.record import Record
from gradclinic.watching.session import Session


class Diary(Listener):
    def __init__(self):
        self.entries = []

    def module_called(self, module, part):
        self.entries.append(f"{part.name} training={module.training}")

    def optimizer_made(self, holder):
        self.entries.append(f"made: {holder.site.code}")

    def grads_cleared(self, leaves, site):
        self.entries.append(f"cleared {leaves.bit_count()}")

    def scaler_called(self, call):
        self.entries.append(f"scaler.{call.method}")

    def recomputed(self, first, again):
        self.entries.append("recomputed")

    def after_backward(self, backward):
        self.entries += ["backward"] * (backward.outer is None)

    def before_step(self, step):
        self.entries.append(f"step with {len(step.updates)} gradients")


@pytest.mark.parametrize("with_layers", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_the_events_of_one_step_in_order(reentrant, with_layers):
    record, diary = Record(), Diary()
    record.announces_layers = with_layers
    record.listen(diary)
    session = Session(record, lambda: None)
    session.start(eager=False)
    try:
        net, scaler = nn.Sequential(nn.Linear(2, 2).eval()), torch.amp.GradScaler("cpu")
        sgd = torch.optim.SGD(net.parameters())
        sgd.zero_grad()
        out = checkpoint(net, torch.ones(2, requires_grad=True), use_reentrant=reentrant)
        scaler.scale(out.sum()).backward()
        scaler.step(sgd)
        scaler.update()
    finally:
        session.remove_hooks()
        session.stop(None)
    forward = ["net training=True", *["net.0 training=False"] * with_layers]
    assert diary.entries == [
        "made: sgd = torch.optim.SGD(net.parameters())",
        "cleared 2",
        *forward,
        "scaler.scale",
        *forward,
        "recomputed",
        "backward",
        "scaler.step",
        "scaler.unscale_",
        "step with 2 gradients",
        "scaler.update",
    ]
