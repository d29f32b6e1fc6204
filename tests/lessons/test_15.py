import math
import multiprocessing
import re

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from gradclinic import watch
from gradclinic.course import show_batches

DATA_KINDS = {"data-overlap", "input-shift", "bad-batch"}
needs_fork = pytest.mark.skipif(
    "fork" not in multiprocessing.get_all_start_methods(), reason="The cell needs fork."
)


def printed(lesson, source):
    (cell,) = (cell for cell in lesson.cells if source in cell.source)
    return "\n".join(cell.result)


def scores(text):
    return [(int(a), float(b)) for a, b in re.findall(r"(\d+)% right, loss (\d+\.\d+)", text)]


def is_covered(rows):
    return [not torch.equal(rows[i][0], rows.dataset.images[rows.indices[i]]) for i in range(8)]


@pytest.mark.parametrize(
    ("recipe", "covered"),
    [("augmentation_lost", [0, 0]), ("validation_augmented", [8, 8]), ("healthy", [8, 0])],
)
def test_which_parts_are_augmented(lesson, recipe, covered):
    parts = lesson[recipe](lesson["images"], lesson["labels"])
    assert [sum(is_covered(part)) for part in parts] == covered


def test_a_subsets_own_transform_does_nothing(lesson):
    train_rows, _ = lesson["augmentation_lost"](lesson["images"], lesson["labels"])
    train_rows.transform = lesson["cover"]
    assert not any(is_covered(train_rows))


def test_only_an_augmented_validation_score_changes(lesson):
    assert len(set(scores(printed(lesson, "for _ in range(4)")))) > 1
    model, rows = lesson["new_model"](), lesson["healthy"](lesson["images"], lesson["labels"])[1]
    assert lesson["score"](model, rows) == lesson["score"](model, rows)


def test_two_splits_share_two_thirds_and_score_better(lesson):
    found = re.findall(r"(\d+) rows are in both parts\n(\d+)% right", lesson.output)
    (shared, faulty), (none, honest) = ([*map(int, each)] for each in found)
    assert shared == pytest.approx(200 * 2 / 3, abs=15) and none == 0 and faulty > honest > 90
    assert f"{shared} of the 200 compared" in lesson["report"].findings[0].summary
    assert f"{shared} of 200 rows compared" in " ".join(lesson["stages"]["evaluation"])


def test_the_accuracy_holds_while_the_loss_is_huge(lesson):
    (right, loss), (still, huge) = scores(printed(lesson, "for recipe in healthy, not_scaled"))
    assert abs(right - still) <= 3 and loss < 0.5 and huge > 10


def test_labels_shuffled_apart_pass_one_batch_and_do_no_better_than_zeros(lesson):
    (memorised, _), (right, loss) = scores(printed(lesson, "one batch: "))
    ((guessed, at_chance),) = scores(printed(lesson, "zeros_like"))
    assert memorised == 100 and right < 17 and guessed < 17
    assert at_chance == pytest.approx(math.log(10), abs=0.04) and loss > at_chance - 0.04


def test_the_model_beats_both_baselines(lesson):
    common, nearest = map(int, re.findall(r"(\d+)% right", printed(lesson, "cdist")))
    assert common < 15 and 80 < nearest < scores(printed(lesson, "healthy, not_scaled"))[0][0]


def test_random_labels_expose_shared_rows_and_near_copies(lesson):
    (honest, _), (shared, _) = scores(printed(lesson, "for recipe in healthy, split_twice"))
    ((copies, _),) = scores(printed(lesson, "doubled = "))
    assert honest < 17 and shared > 30 and copies > 30


def test_watch_cannot_match_near_copies(lesson):
    train_rows, val_rows = lesson["healthy"](lesson["doubled"], lesson["labels"][:300].repeat(2))
    with watch(show=False, deep=0) as report:
        lesson["score"](lesson["train"](lesson["new_model"](), train_rows, 2), val_rows)
    assert "None of 200 rows" in " ".join(report.chart().lines["evaluation"])


@needs_fork
def test_only_the_datasets_own_generator_repeats(lesson):
    assert "{'torch': 24, 'NumPy': 24, 'own': 4}" in lesson.output
    with watch(show=False, deep=0) as report:
        model = torch.nn.Linear(1, 1)
        for row in DataLoader(lesson["Draws"](), num_workers=2, multiprocessing_context="fork"):
            model(row["own"].float()).sum().backward()
    assert "copy of the generator `own`" in " ".join(report.chart().lines["data"])


@needs_fork
def test_each_worker_yields_all_of_an_iterable_dataset():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    loader = DataLoader(Stream(), None, num_workers=2, multiprocessing_context="fork")
    assert [*loader] == [0, 0, 1, 1, 2, 2]


def test_the_playground(lesson):
    outcomes = {each.settings["fault"]: each for each in lesson.sweep("try_out")}
    said = {
        fault: [x.kind for x in each.findings + each.cautions if x.kind in DATA_KINDS]
        for fault, each in outcomes.items()
    }
    assert said == {
        "augmentation_lost": [],
        "validation_augmented": ["input-shift"],
        "split_twice": ["data-overlap"],
        "not_scaled": ["input-shift"],
        "shuffled_apart": [],
        "healthy": [],
    }
    assert not outcomes["healthy"].findings + outcomes["healthy"].cautions
    ruined = [fault for fault, each in outcomes.items() if scores(each.summary)[0][0] < 80]
    assert ruined == ["shuffled_apart"]


@pytest.mark.parametrize(
    "batches", [{}, {"a": (torch.ones(2, 8, 8), torch.ones(2))}, {"a": torch.ones(2, 1, 8, 8)}]
)
def test_show_batches_names_what_it_needs(batches):
    with pytest.raises(ValueError, match="N labels"):
        show_batches(batches)


def split(*lines):
    return "15-split", "def split(build, augment):\n    " + "\n    ".join(lines)


def count(expression):
    return "15-shared", f"def count_shared(a, b):\n    return {expression}"


def baseline(expression):
    shares = "shares = a.bincount() / len(a)"
    return "15-baseline", f"def baseline(a, b):\n    {shares}\n    return {expression}"


ONCE = "a, b = random_split(build(None), [0.8, 0.2])"
SEEDED = "parts = lambda t: random_split(build(t), {}, torch.Generator().manual_seed(0))"
ACCURACY = "(b == a.mode().values).float().mean()"


WRONG = [
    (
        split("return [random_split(build(t), [0.8, 0.2])[t is None] for t in (augment, None)]"),
        "also training",
    ),
    (split(ONCE, "return a, b"), "not augmented"),
    (split(ONCE, "a.transform = augment", "return a, b"), "not augmented"),
    (split(ONCE, "a.dataset.transform = augment", "return a, b"), "augmented too"),
    (split(ONCE, "return build(augment), []"), "two datasets"),
    (split(SEEDED.format([0.5, 0.5]), "return parts(augment)[0], parts(None)[1]"), "80%"),
    (
        split(SEEDED.format([0.8, 0.1, 0.1]), "return parts(augment)[0], parts(None)[1]"),
        "exactly once",
    ),
    (
        split("return Subset(build(augment), range(40)), Subset(build(None), range(40, 50))"),
        "at random",
    ),
    (
        split(
            "rows = range(len(build(None)))",
            "inside = [row for row in rows if row % 5]",
            "return Subset(build(augment), inside), Subset(build(None), rows[::5])",
        ),
        "at random",
    ),
    (split(ONCE, "return [(augment(x), y) for x, y in a], b"), "once and stored"),
    (count("(torch.cdist(b.flatten(1), a.flatten(1)).amin(1) < 0.1).sum()"), "one pixel"),
    (count("(a[:, None] == b)[..., 0, :].flatten(2).all(2).any(0).sum()"), "one pixel"),
    (count("0"), "two images in both"),
    (count("sum(image in a for image in b)"), "no image in both"),
    (count("len(set(a) & set(b))"), "two images in both"),
    (count("(a[:, None] == b).flatten(2).all(2).sum()"), "three times"),
    (count("len({str(x) for x in a} & {str(x) for x in b})"), "has twice"),
    (count("torch.isin(b.sum((1, 2, 3)), a.sum((1, 2, 3))).sum()"), "I expected 0"),
    (baseline(ACCURACY), "two numbers"),
    (baseline(f"{ACCURACY}, np.log(len(shares))"), "the loss to be"),
    (baseline(f"{ACCURACY}, F.cross_entropy(shares.expand(len(b), -1), b)"), "the loss to be"),
    (baseline("b.bincount().max() / len(b), -shares[b].log().mean()"), "another class"),
]


RIGHT = [
    split(SEEDED.format([0.8, 0.2]), "return parts(augment)[0], parts(None)[1]"),
    split(ONCE, "return Subset(build(augment), a.indices), b"),
    split(ONCE, "a.dataset = build(augment)", "return [a, b]"),
    count("(a[:, None] == b).flatten(2).all(2).any(0).sum()"),
    split(
        "order = np.random.permutation(len(build(None)))",
        "cut = len(order) // 5",
        "return Subset(build(augment), order[cut:]), Subset(build(None), order[:cut])",
    ),
    split(ONCE, "return Subset(build(augment), a.indices), [b[i] for i in range(len(b))]"),
    count("(torch.cdist(b.flatten(1), a.flatten(1)).amin(1) < 1e-6).float().sum()"),
    count("sum(any(torch.equal(x, y) for x in a) for y in b)"),
    baseline(f"{ACCURACY}, F.cross_entropy(shares.log().expand(len(b), -1), b)"),
    baseline(f"[float({ACCURACY}), np.mean([-np.log(shares[c].item()) for c in b])]"),
]
