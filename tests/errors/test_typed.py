"""Phrases and symptoms, as people type them."""

import pytest

from gradclinic import explain
from gradclinic.errors.catalogue import catalogue

# The words of the start lesson's map and of the symptom sheet, by the lesson that they promise.
PROMISED = {
    "01": ["backward through the graph a second time"],
    "02": ["modified by an inplace operation"],
    "03": ["does not require grad", "`.grad` is `None`", "Some layers never learn"],
    "04": [
        "Weights that stop learning under mixed precision",
        "Gradients vanish, or the loss stays fixed, under autocast",
    ],
    "05": [
        "A loss of `nan`",
        "NaN in float16",
        "Finite loss, NaN gradient",
        "Stalls in 16 bits",
        "my loss does not go down in bf16",
    ],
    "06": ["c10::Error", "a penalty with no effect", "A penalty has no effect"],
    "07": ['"CUDA error" on a line that looks fine', "device-side assert"],
    "08": ["invalid device function", "no kernel image"],
    "10": [
        "No error, and a loss that does not go down",
        "my loss does not go down",
        "The loss stops on a plateau",
        "my model predicts the mean",
        "my weights are not updating",
        "accuracy is worse in eval mode",
    ],
}


@pytest.mark.parametrize("number", PROMISED)
def test_the_courses_own_phrases_lead_to_their_lesson(number):
    for text in PROMISED[number]:
        assert [entry.lesson[:2] for entry in explain(text)] == [number], text


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("my loss is nan", "nan-loss"),
        ("Why does the loss become NaN after a few epochs?", "nan-loss"),
        ("epoch 3 step 40 loss=nan lr=0.001", "nan-loss"),
        ("Finite loss, NaN gradient", "nan-gradient"),
        ("my gradients are all zero", "zero-gradient"),
        ("getting nan gradients", "nan-gradient"),
        ("my loss doesn’t go down", "not-learning"),
        ("model isnt learning", "not-learning"),
        ("gpu memory keeps growing", "memory-grows"),
        ("DDP hangs after the first epoch", "collective-timeout"),
        ("it hangs on two gpus", "collective-timeout"),
        ("cuda oom", "out-of-memory"),
        ("modified by an in-place operation", "inplace-write"),
        ("One of the differentiated Tensors does not require grad", "input-needs-grad"),
        ("RuntimeError: one of the variables needed for", "inplace-write"),
        ("implicitly created only for scalar", "non-scalar-backward"),
    ],
)
def test_phrases_and_symptoms(text, key):
    assert [entry.key for entry in explain(text)] == [key]


def test_a_log_whose_loss_has_become_nan():
    log = "epoch 1 | loss 0.31\n" * 99 + "epoch 2 | loss nan\n"
    assert [entry.key for entry in explain(log)] == ["nan-loss"]


def test_a_phrase_is_made_of_whole_words():
    assert explain("the loss of my finance model") == []


def test_each_title_leads_to_its_entry():
    for entry in catalogue():
        assert explain(entry.title)[:1] == [entry], entry.title


@pytest.mark.parametrize(
    ("text", "among"),
    [
        ("CUDA error", "cuda-device-side-assert"),
        ("size mismatch", "state-dict-shapes"),
        ("shape mismatch", "matmul-shapes"),
        ("training hangs", "collective-timeout"),
        ("nan", "nan-loss"),
        ("dataloader worker problem", "worker-died"),
        ("index out of range", "index-out-of-range"),
    ],
)
def test_a_vague_text_gets_candidates_and_no_entry(text, among):
    found = explain(text)
    assert found == []
    assert among in [entry.key for entry in found.candidates]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "help",
        "my keras loss is stuck",
        "permission denied",
        "IndexError: index out of range",
        "ValueError: No gradients provided for any variable",
    ],
)
def test_other_words_get_nothing(text):
    found = explain(text)
    assert (found, found.candidates) == ([], [])
