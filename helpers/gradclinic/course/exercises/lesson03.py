"""Exercises for 03_missing_gradients. A model answer uses only names that the lesson imports."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradclinic.course.exercises.checking import Exercise, require


def total_loss(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    logits = model(x)
    terms = [F.cross_entropy(logits, y), 0.1 * logits.square().mean()]
    return torch.stack(terms).sum()


def judge_total_loss(answer: Callable[..., Tensor]) -> str:
    model, x, y = nn.Linear(4, 3), 3 * torch.randn(16, 4), torch.randint(3, (16,))
    reference = copy.deepcopy(model)
    loss, expected = answer(model, x, y), total_loss(reference, x, y)
    require(isinstance(loss, Tensor), f"Return a tensor, not {type(loss).__name__}.")
    require(loss.numel() == 1, f"Return one number, not a tensor of shape {list(loss.shape)}.")
    require(
        torch.allclose(loss, expected),
        f"The loss should still be {expected:.3f} on my batch, but it is {loss.item():.3f}.",
    )
    require(loss.requires_grad, "The value is right, but the loss has no history.")
    loss.backward()
    expected.backward()
    found, wanted = model.weight.grad, reference.weight.grad
    require(
        found is not None,
        "Backward runs, but the weight gets no gradient. `requires_grad_(True)` starts a new "
        "history; it cannot bring back the old one.",
    )
    assert found is not None and wanted is not None
    off = (found - wanted).norm() / wanted.norm()
    require(
        off < 1e-4,
        f"The value is right, but the weight's gradient is {off:.0%} off. "
        "One term is still a constant to autograd.",
    )
    return "Both terms now reach the weights."


def untrained(model: nn.Module, loss: torch.Tensor) -> list[str]:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if loss.grad_fn is None:
        return list(trainable)
    grads = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
    return [name for name, g in zip(trainable, grads, strict=True) if g is None or not g.any()]


def judge_untrained(answer: Callable[..., list[str]]) -> str:
    def same(hidden: Tensor) -> Tensor:
        return hidden

    def audit(case: str, between: Callable[[Tensor], Tensor], expected: list[str]) -> None:
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
        model[0].requires_grad_("frozen" not in case)
        if "earlier step" in case:
            model(torch.randn(8, 4)).sum().backward()
        with torch.set_grad_enabled("no_grad" not in case):
            loss = model[1](between(model[0](3 * torch.randn(8, 4)))).square().mean()
        try:
            found = answer(model, loss)
        except NotImplementedError:
            raise
        except Exception as error:
            error.add_note(f"I gave it {case}.")
            raise
        require(
            isinstance(found, list | tuple | set) and all(isinstance(n, str) for n in found),
            "Return a list of names, as `model.named_parameters()` gives them.",
        )
        require(sorted(found) == expected, f"For {case} I expected {expected}, but got {found}.")

    audit("a healthy model", same, [])
    audit("a model with `detach()` between its layers", Tensor.detach, ["0.weight"])
    audit("a model whose first layer is frozen on purpose", same, [])
    audit("a model with `round()` between its layers", torch.round, ["0.weight"])
    audit("a cut model with `.grad` left by an earlier step", Tensor.detach, ["0.weight"])
    audit("a loss computed under `no_grad`", same, ["0.weight", "1.weight"])
    return "It got all six models right. Keep it for your own."


def round_through(x: torch.Tensor) -> torch.Tensor:
    return x + (x.round() - x).detach()


def judge_round_through(answer: Callable[[Tensor], Tensor]) -> str:
    x = torch.tensor([-1.7, 0.2, 0.9, 2.4], requires_grad=True)
    rounded, sent = x.detach().round(), torch.tensor([1.0, -2.0, 3.0, 4.0])
    y = answer(x)
    require(isinstance(y, Tensor) and y.shape == x.shape, "Return a tensor of the same shape.")
    got = [round(number, 4) for number in y.tolist()]
    require(torch.allclose(y, rounded), f"I expected {rounded.tolist()}, but got {got}.")
    require(y.requires_grad, "The values are right, but the result has no history.")
    y.backward(sent)
    require(x.grad is not None, "The values are right, but no gradient reaches `x`.")
    assert x.grad is not None
    require(
        torch.allclose(x.grad, sent),
        f"I sent the gradient {sent.tolist()} back, and `x` received {x.grad.tolist()}. "
        "It should arrive unchanged.",
    )
    return "Rounded going forward, untouched going back."


EXERCISES = [
    Exercise(
        "03-repair",
        judge_total_loss,
        answer=total_loss,
        hints=[
            "Print `grad_fn` after each line. Where does it become None? There are two cuts.",
            "`.item()` makes a Python float, and `torch.tensor(...)` copies numbers into a leaf.",
            "Join tensors with `torch.stack`, or simply add them.",
        ],
        why="The terms stay tensors from start to end, and `torch.stack` keeps their history.",
    ),
    Exercise(
        "03-audit",
        judge_untrained,
        answer=untrained,
        hints=[
            "Skip parameters with `requires_grad=False`. Of the rest, look for None or all zeros.",
            "`.grad` may be left over from an earlier step. Clear it first.",
            "A loss with no `grad_fn` trains nothing, and calling backward on it would raise.",
        ],
        why="`torch.autograd.grad` returns the gradients and leaves `.grad` alone. "
        "`model.zero_grad()` and `loss.backward()` work as well.",
    ),
    Exercise(
        "03-round",
        judge_round_through,
        answer=round_through,
        hints=[
            "Write the result as `x` plus a correction.",
            "The correction is `x.round() - x`. Make it a constant to autograd.",
        ],
        why="The sum has the value of `x.round()`, but its only history is `x`. "
        "VQ-VAEs and quantised networks train through this cut.",
    ),
]
