import re

import pytest
import torch

from gradclinic.course import replay_cache_bug, small_unet, unet_inputs
from gradclinic.internals.modes import below_autograd
from gradclinic.internals.probes import no_grad_pass_poisons_cache


def test_the_lesson_says_whether_it_replays(lesson):
    assert lesson["has_bug"] == no_grad_pass_poisons_cache()
    assert ("has the bug." if lesson["has_bug"] else "so we replay it") in lesson.output


def test_the_playground(lesson):
    on_gpu = lesson.sweep("self_teaching", device="simulated", norm="True", dtype="float32")
    for outcome in [*lesson.sweep("self_teaching", device="cpu"), *on_gpu]:
        chosen = outcome.settings
        is_poisoned = chosen["first_pass"].startswith("replayed") or no_grad_pass_poisons_cache()
        is_cast = chosen["autocast"] != "off" and chosen["dtype"] == "float32"
        is_cut = is_poisoned and is_cast and chosen["cache"] == "on"
        assert [f.kind for f in outcome.findings] == ["autocast-cache"] * is_cut, outcome
        if is_cut and chosen["norm"] == "False":
            assert "does not require grad" in str(outcome.error)
        else:
            total = 4 if chosen["norm"] == "True" else 2
            coverage, timeline = outcome.views
            assert coverage.caption.startswith(f"{2 if is_cut else total} of {total} trainable")
            is_reused = is_cast and chosen["cache"] == "on"
            assert timeline.text.count("reuses the cast") == is_reused, outcome
            assert timeline.text.count("makes a cast") == 2 * is_cast - is_reused, outcome
            assert ("no gradient can reach" in timeline.text) == is_cut, outcome


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("healthy_report", ["on, makes", "on, reuses", "on, makes"]),
        ("report", ["off, makes", "on, reuses"]),
        ("stale_report", ["on, makes", "writes", "on, reuses", "writes", "on, reuses"]),
    ],
)
def test_the_three_timelines(lesson, name, rows):
    assert re.findall(r"writes|o\w+, (?:makes|reuses)", lesson[name].cast_timeline().text) == rows


def test_the_cache_can_be_switched_off_inside_a_frameworks_region(lesson):
    layer, x = lesson["layer"], lesson["x"]
    with lesson["autocast"]():
        assert torch.is_autocast_enabled("cpu")
        torch.set_autocast_cache_enabled(False)
        with replay_cache_bug():
            layer(x)
        assert layer(x).requires_grad


def test_only_the_norms_of_the_unet_train(lesson):
    missing = set(lesson["coverage"].missing)
    for name, _ in lesson["unet"].named_parameters():
        assert (name in missing) == ("norm" not in name)


def test_the_replay_matches_what_this_torch_does_unaided():
    """Where the bug is real, forcing the replay changes nothing. Elsewhere it is the only way."""

    def gradients(*contexts):
        unet, inputs = small_unet(), unet_inputs(batch=1, size=8)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            with contexts[0], contexts[1]:
                unet(*inputs)
            loss = unet(*inputs).sample.float().square().mean()
        loss.backward()
        return {name: p.grad.tolist() for name, p in unet.named_parameters() if p.grad is not None}

    class Forced:  # The guard acts as soon as it is built, so build it on entry.
        def __enter__(self):
            self.guard = below_autograd()
            self.guard.__enter__()

        def __exit__(self, *error):
            self.guard.__exit__(*error)

    forced = gradients(torch.no_grad(), Forced())
    assert len(forced) == 208 - 142
    assert forced == gradients(torch.no_grad(), replay_cache_bug())
    unaided = gradients(torch.no_grad(), torch.no_grad())
    assert unaided == forced if no_grad_pass_poisons_cache() else len(unaided) == 208


FRAMEWORK = """
def consistency_loss(model, x, noisy):
    {before}
    with {first}:
        target = {target}
    {between}
    with {second}:
        return {loss}
"""
SWAP = """
def before_and_after(model, averaged, x):
    with {region}:
        before = {output}
        {load}
        {between}
        return before, {output}
"""
CLEAR, MSE = "torch.clear_autocast_cache()", "F.mse_loss(model(noisy), target)"
GRAD_ON, NO_CACHE = "torch.enable_grad()", "autocast(cache_enabled=False)"


def framework(
    before="", first="replay_cache_bug()", target="model(x)", between="", second=GRAD_ON, loss=MSE
):
    return "04-framework", FRAMEWORK.format(**locals())


def swap(
    region="autocast()", output="model(x)", load="model.load_state_dict(averaged)", between=""
):
    return "04-swap", SWAP.format(**locals())


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (framework(), "No gradient reaches"),
        (framework(loss=MSE + ".requires_grad_()"), "No gradient reaches"),
        (framework(between="model.train().requires_grad_()"), "No gradient reaches"),
        (framework(second="autocast()"), "No gradient reaches"),
        (framework(first="torch.no_grad()"), "as it did up to torch 2.10"),
        (framework(first="torch.no_grad()", second="autocast()"), "No gradient reaches"),
        (framework(second="autocast(enabled=False)"), "bfloat16"),
        (framework(before="model.bfloat16()"), "weights in `float32`"),
        (framework(between="model[::2].requires_grad_(False)"), "frozen"),
        (framework(first=GRAD_ON), "must stay a constant"),
        (framework(target="x"), "Its target is `model(x)`"),
        (framework(between=CLEAR, loss="F.l1_loss(model(noisy), target)"), "Keep the same loss"),
        (framework(between=CLEAR, loss=MSE + ".detach()"), "no history"),
        (swap(between="model.eval()"), "stale casts"),
        (swap(output="autocast()(model)(x)"), "stale casts"),
        (swap(load="", between=CLEAR), "did not compute with `averaged`"),
        (swap(region="torch.no_grad()"), "compute in `bfloat16`"),
        (swap(region="torch.no_grad()", output="model(x).bfloat16()"), "compute in `bfloat16`"),
        (swap(output="model.bfloat16()(x)"), "weights in `float32`"),
        (swap(between="x = x + 1"), "should use `averaged`"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else value,
)
def test_a_wrong_answer_is_told_why(lesson, answer, words):
    reply = lesson.check(*answer)
    assert reply.status == "wrong" and words in reply.message, reply


@pytest.mark.parametrize(
    "answer",
    [
        framework(before="output = model(noisy)", loss="F.mse_loss(output, target)"),
        framework(first=f"replay_cache_bug(), {NO_CACHE}"),
        framework(second=NO_CACHE),
        framework(first="torch.no_grad()", between=CLEAR),
        framework(first=GRAD_ON, target="model(x).detach()"),
        framework(before="import copy", target="copy.deepcopy(model)(x)"),
        framework(before="model.requires_grad_(False)", between="model.requires_grad_(True)"),
        framework(between=CLEAR, loss="(model(noisy) - target).square().mean()"),
        swap(between=CLEAR),
        swap(region=NO_CACHE),
        swap(region="torch.no_grad()", output="autocast()(model)(x)"),
        swap(load="model = nn.Linear(4, 4); model.load_state_dict(averaged)"),
    ],
    ids=lambda value: value[0],
)
def test_another_right_answer_passes(lesson, answer):
    reply = lesson.check(*answer)
    assert reply.passed, reply
