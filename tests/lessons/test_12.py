import re

import pytest
import torch
from torch._dynamo.utils import CleanupManager
from torch.utils.checkpoint import CheckpointError

from gradclinic import compare_gradients, watch
from gradclinic.course import exercise


@pytest.fixture(scope="module", autouse=True)
def forget_compilations(lesson):
    """Dynamo would later delete its own names from the lesson's namespace, which is then empty."""
    yield
    torch.compiler.reset()
    CleanupManager.instance.clear()


def test_the_unet_keeps_its_loss_and_the_lesson_says_whether_it_keeps_its_gradients(lesson):
    losses = re.findall(r"^loss (\S+)", lesson.output, re.MULTILINE)
    assert len(losses) == 3 and len(set(losses)) == 1
    verdict = lesson["unet_verdict"]
    assert bool(verdict) == ("has repaired this" in lesson.output)
    assert verdict or verdict.error > 0.2
    unet = lesson["lora_unet"]()
    unet.enable_gradient_checkpointing()
    with watch(show=False) as report:
        lesson["unet_gradients"](unet, **lesson["half"])
    assert [f.kind for f in report.findings] == ([] if verdict else ["checkpoint-mismatch"])


def test_the_hook_and_the_finding_show_the_two_scales(lesson):
    assert re.search(r"forward\n.* scale 0.5\nbackward\n.* scale 1.0\n", lesson.output)
    finding = str(lesson["report"].findings[0])
    assert "given 1.0 in place of 0.5" in finding and "* self.scale" in finding
    assert len(lesson["verdict"].differing) == 5
    assert "batches seen after one step: 2" in lesson.output


def test_every_change_with_every_kind_of_checkpoint(lesson):
    for outcome in lesson.sweep("try_out"):
        forward, run = outcome.settings.values()
        kinds = [finding.kind for finding in outcome.findings]
        if (forward, run) == ("written_weight", "plain"):
            assert "inplace operation" in str(outcome.error) and kinds == ["inplace-write"]
        elif run == "plain" or forward in ("unchanged", "dropout"):
            assert "agree" in outcome.text and kinds == [], outcome
        elif (forward, run) == ("eval_too_soon", "checkpointed"):
            assert isinstance(outcome.error, CheckpointError) and kinds == ["checkpoint-mismatch"]
            before, after = map(int, re.findall(r": (\d+)", str(outcome.error))[:2])
            assert after == before - 1
        else:
            assert "differ" in outcome.text and kinds == ["checkpoint-mismatch"], outcome


def test_the_picture_shows_two_different_runs(lesson):
    first, second = map(torch.tensor, lesson["inputs_seen"])
    assert (first - second).abs().max() > 0.1


def test_only_the_reentrant_kind_needs_an_input_that_requires_grad(lesson):
    assert re.findall(r"=(\w+): the block has a gradient: (\w+)", lesson.output) == [
        ("False", "True"),
        ("True", "False"),
    ]
    assert "Warning: None of the inputs have requires_grad=True" in lesson.output
    assert lesson["last"].weight.grad.any()


def test_the_two_repairs_work_and_the_two_options_do_not(lesson):
    right = lesson["right"][lesson["half_scale"]]
    verdicts = [bool(compare_gradients(each, right)) for each in lesson["attempts"].values()]
    assert verdicts == [True, True, False, False]


def test_compiling_hides_the_fault_until_a_graph_break(lesson):
    right, eager, compiled, broken, forced = re.findall(r"^(-?0\.\d{4})  ", lesson.output, re.M)
    assert right == compiled != eager == broken == forced
    assert "fullgraph=True raises: Data-dependent branching" in lesson.output


def test_the_advice_for_compiled_code(lesson):
    compiled, w = lesson["compiled"], torch.zeros(1, requires_grad=True)
    both = compiled(lambda w: ((2 * w).sum(), w.sqrt().sum()))(w + 1)
    assert both[0].grad_fn is both[1].grad_fn
    sum(both).backward()
    assert w.grad.item() == 2.5
    (slope,) = torch.autograd.grad(compiled(lambda w: (w**3).sum())(w), w, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        slope.backward()


def test_eager_shows_the_line_of_the_nan(lesson):
    def distance(a):
        squares = a.square().sum(1)
        return squares.sqrt().mean()

    with watch(show=False, eager=True) as report:
        lesson["compiled"](distance)(torch.zeros(2, 3, requires_grad=True)).backward()
    (finding,) = report.findings
    assert finding.kind == "nonfinite" and "squares.sqrt()" in finding.story[0].code


def test_the_answer_to_the_report(lesson):
    def switching(block, run, x):
        outputs = []
        for block.scale in 0.5, 2.0:
            outputs.append(run(block, x))
        return torch.cat(outputs)

    def backward_before_switching(block, run, x):
        block.scale = 0.5
        (run(block, x).square().mean() / 2).backward()
        block.scale = 2.0
        return run(block, x) / 2**0.5

    gradients, checkpointed = lesson["gradients"], lesson["checkpointed"]
    right = gradients(switching, lesson["plain"])
    assert not compare_gradients(gradients(switching, checkpointed), right)
    assert compare_gradients(gradients(backward_before_switching, checkpointed), right)


def judge(old, new):
    solution = exercise("12-judge").solution().code
    assert old in solution
    return "12-judge", solution.replace(old, new)


def drop(before="", inside="", out="x + branch(x) * keep", call="checkpointed(block, x)"):
    lines = ["def drop_path(branch, x, generator):", f"    {before}", "    def block(x):"]
    lines += [f"        {inside}", f"        return {out}", f"    return {call}"]
    return "12-drop", "\n".join(lines)


def layers(call):
    return "12-layers", f"def f(layers, x):\n  for layer in layers:\n    x = {call}\n  return x"


DRAW = "keep = torch.rand(len(x), 1, generator=generator) > 0.5"
STATE = "state = generator.get_state()"
FROM_A_COPY = DRAW.replace("=generator", "=torch.Generator().set_state(state)")
ONCE = DRAW.replace("keep = ", "keep = vars(branch).get('keep'); keep = branch.keep = ")
LATE, OWN = "lambda h: h + layer(h).tanh()", "lambda h, layer=layer: h + layer(h).tanh()"
EACH_NUMBER = """
def wrong_gradients(model, loss_of):
    def loss_with(values, index, change):
        values[index] += change
        torch.manual_seed(1)
        loss = loss_of()
        values[index] -= change
        return loss.item()

    torch.manual_seed(1)
    weights, wrong = dict(model.named_parameters()), set()
    gradients = torch.autograd.grad(loss_of(), list(weights.values()), materialize_grads=True)
    for name, gradient in zip(weights, gradients):
        values = weights[name].data.view(-1)
        for index, claimed in enumerate(gradient.flatten()):
            slope = (loss_with(values, index, 1e-6) - loss_with(values, index, -1e-6)) / 2e-6
            if abs(slope - claimed) > 1e-6:
                wrong.add(name)
    return wrong
"""
WRONG = [
    (judge("torch.manual_seed(0)", "pass"), "the same mask"),
    (judge(" + 1e-8", ""), "absolute error"),
    (judge("weight.detach().copy_(start)", "pass"), "back where it was"),
    (judge("wrong.append(name)", "pass"), "private generator"),
    (judge("wrong.append(name)", "wrong = ['0.bias', '0.weight']"), "half of its gradient"),
    (judge("wrong.append(name)", "wrong.append(weight)"), "list of names"),
    (drop(inside=DRAW), "gradients are wrong"),
    (drop(inside=DRAW, call="reentrant(block, x)"), "gradients are wrong"),
    (drop(inside=DRAW, call="block(x)"), "Keep the checkpoint"),
    (drop(inside=DRAW, call="checkpointed(block, x).detach()"), "has no graph"),
    (drop(inside=DRAW, call="block(x).detach().requires_grad_()"), "gradients are wrong"),
    (drop(before=DRAW, out="x.detach() + branch(x) * keep"), "gradients are wrong"),
    (drop(before=DRAW, call="None"), "Return a tensor"),
    (drop(inside="keep = 1"), "output has changed"),
    (drop(inside="keep = torch.rand(len(x), 1) > 0.5"), "output has changed"),
    # Each of these four uses a mask again that it has used before.
    (drop(inside=f"generator.manual_seed(generator.initial_seed()); {DRAW}"), "output has changed"),
    (drop(before=STATE, inside=FROM_A_COPY), "output has changed"),
    (drop(before=STATE, inside=f"generator.set_state(state); {DRAW}"), "second training step"),
    (drop(before=f"{ONCE} if keep is None else keep"), "second training step"),
    (layers(f"checkpointed({LATE}, x)"), "gradients are wrong"),
    (layers(f"reentrant({LATE}, x)"), "gradients are wrong"),
    (layers(f"unchecked({LATE}, x)"), "gradients are wrong"),
    (layers(f"checkpointed({OWN}, x.detach())"), "gradients are wrong"),
    (layers("checkpointed(layer, x).tanh()"), "output has changed"),
    (layers("x + layer(x).tanh()"), "Keep the checkpoint"),
]
RIGHT = [
    ("12-judge", EACH_NUMBER),
    drop(before=DRAW),
    drop(before=DRAW, call="reentrant(block, x)"),
    drop(before=DRAW, call="x + checkpointed(branch.forward, x) * keep"),
    drop(before=DRAW, out="torch.where(keep, x + branch(x), x)"),
    drop(before=f"{STATE}; {DRAW}", inside=FROM_A_COPY),
    layers(f"checkpointed({OWN}, x)"),
    layers("checkpointed(partial(lambda f, h: h + f.forward(h).tanh(), layer), x)"),
    layers("x + reentrant(layer, x).tanh()"),
]
