import pytest
import torch

from gradclinic import graph, step_through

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
    assert [lesson.output.count(f"step {t} done") for t in range(3)] == [3, 1, 0]
    assert "w.grad is 2.0" in lesson.output and "step 4: backward ran 17 nodes" in lesson.output
    assert "Backward stopped at #3 TanhBackward0, which needs" in lesson.output
    assert "is at version 2; expected version 1" in lesson.output


def test_the_retained_graph_fails_on_the_weight_that_step_1_saved(lesson):
    last = step_through(lesson["train"], retain_graph=True).sentences[-1]
    assert "#6 MulBackward0, which saved `w` at version 1 and finds version 2" in last


def test_saved_tensors_grow_with_the_batch(lesson):
    assert lesson["eight"] > 3 * lesson["one"] > 0


def test_torchviz_cannot_show_what_a_freed_graph_saved(lesson):
    result = torch.ones(1, requires_grad=True).exp()
    result.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        lesson["make_dot"](result, show_saved=True)
    assert graph(result).fault == "ExpBackward0"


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
CHUNKS = """
def train(lstm, optimizer, chunks):
    state = None
    for x, target in chunks:
        output, state = lstm(x, state)
        optimizer.zero_grad()
        (output - target).square().mean().{backward}
        optimizer.step()
        state = {carry}
"""
FIT = """
def fit(embed, head, optimizer, words, target):
    vectors = embed(words){cut}
    for _ in range(3):
        optimizer.zero_grad()
        (head(vectors) - target).square().mean().backward({options})
        optimizer.step()
"""


def leaves(guard=GUARD, found="node.variable", first=""):
    return "01-leaves", LEAVES.format(guard=guard, found=found, first=first)


def chunks(carry, backward="backward()"):
    return "01-chunks", CHUNKS.format(carry=carry, backward=backward)


def fit(cut="", options=""):
    return "01-outside", FIT.format(cut=cut, options=options)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (leaves(), "got ['a', 'a', 'b']"),
        (leaves(guard=""), "has the node None"),
        (leaves(found="node"), "leaf tensors themselves"),
        (leaves(first="[:1]"), "got ['a']"),
        (chunks("state"), "a second time"),
        (chunks("state[0].detach(), state[1]"), "a second time"),
        (chunks("state", "backward(retain_graph=True)"), "optimizer has changed"),
        (chunks("None"), "gradients are wrong"),
        (chunks("None", "detach().requires_grad_().backward()"), "no weight gets a gradient"),
        (fit(), "a second time"),
        (fit(cut=".detach()"), "`embed` gets no gradient"),
        (fit(options="retain_graph=True"), "gradients are wrong"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else value,
)
def test_a_wrong_answer_is_told_why(lesson, answer, words):
    reply = lesson.check(*answer)
    assert reply.status == "wrong" and words in str(reply), reply


def test_another_right_answer_passes(lesson):
    assert lesson.check(*chunks("tuple(part.detach().clone() for part in state)")).passed
