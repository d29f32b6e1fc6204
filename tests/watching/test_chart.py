"""The chart as a reader meets it: its lines, its picture, and its place in the report."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
from tests.checks.test_frameworks import apart  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gradclinic import watch
from gradclinic.watching.checks import CHECKS
from gradclinic.watching.report.chart import drawing, loss
from gradclinic.watching.report.chart.stages import STAGES

NAMES = ["data", "weights", "forward", "loss", "gradients", "updates", "evaluation"]
X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0).long()


def mlp(depth=1):
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(6, 6), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(6, 2))


def fit(model, optimizer, steps=30, loss_of=F.cross_entropy, before=int, after=int, deep=0):
    with watch(deep=deep) as report:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model(X), Y).backward()
            before()
            optimizer.step()
            after()
    assert report.blind_spots == []
    return report


def said(report, stage):
    return " ".join(report.chart().lines[stage])


def adam(model, rate=0.03):
    return torch.optim.Adam(model.parameters(), rate)


def test_every_check_has_one_of_the_seven_stages():
    assert [stage.name for stage in STAGES] == NAMES
    assert {check.stage for check in CHECKS} <= set(NAMES)


def test_a_healthy_run_has_a_short_line_for_each_stage_in_its_report_and_its_json():
    report = fit(model := mlp(), adam(model), deep=None)
    lines = report.chart().lines
    assert list(lines) == NAMES and json.loads(report.to_json())["chart"] == lines
    assert all(len(lines[stage]) == 1 and len(lines[stage][0]) < 200 for stage in NAMES[2:6])
    assert str(report.chart()) in str(report) and "graph-cut" not in str(report)
    assert "a constant prediction gives" in report._repr_html_()
    assert lines["evaluation"][0].startswith("Not seen")
    start, end, constant = re.search(
        r"(\S+) to (\S+) .* gives ([\d.]+)\.", said(report, "loss")
    ).groups()
    assert float(end) < float(start) / 2
    assert float(constant) == pytest.approx(
        F.binary_cross_entropy(Y.float().mean().expand(64), Y.float()).item(), abs=1e-3
    )


def test_every_stage_of_an_empty_run_says_that_it_was_not_seen():
    with watch() as report:
        pass
    assert all(lines[0].startswith("Not seen") for lines in report.chart().lines.values())
    assert report.chart().picture().png.startswith(b"\x89PNG")


@pytest.mark.parametrize("deep", [0, 1, None])
def test_the_loop_alone_has_the_same_facts_and_says_what_it_lacks(deep):
    def chart(deep):
        torch.manual_seed(0)
        return fit(model := mlp(), adam(model), 5, deep=deep).chart()

    some, whole = chart(deep), chart(None)
    assert [some.lines[stage] for stage in NAMES[2:6]] == [whole.lines[x] for x in NAMES[2:6]]
    assert ("lacks the lines that cut" in str(some)) == (deep == 0)


def test_a_signal_that_fades_is_placed_at_a_layer():
    report = fit(model := mlp(16), torch.optim.SGD(model.parameters(), 0.01), 5)
    place = re.search(r"From (?:relu after )?model\.(\d+) on", said(report, "forward"))
    output = model[: int(place[1]) + 3](X)
    assert output.std(0).norm() < 0.02 * output.mean(0).norm()
    assert re.search(r"times smaller|zero", said(report, "gradients"))


def test_a_huge_step_shows_at_the_updates():
    report = fit(model := mlp(3), adam(model, 10))
    assert re.search(r"but by [\d,]{5,}% at step 1", said(report, "updates"))
    assert re.search(r"It reached \S+ at step", said(report, "loss"))


def test_a_rate_that_runs_out():
    optimizer = adam(model := mlp())
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, total_iters=6)
    line = said(fit(model, optimizer, after=lambda: schedule.step()), "updates")
    assert "30 steps at rate 0.03 to 0." in line and "The rate was 0 for 24 of them." in line
    assert "PolynomialLR was stepped 30 times, and is set for 6." in line


@pytest.mark.parametrize("limit", [1e-3, 1e3])
def test_clipping_is_mentioned_if_it_bites(limit):
    model = mlp()
    report = fit(
        model, adam(model), before=lambda: nn.utils.clip_grad_norm_(model.parameters(), limit)
    )
    assert ("norm of only 0.001" in said(report, "gradients")) == (limit < 1)
    assert ("clipping" in said(report, "gradients")) == (limit < 1)


def test_modes():
    model = nn.Sequential(nn.BatchNorm1d(6), mlp())
    model[0].eval()
    assert "Train mode, last with BatchNorm1d in eval mode" in said(
        fit(model, adam(model), 2), "forward"
    )
    report = fit(model.train(), adam(model), 4, after=model.eval)
    assert "Eval mode in 3 of 4 calls with gradients on" in said(report, "forward")


@pytest.mark.parametrize("deep", [0, None])
@pytest.mark.parametrize("sort", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD])
def test_weight_decay_alone_is_not_moving(sort, deep):
    model = mlp()
    before = model[0].weight.clone()
    optimizer = sort(model.parameters(), 0.1, weight_decay=0.1)
    report = fit(model, optimizer, 5, lambda output, _: 0 * output.sum(), deep=deep)
    assert not torch.equal(before, model[0].weight)
    assert "weight decay alone" in report.weights().unmoved["model.0.weight"]
    assert "0 of 4 weights moved" in said(report, "updates")
    assert "exactly zero" in said(report, "gradients") and "all trained" not in said(
        report, "weights"
    )


def test_one_gradient_between_two_looks_is_moving():
    model, factors = mlp(), iter([0] * 8 + [1] + [0] * 3)
    optimizer = torch.optim.AdamW(model.parameters())
    report = fit(model, optimizer, 12, lambda output, _: next(factors) * output.sum())
    assert report.weights().unmoved == {}


def test_a_loss_and_an_update_written_by_hand():
    weight = torch.ones(6, requires_grad=True)
    with watch(deep=0) as report:
        for _ in range(10):
            (loss := (X @ weight).cosh().log().mean()).backward()
            weight.data -= 0.1 * weight.grad
            weight.grad = None
    assert f"to {loss.item():#.3g} in 10 steps" in said(report, "loss")
    assert "constant prediction gives is not known" in said(report, "loss")
    distance = (weight - 1).square().mean().sqrt().item()
    assert f"1 of 1 weight moved. In all they moved by {distance:.0%}" in said(report, "updates")


def test_a_gan_has_a_line_for_each_model_loss_and_optimizer():
    maker, critic = nn.Linear(6, 6), nn.Linear(6, 1)
    optimizers = adam(maker, 0.01), adam(critic, 0.02)
    with watch(deep=0) as report:
        for _ in range(3):
            optimizers[1].zero_grad()
            (critic(maker(X).detach()) - critic(X)).mean().backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            (-critic(maker(X)).mean()).backward()
            optimizers[0].step()
    lines = report.chart().lines
    assert [line.split(":")[0] for line in lines["forward"]] == ["maker", "critic"]
    assert [line.split(" at line")[0] for line in lines["loss"]] == ["critic", "critic and maker"]
    assert lines["updates"][0].startswith("Adam of critic: 3 steps at rate 0.02.")
    assert lines["updates"][1].startswith("Adam of maker: 3 steps at rate 0.01.")


def test_tokens_in_a_dict_given_by_keyword():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rnn, self.spare = nn.Embedding(5, 4), nn.GRU(4, 5), nn.Linear(1, 1)

        def forward(self, batch):
            scores = self.rnn(self.table(batch["ids"]).transpose(0, 1))[0].permute(1, 2, 0)
            return {"loss": F.cross_entropy(scores, batch["tags"]), "scores": scores}

    model, ids = Tagger(), torch.arange(12).view(3, 4) % 4
    with watch(deep=0) as report:
        model(batch={"ids": ids, "tags": ids.where(ids < 3, -100)})["loss"].backward()
    assert re.match(r"Output \[3, 5, 4\] .* varying", said(report, "forward"))
    assert "3 of 5 classes" in said(report, "loss") and "ignores 25%" in said(report, "loss")
    assert "but not model.spare.weight and model.spare.bias" in said(report, "gradients")


def under_the_trainer():
    import transformers

    config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    rows = [dict.fromkeys(["input_ids", "labels"], (torch.arange(8) + i) % 9) for i in range(32)]
    settings = transformers.TrainingArguments(
        ".", max_steps=4, gradient_accumulation_steps=2, use_cpu=True, save_strategy="no"
    )
    transformers.Trainer(transformers.GPT2LMHeadModel(config), settings, train_dataset=rows).train()


def under_lightning():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.loss = mlp(), nn.CrossEntropyLoss()

        def training_step(self, batch):
            return self.loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = adam(self)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=4, accumulate_grad_batches=2, barebones=True
    )
    trainer.fit(Classifier(), DataLoader(TensorDataset(X, Y), 8))


def under_accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = DataLoader(TensorDataset(X, Y), 8)
    model, optimizer, loader = accelerator.prepare(model := mlp(), adam(model), loader)
    schedule = accelerator.prepare(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4))
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", [under_the_trainer, under_lightning, under_accelerate])
def test_frameworks(program):
    with watch(deep=0) as report:
        program()
    assert report.blind_spots == [] and "varying across the batch" in said(report, "forward")
    assert "in 8 backward calls over 4 steps. It holds a cross-entropy" in said(report, "loss")
    assert "stepped 4 times, and is set for 4." in said(report, "updates")
    assert re.match(r"(\d+) of \1 trainable weights got one. Norm", said(report, "gradients"))


def test_a_finding_and_a_caution_are_marked_at_their_stages():
    model = nn.Sequential(mlp(), nn.Dropout())
    optimizer = adam(model)
    with watch() as report:
        for _ in range(3):
            F.cross_entropy(model(X), Y).backward()
            optimizer.step()
        with torch.no_grad():
            model(X + 0.1)
    marks = {section.name: " ".join(section.marks) for section in report.chart().sections}
    assert marks["gradients"].startswith("Finding: zero-grad at test_chart.py, line")
    assert "Caution: wrong-mode" in marks["evaluation"] and not marks["loss"]
    assert "! Finding: zero-grad" in str(report.chart())
    assert json.loads(report.to_json())["findings"][0]["stage"] == "gradients"
    assert "a constant prediction" not in str(report)


@pytest.mark.parametrize(
    ("loss_of", "stage"),
    [
        (lambda output, _: (-output.exp()).log().sum(), "forward"),
        (lambda output, _: (0 * output).sqrt().sum(), "gradients"),
    ],
)
def test_a_nan_is_marked_where_it_was_born(loss_of, stage):
    report = fit(model := mlp(), adam(model), 2, loss_of, deep=None)
    assert [each.name for each in report.chart().sections if each.marks] == [stage]


def diverging():
    model = mlp()
    return fit(model, torch.optim.SGD(model.parameters(), 1e4), 12, lambda out, _: out.pow(2).sum())


def with_awkward_names():
    name = "$\\broken{ <b>" + "long" * 20
    model = nn.Sequential()
    model.add_module(name + "1", mlp(2))
    model.add_module(name + "2", nn.Linear(2, 2))
    return fit(model, adam(model), 3)


# Colab's matplotlib calls pyparsing by its old names.
@pytest.mark.filterwarnings("error", r"ignore:'\w+' (argument is )?deprecated:DeprecationWarning")
@pytest.mark.parametrize("program", [diverging, with_awkward_names])
def test_every_panel_draws_and_stays_on_the_page(program):
    chart = program().chart()
    figure = drawing.draw(chart.sections)
    inked, page = figure.get_tightbbox(), figure.bbox_inches
    assert page.contains(*inked.min) and page.contains(*inked.max)
    panels = [panel for section in chart.sections for panel in section.panels]
    assert len(figure.axes) == len(panels) >= 7 and all(panel.healthy for panel in panels)
    assert "<b>long" not in chart.as_table()


def test_the_picture_to_share_does_not_depend_on_the_rows(monkeypatch):
    drawn = []
    monkeypatch.setattr(drawing._Page, "_plot", lambda _, panel, *box: drawn.append(panel))
    chart = fit(model := mlp(), adam(model), 2).chart()
    chart.picture(with_data=False)
    assert drawn and not any(panel.shows_data for panel in drawn)
    chart.picture()
    assert any(panel.shows_data for panel in drawn)


def test_a_stage_that_fails_is_admitted_and_takes_no_other_with_it(monkeypatch):
    report = fit(model := mlp(), adam(model), 2)
    monkeypatch.setattr(loss, "lines", lambda record: 1 / 0)
    told = json.loads(report.to_json())
    assert told["chart"]["loss"][0].startswith("Not known") and not told["complete"]
    assert "4 of 4 weights moved" in told["chart"]["updates"][0]


def test_assert_clean_passes_a_healthy_run_and_a_caution():
    model = nn.Sequential(mlp(), nn.Dropout())
    fit(model, adam(model), 2).assert_clean()
    report = fit(model.eval(), adam(model), 2, deep=None, after=model.eval)
    assert report.cautions
    report.assert_clean()


def test_assert_clean_raises_with_every_finding():
    with watch() as report:
        scores = nn.Linear(6, 2)(X)
        source = "\n".join(
            ["F.cross_entropy(scores.softmax(1), Y).backward(retain_graph=True)"] * 7
        )
        exec(compile(source, "seven.py", "exec"), globals(), {"scores": scores})
    with pytest.raises(AssertionError) as caught:
        report.assert_clean()
    assert len(report.findings) == 7
    assert all(str(finding) in str(caught.value) for finding in report.findings)


def test_assert_clean_does_not_pass_a_run_that_it_did_not_see():
    with watch() as report:
        pass
    with pytest.raises(AssertionError, match="cannot say that this run is healthy"):
        report.assert_clean()
