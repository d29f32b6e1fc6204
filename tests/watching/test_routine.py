"""A watch takes a short path for routine calls. It must miss nothing."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradclinic import watch
from gradclinic.watching import effects, recorder

FAULTS = {
    "inplace=True": ("inplace-write", lambda h, norm: F.relu(h.tanh(), inplace=True)),
    "a write after silu": ("inplace-write", lambda h, norm: F.silu(h) + h.add_(1)),
    "a write after a norm": ("inplace-write", lambda h, norm: norm(h) + h.add_(1)),
    "a NaN as a factor": ("nonfinite", lambda h, norm: h * math.nan),
    "a NaN as a keyword": ("nonfinite", lambda h, norm: F.pad(h, (0, 1), value=math.nan)),
    "a NaN as a divisor": ("nonfinite", lambda h, norm: h / math.nan),
    "dividing by zero": ("nonfinite", lambda h, norm: h / 0),
    "dividing by a tiny number": ("nonfinite", lambda h, norm: h / 1e-44),
    "dividing a number": ("nonfinite", lambda h, norm: 2 / h.relu()),
    "a NaN in the data": ("nonfinite", lambda h, norm: norm(torch.full_like(h, math.nan) / 255)),
    "adding .item()": ("graph-cut", lambda h, norm: h.mean() + h.square().mean().item()),
}


def findings(late):
    """Of a loop that is healthy for two steps."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, 8), nn.LayerNorm(8)])
    layer, norm = model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch() as report:
        for step in range(4):
            optimizer.zero_grad()
            hidden = layer(torch.randn(16, 4))
            try:
                (late(hidden, norm) if step > 1 else F.silu(norm(hidden)) / 2).mean().backward()
            except RuntimeError:
                break
            optimizer.step()
    assert json.loads(report.to_json())["complete"]
    return [(each.kind, str(each)) for each in [*report.findings, *report.cautions]]


@pytest.mark.parametrize("name", FAULTS)
def test_a_late_fault_is_told_as_on_the_long_path(name, monkeypatch):
    kind, late = FAULTS[name]
    short = findings(late)
    monkeypatch.setattr(recorder, "runs_as_written", lambda: False)
    assert short == findings(late) and [each for each, _ in short] == [kind]


def test_activations_and_norms_take_the_short_path(monkeypatch):
    long, note = [], effects.note
    monkeypatch.setattr(effects, "note", lambda *args: long.append(args[1].name) or note(*args))
    assert findings(lambda h, norm: F.silu(norm(h)) * 0.5) == []
    assert [long.count(name) for name in ("linear", "layer_norm", "silu", "mul")] == [1, 1, 0, 0]
