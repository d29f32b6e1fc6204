import re

import pytest
import torch
from torch import nn

REPORTED = r"\[1, 16, 3, 3\].* is at version 2; expected version 1"


def kinds(outcome):
    return {finding.kind for finding in outcome.findings}


def test_the_finding_and_the_timeline_name_the_three_lines(lesson):
    report = lesson["report"]
    for shown in map(str, (report.findings[0], report.timeline())):
        lines = ["mix = model.decoder(", "opt_ae.step()", "loss_critic.backward()"]
        assert "decoder.last.weight" in shown and sorted(lines, key=shown.index) == lines
    assert "stopped at #17 ConvolutionBackward0, which saved `model.decoder.last" in lesson.output


def test_anomaly_mode_shows_the_save_and_the_need_but_not_the_write(lesson):
    assert re.findall(r'bug.py", line (\d)', lesson["run"].stderr) == ["4", "6"]
    assert lesson["script"].splitlines()[3::2] == ["y = w * t  # saved", "y.backward()  # needed"]


def test_every_route_to_a_write(lesson):
    for outcome in lesson.sweep("overwrite"):
        route, on_gpu = outcome.settings["through"], outcome.settings["device"] != "cpu"
        if route == "t.numpy()" and on_gpu:
            assert isinstance(outcome.error, TypeError)
        elif route == "t.clone()" or (route == "t.cpu()" and on_gpu):
            assert (outcome.text, kinds(outcome)) == ("version 0, gradient 3", set())
        elif route in ("t.data", "t.numpy()", "fused optimizer"):
            assert (outcome.text, kinds(outcome)) == ("version 0, gradient 30", {"silent-write"})
        else:
            assert "is at version 1" in str(outcome.error) and kinds(outcome) == {"inplace-write"}
            rows = [line for line in outcome.views[0].text.splitlines()[1:] if line[0] != " "]
            write = ".step()" if route == "optimizer" else f"{route}.mul_(10)"
            assert len(rows) == 1 and write in outcome.views[0].text


@pytest.mark.parametrize("clone", [False, True])
def test_neither_retaining_nor_cloning_helps_alone(lesson, clone):
    model, opt_ae, _ = lesson["setup"]()
    critic = (lambda images: model.critic(images).clone()) if clone else model.critic
    loss_ae, loss_critic = lesson["losses"](
        critic, lesson["x"], *lesson["decode"](model, lesson["x"])
    )
    lesson["update"](opt_ae, loss_ae, retain_graph=True)
    with pytest.raises(RuntimeError, match=REPORTED):
        loss_critic.backward(retain_graph=not clone)


def test_the_two_asides():
    nn.ReLU(inplace=True)(nn.Conv2d(1, 1, 1)(torch.ones(1, 1, 2, 2))).sum().backward()
    result = nn.Linear(3, 2)(torch.ones(1, 3, requires_grad=True))
    assert result.grad_fn._saved_mat2.shape == (3, 2)


def test_making_a_new_tensor_leaves_the_saved_one_as_it_was():
    w, t = torch.ones(1, requires_grad=True), torch.tensor([3.0])
    y = w * t
    t = t * 10
    y.backward()
    assert w.grad == 3


ROLL_OUT = """
def roll_out(layer, x):
    states = torch.zeros(4, *x.shape)
    states[0] = x
    {before}
    for t in range(3):
        {written}[t + 1] = layer(states[t]{read}).tanh()
    return states{returned}
"""
GAN = """
def gan_step(generator, critic, opt_g, opt_c, noise, real):
    fake = generator(noise)
    score = critic({fake})
    opt_c.zero_grad()
    (score.mean() - critic(real).mean()).backward({options})
    {early}
    {clear}
    (-{score}.mean()).backward()
    opt_g.step()
    {late}
"""
ROLL_OUT_BY_CAT = """
def roll_out(layer, x):
    states = x[None]
    while len(states) < 4:
        states = torch.cat([states, torch.tanh(layer(states[-1:]))])
    return states
"""
GAN_BY_FREEZING = """
def gan_step(generator, critic, opt_g, opt_c, noise, real):
    with torch.no_grad():
        fake = generator(noise)
    critic(fake).mean().backward()
    (-critic(real).mean()).backward()
    opt_c.step()
    opt_c.zero_grad()
    critic.requires_grad_(False)
    critic(generator(noise)).mean().neg().backward()
    critic.requires_grad_(True)
    opt_g.step()
    opt_g.zero_grad()
"""
SILENT_BY_STATE_DICT = """
def silent_writes(model, action):
    before = {n: (t.tolist(), t._version) for n, t in model.state_dict().items()}
    action()
    after = model.state_dict()
    return (n for n, (v, k) in before.items() if after[n].tolist() != v and after[n]._version == k)
"""
SILENT = """
def silent_writes(model, action):
    before = {{n: (p.detach(){copy}, p._version) for n, p in model.named_parameters()}}
    action()
    return [n for n, p in model.named_parameters() if not torch.{same}(p, before[n][0]){also}]
"""


def roll_out(written="states", read="", returned="", before=""):
    return "02-rollout", ROLL_OUT.format(**locals())


def gan(**changes):
    parts = {
        "fake": "fake",
        "options": "retain_graph=True",
        "early": "opt_c.step()",
        "clear": "opt_g.zero_grad()",
        "score": "critic(fake)",
        "late": "",
    }
    return "02-gan", GAN.format(**parts | changes)


def silent(copy=".clone()", same="equal", also=" and p._version == before[n][1]"):
    return "02-silent", SILENT.format(copy=copy, same=same, also=also)


FUSED_STEP = "opt_c.param_groups[0]['fused'] = True; opt_c.step()"
NO_COUNTER_MOVED = " and all(q._version == before[m][1] for m, q in model.named_parameters())"


WRONG = [
    (roll_out(), "backward would stop here"),
    (roll_out(returned=".clone()"), "overwritten tensor"),
    (roll_out(read=".detach()"), "overwritten tensor"),
    (roll_out(read=".data"), "gradients are wrong"),
    (roll_out(written="states.data"), "gradients are wrong"),
    (roll_out(returned="[1:]"), "result has changed"),
    (gan(score="score"), "overwritten after it was saved"),
    (gan(options=""), "frees their saved tensors"),
    (gan(clear=""), "gradients are wrong"),
    (gan(score="score", early="", late="opt_c.step()"), "gradients are wrong"),
    (gan(score="critic(fake.detach())"), "generator gets no gradient"),
    (gan(score="critic(fake).detach().requires_grad_()"), "generator gets no gradient"),
    (gan(score="score.clone()"), "overwritten after it was saved"),
    (gan(score="score", early=FUSED_STEP), "gradients are wrong"),
    (gan(early="opt_c.zero_grad(); opt_c.step()"), "critic gets no gradient"),
    (gan(early=""), "Step each"),
    (gan(score="critic(fake).sigmoid()"), "Keep both losses"),
    (roll_out(before="layer.requires_grad_(False)"), "frozen"),
    (roll_out(read=".detach().clone()"), "gradients are wrong"),
    (roll_out(read=".data", returned=".requires_grad_()"), "gradients are wrong"),
    (roll_out(returned=".detach().requires_grad_()"), "no history"),
    (silent(also=" and p._version == 1"), "expected ['bias'], but got []"),
    (silent(also=NO_COUNTER_MOVED), "weight.detach().neg_(); bias.data.neg_()"),
    (silent(copy=""), "expected ['bias'], but got []"),
    (silent(also=""), "expected [], but got ['bias']"),
    (silent(same="allclose"), "1.000001"),
]


RIGHT = [
    roll_out(read=".clone()"),
    gan(),
    gan(options="inputs=list(critic.parameters())"),
    gan(fake="fake.detach()", options="", score="critic(generator(noise))"),
    ("02-gan", GAN_BY_FREEZING),
    roll_out(read=" * 1"),
    ("02-rollout", ROLL_OUT_BY_CAT),
    silent(),
    ("02-silent", SILENT_BY_STATE_DICT),
]
