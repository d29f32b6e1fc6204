import re

import pytest
import torch

from gradclinic import compare_gradients, graph, step_through
from gradclinic.stepping.player.stills import boxes_at

pytestmark = pytest.mark.filterwarnings("ignore:distutils")  # torchviz's own


def test_the_loop_under_every_toggle(lesson):
    learnt = {}
    for outcome in lesson.sweep("three_steps"):
        carry, retain = outcome.settings.values()
        kinds = [finding.kind for finding in outcome.findings]
        if carry != "keep the history":
            assert outcome.error is None and kinds == [] and len(outcome.views[0]) == 5, outcome
            learnt.setdefault(carry, set()).add(outcome.text)
        elif retain == "True":
            assert "inplace operation" in str(outcome.error) and kinds[0] == "inplace-write"
        else:
            assert "a second time" in str(outcome.error) and kinds[0] == "graph-freed"
    (detached,), (afresh,) = learnt.values()
    assert detached != afresh


def test_what_the_prose_says_about_the_printed_steps(lesson):
    assert [lesson.output.count(f"training step {t} is done") for t in (1, 2, 3)] == [3, 1, 0]
    assert "Backward stopped at #3 TanhBackward0, which needs" in lesson.output
    assert "is at version 2; expected version 1" in lesson.output
    assert re.findall(r"  The gradients (\w+)", lesson.output) == ["agree", "differ", "differ"]


def test_the_line_in_the_key_picture_lies_between_the_two_steps(lesson):
    story = step_through(lesson["train"])._story
    boxes = [box for box in boxes_at(story, story.pages[-1]) if box.numbers]
    sections = [[box.numbers for box in boxes if box.section == i] for i in (0, 1)]
    assert sections == [["#1", "#2", "#3"], ["#6", "#7", "#8", "#9", "#10"]]


def test_the_retained_graph_fails_on_the_weight_that_the_second_step_saved(lesson):
    last = step_through(lesson["train"], retain_graph=True).sentences[-1]
    assert "#6 MulBackward0, which saved `w` at version 1 and finds version 2" in last


def test_a_retained_graph_grows_and_is_right_for_two_losses_of_one_pass(lesson):
    w, _, hidden = lesson["start"]()
    hidden, first = lesson["step"](w, hidden, 0)
    _, second = lesson["step"](w, hidden, 1)
    assert len(graph(second)) > len(graph(first))
    summed = torch.autograd.grad(first + second, w, retain_graph=True)
    first.backward(retain_graph=True)
    second.backward()
    torch.testing.assert_close([w.grad], summed)


@pytest.mark.parametrize("got", [1, 1.00001, 1.001, 0, -1, float("nan"), float("inf"), None])
def test_the_short_comparison_gives_the_librarys_verdict(lesson, got):
    found = [None, torch.ones(2), None if got is None else got * torch.ones(3)]
    wanted = [None, torch.ones(2), torch.ones(3)]
    for pair in (found, wanted), (wanted, found):
        if got != float("inf") or pair[0] is found:  # An infinite reference is no reference.
            assert lesson["gradients_agree"](*pair) == bool(compare_gradients(*pair))


def test_torchviz_has_the_colours_in_the_table(lesson):
    source = lesson["make_dot"](lesson["z"], lesson["names"], show_saved=True).source
    colours = dict(re.findall(r'label="(\w+)[^"]*" fillcolor=(\w+)', source))
    assert (colours["w"], colours["other"]) == ("lightblue", "orange") and "green" in colours["z"]


LEAVES = """
def leaves(result):
    def visit(node):
        {guard}
        if hasattr(node, "variable"):
            return [{found}]
        return [leaf for parent, _ in node.next_functions{first} for leaf in visit(parent)]
    return visit(result.grad_fn)
"""
GUARD = "if node is None: return []"
LEAVES_ONCE = """
def leaves(result):
    seen, level = set(), [result.grad_fn]
    for _ in range({depth}):
        level = [parent for node in level for parent, _ in node.next_functions{first} if parent]
        for node in level:
            if hasattr(node, "variable") and node not in seen:
                seen.add(node)
                yield node.variable
"""
CHUNKS = """
def train(lstm, optimizer, chunks):
    state = None
    for x, target in chunks:
        output, state = lstm(x, state)
        {clear}
        try:
            {loss}.{backward}
        except {ignored}:
            pass
        optimizer.step()
        state = {carry}
"""
FIT = """
def fit(embed, head, optimizer, words, target):
    vectors = embed(words){cut}
    for _ in range(3):
        {inside}
        optimizer.zero_grad()
        (head(vectors) - target).square().mean().backward({options})
        optimizer.step()
"""
FIT_WITH_CLOSURE = """
def fit(embed, head, optimizer, words, target):
    def closure():
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(head(embed(words)), target).backward()
    for _ in range(3):
        optimizer.step(closure)
"""
MSE, DETACHED = "(output - target).square().mean()", "[part.detach() for part in state]"
AGAIN = "vectors = embed(words)"


def leaves(guard=GUARD, found="node.variable", first=""):
    return "01-leaves", LEAVES.format(guard=guard, found=found, first=first)


def leaves_once(depth=99, first=""):
    return "01-leaves", LEAVES_ONCE.format(depth=depth, first=first)


def chunks(carry, backward="backward()", loss=MSE, ignored="()", clear="optimizer.zero_grad()"):
    return "01-chunks", CHUNKS.format(**locals())


def fit(cut="", options="", inside=""):
    return "01-outside", FIT.format(**locals())


WRONG = [
    (leaves(), "got ['a', 'a', 'b']"),
    (leaves(guard=""), "has the node None"),
    (leaves(found="node"), "leaf tensors themselves"),
    (leaves(first="[:1]"), "got ['a']"),
    (leaves_once(depth=3), "got []"),
    (leaves_once(first="[:2]"), "torch.stack"),
    (chunks("state", ignored="RuntimeError"), "gradients are wrong"),
    (chunks("state", "backward(retain_graph=True)", ignored="RuntimeError"), "are wrong"),
    (chunks("[torch.zeros_like(part) for part in state]"), "gradients are wrong"),
    (chunks("state[0].detach(), state[0].detach()"), "gradients are wrong"),
    (chunks(DETACHED, clear=""), "gradients are wrong"),
    (chunks(DETACHED, loss="(output - target).abs().mean()"), "Keep the same loss"),
    (fit(cut=".detach().requires_grad_()"), "`embed` gets no gradient"),
    (fit(cut=".detach()", options="retain_graph=True"), "`embed` gets no gradient"),
    (fit(cut=".clone()", options="retain_graph=True"), "gradients are wrong"),
    (fit(inside=AGAIN + ".data"), "`embed` gets no gradient"),
    (fit(inside=AGAIN + "; head.requires_grad_(False)"), "`head` gets no gradient"),
    (chunks("state"), "a second time"),
    (chunks("state[0].detach(), state[1]"), "a second time"),
    (chunks("state", "backward(retain_graph=True)"), "optimizer has changed"),
    (chunks("None"), "gradients are wrong"),
    (chunks("None", "detach().requires_grad_().backward()"), "no weight gets a gradient"),
    (fit(), "a second time"),
    (fit(cut=".detach()"), "`embed` gets no gradient"),
    (fit(options="retain_graph=True"), "gradients are wrong"),
]


RIGHT = [
    leaves_once(),
    chunks("tuple(part.detach().clone() for part in state)"),
    chunks("[part.data for part in state]", clear="lstm.zero_grad(set_to_none=False)"),
    chunks("[torch.tensor(part.tolist()) for part in state]"),
    chunks(DETACHED, loss="torch.nn.functional.mse_loss(output, target)"),
    chunks(DETACHED, "backward(retain_graph=True)"),
    fit(inside=AGAIN),
    fit(inside="vectors = embed.weight[words]"),
    ("01-outside", FIT_WITH_CLOSURE),
]
