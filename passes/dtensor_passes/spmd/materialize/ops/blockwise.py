"""Emits the kernels that run block by block."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dtensor_dialect import ops
from dtensor_dialect._jaxlib import ir

from ....emit.local import Index, along, element_of, shape_of
from ....emit.stablehlo import HloOps
from ....planners.factors import dim_of
from ...rules.blockwise import BlockRule, RingRule
from ..site import Site, part


def emit_blocks(site: Site, rule: BlockRule) -> Sequence[ir.Value]:
    parts = site.clone(site.operands)
    if rule.softmax is None or not (axes := site.choice.axes[rule.softmax]):
        return parts
    softmax, where = _Softmax(site.b, rule), site.among(axes)
    reason = site.reason("merges by log-sum-exp what is split on", axes)
    *terms, weight, top = softmax.weighted(
        parts, ops.all_reduce(softmax.top(parts), **where, reduce_op="Max", reason=reason)
    )
    return _narrowed(site, softmax.finished([*terms, ops.all_reduce(weight, **where, reason=reason), top]))


def emit_ring(site: Site, rule: RingRule) -> Sequence[ir.Value]:
    return _Ring(site, rule).results() if site.choice.axes[rule.factor] else site.clone(site.operands)


def _wide(b: HloOps, x: ir.Value) -> ir.Value:
    is_narrow = isinstance(element_of(x), ir.FloatType) and element_of(x).width < 32
    return b.convert(x, ir.F32Type.get()) if is_narrow else x


def _narrowed(site: Site, results: Sequence[ir.Value]) -> list[ir.Value]:
    return [site.b.convert(x, site.originals.element(value.tensor)) for x, value in zip(results, site.node.results)]


class _Softmax:
    """Merges the results of blocks, as flash attention does.

    A *total* is a list: a weighted sum for each mean, the sum of the weights, and `top`. A block's weight is the
    exponential of its log-sum-exp less `top`, so the largest weight is 1. If a mask hides the whole row, all weights
    are 1, and the row has what the kernel gives for such a row.
    """

    def __init__(self, b: HloOps, rule: BlockRule) -> None:
        self._b, self._dims = b, rule.results

    def top(self, parts: Sequence[ir.Value]) -> ir.Value:
        return _wide(self._b, parts[-1])

    def weighted(self, parts: Sequence[ir.Value], top: ir.Value) -> list[ir.Value]:
        """The total of one block."""
        *means, logs = (_wide(self._b, x) for x in parts)
        weight = self._weight(logs, top)
        return [*self._scaled(means, weight), weight, top]

    def added(self, total: Sequence[ir.Value], parts: Sequence[ir.Value]) -> list[ir.Value]:
        b, (*sums, weight, old) = self._b, total
        top = b.like("maximum", old, self.top(parts))
        scale = self._weight(old, top)
        before = [*self._scaled(sums, scale), b.like("multiply", weight, scale)]
        return [*(b.like("add", x, y) for x, y in zip(before, self.weighted(parts, top))), top]

    def finished(self, total: Sequence[ir.Value]) -> list[ir.Value]:
        b, (*sums, weight, top) = self._b, total
        one = b.fill(shape_of(weight), element_of(weight), 1)
        means = self._scaled(sums, b.like("divide", one, weight))
        return [*means, b.like("add", top, b.like("log", weight))]

    def _weight(self, logs: ir.Value, top: ir.Value) -> ir.Value:
        b = self._b
        one = b.fill(shape_of(top), element_of(top), 1)
        return b.select(b.compare("EQ", logs, top), one, b.like("exponential", b.like("subtract", logs, top)))

    def _scaled(self, means: Sequence[ir.Value], scale: ir.Value) -> list[ir.Value]:
        """A mean of no weight counts as zero, although a kernel may give NaN for it."""
        b, found = self._b, []
        for x, dims in zip(means, self._dims):
            shape, element = shape_of(x), element_of(x)
            wide = b.broadcast(b.convert(scale, element), shape, [dims.index(dim) for dim in self._dims[-1]])
            zeros = b.fill(shape, element, 0)
            found.append(b.select(b.compare("EQ", wide, zeros), zeros, b.like("multiply", x, wide)))
        return found


class _Ring:
    """After `distance` trips a device holds the block that began so many places further along the ring.

    The state is the travelling operands, and then the totals. A trip's permutes need nothing that it computes.
    """

    def __init__(self, site: Site, rule: RingRule) -> None:
        self._site, self._rule, self._b = site, rule, site.b
        self._axes, self._count = site.choice.axes[rule.factor], rule.count(site.choice)
        self._softmax = None if rule.softmax is None else _Softmax(site.b, rule)
        self._dims = [dim_of(dims, rule.factor) for dims in rule.operands + rule.results]
        self._first = first = len(rule.operands)
        """The number of the first result among the tensors."""
        self._held = [t for t in rule.travelling if t < first]
        self._operands = [self._restriped(x, t) for t, x in enumerate(site.operands)]

    def results(self) -> list[ir.Value]:
        b, held = self._b, [self._operands[t] for t in self._held]
        state = [*map(self._pass, held), *self._started(self._block(held, 0))]
        if self._count > 2:
            state = b.counted_loop(self._count - 2, state, lambda i, old: self._trip(old, b.arithmetic("add", i, 1)))
        totals = self._added(state[len(held) :], self._block(state[: len(held)], self._count - 1))
        totals = self._softmax.finished(totals) if self._softmax else self._passed(totals)
        return [self._restriped(x, t) for t, x in enumerate(_narrowed(self._site, totals), self._first)]

    def _trip(self, state: list[ir.Value], distance: Index) -> list[ir.Value]:
        held, totals = state[: len(self._held)], state[len(self._held) :]
        return [*map(self._pass, held), *self._added(totals, self._block(held, distance))]

    def _started(self, parts: list[ir.Value]) -> list[ir.Value]:
        if self._softmax:
            return self._softmax.weighted(parts, self._softmax.top(parts))
        return [x if t in self._rule.travelling else _wide(self._b, x) for t, x in enumerate(parts, self._first)]

    def _added(self, totals: list[ir.Value], parts: list[ir.Value]) -> list[ir.Value]:
        if self._softmax:
            return self._softmax.added(totals, parts)
        return [self._b.like("add", x, y) for x, y in zip(self._passed(totals), self._started(parts))]

    def _passed(self, totals: list[ir.Value]) -> list[ir.Value]:
        return [self._pass(x) if t in self._rule.travelling else x for t, x in enumerate(totals, self._first)]

    def _pass(self, x: ir.Value) -> ir.Value:
        return self._site.shift(x, self._axes, -1, "passes blocks of its positions around")

    def _block(self, held: list[ir.Value], distance: Index) -> list[ir.Value]:
        """Of a later stripe, a causal kernel must not see the diagonal. So what stays is moved up by one position."""
        b, arrived = self._b, dict(zip(self._held, held))
        operands = [arrived.get(t, x) for t, x in enumerate(self._operands)]
        if not self._rule.is_causal or (isinstance(distance, int) and distance == 0):
            return self._site.clone(operands)
        stripe = b.arithmetic("add", b.index(b.coordinate(self._axes)), distance)
        is_later = b.convert(b.compare("LT", stripe, b.index(self._count)), b.i32)
        parts = self._site.clone([self._moved(x, t, is_later) for t, x in enumerate(operands)])
        back = b.like("subtract", b.index(1), is_later)
        return [self._moved(x, t, back) for t, x in enumerate(parts, self._first)]

    def _moved(self, x: ir.Value, t: int, start: ir.Value) -> ir.Value:
        """An operand gains a position at its end, and a result one at its start, which must count for nothing."""
        if t in self._rule.travelling or (dim := self._dims[t]) is None:
            return x
        b, (low, high) = self._b, (along(dim, n, [0] * x.type.rank) for n in (t >= self._first, t < self._first))
        is_log = self._softmax and t == len(self._dims) - 1
        padded = b.pad(x, low, high, value=b.scalar(element_of(x), -np.inf if is_log else 0))
        return part(b, padded, dim, start, shape_of(x)[dim])

    def _restriped(self, x: ir.Value, t: int) -> ir.Value:
        """An operand from tiles to stripes, or a result back."""
        if not self._rule.is_causal or (dim := self._dims[t]) is None:
            return x
        shape = shape_of(x)
        count, split, concat = (self._count, dim + 1, dim) if t < self._first else (1, dim, dim + 1)
        x = self._b.reshape(x, [*shape[:dim], shape[dim] // count, count, *shape[dim + 1 :]])
        where, reason = self._site.among(self._axes), self._site.reason("balances causal work along", self._axes)
        return self._b.reshape(ops.all_to_all(x, **where, split_dim=split, concat_dim=concat, reason=reason), shape)
