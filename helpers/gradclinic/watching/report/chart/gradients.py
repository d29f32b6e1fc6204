"""Does every weight get a gradient?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from gradclinic.views.words import counted, some_of
from gradclinic.watching.loop.infos import Leaf, in_order
from gradclinic.watching.loop.objectives import GradientSizes, Objective, total_norm
from gradclinic.watching.loop.updates import Updater
from gradclinic.watching.operations.record import Record
from gradclinic.watching.report.chart import choosing, plots
from gradclinic.watching.report.chart.numbers import number
from gradclinic.watching.report.chart.panel import Panel, filling_a_row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MANY_TIMES, SPIKE = 99, 10  # Beyond these, a line spends some more words.


def lines(record: Record) -> list[str]:
    if not record.backwards:
        return []
    named = choosing.named_objectives(record)
    found = [choosing.headed(name, _sentences(record, each)) for name, each in named.items()]
    opening = f"{_who_got_one(record)} {when_they_stopped(record)}".strip()
    return [f"{opening} {found[0]}"] if len(found) == 1 else [opening, *found]


def when_they_stopped(record: Record) -> str:
    """Each optimizer may well take one empty step as the run ends."""
    last = record.gradients.last_step_with_any
    has_stopped = last and record.steps - last > len(record.optimizers.all)
    return f"No step after step {last:,} had a gradient." if has_stopped else ""


def panels(record: Record) -> list[Panel]:
    named = {k: v for k, v in choosing.named_objectives(record).items() if v.gradients.count}
    found = []
    for name, objective in list(named.items())[-choosing.MAX_DRAWN :]:
        title = f"Gradient by layer of {name}" if name else "Gradient by layer"
        healthy = "no layer's is zero, and none is thousands of times smaller than another."
        found.append(Panel(title, healthy, partial(_draw_layers, record, objective)))
        if len(named) == 1 and objective.gradient_norm.count > 1:
            healthy = (
                "it goes up and down, but does not jump to 100 times its size or drop to zero."
            )
            found.append(
                Panel("Norm of all gradients", healthy, partial(_draw_norm, record, objective))
            )
    return filling_a_row(found)


def _who_got_one(record: Record) -> str:
    filled = record.gradients.ever_filled
    models = {info.model for info in record.modules.all if info.learning_at}
    weights = (filled & record.leaves.weights).union(
        *(model.leaves for model in models),
        *(optimizer.leaves for optimizer in record.optimizers.all if optimizer.steps),
    )
    wanted = {leaf for leaf in weights if leaf in filled or not leaf.is_frozen}
    if not wanted:
        return f"{counted(len(filled), 'tensor')} got one." if filled else "No weight got one."
    if not wanted & filled:
        return f"None of {counted(len(wanted), 'trainable weight')} got one."
    words = f"{len(wanted & filled):,} of {counted(len(wanted), 'trainable weight')} got one"
    return f"{words}, but not {_named(wanted - filled)}." if wanted - filled else f"{words}."


def _named(leaves: set[Leaf]) -> str:
    return some_of(x.name or x.variable or f"tensor {x.number + 1}" for x in in_order(leaves))


def _sentences(record: Record, objective: Objective) -> Iterator[str]:
    looks, norm = objective.gradients, objective.gradient_norm
    first, last = looks.first, looks.last
    if first is None or last is None:
        yield "No size could be read."
        return
    if not objective.not_always_zero:
        yield f"All were exactly zero, in the {counted(looks.count, 'backward call')} looked at."
        return
    words = f"Norm {number(first.norm)}"
    yield words + (f" to {number(last.norm)}." if looks.count > 1 else ".")
    if norm.highest.value > SPIKE * max(first.norm, last.norm):
        yield f"It reached {number(norm.highest.value)} at step {norm.highest.step:,}."
    if not 0 < last.norm < math.inf:
        return
    if never := objective.always_zero:
        yield f"Exactly zero in every step looked at, for {_named(never)}."
    lately = [{leaf for leaf, size in x.sizes.items() if not size} for x in looks.recent]
    if zero := set.intersection(*lately) - never:
        yield f"Exactly zero in the last steps looked at, for {_named(zero)}."
    yield _across_layers(_layer_sizes(record, last))
    if updater := _that_gets_less(record, objective):
        given, made = number(updater.gradient_norm.mean()), number(norm.mean())
        yield f"Steps got a norm of only {given}, against {made} after backward, as with clipping."


def _layer_sizes(record: Record, look: GradientSizes) -> dict[str, float]:
    """The root mean square, so that a wide layer and a narrow one can be compared."""
    return {
        name: total_norm({leaf: look.sizes[leaf] for leaf in leaves})
        / math.sqrt(sum(math.prod(leaf.shape) for leaf in leaves) or 1)
        for name, leaves in choosing.layers_of(record, look.sizes).items()
    }


def _across_layers(sizes: dict[str, float]) -> str:
    sizes = {name: size for name, size in sizes.items() if size}
    if len(sizes) < 2:
        return ""
    low, high = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if (times := sizes[high] / sizes[low]) < MANY_TIMES:
        return f"Layers differ by up to {times:.2g} times." if times >= 2 else "Layers are alike."
    return f"That of {low} is {number(times)} times smaller than that of {high}."


def _that_gets_less(record: Record, objective: Objective) -> Updater | None:
    """An optimizer of all these weights, if its steps got much less, as after clipping."""
    rivals = (each for each in record.objectives.all.values() if each is not objective)
    if any(each.leaves & objective.leaves for each in rivals):
        return None
    for updater in record.updates.all.values():
        is_less = updater.gradient_norm.mean() < objective.gradient_norm.mean() / 2
        if is_less and objective.not_always_zero <= updater.info.leaves:
            return updater
    return None


def _draw_layers(record: Record, objective: Objective, axes: Axes) -> None:
    ends = (objective.gradients.first, plots.EARLY), (objective.gradients.last, plots.LATE)
    plots.early_and_late(axes, {x.step: (_layer_sizes(record, x), s) for x, s in ends if x})


def _draw_norm(record: Record, objective: Objective, axes: Axes) -> None:
    drawn = [("after backward", objective.gradient_norm, plots.LATE)]
    if updater := _that_gets_less(record, objective):
        drawn.append(("at the step", updater.gradient_norm, plots.EARLY))
    plots.over_steps(axes, drawn)
