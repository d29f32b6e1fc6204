"""The weights stage of the chart: where each weight came from, at both levels of watching."""

import copy
import io
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from tests.watching.test_devices import waits  # noqa: F401
from torch import nn

from gradclinic import watch

X = torch.linspace(-1, 1, 24).view(6, 4)
at_both_levels = pytest.mark.parametrize("deep", [None, 0])


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def train(model, steps=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()


def stage(report):
    assert "itself failed" not in str(report)
    return re.sub(r"\w+\.py, line", "line", " ".join(report.chart().lines["weights"]))


def line_above():
    return sys._getframe(1).f_lineno - 1


@at_both_levels
def test_a_backbone_is_loaded_and_frozen_and_a_head_is_trained(deep):
    state = build()[:2].state_dict()
    with watch(deep=deep) as report:
        model = build()
        model.load_state_dict(state_dict=state, strict=False)
        line = line_above()
        model[:2].requires_grad_(False)
        train(model)
    assert stage(report) == (
        f"model: 4 of 6 weights loaded at line {line}, 2 fresh (2.weight and 2.bias); "
        "4 frozen, 2 trained."
    )
    assert report.chart().picture()._repr_html_()


def reinitialise(model):
    nn.init.xavier_normal_(model[0].weight.data)
    nn.init.orthogonal_(model[2].weight)
    nn.init.constant_(model[2].bias[:1], 3)
    return model


@at_both_levels
@pytest.mark.parametrize("change", [reinitialise, copy.deepcopy, nn.Module.bfloat16, nn.Module.cpu])
def test_what_leaves_weights_fresh(deep, change):
    with watch(deep=deep) as report, torch.no_grad():
        model = change(build())
        model(X.to(model[0].weight.dtype))
    assert stage(report) == "model: 6 weights fresh; none trained."


@pytest.mark.parametrize(("deep", "words"), [(None, "set by hand at"), (0, "of unknown origin")])
def test_a_copy_by_hand_is_never_called_fresh(deep, words):
    with watch(deep=deep) as report, torch.no_grad():
        model = build()
        model[0].weight.data.copy_(torch.rand(8, 4))
        model(X)
    assert f"5 of 6 weights fresh, 1 {words}" in stage(report)


def test_a_copy_by_hand_after_the_first_call_is_seen():
    with watch(deep=0) as report, torch.no_grad():
        model = build()
        model(X)
        model[0].weight.data = torch.rand(8, 4)
    assert stage(report) == "model: 6 weights fresh; 5 not trained, 1 changed by hand."


def test_weights_from_before_the_watch_are_unknown():
    model = build()
    with watch(deep=0) as report:
        train(model)
    assert (
        stage(report) == "model: 6 weights of unknown origin (from before the watch); all trained."
    )


@at_both_levels
def test_a_load_in_the_middle_of_training_is_not_said_to_end_it(deep):
    with watch(deep=deep) as report:
        model = build()
        train(model)
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        line = line_above()
        train(model)
    assert stage(report).endswith(f"all loaded at line {line} and then trained again.")


@at_both_levels
def test_a_load_after_training_and_a_copy_of_trained_weights(deep):
    with watch(deep=deep) as report:
        model = build()
        train(model)
        best = copy.deepcopy(model)
        model.load_state_dict(best.state_dict())
        line = line_above()
        model(X), best(X)
    assert stage(report) == (
        f"model: 6 weights fresh; all trained. After training: all loaded at line {line}. "
        f"best: 6 weights copied from trained ones at line {line - 1}; none trained."
    )


def test_a_load_is_mentioned_only_if_it_missed_or_went_unused():
    state = build().state_dict()
    with watch(deep=0) as report:
        build().load_state_dict(state)
        unused = line_above()
        model = build()
        model.load_state_dict({"other": X}, strict=False)  # The next line makes this good.
        model.load_state_dict(state)
        train(model)
        model.load_state_dict({"extra": X}, strict=False)
        missed = line_above()
    assert stage(report).endswith(
        f"trained. The load at line {unused} filled a model that was not seen to run. "
        f"The load at line {missed} did not use 1 key, such as 'extra'."
    )


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@at_both_levels
def test_a_fresh_model_can_be_traced_and_transformed(deep):
    with watch(deep=deep) as report:
        traced = torch.jit.trace(model := build(), X)
        torch.func.vmap(torch.func.jacrev(build()))(X)
    assert torch.equal(traced(X), model(X)) and stage(report)


def by_safetensors(folder):
    safetensors.torch.save_model(build(), folder / "model")
    safetensors.torch.load_model(model := build(), folder / "model")
    return model


def by_assigning(folder):
    with torch.device("meta"):
        model = build()
    model.load_state_dict(build().state_dict(), assign=True)
    return model


def by_unpickling(folder):
    torch.save(build(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@at_both_levels
@pytest.mark.parametrize("load", [by_safetensors, by_assigning, by_unpickling])
def test_other_ways_to_load(deep, load, tmp_path):
    with watch(deep=deep) as report:
        model = load(tmp_path)
        train(model)
    assert re.fullmatch(r"model: 6 weights loaded at line \d+; all trained.", stage(report))


def test_a_sweep_is_one_line_and_waits_for_no_device(waits):  # noqa: F811
    with watch(deep=0) as report:
        for _ in range(5):
            train(build())
        assert waits == []
    assert stage(report) == "model, model (2) and 3 more, each: 6 weights fresh; all trained."


LIBRARIES = """
import sys, torch, gradclinic
def stage(report):
    print(*report.chart().lines["weights"], len(report.findings + report.cautions), flush=True)
ids, image = torch.tensor([[1, 2, 3]]), torch.zeros(1, 1, 4, 4)
with gradclinic.watch(deep=0) as report, torch.no_grad():
    assert not {"transformers", "diffusers", "peft", "safetensors"} & set(sys.modules)
    import transformers as t
    sizes = dict(n_layer=1, n_embd=8, n_head=1, vocab_size=9, pad_token_id=0)
    t.GPT2LMHeadModel(t.GPT2Config(**sizes)).save_pretrained("gpt")
    model = t.GPT2ForSequenceClassification.from_pretrained("gpt")
    model(ids)
stage(report)
import sys; sys.modules["torchao"] = None; import diffusers, peft  # As in conftest.py.
config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
peft.get_peft_model(t.AutoModelForCausalLM.from_pretrained("gpt"), config).save_pretrained("lora")
diffusers.AutoencoderKL(1, 1, block_out_channels=[2], norm_num_groups=1).save_pretrained("vae")
with gradclinic.watch() as report, torch.no_grad():
    base = t.AutoModelForCausalLM.from_pretrained("gpt")
    model = peft.PeftModel.from_pretrained(base, "lora")
    model(ids)
stage(report)
with gradclinic.watch(deep=0) as report, torch.no_grad():
    model = t.AutoModelForCausalLM.from_pretrained("gpt")
    model.load_adapter("lora")
    model(ids)
stage(report)
with gradclinic.watch(deep=0) as report, torch.no_grad():
    model = diffusers.AutoencoderKL.from_pretrained("vae")
    model(image)
    head = torch.nn.Linear(4, 2)
    head(image)
stage(report)
assert "gradclinic" not in t.PreTrainedModel._load_pretrained_model.__code__.co_filename
assert "__init_subclass__" not in vars(torch.nn.Module)
"""


def test_the_libraries_are_seen_even_if_imported_under_the_watch(tmp_path):
    (tmp_path / "run.py").write_text(LIBRARIES)
    done = subprocess.run([sys.executable, "run.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    head, lora, adapter, vae = done.stdout.replace("run.py, ", "").splitlines()
    assert head.startswith("model: 16 of 17 weights loaded at line 11, 1 fresh (score.weight);")
    assert lora.startswith("model: 16 of 18 weights loaded at line 19, 2 loaded at line 20")
    assert adapter.startswith("model: 16 of 18 weights loaded at line 24, 2 loaded at line 25")
    assert re.match(r"model: \d+ weights loaded at line 29; none trained. ", vae)
    assert vae.endswith("head: 2 weights fresh; none trained. 0")
    assert all(line.endswith(" 0") for line in (head, lora, adapter))
