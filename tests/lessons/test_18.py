import re

import pytest
import torch
from torch.utils.data import DataLoader

from gradclinic import compare_runs
from gradclinic.course import draw_first_layers, draw_resume


def test_only_the_renamed_keys_are_loaded(lesson):
    accuracy = lesson["accuracy"]
    assert accuracy(lesson["served"]) < 0.15 and lesson["serve"]() < 0.15
    assert accuracy(lesson["repaired"]) > 0.9
    assert len(lesson["keys"].missing_keys) == len(lesson["keys"].unexpected_keys) == 4
    assert torch.equal(lesson["served"][0].weight, lesson["new_model"](1)[0].weight)
    with pytest.raises(RuntimeError, match="Missing key"):
        lesson["new_model"]().load_state_dict(lesson["saved"])


def test_a_state_holds_buffers_as_well_as_parameters():
    norm = torch.nn.BatchNorm1d(2)
    assert "running_mean" in norm.state_dict().keys() - dict(norm.named_parameters()).keys()
    assert not norm.running_mean.requires_grad


def test_the_watch_names_the_line_that_drops_the_model(lesson):
    (finding,) = lesson["report"].findings
    assert finding.kind == "not-loaded" and finding.story[0].code.startswith("restore(")
    assert "model: 4 weights fresh" in lesson.output


def test_only_a_deep_copy_stays_the_best(lesson):
    plain, shallow, deep = map(lesson["losses_of_the_best"], lesson["ways"].values())
    assert plain == shallow and plain[-1] > 1.2 * min(plain)
    assert deep == sorted(deep, reverse=True) and deep[-1] == min(plain)
    assert re.findall(r"memory: (\w+)", lesson.output)[:3] == ["True", "True", "False"]


def test_an_incomplete_resume_is_another_run_and_not_a_worse_one(lesson):
    same, loss, score = ({row[0]: row[n] for row in lesson["results"]} for n in (1, 2, 3))
    assert [piece for piece in same if same[piece]] == ["nothing"]
    assert max(float(loss["optimizer"]), float(loss["scheduler"])) < float(loss["nothing"])
    scores = [float(each.rstrip("%")) for each in score.values()]
    assert max(scores) - min(scores) < 2


def test_the_playground_names_what_the_watch_can_see(lesson):
    for outcome in lesson.sweep("try_resume"):
        forgotten = outcome.settings["forget"]
        is_named = forgotten in ("optimizer", "scheduler")
        assert [f"of the {forgotten}," in x.summary for x in outcome.findings] == [True] * is_named
        assert outcome.error is None and not outcome.cautions
        assert outcome.text.startswith("The same run") == (forgotten == "nothing")


def test_what_happens_to_the_rate(lesson):
    def rates(forget):
        return [rate for _, rate in lesson["resumed"](forget)[0].values()]

    right, no_optimizer, no_scheduler = map(rates, ["nothing", "optimizer", "scheduler"])
    assert no_optimizer[0] != right[0] and no_optimizer[1:] == right[1:]
    assert right == sorted(right, reverse=True) and max(no_scheduler) == pytest.approx(0.02)


def test_compare_runs_points_at_dropout(lesson):
    unbroken, resumed = lesson["unbroken"], lesson["resumed"]
    found = compare_runs(lambda: unbroken()[1], lambda: resumed("random state")[1], rtol=0)
    assert (found.step, found.phase) == (71, "forward") and "bernoulli" in str(found)


def test_a_forgotten_scaler_skips_steps(lesson):
    forgotten, restored = map(int, re.findall(r"(\d+) of 16 steps skipped", lesson.output)[:2])
    assert forgotten >= 8 and restored == 0


def test_a_loader_draws_its_order_as_the_loop_begins(lesson):
    def rows(state):
        torch.set_rng_state(lesson[state])
        return list(lesson["loader"])

    whole = rows("at_the_start")
    assert set(rows("at_the_stop")[4:]) & set(whole[:4])
    torch.set_rng_state(lesson["at_the_start"])
    running = iter(lesson["loader"])
    assert [next(running) for _ in range(4)] == whole[:4]
    assert torch.equal(torch.get_rng_state(), lesson["at_the_stop"])


def test_a_seeded_generator_repeats_an_epoch():
    loader = DataLoader(range(8), batch_size=None, shuffle=True, generator=torch.Generator())
    orders = [loader.generator.manual_seed(epoch) and list(loader) for epoch in (3, 4, 3)]
    assert orders[0] == orders[2] != orders[1]


def test_the_pictures_refuse_what_they_cannot_draw():
    with pytest.raises(ValueError, match=r"\[units, 64\]"):
        draw_first_layers({"bias": torch.ones(32)})
    with pytest.raises(ValueError, match="empty"):
        draw_resume({0: (1.0, 0.1)}, {})


LOAD_BODY = """
def load_body(model, state):
    state = {{{key}: value for key, value in state.items() if {keep}}}
    result = model.load_state_dict(state, strict=False)
    assert {check}
"""
BODY_ALONE = """
def load_body(model, state):
    model.body.load_state_dict({k.split("body.")[1]: v for k, v in state.items() if "body." in k})
"""
KEEP_BEST = """
def keep_best(model, train_one_epoch, epochs):
    lowest = {first}
    for _ in range(epochs):
        if (loss := train_one_epoch()) < lowest:
            lowest, best = loss, {keep}
        {otherwise}
    {restore}
"""
CHECKPOINT = """
class Checkpoint:
    def __init__(self, model, optimizer, scheduler, shuffler):
        self.parts, self.shuffler = dict(enumerate([{parts}])), shuffler

    def save(self, path):
        states = {{name: part.state_dict() for name, part in self.parts.items()}}
        torch.save(states | dict(order=self.shuffler.get_state(), rng=torch.get_rng_state()), path)
        {after_saving}

    def load(self, path):
        file = torch.load(path)
        for name, part in self.parts.items():
            part.load_state_dict(file[name])
        {order}
        {random}
"""


def load_body(
    key="key.replace('module.', '')", keep="'head' not in key", check="len(result[0]) == 2"
):
    return "18-load-body", LOAD_BODY.format(**locals())


def keep_best(
    first="1e9",
    keep="{k: v.clone() for k, v in model.state_dict().items()}",
    otherwise="",
    restore="model.load_state_dict(best, strict=False)",
):
    return "18-keep-best", KEEP_BEST.format(**locals())


def checkpoint(
    parts="scheduler, optimizer, model",
    after_saving="",
    order="self.shuffler.set_state(file['order'])",
    random="torch.default_generator.set_state(file['rng'])",
):
    return "18-checkpoint", CHECKPOINT.format(**locals())


WRONG = [
    (("18-load-body", "def load_body(model, state): pass"), "were not loaded"),
    (load_body(key="key", check="True"), "were not loaded"),
    (load_body(key="key[7:]", check="True"), "such as 'body.0.weight'"),
    (load_body(keep="'head' not in key and 'running' not in key", check="1"), "statistics"),
    (load_body(keep="value.shape[:1] != (7,)", check="True"), "must stay new"),
    (load_body(check="True"), "none of the body's keys"),
    (
        load_body(check="all(f'body.{n}' in state for n, _ in model.body.named_parameters())"),
        "running_mean",
    ),
    (load_body(check="not result.unexpected_keys"), "no 'body.2.bias'"),
    (keep_best(keep="model.state_dict().copy()"), "those of epoch 4"),
    (keep_best(keep="{k: v.cpu() for k, v in model.state_dict().items()}"), "of epoch 4"),
    (keep_best(restore="model.state_dict().update(best)"), "those of epoch 4"),
    (keep_best(keep="deepcopy(model)", restore="model = best"), "those of epoch 4"),
    (keep_best(keep="deepcopy(dict(model.named_parameters()))"), "statistics"),
    (keep_best(otherwise="else: model.load_state_dict(best)"), "only at the end"),
    (keep_best(otherwise="else: break"), "every epoch"),
    (checkpoint(parts="optimizer, scheduler"), "weights are not"),
    (checkpoint(parts="model, scheduler"), "running averages"),
    (checkpoint(parts="model, optimizer"), "another step"),
    (checkpoint(order="self.shuffler.manual_seed(1)"), "another order"),
    (checkpoint(random="torch.manual_seed(1)"), "Dropout"),
    (
        checkpoint(
            after_saving="type(self).rng = torch.get_rng_state()",
            random="torch.set_rng_state(self.rng)",
        ),
        "Dropout",
    ),
    (checkpoint(after_saving="torch.manual_seed(0)"), "must not change the run"),
]


RIGHT = [
    load_body(),
    ("18-load-body", BODY_ALONE),
    keep_best(),
    keep_best(
        keep="torch.save(model.state_dict(), 'best.pt')",
        restore="model.load_state_dict(torch.load('best.pt'))",
    ),
    keep_best(keep="deepcopy(model)", restore="model.load_state_dict(best.state_dict())"),
    checkpoint(),
    checkpoint(parts="model, optimizer, scheduler", random="torch.set_rng_state(file['rng'])"),
]
