import math
import re

import pytest
import torch
from torch.nn import functional as F

from gradclinic import dependence


def matrices(lesson, name):
    """For each setting, the Dependence that the cell's function returns."""
    (toggle,) = lesson.playground(name).toggles.values()
    return {label: lesson[name](value)[1] for label, value in toggle.options.items()}


def steps_in(text):
    return [(ord(b) - ord(a)) % 26 for a, b in zip(text, text[1:], strict=False) if b != "."]


def test_answers_change_with_the_batch_and_accuracy_gives_no_warning(lesson):
    assert (lesson["together"] != lesson["alone"]).sum() > 5
    assert lesson["moved"](lesson["reader"], lesson["batch"], 2) == [True] * 6
    assert lesson["moved"](lesson["retrained"], lesson["batch"], 2) == [i == 2 for i in range(6)]
    assert "self.attend(" in dependence(lesson["reader"], lesson["batch"]).site.code
    rows = re.findall(r"diagonal: (\w+) +(\d+)% right", lesson.output)
    assert [diagonal for diagonal, _ in rows] == ["False", "True", "True"]
    scores = [int(score) for _, score in rows]
    assert min(scores) > 85 and max(scores) - min(scores) <= 4


def test_which_layers_mix_samples(lesson):
    found = matrices(lesson, "across_samples")
    apart = {name for name, each in found.items() if each.is_diagonal}
    assert apart == {"with_transpose", "softmax_over_time", "batch_norm_in_eval"}
    assert found["with_view"].moved.tolist() == [[False] * 5 + [True]] * 6
    assert found["with_view"].operation == "view"
    assert torch.equal(found["default_lstm"].moved, torch.ones(6, 6).tril().bool())
    batch = lesson["batch"]
    assert lesson["with_view"](batch).shape == lesson["with_transpose"](batch).shape
    assert all(outcome.error is None for outcome in lesson.sweep("across_samples"))


def test_the_leak_goes_below_the_floor_on_new_texts_too_and_writes_nonsense(lesson):
    assert set(lesson["texts"].diff().remainder(26).unique().tolist()) == {1, 2}
    ends = {name: sum(curve[-20:]) / 20 for name, curve in lesson["curves"].items()}
    assert ends["causal mask"] == pytest.approx(math.log(2), abs=0.06) and ends["no mask"] < 0.2
    fresh = torch.randint(1, 3, (200, 13), generator=torch.Generator().manual_seed(1)).cumsum(1)
    scores = lesson["writers"]["no mask"](fresh[:, :-1] % 26)
    assert F.cross_entropy(scores.transpose(1, 2), fresh[:, 1:] % 26) < 0.3
    legal = {}
    for name, writer in lesson["writers"].items():
        steps = [step for start in "ahp" for step in steps_in(lesson["write"](writer, start))]
        legal[name] = sum(step in (1, 2) for step in steps) / len(steps)
    assert legal["causal mask"] > 0.9 and legal["no mask"] < 0.7


def test_only_the_causal_mask_gives_a_triangle(lesson):
    found, ones = matrices(lesson, "across_time"), torch.ones(10, 10, dtype=torch.bool)
    assert [name for name, each in found.items() if each.is_causal] == ["causal"]
    assert torch.equal(found["reversed"].moved, ones.triu())
    assert torch.equal(found["off by one"].moved, ones.tril(1))
    assert all(outcome.error is None for outcome in lesson.sweep("across_time"))
    (leak,) = lesson["report"].findings
    assert leak.kind == "future-leak" and "self.attend(" in leak.story[0].code


def test_true_means_visible_in_scaled_dot_product_attention(lesson):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, ~lesson["later"])

    assert dependence(attend, torch.randn(2, 13, 4), axis=1).is_causal


def test_padding_matters_until_attention_is_told(lesson):
    assert re.findall(r"depends on (\d) of the 8 positions", lesson.output)[-1] == "5"
    assert "depends on 8 of the 8 positions" in lesson.output


def test_what_each_labelling_teaches(lesson):
    losses = {name: float(loss) for name, loss, *_ in lesson["results"]}
    assert [name for name in losses if losses[name] > losses["right"]] == ["shifted twice"]
    written = {name: texts for name, _, *texts in lesson["results"]}
    assert written["not shifted"] == ["a" * 13, "h" * 13]
    assert all(text.endswith(".") for text in written["right"])
    assert not any("." in text for text in written["end never a target"])
    assert max(step for text in written["shifted twice"] for step in steps_in(text)) > 2


def test_the_chart_states_each_mistake_and_one_gets_a_finding(lesson):
    outcomes = {o.settings["labelling"]: o for o in lesson.sweep("labels_under_inputs")}
    assert [name for name, o in outcomes.items() if o.findings or o.cautions] == ["not shifted"]
    for name, words in {
        "right": "padded rows end on target 26",
        "not shifted": "labels not shifted",
        "shifted twice": "labels shifted twice",
        "padding counted": "token 27 fills the ends of rows",
        "end never a target": "token 26, which follows their last one, is never a target",
    }.items():
        assert words in outcomes[name].text


AHEAD = """
def looks_ahead(model, ids):
    for t in {positions}:
        other = {copy}
        other[:, t] = (other[:, t] + 1) % 26
        if (model(other) - model(ids))[:, :{end}].abs().max() > 1e-5:
            return True
    return False
"""


def ahead(positions="range(1, ids.shape[1])", copy="ids.clone()", end="t"):
    return AHEAD.format(positions=positions, copy=copy, end=end)


def returning(header, expression):
    return f"def {header}:\n    return {expression}"


def pooling(weights):
    return returning("pool(s, scores, real)", f"torch.einsum('bt,btf->bf', {weights}, s)")


def labelling(expression):
    real = "real = torch.arange(ids.shape[1]) < lengths[:, None]"
    return f"def f(ids, lengths):\n    {real}\n    return {expression}"


PREFIXES = (
    "any(not torch.allclose(model(ids[:, :n]), model(ids)[:, :n], atol=1e-5) for n in range(1, 7))"
)
ANSWERS = [
    ("17-looks-ahead", ahead(), ""),
    ("17-looks-ahead", returning("f(model, ids)", PREFIXES), ""),
    ("17-looks-ahead", returning("f(model, ids)", "not dependence(model, ids, 1).is_causal"), ""),
    ("17-looks-ahead", ahead().replace("model(other)", "model.eval()(other)"), ""),
    ("17-looks-ahead", ahead(positions="[1, 5, 6]"), "position 0 see token 2"),
    ("17-looks-ahead", returning("f(model, ids)", "True"), "I expected False"),
    ("17-looks-ahead", returning("f(model, ids)", "False"), "has no mask"),
    ("17-looks-ahead", ahead(positions="[ids.shape[1] - 1]"), "position 0 see token 1"),
    ("17-looks-ahead", ahead(end="t + 1"), "I expected False"),
    ("17-looks-ahead", ahead(copy="ids"), "Change a clone"),
    ("17-pool", pooling("torch.where(real, scores, -1e9).softmax(-1)"), ""),
    ("17-pool", pooling("F.normalize(scores.exp() * real, p=1, dim=1)"), ""),
    ("17-pool", pooling("F.normalize(scores.softmax(1) * real, p=1)"), ""),
    ("17-pool", pooling("scores.masked_fill_(~real, -1e4).softmax(1)"), ""),
    ("17-pool", pooling("scores.where(real, -1e9).softmax(1).detach()"), "gradients are wrong"),
    ("17-pool", pooling("scores.softmax(0) * real"), "its own sample alone"),
    ("17-pool", pooling("scores.softmax(1) * real"), "padded positions"),
    ("17-pool", pooling("(scores * real).softmax(1)"), "padded positions"),
    ("17-pool", pooling("real / real.sum(1, keepdim=True)"), "not the softmax"),
    ("17-labels", labelling("ids, F.pad(ids.masked_fill(~real, -100), (-1, 1), value=-100)"), ""),
    ("17-labels", labelling("[ids[:, :-1], torch.where(real[:, 1:], ids[:, 1:], -100)]"), ""),
    ("17-labels", labelling("(ids * real)[:, :-1], ids.where(real, -100)[:, 1:]"), ""),
    ("17-labels", labelling("ids[:, :-1], ids[:, 1:].where(ids[:, :-1] != 26, -100)"), ""),
    ("17-labels", labelling("ids[:, 1:], ids.where(real, -100)[:, 1:]"), "first token"),
    ("17-labels", labelling("ids[:, :-1], ids.where(real, -100.0)[:, 1:]"), "int64"),
    ("17-labels", labelling("ids, ids.where(real, -100)"), "comes next"),
    ("17-labels", labelling("ids[:, :-1], ids.where(ids != 26, -100)[:, 1:]"), "be a target"),
    ("17-labels", labelling("ids[:, :-1], ids[:, 1:]"), "still scored"),
    ("17-labels", labelling("ids[:, :-1], ids.masked_fill_(~real, -100)[:, 1:]"), "hold -100"),
]


@pytest.mark.parametrize(("name", "source", "complaint"), ANSWERS, ids=range(len(ANSWERS)))
def test_an_answer_gets_its_reply(lesson, name, source, complaint):
    reply = lesson.check(name, source)
    assert reply.passed == (not complaint) and complaint in reply.message, reply
