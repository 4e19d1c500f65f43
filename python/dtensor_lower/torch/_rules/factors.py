"""How the rule of a kernel is written, and what the planner makes of it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape, Sharding
from dtensor_lower.torch._recording.calls import Form, Kernel
from dtensor_lower.torch._recording.program import ARRIVED, CALLBACKS
from dtensor_lower.torch._running.transfers import Mover, tiles_of
from dtensor_passes.planners.cost import Transfer
from dtensor_passes.planners.factors import Assignment
from dtensor_passes.spmd.graph import Node
from dtensor_passes.spmd.rules.blockwise import RingRule
from dtensor_passes.spmd.rules.rule import Choice, Rule

Labels = Sequence[Hashable]
"""For each dimension of a tensor, the name of its factor, or None if it is never split."""
Function = Callable[..., Any]


class Window(NamedTuple):
    """Element `i` of the factor `label`, which has `size`, reads `extent` elements of an operand's dimension, from
    `start + i * stride` on. If the window `is_inverse`, that is said of the operand's element `i` and the factor."""

    operand: int
    dim: int
    label: Hashable
    size: int
    start: int
    stride: int = 1
    extent: int = 1
    is_inverse: bool = False

    def reach(self, low: Any, high: Any) -> tuple[Any, Any]:
        """What the elements from `low` up to `high` read. It may go past the operand's ends."""
        if self.is_inverse:
            return -((self.start + self.extent - 1 - low) // self.stride), (high - 1 - self.start) // self.stride + 1
        return self.start + low * self.stride, self.start + (high - 1) * self.stride + self.extent

    def wanted(self, axes: Axes, length: int, devices: int) -> Any:
        """For each device, the part of the operand's dimension that it reads."""
        low, high = tiles_of(self.size, axes, devices)
        first, last = (end.clip(0, length) for end in self.reach(low, high))
        return first, first + (last - first).clip(0) * (high > low)


class Inner(NamedTuple):
    """A collective that a kernel makes itself, where `label` is split. It sends a `share` of an operand's bytes.

    The results count as further operands.
    """

    kind: str
    label: Hashable
    operand: int
    share: float = 1
    is_of_whole: bool = False
    """Whether that is the share of a shard that is whole along the label."""
    experts: int = 0
    """Of a tensor that has so many, only those travel that a block of ranks needs."""

    def transfers(self, axes: Axes, shard_bytes: int) -> list[Transfer]:
        if not self.experts:
            count = ax.count(axes) if self.is_of_whole else 1
            return [Transfer(self.kind, axes, math.ceil(shard_bytes * self.share * count))]
        blocks, within = in_blocks(axes, self.experts)
        size = math.ceil(shard_bytes * (1 + ax.count(blocks) / self.experts))  # A block's rows end inside an expert.
        both = Transfer("all_to_all", blocks, size), *self._replace(experts=0).transfers(within, size)
        return [transfer for transfer in both if transfer.axes]


def in_blocks(axes: Axes, experts: int) -> tuple[Axes, Axes]:
    """Neighbouring ranks whose rows belong to the same experts are a block. Gives the axes between and within those."""
    return ax.split(axes, math.gcd(ax.count(axes), experts))


class Site(NamedTuple):
    """One rank's part of a call. `shardings` are the operands' and then the results'; `shape` is the first result's."""

    kernel: Kernel
    shardings: Sequence[Sharding]
    shape: Shape
    axes: Mapping[Hashable, Axes]
    spans: Mapping[Hashable, range]
    """Both by label, for those that are split."""
    mover: Mover


@dataclass(frozen=True, eq=False)
class OpRule:
    """An einsum, with `labels` for the kernel's operands and then its results.

    The parts of a factor in `summed` add up to the results that lack it. A dimension of size 1 is broadcast. One that
    is a multiple of the factor's size has it as its major part, as query heads have the heads of their keys.
    """

    labels: Sequence[Labels]
    summed: Collection[Hashable] = ()
    linear: Sequence[int] = ()
    once: Sequence[int] = ()
    flops: int | None = None
    causal: Hashable = None
    """The factor along which the work grows from nothing, so that it is half of `flops` in all."""
    windows: Sequence[Window] = ()
    inner: Sequence[Inner] = ()
    local: Callable[[Site], Function] | None = None
    """Gives the function of a rank's shards, where that is not the kernel as it is."""
    takes_any_strides: bool = False
    is_free: bool = False
    """Whether it only changes how elements are addressed."""
    travelling: Sequence[int] = ()
    """For a ring along the label "position": the tensors whose blocks go round. The results follow the operands."""
    is_advice: bool = False
    """Whether the kernel is right under any shardings, so that each label may be split."""
    placed: Collection[Hashable] = ()
    """The labels along which `local` must know where its shard lies. They cannot be cut into parts of a batch."""
    updates: int = 0
    """If it joins its last operand to a total in place: how often it reads or writes the elements that change."""

    def but(self, **changes: Any) -> OpRule:
        return replace(self, **changes)


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelRule(Rule):
    """The planner's form of the rule as it is `written`. `labels` names the factors."""

    written: OpRule
    labels: tuple[Hashable, ...] = ()

    @functools.cached_property
    def pattern(self) -> int:
        """Equal for rules that differ only in their sizes."""
        sets = (tuple(sorted(one)) for one in (self.reduced, self.whole))
        windows = tuple(window[:2] for window in self.written.windows)
        return hash((self.operands, self.results, *sets, self.linear, self.once, windows, len(self.written.inner)))

    def axes_of(self, label: Hashable, axes: Assignment) -> Axes:
        return axes[self.labels.index(label)] if label in self.labels else ()

    def allows(self, axes: Assignment) -> bool:
        """A rank with an empty shard would not join the kernel's collectives. Rows are routed between even shards."""
        for inner in (inner for inner in self.written.inner if self.axes_of(inner.label, axes)):
            size, count = self.sizes[self.labels.index(inner.label)], ax.count(self.axes_of(inner.label, axes))
            is_uneven = any(size % ax.count(own) for size, own in zip(self.sizes, axes))
            if -(-size // count) * (count - 1) >= size or (is_uneven and (inner.experts or inner.kind == "all_to_all")):
                return False
        return self.legal(axes) == axes

    def flops(self, node: Node, choice: Choice) -> int:
        shares = (-(-size // ax.count(axes)) / size for size, axes in zip(self.sizes, choice.axes) if axes)
        causal = self.written.causal
        of_the_last = 1 if causal is None else 1 - 1 / (2 * ax.count(self.axes_of(causal, choice.axes)))
        return math.ceil((self.written.flops or 0) * math.prod(shares) * of_the_last)

    def traffic(self, node: Node, choice: Choice) -> list[Transfer] | None:
        if self.written.inner and not self.allows(choice.axes):
            return None
        found = []
        values, shardings = node.operands + node.results, choice.operands + choice.results
        for inner in self.written.inner:
            if axes := self.axes_of(inner.label, choice.axes):
                found += inner.transfers(axes, values[inner.operand].tensor.shard_bytes(shardings[inner.operand]))
        for window in self.written.windows:
            value, sharding = node.operands[window.operand], choice.operands[window.operand]
            if axes := sharding.dims[window.dim]:
                length = value.shape[window.dim]
                low, high = tiles_of(length, axes, sharding.devices)
                first, last = window.wanted(self.axes_of(window.label, choice.axes), length, sharding.devices)
                missing = last - first - (last.clip(low, high) - first.clip(low, high))
                across = value.tensor.shard_bytes(sharding) // sharding.shard_shape(value.shape)[window.dim]
                found += [Transfer("collective_permute", axes, int(missing.max()) * across)] if missing.any() else []
        return found


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelRing(RingRule, KernelRule):
    """The planner prices and simulates it as it does any kernel's ring."""

    def allows(self, axes: Assignment) -> bool:
        count = ax.count(axes[self.factor])
        return not self.sizes[self.factor] % (count * count if self.is_causal else count) and super().allows(axes)

    def traffic(self, node: Node, choice: Choice) -> list[Transfer] | None:
        return super().traffic(node, choice) if choice.axes[self.factor] else None

    def flops(self, node: Node, choice: Choice) -> int:
        """Every rank has the same share, also of causal work."""
        return self.kernel.flops(node, choice) // (1 + self.is_causal)


def as_ring(rule: KernelRule, kernel: Kernel, used: Sequence[bool]) -> list[KernelRule]:
    """Its shardings are those of the rule that gathers, so `halo_side` keeps both on the solver's menu."""
    if "position" not in rule.labels:
        return []
    kept = itertools.compress(itertools.count(), [*[True] * len(kernel.operands), *used])
    travelling = tuple(new for new, old in enumerate(kept) if old in rule.written.travelling)
    ring = {"factor": rule.labels.index("position"), "travelling": travelling, "is_causal": kernel.get("is_causal")}
    own = {"written": rule.written, "labels": rule.labels, "kernel": rule, "softmax": None, "halo_side": "keys"}
    return [cast(KernelRule, rule.as_kind(KernelRing, **ring, **own))]


def for_planner(rule: OpRule, kernel: Kernel, used: Sequence[bool]) -> KernelRule:
    """Of a call that gives only the `used` results. A factor that one of them lacks must be summed in all."""
    count, kept = len(kernel.operands), [True] * len(kernel.operands) + list(used)
    tensors = [
        pair for pair, keep in zip(zip(rule.labels, kernel.operands + kernel.results, strict=True), kept) if keep
    ]
    windows = {(window.operand, window.dim): window for window in rule.windows}
    sizes = {window.label: window.size for window in rule.windows if window.size > 1}
    for index, (labels, form) in enumerate(tensors):
        for dim, (label, size) in enumerate(zip(labels, form.shape, strict=True)):
            if label is not None and size > 1 and (index, dim) not in windows:
                sizes[label] = math.gcd(size, sizes.get(label, size))
    in_results = [{label for label, size in zip(labels, form.shape) if size > 1} for labels, form in tensors[count:]]
    summed = set(rule.summed).difference(*in_results) if all(_adds_up(form) for _, form in tensors[count:]) else set()
    is_empty = any(0 in form.shape for _, form in tensors[count:])
    splittable = set(sizes) if rule.is_advice else set.intersection(*in_results) | summed
    names = [label for label in sizes if label in splittable and sizes[label] > 1 and not is_empty]
    factor_sizes, number = [sizes[label] for label in names], {label: index for index, label in enumerate(names)}

    def factors(index: int, dim: int, label: Hashable, size: int) -> tuple[int, ...]:
        if label not in number or size <= 1:
            return ()
        if size == sizes[label] or (index, dim) in windows:
            return (number[label],)
        factor_sizes.append(size // sizes[label])
        return number[label], len(factor_sizes) - 1

    dims = tuple(
        tuple([factors(index, dim, *pair) for dim, pair in enumerate(zip(labels, form.shape))])
        for index, (labels, form) in enumerate(tensors)
    )
    is_linear = all(
        _adds_up(form) and (form.dtype == tensors[-1][1].dtype or rule.updates)
        for form in (kernel.operands[i] for i in rule.linear)
    )
    return KernelRule(
        tuple(factor_sizes),
        dims[:count],
        dims[count:],
        reduced=frozenset(number[label] for label in summed if label in number),
        whole=frozenset(range(len(names), len(factor_sizes))),
        linear=tuple(rule.linear) if is_linear else (),
        once=tuple(rule.once),
        elastic=frozenset(windows if rule.flops else ()),
        heavy=rule.flops is not None,
        cheap=rule.is_free,
        # So that it is neither repeated nor merged with another:
        has_effects=kernel.name in ("draw", ARRIVED, *CALLBACKS) or rule.updates > 0,
        verb="contracts" if rule.flops else "reduces",
        labels=tuple(names),
        written=rule,
    )


def _adds_up(form: Form) -> bool:
    return form.dtype != torch.bool and (form.dtype.itemsize > 1 or not form.dtype.is_floating_point)
