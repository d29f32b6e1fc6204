import math
import re

import pytest
from matplotlib.figure import Figure
from torch import nn

from gradclinic.course import draw_layers, draw_rates, draw_sweep

CHANCE = math.log(10)
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


@pytest.fixture
def text_only(lesson, monkeypatch):
    """A picture keeps its text but is not rendered, which would take most of the test's time."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def test_the_dead_network_starts_and_ends_at_chance(lesson):
    first, last, right = re.search(r"loss from (\S+) to (\S+), (\d+)%", lesson.output).groups()
    assert [float(first), float(last)] == pytest.approx([CHANCE] * 2, abs=0.02) and int(right) < 15


def test_the_biases_keep_the_size_while_the_spread_and_the_gradient_die(lesson):
    model = lesson["network"](20)
    size, spread, gradient = lesson["measure"](model).values()
    assert min(size) > 0.03 and spread[18] < 1e-6 and gradient[0] < 1e-4 * gradient[-1]
    assert (spread[10] / spread[0]) ** 0.1 == pytest.approx(0.4, abs=0.03)
    assert not any(part._forward_hooks for part in model)
    for part in model[:-1]:
        nn.init.zeros_(part[0].bias)
    assert lesson["measure"](model)["size"][18] < 1e-6


def test_what_each_initialisation_and_norm_does_to_the_spread(lesson):
    def spread(init="default", norm="none"):
        model = lesson["network"](20, lesson["norms"][norm])
        model.apply((lesson["inits"] | lesson["guesses"])[init])
        return lesson["measure"](model)["spread"]

    assert spread("std 0.01")[-1] < 1e-20 and spread("std 1")[-1] > 1e10
    assert all(0.1 < each < 2 for each in spread("Kaiming") + spread(norm="batch norm"))
    layer = spread(norm="layer norm")
    assert layer[0] / 30 < layer[18] < layer[0] / 3


def test_only_repairs_of_the_signal_train(lesson):
    rows = re.findall(r"(\w.*?) +first loss (\S+), (\d+)% right", lesson.output)
    assert len(rows) == 6
    trained = {name for name, _, right in rows if int(right) > 50}
    assert trained == {"layer norm, lower rate", "batch norm", "Kaiming"}
    assert all(int(right) < 40 for name, _, right in rows if name not in trained)
    assert max(rows, key=lambda row: float(row[1]))[0] == "Kaiming"
    collapsed, _ = lesson["attempts"]["layer norm"]
    assert lesson["measure"](collapsed)["spread"][-1] < 1e-4


def test_adam_lowers_the_dead_networks_loss_a_little(lesson):
    model = lesson["network"](20)
    lesson["train"](model, lesson["adam"](model.parameters()), 200)
    assert 1 < nn.functional.cross_entropy(model(lesson["x"]), lesson["y"]) < 0.95 * CHANCE


@pytest.mark.parametrize(
    ("settings", "trains", "kind", "advice"),
    [
        ({}, False, "dead-layer", "kaiming_normal_"),
        ({"depth": 3}, True, None, ""),
        ({"norm": "layer norm", "optimizer": "Adam"}, True, None, ""),
        ({"dtype": "float16"}, False, "dead-layer", "kaiming_normal_"),
        ({"dtype": "float16", "init": "Kaiming"}, True, None, ""),
        ({"dtype": "float16", "optimizer": "Adam", "depth": 3}, False, "nonfinite", "eps"),
    ],
    ids=str,
)
def test_the_things_to_try(lesson, text_only, settings, trains, kind, advice):
    outcome = lesson.playground("try_out").run(**settings)
    assert (int(outcome.text.partition("%")[0]) > 50) == trains, outcome
    assert [each.kind for each in outcome.findings] == [kind] * bool(kind), outcome
    assert all(advice in each.fix for each in outcome.findings), outcome
    is_underflow = settings == {"dtype": "float16"}
    assert ("gradient: from 0 to" in outcome.views[0].text) == is_underflow


def test_layer_norm_starts_healthy_and_fails_at_this_rate(lesson, text_only):
    outcome = lesson.playground("try_out").run(norm="layer norm")
    assert int(outcome.text.partition("%")[0]) < 50
    assert not [each for each in outcome.findings if "from the first step" in each.summary]


def test_both_sides_of_the_valley_end_near_chance_or_above(lesson):
    best = {name: min(ends, key=ends.get) for name, ends in lesson["ends"].items()}
    assert best["SGD"] > best["Adam"]
    for name, ends in lesson["ends"].items():
        assert ends[best[name]] < 0.2
        assert all(0.9 * CHANCE < ends[rate] < math.inf for rate in (1e-5, 1, 10))
        model = lesson["network"](3)
        losses = lesson["train"](model, lesson["optimizers"][name](model.parameters(), lr=1), 30)
        assert max(losses) > 5 * losses[0]


def test_a_high_rate_multiplies_the_loss_before_it_overflows(lesson):
    rows = re.findall(r"every fifth loss:(.*)", lesson.output)
    wild, high, low = ([float(loss) for loss in row.split()] for row in rows)
    assert wild[0] < wild[1] < wild[2] < math.inf and math.inf in wild and math.isnan(wild[-1])
    assert high == sorted(high) and 1000 * high[0] < high[-1] < math.inf
    assert low == sorted(low, reverse=True)


def test_one_step_and_those_after_it_kill_the_units(lesson):
    rows = re.findall(r"at rate .*: +(\d+)% right, dead by layer:(.*)", lesson.output)
    before, after, end = (max(map(int, re.findall(r"\d+", dead))) for _, dead in rows)
    assert before < 15 < after < 60 and end > 85
    assert int(rows[0][0]) > 90 and int(rows[2][0]) < 20


def test_a_lower_rate_does_not_revive_them(lesson):
    model = lesson["network"](4)
    optimizer = lesson["sgd"](model.parameters())
    for rate, steps in (0.03, 100), (30, 1), (0.03, 200), (0.003, 200):
        optimizer.param_groups[0]["lr"] = rate
        lesson["train"](model, optimizer, steps)
    assert lesson["accuracy"](model) < 0.2


def test_the_transformer_needs_a_warm_up_unless_its_norm_is_first(lesson):
    cold, warm = (sum(losses[-10:]) / 10 for losses in lesson["curves"].values())
    assert cold > 0.95 * CHANCE and warm < CHANCE / 2
    model = lesson["transformer"](norm_first=True)
    lesson["train"](model, lesson["adam"](model.parameters(), lr=0.01), 40)
    assert lesson["accuracy"](model) > 0.7


@pytest.mark.filterwarnings("error")
def test_each_pace_gives_the_rates_that_the_lesson_says(lesson):
    meant, often, rarely = (lesson["rates_used"](*pace) for pace in lesson["paces"].values())
    assert meant == sorted(meant, reverse=True) and meant[-1] < 1e-4
    assert often[5] == pytest.approx(0) and often[10] == pytest.approx(0.1)
    assert min(rarely) > 0.099
    assert [each.kind for each in lesson["report"].cautions] == ["learning-rate"]


def test_only_adam_ignores_the_scale_of_the_loss(lesson):
    rights = [int(x) for x in re.findall(r"with the loss times .*: (\d+)%", lesson.output)]
    assert [right > 85 for right in rights] == [True, False, False, True, True, True]
    assert max(rights[3:]) - min(rights[3:]) <= 1


@pytest.mark.parametrize("draw", [draw_layers, draw_rates, lambda runs: draw_sweep(runs, 1)])
@pytest.mark.parametrize("runs", [{}, {"mine": []}])
def test_a_picture_of_nothing_is_refused(draw, runs):
    with pytest.raises(ValueError, match="needs a dict"):
        draw(runs)


def initialise(action, layers="nn.Conv2d | nn.Linear"):
    return (
        "16-initialise",
        f"""
@torch.no_grad()
def initialise(model):
    for layer in model.modules():
        if isinstance(layer, {layers}):
            w = layer.weight
            {action}
""",
    )


def find_rate(result, rates="[10.0**k for k in range(2, -8, -1)]"):
    return "16-find-rate", f"def find_rate(loss):\n    rates = {rates}\n    return {result}"


def fit(t_max="epochs * len(batches) // 4", update="schedule.step()", batch="", epoch="", by=4):
    return (
        "16-schedule",
        f"""
def fit(model, optimizer, batches, epochs):
    schedule = CosineAnnealingLR(optimizer, T_max={t_max})
    for _ in range(epochs):
        for number, (inputs, targets) in enumerate(batches, start=1):
            (F.cross_entropy(model(inputs), targets) / {by}).backward()
            if number % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()
                {update}
            {batch}
        {epoch}
""",
    )


WRONG = [
    (initialise("pass"), "shrunk"),
    (initialise("w.zero_()"), "shrunk"),
    (initialise("w.normal_()"), "grown"),
    (initialise("w.normal_(std=0.01)"), "shrunk"),
    (initialise("nn.init.xavier_normal_(w)"), "shrunk"),
    (initialise("nn.init.kaiming_normal_(w)", "nn.Linear"), "a convolution"),
    (initialise("nn.init.kaiming_normal_(w)", "nn.Conv2d"), "a linear layer"),
    (initialise("nn.init.kaiming_normal_(w).requires_grad_(False)"), "trainable"),
    (initialise("nn.init.kaiming_normal_(w); layer.bias.zero_()"), "raised an error"),
    (initialise("layer.register_forward_hook(lambda _, x, y: y / y.std(0))"), "shrunk"),
    (find_rate("0.1"), "At your rate of 0.1"),
    (find_rate("1e-7"), "finite loss is not enough"),
    (find_rate("next(r for r in rates if math.isfinite(loss(r)))"), "is not enough"),
    (find_rate("min(rates, key=loss)"), "comparison with NaN"),
    (find_rate("min(rates * 3, key=loss)"), "more than 20"),
    (find_rate("None"), "Return a rate"),
    (fit("epochs", "", "schedule.step()"), "rises again"),
    (fit("epochs"), "rises again"),
    (fit(update="", batch="schedule.step()"), "rises again"),
    (fit("epochs * len(batches)"), "ends before"),
    (fit(update="", epoch="schedule.step()"), "same rate"),
    (fit(update=""), "never changes"),
    (fit("18"), "rises again"),
    (fit("epochs", "", epoch="schedule.step()"), "same rate"),
    (fit(update="optimizer.param_groups[0]['lr'] -= 0.1 / schedule.T_max"), "one cosine"),
    (fit(by=1), "weights are not"),
    (fit(by=4.2), "weights are not"),
]


RIGHT = [
    initialise("nn.init.kaiming_uniform_(w)"),
    initialise("w.normal_(std=(2 / w[0].numel()) ** 0.5)"),
    initialise("nn.init.orthogonal_(w, gain=2**0.5)"),
    initialise("w *= 6**0.5"),
    initialise("nn.init.kaiming_normal_(w, mode='fan_out')"),
    initialise("nn.init.xavier_uniform_(w, gain=2**0.5)"),
    find_rate("min(rates, key=lambda r: torch.tensor(loss(r)).nan_to_num(1e9))"),
    find_rate("next(r for r in rates[::-1] if loss(r) < 0.5)"),
    find_rate("min(rates, key=loss)", "torch.logspace(-7, 2, 19)"),
    fit(),
    fit(
        update="schedule.last_epoch += 1; optimizer.param_groups[0]['lr'] = "
        "0.05 + 0.05 * math.cos(math.pi * schedule.last_epoch / schedule.T_max)"
    ),
    fit("epochs * len(batches) // 4 - 1"),
    fit("epochs * len(batches)", "", "schedule.step()"),
]
