import math
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

KINDS = {
    "late_head": "not-trained",
    "copied_model": "not-trained",
    "plain_list": "not-trained",
    "never_cleared": "zero-grad",
    "cleared_too_late": "zero-grad",
    "softmax_first": "loss-input",
    "left_in_eval": "wrong-mode",
    "healthy": None,
}


@pytest.fixture(scope="module")
def outcomes(lesson):
    return {tuple(outcome.settings.values()): outcome for outcome in lesson.sweep("try_out")}


def percent(outcome):
    return int(outcome.text.partition("%")[0])


def test_each_fault_is_named_under_both_optimizers(outcomes):
    assert {fault for fault, _ in outcomes} == KINDS.keys()
    for (fault, _), outcome in outcomes.items():
        said = outcome.cautions if fault == "left_in_eval" else outcome.findings
        assert [each.kind for each in said] == [KINDS[fault]] * (fault != "healthy"), outcome
        assert said == outcome.findings + outcome.cautions and outcome.error is None


def test_adam_hides_four_faults_and_sgd_two_of_those(outcomes):
    def hidden(optimizer):
        return {f for f in KINDS if KINDS[f] and percent(outcomes[f, optimizer]) > 90}

    assert hidden("Adam") == {"late_head", "plain_list", "softmax_first", "left_in_eval"}
    assert hidden("SGD") == {"late_head", "plain_list"}
    healthy = percent(outcomes["healthy", "Adam"])
    assert healthy == pytest.approx(95, abs=1)
    assert all(percent(outcomes[fault, "Adam"]) >= healthy - 2 for fault in hidden("Adam"))


def test_every_weight_moves_in_three_of_the_faults(outcomes):
    whole = {f for (f, _), o in outcomes.items() if o.views[0].caption == "7 of 7 weights moved."}
    assert whole == {"healthy", "never_cleared", "softmax_first", "left_in_eval"}


def test_the_account_has_two_heads_and_no_other_model_of_the_notebook(lesson):
    assert re.fullmatch(
        r"5 of 9 weights moved; 2 were in no optimizer \(see .*line 8\); 2 were never used.",
        lesson["report"].weights().caption,
    )
    assert re.search(
        r"head.weight +has_gradient=True +in_optimizer=False +moved=False", lesson.output
    )


def test_a_plain_list_is_missed(lesson, capsys):
    model, optimizer, step = lesson["plain_list"](lesson["adam"])
    lesson["across_a_step"](model, optimizer, step)
    printed = capsys.readouterr().out
    assert printed.count("moved=True") == 5 and "middle" not in printed and "False" not in printed


@pytest.mark.parametrize("assign", [False, True])
def test_only_an_assigning_load_makes_new_tensors(lesson, capsys, assign):
    model, optimizer, step = lesson["healthy"](lesson["sgd"])
    model.load_state_dict(lesson["Net"]().state_dict(), assign=assign)
    lesson["across_a_step"](model, optimizer, step)
    assert capsys.readouterr().out.count(f"moved={not assign}") == 7


def test_a_lower_rate_hides_a_missing_zero_grad_and_is_still_wrong(lesson):
    def slow(weights):
        return lesson["sgd"](weights, lr=0.01)

    model, optimizer, step = lesson["never_cleared"](slow)
    lesson["train"](model, optimizer, step)
    assert lesson["accuracy"](model) > 0.85
    assert not lesson["judge"](*lesson["never_cleared"](slow))
    assert lesson["judge"](*lesson["healthy"](slow))


def test_one_batch_ends_at_zero_at_chance_or_on_the_floor(lesson):
    ends = dict(re.findall(r"(\w+) +from \S+ to (\d\.\d\d)\n", lesson.output))
    floor = math.log(1 + 9 / math.e)
    expected = {"healthy": 0, "cleared_too_late": 2.3, "softmax_first": floor, "late_head": 0}
    assert {name: float(end) for name, end in ends.items()} == pytest.approx(expected, abs=0.08)
    assert f"lowest after softmax {floor:.2f}" in lesson.output


def test_a_broadcast_loss_learns_the_mean(lesson):
    targets = lesson["y"][:200].float()
    wrong, right = re.findall(r"guesses from (\S+) to (\S+)", lesson.output)
    assert all(abs(float(guess) - targets.mean()) < 0.3 for guess in wrong)
    assert float(right[1]) - float(right[0]) > 6
    with pytest.warns(UserWarning, match="target size"):
        F.mse_loss(targets[:, None], targets)


def test_only_small_batches_show_a_test_in_train_mode(lesson):
    found = re.search(r"eval mode: (\d+)%\n.*397: (\d+)%\n.* 5: (\d+)%", lesson.output)
    right, large, small = map(int, found.groups())
    assert abs(large - right) <= 2 and small < right - 5
    norm = nn.BatchNorm1d(1)
    with torch.no_grad():
        norm(torch.ones(4, 1))
    assert norm.running_mean > 0


def test_only_the_repairs_that_reach_the_optimizer_work(lesson):
    verdicts = re.findall(r"wrong: (.*)", lesson.output)
    assert verdicts == 2 * ["['head.weight', 'head.bias']"] + 2 * ["nothing"]


LEFT_OUT = """
def left_out(model, optimizer):
    held = [w for group in optimizer.param_groups{groups} for w in group["params"]]
    absent = lambda weight: not any({same} for w in held)
    names = [name for name, weight in model.named_parameters() if absent(weight){also}]
    return {result}
"""
ACCUMULATE = """
def accumulate(model, optimizer, batches):
    {start}
    for number, (inputs, targets) in enumerate(batches, start=1):
        {first}
        (F.cross_entropy(model(inputs), targets) / {by}).backward()
        if number % {every} == 0:
            {then}
"""
EPOCH = """
def epoch(model, optimizer, batches, test_inputs):
    {before}
    for inputs, targets in batches:
        {clear}
        {loss}.backward()
        optimizer.step()
    {between}
    with torch.no_grad():
        predictions = {predict}
    {after}
    return predictions
"""
STEP = "optimizer.step(); optimizer.zero_grad()"
JOINED = "batches = [[torch.cat(part) for part in zip(*batches[n : n + 4])] for n in (0, 4)]"
BROADCAST = "(model(inputs) - targets).square().mean()"
BY_POSITION = "[n for (n, w), h in zip(model.named_parameters(), held) if w is not h]"


def left_out(groups="", same="w is weight", also=" and weight.requires_grad", result="names"):
    return "10-left-out", LEFT_OUT.format(**locals())


def accumulate(start="", first="", by=4, every=4, then=STEP):
    return "10-accumulate", ACCUMULATE.format(**locals())


def epoch(
    before="model.train()",
    clear="optimizer.zero_grad()",
    loss="(model(inputs) - targets[:, None]).square().mean()",
    between="model.eval()",
    predict="model(test_inputs)",
    after="",
):
    return "10-epoch", EPOCH.format(**locals())


WRONG = [
    (left_out(groups="[:1]"), "group for each layer"),
    (left_out(result=BY_POSITION), "last layer first"),
    (left_out(result="[]"), "only the middle layer"),
    (left_out(result="names[:1]"), "only the middle layer"),
    (left_out(result="None"), "list of names"),
    (left_out(same="w.shape == weight.shape"), "only the middle layer"),
    (left_out(same="weight.grad is not None"), "every weight in the optimizer"),
    (left_out(same="torch.equal(w, weight)"), "an equal copy"),
    (left_out(also=""), "frozen on purpose"),
    (accumulate(first="optimizer.zero_grad()"), "mean gradient of its four"),
    (accumulate(by=1), "four times too large"),
    (accumulate(by=1, start="optimizer.param_groups[0]['lr'] /= 4"), "four times too large"),
    (accumulate(every=1), "two steps"),
    (accumulate(start=JOINED, by=1, every=1), "several batches at once"),
    (accumulate(then="optimizer.step()"), "second does not"),
    (accumulate(then="optimizer.zero_grad(); optimizer.step()"), "found no gradient"),
    (epoch(before=""), "second epoch trains in eval mode"),
    (epoch(before="", loss=BROADCAST), "second epoch trains in eval mode"),
    (epoch(before="model.training = True"), "second epoch trains in eval mode"),
    (epoch(before="model.eval()"), "first epoch trains"),
    (epoch(before="", between=""), "run in train mode"),
    (epoch(before="batches = []"), "one step for each batch"),
    (epoch(loss=BROADCAST), "What shape"),
    (epoch(loss="F.l1_loss(model(inputs)[:, 0], targets)"), "mean squared error"),
    (epoch(loss=f"{BROADCAST}.detach().requires_grad_()"), "gradients are not"),
    (epoch(clear=""), "its own batch"),
    (epoch(predict="torch.zeros(4, 1)"), "Return the trained"),
    (epoch(after="predictions = None"), "Return the trained"),
]
RIGHT = [
    left_out(),
    left_out(same="w.data_ptr() == weight.data_ptr()", result="set(names)"),
    left_out(result="(name for name in reversed(names))"),
    accumulate(),
    accumulate(first="if number % 4 == 1: model.zero_grad()", then="optimizer.step()"),
    accumulate(by=1, then=f"[w.grad.div_(4) for w in model.parameters()]; {STEP}"),
    epoch(),
    epoch(before="", after="model.train()"),
    epoch(before="", between="", predict="deepcopy(model).eval()(test_inputs)"),
    epoch(loss="nn.MSELoss()(model.forward(inputs).flatten(), targets)"),
    epoch(predict="torch.cat([model(row) for row in test_inputs.split(1)]).squeeze(1)"),
]
