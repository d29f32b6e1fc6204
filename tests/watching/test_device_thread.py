"""For a GPU, backward runs on a thread of its own, which numbers the nodes that it makes from 0.

Here a new thread stands in for it. It gets a copy of the modes, as the real one does.
"""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.utils import _python_dispatch as dispatch

from gradclinic import graph, memory, step_through
from gradclinic.internals import modes

ENGINE = torch.autograd._engine_run_backward


def as_torchs(function):
    """So that its lines are not taken for the program's."""
    function.__code__ = function.__code__.replace(co_filename=torch.autograd.__file__)
    return function


@as_torchs
def with_modes(stack, dispatch_stack, args, kwargs):
    for mode in stack:
        modes.insert_mode(mode)
    for mode in dispatch_stack:
        dispatch._push_mode(mode)
    try:
        return ENGINE(*args, **kwargs)
    finally:
        for _ in dispatch_stack:
            dispatch._pop_mode()
        for mode in stack:
            modes.remove_mode(mode)


@as_torchs
def on_a_devices_thread(*args, **kwargs):
    if threading.current_thread().name.startswith("device") or modes.is_transforming():
        return ENGINE(*args, **kwargs)
    with ThreadPoolExecutor(1, "device") as thread:
        stacks = modes.function_modes(), dispatch._get_current_dispatch_mode_stack()
        return thread.submit(with_modes, *stacks, args, kwargs).result()


def here_and_there(monkeypatch, describe):
    yield describe()
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", on_a_devices_thread)
    yield describe()


def penalty():
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))
    x = torch.ones(3, 2, requires_grad=True)
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    return slope.square().sum()


def test_a_penaltys_graph_lists_each_node_after_its_inputs(monkeypatch):
    here, there = here_and_there(monkeypatch, lambda: repr(graph(penalty())))
    rows = [re.findall(r"#(\d+)", line) for line in there.splitlines() if line.startswith("#")]
    assert len(rows) == here.count("\n#") + here.startswith("#") > 8
    assert all(int(each) < int(number) for number, *inputs in rows for each in inputs)


def test_a_penalty_is_stepped_through_the_same(monkeypatch):
    def steps():
        return sorted(step_through(lambda: penalty().backward()).sentences)

    here, there = here_and_there(monkeypatch, steps)
    assert there == here


def test_memory_made_on_that_thread_belongs_to_the_line_of_backward(monkeypatch):
    def training():
        loss = nn.Linear(512, 512)(torch.ones(1, 512)).sum()
        loss.backward()

    here, there = here_and_there(monkeypatch, lambda: memory(training).lines)
    assert there == here and any("loss.backward()" in line for line in there)
