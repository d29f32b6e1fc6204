"""With several losses and optimizers, a report shows the one that the fault belongs to."""

import pytest
import torch
from torch import nn

from gradclinic import watch


def adversaries(fault):
    maker, critic, noise = nn.Linear(2, 2), nn.Linear(2, 1), torch.randn(4, 2)
    maker_opt, critic_opt = (torch.optim.SGD(m.parameters(), 0.1) for m in (maker, critic))
    for step in range(3):
        fake = maker(noise).detach()
        critic_opt.zero_grad()
        critic(fake).mean().backward()
        critic_opt.step()
        if step % 2:
            maker_opt.zero_grad()
            makers_loss = -critic(fake if fault == "reused" else maker(noise)).mean()
            makers_loss.backward()
            if fault != "no step":
                maker_opt.step()


@pytest.mark.parametrize(("fault", "fix"), [("reused", "anew"), ("no step", "step()")])
def test_the_story_shows_the_backward_that_was_meant_for_these_weights(fault, fix):
    with watch() as report:
        adversaries(fault)
    (said,) = report.findings + report.cautions
    assert [line.code for line in said.story if line.role == "backward"] == [
        "makers_loss.backward()"
    ]
    assert fix in said.fix


@pytest.mark.parametrize(("batches", "when"), [(1, "before backward()"), (2, "after each update")])
def test_zero_grad_is_not_sent_to_where_it_would_undo_accumulation(batches, when):
    model = nn.Linear(2, 1)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    with watch() as report:
        for _ in range(3):
            for _ in range(batches):
                model(torch.ones(2)).sum().backward()
            opt.step()
    assert when in report.findings[0].fix


def test_a_hand_written_update_is_told_of_all_the_gradients_that_it_reuses():
    model = nn.Linear(2, 1)
    with watch() as report:
        for _ in range(3):
            model(torch.ones(2)).sum().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
    (finding,) = report.findings
    assert "model.weight and model.bias" in finding.summary
