import gc
import inspect
import re
import sys
import weakref

import pytest
import torch

from gradclinic import memory
from gradclinic.course import SimulatedGPU

MIB, GIB = 2**20, 2**30


def printed(lesson, pattern):
    return [float(number) for number in re.findall(pattern, lesson.output)]


def test_validation_climbs_and_the_finding_says_by_how_much(lesson):
    levels = printed(lesson, r"([\d.]+) MiB, and total is")
    (finding,) = lesson["report"].findings
    each = float(re.search(r"about ([\d.]+) MiB each", finding.summary)[1])
    assert levels[3] - levels[2] == pytest.approx(each, rel=0.02)
    assert finding.kind == "graph-leak" and "total +=" in finding.story[-1].code
    assert "out of memory" in finding.error and "validation loss" in lesson.output


def test_half_the_batch_does_not_save_it(lesson):
    halves = list(zip(lesson["images"].split(32), lesson["labels"].split(32), strict=True))
    with SimulatedGPU(capacity=lesson["CAPACITY"]) as gpu, pytest.raises(torch.OutOfMemoryError):
        lesson["validate"](gpu.place(lesson["Net"]()), halves, gpu.place)


def test_every_way_to_keep_a_loss(lesson):
    for outcome in lesson.sweep("keep_losses"):
        keep, backward = outcome.settings.values()
        keeps_graph = keep != "loss.item()"
        assert (float(outcome.text.split()[0]) > 6) == (keeps_graph and backward != "plain")
        assert [caution.kind for caution in outcome.cautions] == ["graph-leak"] * keeps_graph
        for caution in outcome.cautions:
            assert ("no saved tensors" in caution.summary) == (backward == "plain")
            assert "kept.append" in caution.story[-1].code
        if (keep, backward) == ("loss.item()", "none"):
            saved = re.search(r"saved for backward ([\d.]+) MiB", outcome.views[0].text)
            assert round(float(saved[1]) / 1.3) == 2


def test_only_dropping_the_error_frees_its_tensors(lesson):
    assert printed(lesson, r"and empty_cache\(\): ([\d.]+)")[0] > 15
    assert printed(lesson, r"dropping the error: ([\d.]+)") == [0]


def test_the_profiler_finds_what_the_simulated_gpu_finds(lesson):
    first, second, *_ = printed(lesson, r"([\d.]+) MiB, and total is")
    assert printed(lesson, r"not freed: ([\d.]+)") == [
        pytest.approx(4 * (second - first), rel=0.05)
    ]
    assert "allocated by aten::addmm" in lesson.output


def test_the_snapshot_lines_fit_torchs_signatures():
    inspect.signature(torch.cuda.memory._record_memory_history).bind(max_entries=100_000)
    assert "filename" in inspect.signature(torch.cuda.memory._dump_snapshot).parameters


def test_a_failed_cell_keeps_its_tensors_until_another_fails(lesson, monkeypatch):
    for name in "last_type", "last_value", "last_traceback", "last_exc":
        monkeypatch.setattr(sys, name, None, raising=False)
    refs = []

    def fail():
        tensor = torch.ones(3)
        refs.append(weakref.ref(tensor))
        raise RuntimeError

    monkeypatch.setitem(lesson.namespace, "fail", fail)
    for source, is_held in ("fail()", True), ("1/0", False):
        lesson.shell.run_cell(source, store_history=True)
        gc.collect()
        assert (refs[0]() is not None) == is_held


def test_the_peak_is_early_in_the_second_backward(lesson):
    use = lesson["plain"]
    weights = use.at_peak["weights"]
    assert use.peak_in == "backward" and use.at_peak["gradients"] < weights / 4
    assert use.at_peak["optimizer state"] == pytest.approx(2 * weights, rel=0.01)
    assert use.at_peak["saved for backward"] > use.peak / 2


def test_each_method_by_its_peak_and_its_gradients(lesson):
    (_, plain, _), *cures = lesson["rows"]
    assert all(float(peak) < float(plain) for _, peak, _ in cures)
    smaller, parts, recomputed, autocast, sgd = (float(row[2][:-1]) for row in cures)
    assert smaller > 10 and parts == recomputed == sgd == 0 and 0 < autocast < 3


def fitted(lesson, **settings):
    outcome = lesson.playground("fit").run(**settings)
    assert outcome.error is None, outcome
    return float(outcome.text.split()[1]), outcome.text


@pytest.mark.parametrize(
    "cure",
    [{"parts": 4}, {"recompute": True, "optimizer": "SGD"}, {"bfloat16": True, "optimizer": "SGD"}],
)
def test_three_ways_to_fit(lesson, cure):
    assert fitted(lesson, **cure)[0] < 16 < lesson["plain"].peak / MIB


def test_only_the_optimizer_lowers_a_peak_that_it_sets(lesson):
    peak, text = fitted(lesson, batch=64)
    assert "in step" in text
    for cure in {"recompute": True}, {"parts": 4}, {"bfloat16": True}:
        assert fitted(lesson, batch=64, **cure)[0] == pytest.approx(peak, abs=0.15)
    assert fitted(lesson, batch=64, optimizer="SGD")[0] < peak * 0.6


def test_the_autoencoders_peak_is_saved_tensors(lesson):
    vae = lesson["vae_use"]
    assert 5.5 < vae.peak / GIB < 6.5 and vae.at_peak["saved for backward"] > 0.9 * vae.peak
    assert round(vae.at_peak["weights"] / GIB, 1) == 0.3


def test_a_prediction_cannot_look_at_a_value(lesson):
    validate, net, batches, stay = (lesson[n] for n in ("validate", "Net", "batches", "stay"))
    with pytest.raises(ValueError, match="Cannot predict"):
        memory(lambda: validate(net(), batches[:1], stay), predict=True)


def test_a_prediction_of_a_narrow_autoencoder_is_the_real_run(lesson):
    def decode():
        vae = lesson["AutoencoderKL"](block_out_channels=(32,), layers_per_block=1)
        vae.decode(torch.randn(1, 4, 32, 32)).sample.square().mean().backward()

    predicted, real = memory(decode, predict=True), memory(decode)
    assert predicted.peak_of_tensors == pytest.approx(real.peak_of_tensors, rel=0.03)


PREDICT = """
def predictions(model, batches):
    {before}
    with {mode}:
        result = torch.cat([{each} for x in batches])
    {after}
    return result
"""
ACCUMULATE = """
def accumulate(model, x, y, size):
    {before}
    parts, total = list(zip(x.split(size), y.split(size))), 0
    for a, b in parts:
        loss = {loss}
        {each}
    {after}
"""
TOKENS = """
def first_tokens(encoder, batches):
    with {mode}:
        kept = [{each} for x in batches]
    return {result}
"""
GRAD, NO_GRAD = "torch.enable_grad()", "torch.no_grad()"
SOFTMAX, FIRST = "model(x).softmax(1)", "encoder(x)[:, 0]"
SHARE = "F.cross_entropy(model(a), b, reduction='sum') / len(x)"
FREEZE = "model.eval().requires_grad_(False)"
AT_THE_END = {"each": "total += loss", "after": "total.backward()"}


def predictions(before="model.eval()", mode=NO_GRAD, each=SOFTMAX, after=""):
    return "11-predictions", PREDICT.format(**locals())


def accumulate(before="", loss=SHARE, each="loss.backward()", after=""):
    return "11-accumulate", ACCUMULATE.format(**locals())


def tokens(each, mode=NO_GRAD, result="kept"):
    return "11-tokens", TOKENS.format(**locals())


WRONG = [
    (predictions(mode=GRAD), "every batch's graph"),
    (predictions(mode=GRAD, each=f"{SOFTMAX}.detach()"), "still built"),
    (predictions(mode=GRAD, after="result = result.data; result.repeat(999, 1)"), "still built"),
    (predictions(before=FREEZE, mode=GRAD), "frozen"),
    (predictions(after="torch.set_grad_enabled(False)"), "switched off"),
    (predictions(before=""), "eval mode"),
    (predictions(each="model(x)"), "same probabilities"),
    (predictions(before="model.eval(); batches = [torch.cat(batches)]"), "several batches"),
    (accumulate(loss="F.cross_entropy(model(a), b)"), "not the whole batch's"),
    (accumulate(loss="F.cross_entropy(model(a), b) / len(parts)"), "last part is smaller"),
    (accumulate(each="pass"), "not the whole batch's"),
    (accumulate(each="model.zero_grad(); loss.backward()"), "not the whole batch's"),
    (accumulate(each="total += loss.detach()", after="total.requires_grad_().backward()"), "not"),
    (accumulate(**AT_THE_END), "the peak is"),
    (accumulate(each="total += loss; loss.backward(retain_graph=True)"), "the peak is"),
    (accumulate(before="size = len(x)"), "the peak is"),
    (accumulate(before="size = 100"), "the peak is"),
    (tokens(f"{FIRST}.detach().cpu()"), "the peak is"),
    (tokens(FIRST, result="[each.clone() for each in kept]"), "the peak is"),
    (tokens(FIRST, result="list(torch.stack(kept))"), "the peak is"),
    (tokens(f"{FIRST}.clone()", mode=GRAD), "graphs"),
    (tokens(f"{FIRST}.half()"), "the values of"),
    (tokens("encoder(x[:, :1])[:, 0]"), "the values of"),
    (tokens(f"{FIRST}.clone()", result="kept[:1]"), "the values of"),
]
RIGHT = [
    predictions(after="model.train()"),
    predictions(mode="torch.inference_mode()"),
    predictions(before=FREEZE, mode=GRAD, after="model.requires_grad_()"),
    accumulate(before="model.zero_grad()", each="loss.backward(); total += loss.item()"),
    accumulate(
        loss="F.cross_entropy(model(a), b, reduction='sum')",
        after="for weight in model.parameters(): weight.grad /= len(x)",
    ),
    accumulate(
        loss=SHARE.replace("model(a)", "checkpoint(model, a, use_reentrant=False)"), **AT_THE_END
    ),
    tokens(f"{FIRST}.contiguous()", mode="torch.inference_mode()"),
    tokens(f"{FIRST}.detach().clone()", mode=GRAD),
    tokens("encoder(x)[:, [0]].squeeze(1)", result="torch.stack(kept)"),
]


def test_a_graph_that_is_built_and_dropped_raises_the_peak(lesson):
    answers = predictions(mode=GRAD, each=f"{SOFTMAX}.detach()"), predictions()
    replies = [repr(lesson.check(*answer)) for answer in answers]
    wrong, right = (float(re.search(r"eak (?:is )?([\d.]+) KiB", reply)[1]) for reply in replies)
    assert wrong > 1.5 * right
