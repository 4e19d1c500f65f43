"""Emits ragged dots."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ....emit.local import Index, along, element_of, shape_of
from ....emit.stablehlo import HloOps, array, pairs_attr
from ....planners.factors import dim_of
from ....planners.window import ceil_div
from ...rules.ragged import HoppingRule, RaggedDotRule
from ..site import Site, part
from .dynamic import clamped


def emit_ragged_dot(site: Site, rule: RaggedDotRule) -> Sequence[ir.Value]:
    b, (lhs, rhs, sizes) = site.b, site.without_padding()
    ragged_axes = site.choice.axes[rule.ragged]
    group_axes = () if rule.groups is None else site.choice.axes[rule.groups]
    if not ragged_axes and not group_axes:
        return site.clone([lhs, rhs, sizes])

    # Where each group starts, and the last one ends, within this device's tile of the ragged dimension.
    tile, shape, last = shape_of(lhs)[rule.ragged], shape_of(sizes), sizes.type.rank - 1
    count, zeros = ceil_div(shape[last], ax.count(group_axes)), [0] * len(shape)
    spare = count * ax.count(group_axes) - shape[last]
    lengths = b.pad(clamped(b, sizes, 0, rule.sizes[rule.ragged]), along(last, 1, zeros), along(last, spare, zeros))
    borders = b.block(
        running_sum(b, lengths), along(last, b.coordinate(group_axes, count), zeros), along(last, count + 1, shape)
    )
    start = b.broadcast(b.index(b.coordinate(ragged_axes, tile)), shape_of(borders), [])
    borders = clamped(b, b.like("subtract", borders, start), 0, tile)
    starts, ends = (b.block(borders, along(last, i, zeros), along(last, count, shape)) for i in (0, 1))
    own_sizes = b.convert(b.like("subtract", ends, starts), element_of(sizes))
    if not group_axes:
        return site.clone([lhs, rhs, own_sizes])

    first, end = (b.reshape(b.block(borders, [i], [1]), []) for i in (0, count))
    result, dim = (
        product_from(site, rule, first, [lhs, rhs, own_sizes], site.shape),
        dim_of(rule.results[0], rule.ragged),
    )
    return [result if dim is None else b.masked(result, {dim: (first, end)}, 0)]


def product_from(
    site: Site, rule: RaggedDotRule, first: ir.Value, operands: list[ir.Value], shape: Sequence[int]
) -> ir.Value:
    """The op takes its first group to start at row 0, so groups that start at `first` are rolled there, and back."""
    b, dims, (lhs, rhs, sizes) = site.b, rule.places(rule.ragged), operands
    (result,) = site.clone([_rolled(b, lhs, dims[0], first), _rolled(b, rhs, dims.get(1), first), sizes], shape)
    back = b.like("subtract", b.index(shape_of(lhs)[rule.ragged]), first)
    return _rolled(b, result, dims.get(len(rule.operands)), back)


def emit_hopping(site: Site, rule: HoppingRule) -> Sequence[ir.Value]:
    """After each hop a device multiplies with three blocks of groups: one from below, its own, and one from above."""
    b, (lhs, rhs, sizes), axes = site.b, site.operands, site.choice.axes[rule.groups]
    if not axes:
        return site.clone(site.operands)
    count, tile, (groups,) = ax.count(axes), shape_of(lhs)[rule.ragged], shape_of(sizes)
    each, rows = groups // count, site.node.operands[0].shape[rule.ragged]
    rhs_dim, dim = (
        next(d for d, own in enumerate(dims) if rule.groups in own) for dims in (rule.operands[1], *rule.results)
    )
    # Where each group starts, with empty ones for the neighbours that the first and the last device lack.
    borders = clamped(b, running_sum(b, b.pad(clamped(b, sizes, 0, rows), [1 + groups], [groups])), 0, rows)
    hops = _hops(b, b.slice(borders, [groups], [count + 1], [each]), rows // count)
    start = b.coordinate(site.choice.operands[0].dims[rule.ragged], tile)
    borders = clamped(b, b.arithmetic("subtract", borders, start), 0, tile)

    def window(distance: ir.Value) -> tuple[ir.Value, Callable[[ir.Value, int], ir.Value]]:
        """The sizes for the three blocks, and the mask of the rows that they are the first to reach.

        The op has no gaps between its groups, so each block's first group also takes the rows before it."""
        here = b.arithmetic("add", b.index(b.coordinate(axes, each)), groups)
        away = b.arithmetic("multiply", distance, each)
        firsts = b.like("subtract", here, away), here, b.like("add", here, away)
        blocks = [b.block(borders, [first], [each + 1]) for first in firsts]
        ends = b.concatenate([part(b, block, 0, 1, each) for block in blocks], 0)
        lengths = b.like("subtract", ends, b.pad(ends, [1], [-1]))
        (low, gap), _, (far, high) = ([b.reshape(part(b, x, 0, i, 1), []) for i in (0, each)] for x in blocks)
        gap = b.select(b.compare("EQ", distance, b.index(1)), far, gap)

        def mask(x: ir.Value, dim: int) -> ir.Value:
            return b.like("or", *(b.within(shape_of(x), {dim: bounds}) for bounds in ((low, gap), (far, high))))

        return b.convert(lengths, element_of(sizes)), mask

    def hop(x: ir.Value, by: int) -> ir.Value:
        return site.shift(x, axes, by, "passes its groups' matrices along", wraps=False)

    def spread(trip: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        below, above, (lengths, mask) = hop(state[0], 1), hop(state[1], -1), window(b.arithmetic("add", trip, 1))
        (new,) = site.clone([lhs, b.concatenate([below, rhs, above], rhs_dim), lengths])
        return [below, above, b.select(mask(new, dim), new, state[2])]

    def collect(trip: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        """The farthest sums start first, and gain terms on their way home."""
        lengths, mask = window(b.like("subtract", hops, trip))
        operands = [
            b.select(mask(x, d), x, b.fill(shape_of(x), element_of(x), 0))
            for x, d in zip((lhs, rhs), (rule.ragged, rhs_dim))
        ]
        (new,) = site.clone([*operands, lengths], along(dim, 3 * each, site.shape))
        below, own, above = (part(b, new, dim, i * each, each) for i in range(3))
        return [hop(b.like("add", state[0], below), -1), hop(b.like("add", state[1], above), 1), own]

    zeros = b.fill(site.shape, site.element, 0)
    if rule.matrices == 1:
        return b.counted_loop(hops, [rhs, rhs, zeros], spread)[2:]
    return [functools.reduce(functools.partial(b.like, "add"), b.counted_loop(hops, [zeros] * 3, collect))]


def _hops(b: HloOps, borders: ir.Value, span: int) -> ir.Value:
    """How many spans lie between some block of groups and its rows, and at least 1. Each block starts at its border."""
    count = shape_of(borders)[0] - 1
    starts, ends, own = part(b, borders, 0, 0, count), part(b, borders, 0, 1, count), b.iota([count], 0)
    first, last = (b.arithmetic("divide", x, span) for x in (starts, b.arithmetic("subtract", ends, 1)))
    far = b.like("maximum", b.like("subtract", own, first), b.like("subtract", last, own))
    far = b.select(b.compare("LT", starts, ends), far, b.fill([count], b.i32, 1))
    return b.arithmetic("maximum", b.reducing("reduce", "Max", far, [], dimensions=array([0])), 1)


def _rolled(b: HloOps, x: ir.Value, dim: int | None, offset: Index) -> ir.Value:
    if dim is None:
        return x
    return b.block(b.concatenate([x, x], dim), along(dim, offset, [0] * x.type.rank), shape_of(x))


def running_sum(b: HloOps, x: ir.Value, reduction: str = "Add") -> ir.Value:
    """Of i32, along the last dimension. It may be another reduction than a sum."""
    *batch, length = shape_of(x)
    attrs = {
        "window_dimensions": array([1] * len(batch) + [length]),
        "padding": pairs_attr([(0, 0)] * len(batch) + [(length - 1, 0)]),
    }
    return b.reducing("reduce_window", reduction, x, shape_of(x), **attrs)
