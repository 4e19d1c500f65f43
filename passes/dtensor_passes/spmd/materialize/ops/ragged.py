"""Emits ragged dots."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ....emit.local import Index, along, element_of, shape_of
from ....emit.stablehlo import HloOps, array, pairs_attr
from ....planners.factors import Dims
from ....planners.window import ceil_div
from ...rules.ragged import RaggedDotRule
from ..site import Site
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
        _running_sum(b, lengths), along(last, b.coordinate(group_axes, count), zeros), along(last, count + 1, shape)
    )
    start = b.broadcast(b.index(b.coordinate(ragged_axes, tile)), shape_of(borders), [])
    borders = clamped(b, b.like("subtract", borders, start), 0, tile)
    starts, ends = (b.block(borders, along(last, i, zeros), along(last, count, shape)) for i in (0, 1))
    own_sizes = b.convert(b.like("subtract", ends, starts), element_of(sizes))
    if not group_axes:
        return site.clone([lhs, rhs, own_sizes])

    # The op takes its first group to start at 0, so this device's groups are rolled there, and the result back.
    first, end = (b.reshape(b.block(borders, [i], [1]), []) for i in (0, count))
    lhs, rhs = (_rolled(b, x, _dim_of(rule.ragged, dims), first) for x, dims in zip((lhs, rhs), rule.operands))
    (result,) = site.clone([lhs, rhs, own_sizes])
    if (dim := _dim_of(rule.ragged, rule.results[0])) is None:
        return [result]
    return [b.masked(_rolled(b, result, dim, b.like("subtract", b.index(tile), first)), {dim: (first, end)}, 0)]


def _dim_of(factor: int, dims: Dims) -> int | None:
    return dims.index((factor,)) if (factor,) in dims else None


def _rolled(b: HloOps, x: ir.Value, dim: int | None, offset: Index) -> ir.Value:
    if dim is None:
        return x
    return b.block(b.concatenate([x, x], dim), along(dim, offset, [0] * x.type.rank), shape_of(x))


def _running_sum(b: HloOps, x: ir.Value) -> ir.Value:
    """Of i32, along the last dimension."""
    *batch, length = shape_of(x)
    attrs = {
        "window_dimensions": array([1] * len(batch) + [length]),
        "padding": pairs_attr([(0, 0)] * len(batch) + [(length - 1, 0)]),
    }
    zero = b.index(0)
    op = ir.Operation.create("stablehlo.reduce_window", [x.type], [x, zero], attrs, regions=1, loc=b.loc, ip=b.ip)
    block = ir.Block.create_at_start(op.regions[0], [zero.type] * 2, [b.loc] * 2)
    with b.at(ir.InsertionPoint(block)):
        ir.Operation.create("stablehlo.return", [], [b.like("add", *block.arguments)], loc=b.loc, ip=b.ip)
    return op.result
