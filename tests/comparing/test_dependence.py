"""dependence(), against what each layer is known to do and against autograd's Jacobian."""

import inspect
import random
from collections import UserDict, namedtuple
from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gradclinic import dependence, watch


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def blamed(fn):
    source, first = inspect.getsourcelines(fn)
    return next(first + n for n, line in enumerate(source) if line.endswith("# blame\n"))


def by_jacobian(fn, x, axis):
    jacobian = torch.autograd.functional.jacobian(fn, x).abs()
    rows = jacobian.movedim([axis, jacobian.dim() - x.dim() + axis], [0, 1])
    return rows.flatten(2).sum(2) > 0


LATER = torch.ones(5, 5, dtype=torch.bool).triu(1)
LAYERS = {
    "linear": lambda: nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 3)),
    "lstm": lambda: nn.LSTM(8, 6),
    "lstm, batch first": lambda: nn.LSTM(8, 6, batch_first=True),
    "both ways": lambda: nn.GRU(8, 6, batch_first=True, bidirectional=True),
    "encoder": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
    "batch norm": lambda: nn.BatchNorm1d(5),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", LAYERS)
def test_the_matrix_is_that_of_the_jacobian(name, axis):
    layer, x = LAYERS[name](), torch.randn(4, 5, 8)

    def fn(x):
        return layer(x)[0] if isinstance(layer, nn.RNNBase) else layer(x)

    assert torch.equal(dependence(fn, x, axis).moved, by_jacobian(fn, x, axis))


def softmax_over_the_batch(x):
    print(x - x.mean(0))  # It mixes rows, but leads nowhere.
    h = x.reshape(-1, 8).tanh().view(x.shape)
    weights = h.softmax(0)  # blame
    return (weights * h).sum(1)


def view_for_transpose(x):
    time_first = x.transpose(0, 1).contiguous()
    back = time_first.view(len(x), 5, 8)  # blame
    return back.flatten(1).exp()


def write_through_a_view(x):
    out = x.sin()
    out[1:].add_(x[:-1])
    return out * 2  # blame


def own_norm(x):
    h = x.cos()
    centred = h - h.mean(0)  # blame
    return centred.relu()


@pytest.mark.parametrize("rows", [4, 8, 70])
@pytest.mark.parametrize("fn", [softmax_over_the_batch, view_for_transpose, own_norm])
def test_it_names_the_line_where_samples_meet(fn, rows):
    found = dependence(fn, torch.randn(rows, 5, 8))
    assert not found.is_diagonal and (found.file, found.line) == (__file__, blamed(fn))
    assert f"test_dependence.py, line {found.line}" in repr(found)


def test_a_write_through_a_view_is_named_where_it_first_shows():
    found = dependence(write_through_a_view, torch.randn(6, 3))
    assert found.is_causal and found.line == blamed(write_through_a_view)


@pytest.mark.parametrize("rows", [2, 5])
def test_across_time_it_names_the_layer_that_looks_ahead_and_not_the_first_attention(rows):
    embed = nn.Embedding(9, 8)
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True)

    def model(ids, mask):
        h = embed(ids)
        h = (h @ h.mT).masked_fill(LATER, -torch.inf).softmax(-1) @ h
        h = layer(h, mask)  # blame
        return h.tanh()

    ids = torch.randint(9, (rows, 5))
    healthy = dependence(model, (ids, LATER), axis=1)
    assert healthy.is_causal and not healthy.is_diagonal
    assert "Positions first meet" in repr(healthy) and "row" not in repr(healthy)
    for mask in None, LATER.T:
        found = dependence(model, (ids, mask), axis=-1)
        assert not found.is_causal and found.line == blamed(model)
        assert "inside torch/nn/modules" in repr(found)


def test_dropout_and_batch_norm_leave_no_trace():
    model = nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.BatchNorm1d(9))
    x, before = torch.randn(6, 3), deepcopy(model.state_dict())
    states, given = (torch.get_rng_state(), random.getstate()), x.clone()
    assert dependence(lambda x: model[:2](x.mul_(random.random())), x).is_diagonal
    assert dependence(lambda x: model(x), x).moved.all()
    assert all(torch.equal(before[name], each) for name, each in model.state_dict().items())
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert torch.equal(x, given) and model.training
    assert dependence(model.eval(), x).is_diagonal


def test_buffers_are_put_back_when_the_function_raises():
    norm = nn.BatchNorm1d(3)
    with pytest.raises(ZeroDivisionError):
        dependence(lambda x: (norm(x), 1 / 0), torch.randn(4, 3))
    assert norm.num_batches_tracked == 0 and not nn.modules.module._global_forward_pre_hooks


Pair = namedtuple("Pair", "ids mask")


@dataclass(frozen=True)
class Sample:
    ids: torch.Tensor
    mask: torch.Tensor


def test_batches_and_outputs_may_be_nested():
    embed = nn.Embedding(9, 4)
    ids, mask = torch.randint(2, 9, (3, 6)), (torch.arange(6) < 4).long().expand(3, 6)

    def pooled(ids, mask):
        h = (embed(ids) * mask[..., None]).sum(1)
        return {"loss": h.sum(), "scores": [h, h.argmax(1)], "name": "a model"}

    for fn, batch in [
        (pooled, (ids, mask)),
        (pooled, {"mask": mask, "ids": ids}),
        (pooled, UserDict(ids=ids, mask=mask)),
        (pooled, Pair(ids, mask)),
        (lambda batch: pooled(*batch), [ids, mask]),
        (lambda batch: pooled(**batch), {"ids": ids, "mask": mask}),
        (lambda sample: pooled(sample.ids, sample.mask), Sample(ids, mask)),
    ]:
        assert dependence(fn, batch).is_diagonal
        positions = dependence(fn, batch, axis=1)
        assert positions.moved.tolist() == [[True] * 4 + [False] * 2] and not positions.is_causal
        assert "depends on 4 of the 6 positions" in positions.summary
        assert "Left alone" in repr(positions)


def test_a_time_first_model_may_move_the_batch_to_the_front():
    lstm = nn.LSTM(3, 7)
    assert dependence(lambda x: lstm(x)[0][-1], torch.randn(5, 4, 3), axis=1).is_diagonal


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64, torch.uint8])
def test_other_dtypes(dtype):
    x = (torch.rand(4, 6) * 9).to(dtype)
    assert dependence(lambda x: x * 2, x).is_diagonal
    assert not dependence(lambda x: x + x.flip(0), x).is_causal


def test_rounding_is_not_dependence_and_a_masked_score_hides_nothing():
    def by_fft(x):
        return torch.fft.irfft(torch.fft.rfft(x, 16) * torch.fft.rfft(torch.ones(8), 16))[:, :8]

    assert dependence(by_fft, torch.randn(2, 8), axis=1).is_causal
    masked = dependence(lambda x: F.pad(x.softmax(0), (0, 1), value=-1e9), torch.randn(3, 4))
    assert masked.moved.all()


def test_a_large_batch_costs_no_more_runs_and_every_output_is_looked_at():
    runs = []
    found = dependence(lambda x: runs.append(1) or x + x.roll(1, 0), torch.randn(1000, 3))
    assert len(runs) == 36 and found.moved.shape == (1000, 32) and not found.is_diagonal
    assert "Only 32 of the 1,000 rows" in repr(found) and len(repr(found).splitlines()) < 45
    assert found.picture().png


def test_the_text_the_picture_and_the_truth_value():
    found = dependence(lambda x: x.cumsum(0) if 1 < 2 else "<b>", torch.randn(3, 2))
    assert repr(found).splitlines()[1:5] == ["  0 1 2", "0 # . .", "1 # # .", "2 # # #"]
    assert "<img" in found._repr_html_() and "&lt; 2" in found._repr_html_()
    with pytest.raises(TypeError, match="is_diagonal"):
        bool(found)


def test_an_output_that_never_moves_is_not_called_a_diagonal():
    found = dependence(torch.zeros_like, torch.randn(3, 2))
    assert not (found.is_diagonal or found.is_causal) and "No output moved" in found.summary


def test_inside_a_watch_it_adds_no_finding():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Softmax(0))
    with watch() as report:
        found = dependence(model, torch.randn(4, 3))
    assert found.operation == "softmax" and report.findings == []


X, COUNTER = torch.randn(3, 4), iter(range(99))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((X, X), TypeError, "fn must be a model or a function"),
        ((torch.sin, [1.0, 2.0]), TypeError, "This list has none"),
        ((torch.sin, X.to_sparse()), TypeError, "sparse"),
        ((torch.sin, X, 2), ValueError, "has no axis 2"),
        ((torch.sin, X, "time"), TypeError, "whole number"),
        ((torch.sin, X[:1]), ValueError, "two rows or more"),
        ((torch.sin, torch.full((3, 4), 7)), ValueError, "only one token"),
        ((lambda x: x.sum().item(), X), TypeError, "returned a float"),
        ((lambda x: x * torch.nan, X), ValueError, "all NaN"),
        ((lambda x: x + next(COUNTER), X), ValueError, "two different outputs"),
        ((lambda x: x[x != X[0, 0]], X), ValueError, "shape of fn's output changed"),
    ],
)
def test_bad_input_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        dependence(*arguments)
