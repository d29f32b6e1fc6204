import re

import pytest
import torch
from torch.nn import functional as F

from gradclinic.course import show_samples


def kinds(report):
    return [each.kind for each in report.findings], [each.kind for each in report.cautions]


def stage(report, name):
    return " ".join(report.chart().lines[name])


def test_the_watch_names_only_the_sampler_and_the_schedule(lesson):
    assert kinds(lesson["first_run"]) == ([], ["input-shift"])
    assert kinds(lesson["third_run"]) == (["learning-rate"], [])
    assert "prepare()" in lesson["third_run"].findings[0].fix
    for name in "second_run", "fourth_run", "fifth_run":
        assert kinds(lesson[name]) == ([], []), name


def test_each_repair_of_the_digits_shows_in_the_samples(lesson):
    blots, grey, clear, score = (lesson[name] for name in ("blots", "grey", "clear", "score"))
    assert blots.abs().max() > 1000 and score(blots) < 0.5
    assert grey.min() > -0.6 and score(grey) < 0.7
    assert score(grey * 2 - 1) > 0.6  # The first model did begin to learn the digits.
    assert clear.median() < -0.4 and score(clear) >= 0.9


def test_the_chart_has_the_evidence_that_the_lesson_reads(lesson):
    assert re.search(r"own first batch was .* from 0 to 1.00", stage(lesson["first_run"], "data"))
    assert re.search(r"inputs .* to \d+,\d{3} ", stage(lesson["first_run"], "evaluation"))
    assert "0 for 24 of them" in stage(lesson["third_run"], "updates")
    assert "28 fresh" in stage(lesson["fifth_run"], "weights")


def test_the_right_range_raises_the_loss(lesson):
    runs = lesson["first_run"], lesson["second_run"]
    before, after = (float(re.search(r" to ([\d.]+)", stage(run, "loss"))[1]) for run in runs)
    assert after > 1.3 * before


def test_clipping_hides_the_range_and_less_noise_loses_the_variety(lesson):
    def draw(noise_scale=1.0, **settings):
        sampler = lesson["DDIMScheduler"].from_config(lesson["sampler"].config, **settings)
        return lesson["draw"](lesson["base"], sampler, lesson["wanted"], noise_scale)

    def distance_from_real(samples):
        return torch.cdist(samples.flatten(1), lesson["scaled"].flatten(1)).amin(1).mean()

    def variety(samples):
        return samples.view(5, 10, 64).std(0).mean()

    clipped, neat = draw(prediction_type="epsilon", clip_sample=True), draw(0.5)
    assert clipped.abs().max() <= 1.001
    assert lesson["score"](clipped) > lesson["score"](draw(prediction_type="epsilon"))
    assert distance_from_real(clipped) > 1.1 * distance_from_real(lesson["clear"])
    assert lesson["score"](neat) >= 0.9 and variety(neat) < 0.8 * variety(lesson["clear"])


def test_every_setting_of_the_playground_draws(lesson):
    for outcome in lesson.sweep("try_sampler"):
        assert outcome.error is None and not outcome.findings and outcome.value.png


def test_only_the_prepared_schedule_and_the_loaded_adapter_give_the_x(lesson):
    def error(name):
        return F.mse_loss(lesson[name].clamp(-1, 1), lesson["ten"].expand(20, 1, 8, 8))

    assert error("learned") < 0.3 and min(error("unfinished"), error("lost")) > 2 * error("learned")
    assert "torch warned: Detected call of `lr_scheduler.step()` before" in lesson.output
    assert "the same as with no adapter: True" in lesson.output
    assert re.findall(r"not zero: (\w+)", lesson.output)[:2] == ["False", "True"]
    assert "in 32 updates: 32" in lesson.output


def test_the_loaded_model_writes_the_number(lesson):
    digits = [int(digit) for digit in lesson["number"]]
    assert lesson["reader"].score(lesson["written"].clamp(-1, 1).flatten(1), digits) >= 0.9


@pytest.mark.parametrize("rows", [{}, torch.ones(2, 1, 8, 8), {"a": torch.ones(2, 3, 8, 8)}])
def test_the_picture_refuses_what_it_cannot_draw(rows):
    with pytest.raises(ValueError, match=r"\[N, 1, height, width\]"):
        show_samples(rows)


def test_the_picture_states_values_that_it_cannot_show():
    assert "nan to nan" in show_samples({"$^$": torch.full((1, 1, 8, 8), torch.nan)}).text


FIND = """
def find(predict, scheduler, clean):
    clean = clean[{rows}]
    noise, t = torch.randn_like(clean), {timesteps}
    output = predict(scheduler.add_noise(clean, noise, t), t)
    velocity = scheduler.get_velocity(clean, noise, t)
    targets = dict(epsilon=noise, v_prediction=velocity, sample=clean)
    return {verdict}
"""
BY_STEPPING = """
def find(predict, scheduler, clean):
    noisy = scheduler.add_noise(clean, torch.randn_like(clean), torch.tensor(400))

    def error(kind):
        sampler = DDIMScheduler.from_config(scheduler.config, prediction_type=kind)
        sampler.set_timesteps(10)
        return sampler.step(predict(noisy, 400), 400, noisy).pred_original_sample.dist(clean)

    return min(["epsilon", "v_prediction", "sample"], key=error)
"""
SCHEDULE = """
def make(accelerator, optimizer, batches, epochs):
    n = accelerator.gradient_accumulation_steps
    {first}
    length = {length}
    schedule = {schedule}
    return {result}
"""


def find(
    rows=":",
    timesteps="torch.full((len(clean),), 300)",
    verdict="min(targets, key=lambda name: output.dist(targets[name]))",
):
    return "19-prediction-type", FIND.format(**locals())


def schedule(
    first="",
    length="len(range(0, batches, n)) * epochs",
    schedule="get_scheduler('linear', optimizer, None, 0, length)",
    result="accelerator.prepare(schedule)",
):
    return "19-schedule", SCHEDULE.format(**locals())


RIGHT = [
    find(),
    find(rows="3:5", verdict="max(targets, key=lambda k: -(output - targets[k]).abs().sum())"),
    find(verdict="max(targets, key=lambda k: F.cosine_similarity(output, targets[k]).sum())"),
    ("19-prediction-type", BY_STEPPING),
    schedule(),
    schedule(length="batches * epochs", result="schedule"),
    schedule(schedule="torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, length)"),
    schedule(schedule="torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: 1 - k / length)"),
]


WRONG = [
    (find(verdict="scheduler.config.prediction_type"), "Its scheduler said"),
    (find(verdict="'v_prediction'"), "you returned 'v_prediction'"),
    (find(verdict="output"), "one of the strings"),
    (find(verdict="min(['epsilon', 'sample'], key=lambda k: output.dist(targets[k]))"), "'v_"),
    (find(timesteps="torch.zeros(len(clean), dtype=int)"), "you returned"),
    (schedule(length="batches * epochs"), "It should be about"),
    (schedule(length="batches // n * epochs"), "rate was 0 in 8"),
    (schedule(length="batches * epochs // n"), "rate was 0 in 4"),
    (schedule(length="-(-batches // 4) * epochs"), "accumulation of 2"),
    (schedule(result="schedule"), "rate was 0"),
    (schedule(result="None"), "Return the schedule"),
    (schedule(schedule="get_scheduler('constant', optimizer)"), "100% of"),
    (schedule(schedule="get_scheduler('cosine', optimizer, None, 0, length)"), "should be"),
    (schedule(first="n = accelerator.gradient_accumulation_steps = 1"), "Leave the accum"),
]
