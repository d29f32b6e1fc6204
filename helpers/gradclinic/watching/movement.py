"""How far each weight has moved since just before it was first updated."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from gradclinic.internals import tensors
from gradclinic.watching import values
from gradclinic.watching.calls import Call
from gradclinic.watching.events import Listener
from gradclinic.watching.leaves import Leaf
from gradclinic.watching.steps import Step

if TYPE_CHECKING:
    from gradclinic.watching.record import Record


class Start(NamedTuple):
    sample: Tensor
    checksum: Tensor | None  # of all its bits, since a sample can miss the rows that train
    rows: Tensor | None  # the rows that a sparse gradient first touched


class Distance(NamedTuple):
    has_moved: bool
    change: float  # root mean squares, over the sample
    size: float


class Movement(Listener):
    def __init__(self, record: Record) -> None:
        self._record = record
        self._starts: dict[Leaf, Start | None] = {}
        self._finalizers: list[weakref.finalize] = []
        self._distances: dict[Leaf, Distance] = {}
        self._started = 0
        self._process = os.getpid()
        self.stepped = 0  # leaves that had a gradient at a step
        self.written = 0  # leaves that the program wrote itself, once training had begun

    def before_step(self, step: Step) -> None:
        self.stepped |= step.leaves
        if step.leaves & ~self._started:
            new = [each for each in step.updates if not each.leaf.bit & self._started]
            with values.unseen():
                for weight, leaf, gradient in new:
                    rows = tensors.stored_rows(gradient) if gradient.is_sparse else None
                    self._start(weight, leaf, rows)
            # The model is often gone before the watch closes. Its optimizer holds these anyway.
            pairs = [(each.weight, each.leaf) for each in new]
            self._finalizers.append(weakref.finalize(step.optimizer, self._at_the_end, pairs))

    def weight_written(self, weight: Tensor, leaf: Leaf, call: Call, is_descent: bool) -> None:
        if leaf.bit & self._record.leaves.moved_by_hand:
            self.written |= leaf.bit
            if not leaf.bit & self._started:
                with values.unseen():
                    self._start(weight, leaf, None)

    def _start(self, weight: Tensor, leaf: Leaf, rows: Tensor | None) -> None:
        self._started |= leaf.bit
        sample = values.sample(weight, rows)
        is_partial = rows is None and sample is not None and sample.numel() < weight.numel()
        checksum = _checksum(weight) if is_partial else None
        self._starts[leaf] = None if sample is None else Start(sample.clone(), checksum, rows)

    def _at_the_end(self, pairs: list[tuple[Tensor, Leaf]]) -> None:
        if os.getpid() == self._process:  # A forked worker collects garbage too.
            self._record.safely(self._measure, pairs)

    def _measure(self, pairs: Iterable[tuple[Tensor | None, Leaf]]) -> None:
        with values.unseen():
            found = [
                (weight, leaf, start, now)
                for weight, leaf in pairs
                if weight is not None and (start := self._starts.get(leaf)) is not None
                if (now := values.sample(weight, start.rows)) is not None
                if now.shape == start.sample.shape
            ]
            if not found:
                return
            before = [start.sample for _, _, start, _ in found]
            after = [now.to(start.sample) for _, _, start, now in found]
            changes, sizes = _rms(tensors.differences(after, before)), _rms(before)
            for (weight, leaf, start, now), change, size in zip(found, changes, sizes, strict=True):
                has_moved = 0 < change < math.inf or _differs(weight, start, now)
                self._distances[leaf] = Distance(has_moved, change, size)

    def distances(self) -> dict[Leaf, Distance]:
        """Weights whose values cannot be read, or that died unmeasured, are left out."""
        self._record.safely(self._measure, [(leaf.tensor(), leaf) for leaf in self._starts])
        return self._distances

    def relative_change(self) -> float:
        """How far all the weights together have moved, as a multiple of their first size."""
        distances = self.distances().values()
        size = math.hypot(*(each.size for each in distances))
        return math.hypot(*(each.change for each in distances)) / size if size else 0

    def closing(self) -> None:
        for finalizer in self._finalizers:
            finalizer.detach()
        try:
            self.distances()
        finally:
            self._starts.clear()


def _differs(weight: Tensor, start: Start, now: Tensor) -> bool:
    """A change can be too small to square, or lie outside the sample. And a mask holds -inf."""
    if not torch.equal(now.to(start.sample), start.sample):
        return True
    is_comparable = start.checksum is not None and now.dtype == start.sample.dtype
    return is_comparable and int(start.checksum) != int(_checksum(weight))  # type: ignore[arg-type]


def _checksum(weight: Tensor) -> Tensor:
    bits = values.as_integers(values.plain(weight))  # type: ignore[arg-type]
    return bits.sum(dtype=bits.dtype)


def _rms(samples: list[Tensor]) -> list[float]:
    floats = (each if each.dtype is torch.float32 else each.abs().float() for each in samples)
    pairs = zip(tensors.norms(floats), samples, strict=True)
    return [norm.item() / math.sqrt(sample.numel()) for norm, sample in pairs]
