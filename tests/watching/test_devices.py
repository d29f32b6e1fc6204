"""What watch() does differently on a GPU, through stand-ins. tests/gpu has the real thing."""

import gc
import json
import re
import weakref
from contextlib import suppress

import pytest
import torch
from tests.checks.test_programs import blamed_line, programs, watched
from tests.watching.test_device_thread import here_and_there, on_a_devices_thread
from torch import nn

from gradclinic import watch
from gradclinic.course import small_unet, unet_inputs
from gradclinic.inspecting import readings, values
from gradclinic.internals import modes
from gradclinic.watching.checks import bad_index


@pytest.fixture
def waits(monkeypatch):
    """Host tensors pass for a device's, whose values can only be fetched. Lists the fetches."""
    fetched = []
    monkeypatch.setattr(values, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(readings, "download", lambda numbers: fetched.append(1) or numbers.tolist())
    return fetched


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_unet_step_waits_once(waits, monkeypatch, dtype):
    unet, inputs = small_unet(), unet_inputs(batch=1, size=8)
    optimizer = torch.optim.SGD(unet.parameters(), 1e-3)
    items = []
    monkeypatch.setattr(torch.Tensor, "item", lambda t: items.append(1) or t.tolist())
    with watch() as report:
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16, enabled=dtype is torch.float16):
                loss = unet(*inputs).sample.float().square().mean()
            loss.backward()
            optimizer.step()
        assert (len(waits), items) == (3, [])
    assert report.findings == [] and report.blind_spots == []


# A device's error cannot be caught and forgotten.
PROGRAMS = [p for p in programs(("broken_", "cautioned_", "healthy_")) if "index_tried" not in p.id]
CATCHING = [p for p in programs(("broken_", "cautioned_", "healthy_")) if "index_tried" in p.id]


def same_on_both_threads(monkeypatch, program):
    """Returns the report, once it is known not to depend on the thread that runs backward."""
    reports = list(here_and_there(monkeypatch, lambda: watched(program)[1]))
    here, there = (re.sub(r"[\d,]+ operations", "", str(each)) for each in reports)
    assert there == here
    return reports[0]


@pytest.mark.parametrize(("kind", "program"), CATCHING)
def test_a_devices_thread_keeps_the_report_of_a_caught_error(monkeypatch, kind, program):
    same_on_both_threads(monkeypatch, program)


@pytest.mark.parametrize(("kind", "program"), PROGRAMS)
def test_late_values_keep_the_verdict_and_a_devices_thread_keeps_the_report(
    waits, monkeypatch, kind, program
):
    expected = [(kind, blamed_line(program))] if program.__name__.startswith("broken") else []
    report = same_on_both_threads(monkeypatch, program)
    assert [(f.kind, f.line) for f in report.findings] == expected, str(report)
    is_cautioned = kind in [caution.kind for caution in report.cautions]
    assert expected or is_cautioned == program.__name__.startswith("cautioned"), str(report)


def failing_device(numbers):
    raise torch.AcceleratorError("CUDA error: device-side assert triggered")


@pytest.mark.parametrize("runs_backward", [True, False])
def test_a_devices_error_reaches_the_program(waits, monkeypatch, runs_backward):
    monkeypatch.setattr(readings, "download", failing_device)
    with pytest.raises(torch.AcceleratorError), watch() as report:
        loss = torch.ones(2, requires_grad=True).log().sum()
        if runs_backward:
            loss.backward()
    assert "itself failed" not in str(report) and "no findings" not in str(report)
    assert modes.function_modes() == []


def test_autocast_on_mps_counts_as_autocast(monkeypatch):
    monkeypatch.setattr(modes, "HAS_MPS", True)
    torch.set_autocast_enabled("mps", True)
    try:
        assert modes.any_autocast_enabled()
    finally:
        torch.set_autocast_enabled("mps", False)
    assert not modes.any_autocast_enabled()


def test_a_step_inside_backward_on_the_devices_thread(monkeypatch):
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", on_a_devices_thread)
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([second.weight], 0.1)

    def step(_):
        optimizer.step()

    second.weight.register_post_accumulate_grad_hook(step)
    with suppress(RuntimeError), watch() as report:
        second(first(torch.ones(1, 2)) * second.weight.detach()).sum().backward()
    assert report.findings[0].story[1].code == "optimizer.step()" and report.blind_spots == []


def test_of_weights_in_one_storage_the_right_one_is_named():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    flat = torch.randn(12)
    for layer, part in zip(model, flat.split(4), strict=True):  # As cuDNN lays out an RNN.
        layer.weight.data = part.view(2, 2)
    with suppress(RuntimeError), watch() as report:
        loss = model(torch.ones(1, 2)).sum()
        nn.init.zeros_(model[1].weight)
        loss.backward()
    assert report.findings[0].summary.startswith("model.1.weight [2, 2] was overwritten")


def _cudnn_rnn_flatten_weight(weights):
    """The real one does the same in C++, where a function mode cannot follow."""
    if torch.overrides.has_torch_function(weights):
        return torch.overrides.handle_torch_function(_cudnn_rnn_flatten_weight, weights, weights)
    flat = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, flat.split(4), strict=True):
        weight.set_(part.view(2, 2))
    return flat


def test_weights_are_followed_when_cudnn_packs_them():
    with suppress(RuntimeError), watch() as report:
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        optimizer = torch.optim.SGD(model[1].parameters())
        for step in range(3):
            with torch.no_grad():
                _cudnn_rnn_flatten_weight(list(model.parameters()))
            optimizer.zero_grad()
            loss = model(torch.ones(1, 2)).sum()
            loss.backward(retain_graph=True)
            optimizer.step()
            if step == 2:
                loss.backward()
    (finding,) = report.findings
    assert finding.summary.startswith("model.1.weight [2, 2] was overwritten")
    assert finding.story[1].code == "optimizer.step()"


def test_a_bad_index_is_named_from_what_arrived_before_the_device_failed(waits, monkeypatch):
    """Here each lookup passes, its extremes stay in flight, and the error comes at the wait."""
    in_flight = []

    def send(mailbox, numbers):
        in_flight.append((arrived := torch.zeros_like(numbers), numbers))
        return arrived

    def wait_and_fail(numbers):
        for arrived, sent in in_flight[:2]:  # The third was queued behind the failing kernel.
            arrived.copy_(sent)
        failing_device(numbers)

    class Unchecked(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            args = (args[0] % 5, *args[1:]) if func is nn.functional.embedding else args
            return func(*args, **kwargs or {})

    monkeypatch.setattr(readings.Mailbox, "send", send)
    monkeypatch.setattr(readings, "download", wait_and_fail)
    table = nn.Embedding(5, 2)
    with pytest.raises(torch.AcceleratorError) as caught, Unchecked(), watch() as report:
        good = table(torch.tensor([4]))
        bad = table(torch.tensor([7]))
        (good + bad + table(torch.tensor([9]))).sum().backward()
    (finding,) = report.findings
    assert "index 7" in finding.summary and finding.story[-1].code.startswith("bad = ")
    assert "index 7" in caught.value.__notes__[0]


def test_nothing_waits_while_a_cuda_graph_is_captured(waits, monkeypatch):
    model, x = nn.Linear(2, 1), torch.ones(1, 2)
    with watch():
        loss = model(x).exp().sum()
        with monkeypatch.context() as capture:
            capture.setattr(values, "is_capturing", lambda: True)
            loss.backward()
        assert waits == []
    assert waits == [1]


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("is_capture_watched", [False, True])
def test_steps_between_replays_do_not_reuse_gradients(monkeypatch, is_scaled, is_capture_watched):
    """A replay runs no Python, so it fills the same gradients and moves no counter."""
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", enabled=is_scaled)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def capture():
        scaler.scale(model(torch.ones(1, 2)).sum()).backward()

    def replay(graph):
        with modes.without_function_modes():
            for weight in model.parameters():
                weight.grad.data.uniform_()

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay)
    is_capture_watched or capture()
    with watch() as report:
        is_capture_watched and capture()
        for _ in range(4):
            torch.cuda.CUDAGraph.replay(None)
            scaler.step(optimizer)
            scaler.update()
    assert report.findings + report.cautions == [], str(report)
    assert report.blind_spots == ["What ran when a CUDA graph was replayed."]


def test_lookups_share_one_block_of_pinned_memory_that_is_never_freed(waits, monkeypatch):
    """Torch aborts the process if such a block is freed after a kernel has failed."""
    blocks, zeros, block_of = [], torch.zeros, readings._host_block

    def pinned(shape, is_pinned):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "zeros", lambda *args, pin_memory, **more: zeros(*args, **more))
            blocks.append(weakref.ref(block := block_of(shape, True)))
        return block

    monkeypatch.setattr(readings, "_host_block", pinned)
    monkeypatch.setattr(bad_index, "MAX_IN_FLIGHT", 4)
    large, small = nn.Embedding(50, 2), nn.Embedding(2, 2)
    with watch() as report:
        for index in range(50):
            with torch.inference_mode(index == 0):
                large(torch.tensor([index])), small(torch.tensor([1], dtype=torch.int32))
    assert report.findings == [] and report.blind_spots == []
    del report
    gc.collect()
    assert [block() is not None for block in blocks] == [True]


@pytest.mark.parametrize("is_raised_by_the_program", [True, False])
def test_the_report_is_whole_though_a_failed_device_answers_nothing(
    waits, monkeypatch, is_raised_by_the_program
):
    """On a card even asking whether a graph is being captured raises the sticky error."""
    model, x = nn.Linear(2, 1), torch.ones(1, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(torch.AcceleratorError) as caught, watch() as report:
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
        model(x).exp()  # Its size is still to be fetched.
        monkeypatch.setattr(readings, "download", failing_device)
        for question in "is_capturing", "is_readable":
            monkeypatch.setattr(values, question, lambda *_: failing_device(None))
        if is_raised_by_the_program:
            failing_device(None)
    told = json.loads(report.to_json())
    assert [each["kind"] for each in told["findings"]] == ["zero-grad"] and told["complete"]
    assert told["blind_spots"] == ["The values that were on the device when it failed."]
    assert caught.value.__notes__ == [str(report)] and report._repr_html_()


def test_a_write_that_torch_refuses_is_not_also_called_silent():
    """cuDNN saves an RNN's weights twice: each by itself, and all as one flat tensor."""
    hidden = torch.ones(2, requires_grad=True) * 2
    with suppress(RuntimeError), watch() as report:
        loss = (hidden * hidden.data).sum() + (hidden * hidden).sum()
        hidden += 1
        loss.backward()
    assert [each.kind for each in report.findings] == ["inplace-write"]
