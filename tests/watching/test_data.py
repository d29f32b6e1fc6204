"""The chart's data and evaluation stages, against what the programs really give their models."""

import copy
import gc
import os
import random
import weakref
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tests.checks.test_data import Pictures
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from gradclinic import watch
from gradclinic.inspecting import readings, values
from gradclinic.watching.loop.data import ledger, samples
from gradclinic.watching.report.chart import data, evaluation

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count=96):
    x = torch.rand(count, 1, 6, 6)
    x[:, 0, 0, :2] = torch.tensor([0.0, 1.0])
    return x, torch.arange(count) % 3


def loader(x, y, **options):
    return DataLoader(TensorDataset(x, y), batch_size=16, **options)


def classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))


def fit(model, batches, epochs=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.train()
    for _ in range(epochs):
        for x, y in batches:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


@torch.no_grad()
def score(model, batches):
    model.eval()
    return [model(x) for x, _ in batches]


def stages(report):
    assert not [spot for spot in report.blind_spots if "itself failed" in spot]
    lines = report.chart().lines
    return " ".join(lines["data"]), " ".join(lines["evaluation"])


@pytest.mark.parametrize(("size", "period"), [(64, 2), (96, 3), (128, 4), (256, 2), (50, 2)])
def test_a_batch_whose_rows_take_turns_is_described_as_a_whole(size, period):
    x = (torch.arange(size) % period == 0).float()[:, None].expand(size, 4)
    sampled = samples.take("inputs", x, to_show=False).parts["rows"]
    assert abs(sampled.mean() - x.mean()) < 0.15


def test_a_line_that_trains_in_both_modes_has_all_its_calls_counted():
    batches = loader(*rows())
    with watch(deep=0) as report:
        model = classifier()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, (x, y) in enumerate(batches):
            model.train(step < 4)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert f"model, {len(batches)} calls at" in stages(report)[0]


def noise(x):
    return x + torch.randn_like(x) / 100


@pytest.mark.parametrize("deep", [0, None])
def test_training_and_scoring_are_stated_side_by_side(deep):
    x, y = rows()
    with watch(deep=deep) as report:
        score(fit(classifier(), loader(x[:64], y[:64])), loader(255 * x[64:], y[64:]))
    given, scored = stages(report)
    assert "8 calls" in given and "inputs [16, 1, 6, 6] from 0 to 1.00" in given
    assert "targets [16] from 0 to 2 (3 classes seen" in given
    assert "The loader has 64 rows, in their stored order, and was started 2 times." in given
    assert (
        "32 rows" in scored and "once, in eval mode: inputs [16, 1, 6, 6] from 0 to 255" in scored
    )
    assert "Training had inputs [16, 1, 6, 6] from 0 to 1.00" in scored
    assert "None of 32 rows compared is one of training's." in scored


def test_the_panels_show_the_rows_with_their_targets():
    from matplotlib.figure import Figure

    x, y = rows()
    with watch(deep=0) as report:
        score(fit(classifier(), loader(x[:64], y[:64])), loader(x[65:], y[65:]))
    for stage, first in (data, 0), (evaluation, 65):
        shown, other = stage.panels(report._record)
        assert shown.shows_data and not other.shows_data
        shown.draw(axes := Figure().add_subplot())
        assert len(axes.child_axes) == 6
        for place, cell in enumerate(axes.child_axes, first):
            assert np.allclose(cell.images[0].get_array(), x[place, 0])
            assert cell.get_xlabel() == str(int(y[place]))


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(4, 5),
        torch.ones(4),
        torch.ones(1, 3, 300, 200).to(memory_format=torch.channels_last),
        torch.ones(4, 9, 9, 3, dtype=torch.uint8),
        torch.ones(4, 2, 3, 4, 5, dtype=torch.bfloat16),
        torch.ones(4, 2000, dtype=torch.long),
        torch.ones(4, 7, 7, dtype=torch.bool),
        torch.full((4, 7, 7), torch.nan),
        torch.full((4, 5), torch.inf),
        torch.ones(4, 5, dtype=torch.complex64),
        torch.ones(0, 5),
        torch.eye(4).to_sparse(),
    ],
    ids=lambda x: f"{list(x.shape)} {x.dtype}",
)
def test_any_tensor_can_be_stated_and_drawn(x):
    from matplotlib.figure import Figure

    class Anything(nn.Linear):
        def forward(self, _):
            return self.weight.sum()

    model = Anything(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with watch(deep=0) as report:
        for _ in range(2):
            model(x).backward()
            optimizer.step()
            with torch.inference_mode():
                model(x)
    assert all(str(list(x.shape)) in words for words in stages(report))
    for panel in data.panels(report._record) + evaluation.panels(report._record):
        panel.draw(Figure().add_subplot())


def test_keywords_dicts_and_tokens():
    class Tagger(nn.Embedding):
        def forward(self, batch, *, scale):
            return super().forward(batch["ids"]) * scale

    model, ids = Tagger(50, 4), torch.arange(48).view(4, 12)
    targets = (ids % 4).masked_fill(ids % 2 == 0, -100)
    with watch(deep=0) as report:
        scores = model({"ids": ids, "note": "text"}, scale=torch.full([1], 2.0))
        F.cross_entropy(scores.flatten(0, 1), targets.flatten()).backward()
    given, scored = stages(report)
    assert "ids [4, 12] of int64 from 0 to 47; scale [1] all 2.00" in given
    assert "targets [48] from 1 to 3" in given and "50% ignored" in given
    assert scored.startswith("Not seen")


def test_a_stage_that_was_not_seen_says_so():
    with watch(deep=0) as nothing:
        torch.ones(1, requires_grad=True).sum().backward()
    assert all(words.startswith("Not seen") for words in stages(nothing))
    with watch(deep=0) as inference:
        score(classifier(), loader(*rows()))
    given, scored = stages(inference)
    assert given.startswith("No model was seen to train") and "96 rows" in scored
    assert "train" not in scored


def test_the_inputs_of_a_call_that_failed_are_stated():
    with suppress(RuntimeError), watch(deep=0) as report:
        classifier()(torch.ones(2, 5, dtype=torch.float64))
    assert "inputs [2, 5] of float64 all 1.00" in stages(report)[0]


def test_scoring_is_told_from_training_by_what_follows_and_not_by_the_mode():
    (x, y), model = rows(), classifier().eval()
    optimizer = torch.optim.SGD(model.parameters())
    with watch(deep=0) as report:
        for _ in range(3):
            F.cross_entropy(model.eval()(x[:64]), y[:64]).backward()
            optimizer.step()
            model.train()(x[64:])
    given, scored = stages(report)
    assert "3 calls" in given and "[64, 1, 6, 6]" in given and "[32, " not in given
    assert "3 times, in train mode with grad on" in scored and ", in eval mode." in scored
    assert "None of 32 rows" in scored


def test_a_teacher_is_not_scored_and_a_features_input_is_not_data():
    teacher, body, head = classifier(), classifier(), nn.Linear(3, 3)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()])
    with watch(deep=0) as report:
        for x, _ in loader(*rows()):
            with torch.no_grad():
                wanted = teacher(x)
            F.mse_loss(head(body(x)), wanted).backward()
            optimizer.step()
    given, scored = stages(report)
    assert "body, 6 calls" in given and "head" not in given and scored.startswith("Not seen")


def test_a_generator_is_not_scored_and_has_only_its_own_targets():
    generator, critic = nn.Linear(2, 5), nn.Linear(5, 1)
    optimizers = [torch.optim.SGD(each.parameters()) for each in (generator, critic)]
    with watch(deep=0) as report:
        for _ in range(3):
            fake = generator(torch.randn(8, 2)).detach()
            F.mse_loss(critic(fake), torch.zeros(8, 1)).backward()
            optimizers[1].step()
            own = generator(torch.randn(8, 2)).mean()
            (own + F.mse_loss(critic(fake), torch.ones(8, 1))).backward()
            optimizers[0].step()
    lines = report.chart().lines
    (of_generator,) = (line for line in lines["data"] if line.startswith("generator"))
    assert "targets" not in of_generator and "targets [8, 1] all 0" in stages(report)[0]
    assert stages(report)[1].startswith("Not seen")


def test_repeats_and_single_classes_are_stated():
    x, y = rows()
    order = y.argsort()
    with watch(deep=0) as stuck:
        fit(classifier(), [(x, y)], epochs=6)
    with watch(deep=0) as in_order:
        fit(classifier(), loader(x[order], y[order]), epochs=1)
    with watch(deep=0) as apart:
        fit(classifier(), [(x[:32], torch.randint(3, (32,))) for _ in range(6)], epochs=1)
    assert "the same in 5 of the 5 calls" in stages(stuck)[0]
    assert "another class" not in stages(stuck)[0] and "the same" not in stages(in_order)[0]
    assert "5 of the 5 batches looked at hold one class only" in stages(in_order)[0]
    assert "Of 128 inputs seen again" in stages(apart)[0]


@pytest.mark.parametrize("is_related", [True, False])
def test_labels_that_have_nothing_to_do_with_the_inputs(is_related):
    x, y = rows(320)
    with watch(deep=0) as report:
        fit(classifier(), loader(x + is_related * y.view(-1, 1, 1, 1) / 5, y), epochs=1)
    assert ("random labels" in stages(report)[0]) != is_related


def copied(x, y):
    return loader(x[:64], y[:64]), loader(x[48:].clone(), y[48:])


def augmented(x, y):
    noisy, plain = Pictures(x, y, noise), Pictures(x.clone(), y)
    parts = Subset(noisy, torch.arange(64)), Subset(ConcatDataset([plain]), np.arange(48, 96))
    return [DataLoader(part, 16, shuffle=True) for part in parts]


def with_workers(x, y):
    dataset = Pictures(x, y, noise)
    return [
        DataLoader(dataset, 16, sampler=part, num_workers=1, persistent_workers=True)
        for part in (range(64), range(48, 96))
    ]


def by_hand(x, y):
    return [(x[:32], y[:32]), (x[32:64], y[32:64])], [(x[48:], y[48:])]


@pytest.mark.parametrize("split", [copied, augmented, with_workers, by_hand])
def test_the_rows_shared_with_training_are_counted(split):
    training, held_out = split(*rows())
    with watch(deep=0) as report:
        score(fit(classifier(), training), held_out)
    assert "16 of 48 rows compared (33%) were trained on." in stages(report)[1]


def reload(model, start):
    model.load_state_dict(start)


def redraw(model, start):
    model[1].weight.data.normal_()


@pytest.mark.parametrize(("reset", "shared"), [(reload, 0), (redraw, 0), (lambda *_: None, 48)])
def test_rows_are_forgotten_with_the_weights_that_learned_them(reset, shared):
    (x, y), model = rows(), classifier()
    start, halves = copy.deepcopy(model.state_dict()), (slice(48), slice(48, None))
    with watch(deep=0) as report:
        for inside, outside in halves, halves[::-1]:
            reset(model, start)
            score(fit(model, loader(x[inside], y[inside])), loader(x[outside], y[outside]))
    assert f"{shared or 'None'} of 48 rows compared" in stages(report)[1]


def test_loaded_weights_are_compared_only_if_they_are_known():
    x, y = rows()
    training, held_out = copied(x, y)
    with watch(deep=0) as report:
        model = fit(classifier(), training)
        score(model, loader(x[64:], y[64:]))
        best = copy.deepcopy(model.state_dict())
        fit(model, training).load_state_dict(best)
        score(model, held_out)
        assert "16 of 48 rows" in stages(report)[1]
        model.load_state_dict(classifier().state_dict())
        score(model, loader(x[:20], y[:20]))
    assert "Whether these rows were trained on is not known." in stages(report)[1]


def test_rows_that_chance_can_match_are_not_counted():
    x, y = (torch.rand(400, 4) < 0.5).float(), torch.arange(400) % 2
    with watch(deep=0) as report:
        score(fit(nn.Linear(4, 2), [(x[:300], y[:300])]), [(x[300:], y[300:])])
    assert "is not known" in stages(report)[1]


@pytest.mark.parametrize("deep", [None, 0])
def test_a_graph_whose_loss_picks_some_nodes(deep):
    nodes, classes, model = torch.rand(64, 36), torch.arange(64) % 3, classifier()
    with watch(deep=deep) as report:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(model.train()(nodes)[:10], classes[:10]).backward()
            optimizer.step()
            F.cross_entropy(model.eval()(nodes)[10:], classes[10:]).item()
    trained, scored = stages(report)
    assert "targets [10]" in trained and "targets" not in scored
    assert "Whether these rows were trained on is not known." in scored


def test_other_rows_with_equal_values_are_stated():
    x, y = (torch.rand(400, 4) < 0.5).float(), torch.arange(400) % 2
    with watch(deep=0) as report:
        score(fit(nn.Linear(4, 2), loader(x[:300], y[:300])), loader(x[300:], y[300:]))
    assert "is one of training's. But 100% have equal values" in stages(report)[1]


def test_edges_do_not_make_a_graphs_nodes_distinctive():
    class OnGraph(nn.Linear):
        def forward(self, nodes, edges):
            return super().forward(nodes[edges[0]] + nodes[edges[1]])

    def graph():
        return torch.eye(4)[torch.randint(4, (40,))], torch.randint(40, (2, 100))

    with watch() as report:
        model = OnGraph(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            model(*graph()).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()(*graph())
    assert "Whether these rows were trained on is not known." in stages(report)[1]


@pytest.mark.parametrize("ignored", [-1, 255])
def test_the_target_that_a_loss_ignores_is_no_class(ignored):
    x, y = rows()
    with watch() as report:
        loss = nn.CrossEntropyLoss(ignore_index=ignored)
        loss(classifier()(x), y.masked_fill(torch.arange(96) < 48, ignored)).backward()
    assert (
        "from 0 to 2 (3 classes seen, the most common 33%), with 50% ignored" in stages(report)[0]
    )


def test_a_batch_that_was_fetched_before_a_break_does_not_split_the_scoring():
    def three_of(batches):
        for step, batch in enumerate(batches):
            if step == 3:
                break
            yield batch

    with watch() as report:
        score(fit(classifier(), three_of(loader(*rows())), epochs=1), loader(*rows(48)))
    scored = stages(report)[1]
    assert "48 rows at" in scored and scored.count(" rows at") == 1


def test_a_row_with_no_batch_axis_counts_once():
    with watch() as report:
        model = fit(nn.Linear(4, 3), loader(torch.rand(32, 4), torch.arange(32) % 3))
        score(model, [(row, None) for row in torch.rand(5, 4)])
    assert ", 5 rows at" in stages(report)[1]


def test_one_axis_is_not_taken_for_a_batch_without_training_to_compare():
    with watch() as report:
        score(nn.Linear(4, 3), [(row, None) for row in torch.rand(5, 4)])
    assert ", 5 calls at" in stages(report)[1]


def test_a_scoring_counts_each_time_though_its_dataset_is_built_anew():
    model, held_out = classifier(), rows(48)
    with watch() as report:
        for _ in range(3):
            score(fit(model, loader(*rows()), epochs=1), loader(*held_out))
    assert ", 3 times, in eval mode" in stages(report)[1]


def test_a_policy_is_not_given_the_targets_of_its_critic():
    policy, critic, states = nn.Linear(4, 2), nn.Linear(4, 1), torch.rand(8, 4)
    with watch() as report:
        gain = policy(states).mean()
        (F.mse_loss(critic(states), torch.rand(8, 1)) - gain).backward()
    lines = {line.split(",")[0]: line for line in report.chart().lines["data"]}
    assert "targets [8, 1]" in lines["critic"] and "targets" not in lines["policy"]


def test_a_hash_ignores_padding_and_nothing_else():
    ids = torch.randint(1, 9, (4, 6))

    def hashes(x):
        return samples.hashes(samples.rows_to_hash([("", x)])).tolist()

    assert hashes(ids) == hashes(F.pad(ids, (0, 3))) == hashes(F.pad(ids, (0, 5), value=-100))
    assert not set(hashes(ids)) & {*hashes(ids.flip(1)), *hashes(ids + 1)}


def test_a_share_of_very_many_rows_is_estimated_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(ledger, "MAX_KEPT", 2_000)
    hashes = samples.hashes([torch.rand(57_000, 8)]).tolist()
    trained = ledger.RowSet()
    for start in range(0, 50_000, 1_000):
        trained.add(hashes[start : start + 1_000])
    assert len(trained._kept) <= 2_000 and len(trained) == pytest.approx(50_000, rel=0.1)
    assert trained.overlap(hashes[47_000:]).share == pytest.approx(0.3, abs=0.07)


def test_it_keeps_no_data_alive_and_draws_no_random_number():
    def run():
        torch.manual_seed(0)
        random.seed(0)
        x, y = rows()
        training, held_out = augmented(x, y)
        outputs = score(fit(classifier(), training), held_out)
        return weakref.ref(x.untyped_storage()), torch.cat(outputs).tolist(), random.random()

    with watch(deep=0):
        storage, *result = run()
        gc.collect()
        assert storage() is None
    assert result == [*run()[1:]]


def test_a_device_is_not_waited_for_and_gives_the_same_chart(monkeypatch):
    def run():
        torch.manual_seed(0)
        training, held_out = by_hand(*rows())
        with watch(deep=0) as report:
            model = classifier()
            for _ in range(3):
                score(fit(model, training), held_out)
            assert not waits
        return stages(report)

    def download(numbers):
        return waits.append(1) or numbers.tolist()

    found, waits = [], []
    for is_on_host in True, False:
        monkeypatch.setattr(values, "is_on_host", lambda tensor, answer=is_on_host: answer)
        monkeypatch.setattr(readings, "download", download)
        found.append(run())
    assert found[0] == found[1] and "16 of 48" in found[0][1] and waits


def under_lightning(x, y):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = classifier()

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.net(batch[0])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, val_check_interval=2, **options)
    trainer.fit(Classifier(), *augmented(x, y))


@pytest.mark.parametrize("noise", [0, 1])
def test_the_loaders_range_is_stated_if_the_loop_changes_it(noise):
    batches = loader(*rows())
    with watch(show=False, deep=0) as report:
        fit(classifier(), ((x + noise * torch.randn_like(x), y) for x, y in batches), epochs=1)
    assert ("own first batch was [16, 1, 6, 6] from 0 to 1.00" in stages(report)[0]) == bool(noise)


@pytest.mark.parametrize("timestep", [500, torch.tensor(500)])
def test_an_argument_keeps_its_number_after_one_with_no_rows(timestep):
    x, y = rows()
    assert [name for name, _ in samples.named_tensors((x, timestep, y), {})] == [
        "inputs",
        "argument 3",
    ]


def under_accelerate(x, y):
    from accelerate import Accelerator

    model, *loaders = Accelerator(cpu=True).prepare(classifier(), *augmented(x, y))
    for _ in range(2):
        score(fit(model, loaders[0], epochs=1), loaders[1])


def under_trainer(x, y):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=99, intermediate_size=8, num_labels=3, **sizes)
    ids = torch.randint(99, (96, 16))
    examples = [{"input_ids": row, "labels": label} for row, label in zip(ids, y, strict=True)]
    arguments = transformers.TrainingArguments(
        use_cpu=True,
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        disable_tqdm=True,
    )
    model = transformers.BertForSequenceClassification(config)
    sets = {"train_dataset": examples[:64], "eval_dataset": examples[48:]}
    transformers.Trainer(model, arguments, **sets).train()


@pytest.mark.parametrize("program", [under_lightning, under_accelerate, under_trainer])
def test_under_a_framework(program, tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState

    monkeypatch.chdir(tmp_path)
    try:
        with patch.dict(os.environ), watch(deep=0) as report:
            program(*rows())
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    given, scored = stages(report)
    assert "from 0 to 2 (3 classes seen" in given and "The loader has 64 rows" in given
    assert ("input_ids [8, 16] of int64" in given) == (program is under_trainer)
    assert scored.count("in eval mode:") == 1 and "16 of 48 rows compared (33%)" in scored
