"""Emits the sorts and top-k in which each device sends only k elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir, stablehlo
from dtensor_dialect.attributes import int_attr

from ....emit.local import element_of, identity, shape_of
from ....emit.stablehlo import HloOps, array
from ...rules.sort import CutSortRule, TopKRule
from ..site import Site, part


def emit_cut_sort(site: Site, rule: CutSortRule) -> Sequence[ir.Value]:
    b, dim, axes = site.b, rule.dim, site.choice.axes[rule.dim]
    shape, tiles = shape_of(site.operands[0]), ax.count(axes)
    is_uneven = shape[dim] * tiles > rule.sizes[dim]

    def turned(x: ir.Value) -> ir.Value:
        return b.op("reverse", shape_of(x), element_of(x), x, dimensions=array([dim])) if rule.reverses else x

    real = turned(b.within(shape, {dim: site.valid(0, dim)})) if is_uneven else None
    values = _sorted(site, rule, list(map(turned, site.operands)), real)
    if not axes:
        return values
    # Ties keep their order, so the tiles of reversed operands must come last to first, each still sorted.
    sent, values = shape_of(values[0])[dim], [turned(site.gather(turned(x), axes, dim, "sorts")) for x in values]
    if is_uneven:
        flags = np.arange(sent) < rule.sizes[dim] - shape[dim] * np.arange(tiles)[:, None]
        flags = flags[:: -1 if rule.reverses else 1, :: -1 if rule.last else 1]
        line = b.op("constant", [flags.size], b.i32, value=ir.DenseElementsAttr.get(flags.astype(np.int32).flatten()))
        real = b.broadcast(b.compare("NE", line, b.index(0)), shape_of(values[0]), [dim])
    return _sorted(site, rule, values, real)


def _sorted(site: Site, rule: CutSortRule, values: list[ir.Value], real: ir.Value | None) -> list[ir.Value]:
    """The k that are kept. Elements that are not `real` go to the other end."""
    results, size = site.clone(values, shape_of(values[0])), shape_of(values[0])[rule.dim]
    if real is not None:
        results = _real_apart(site.b, results[0].owner.operation, real, rule.last > 0)
    if size <= rule.k:
        return results
    ends = [(start, length) for start, length in ((0, rule.k - rule.last), (size - rule.last, rule.last)) if length]
    return [site.b.concatenate([part(site.b, x, rule.dim, *end) for end in ends], rule.dim) for x in results]


def _real_apart(b: HloOps, sort: ir.Operation, real: ir.Value, come_last: bool) -> list[ir.Value]:
    """Replaces a sort by one that also sorts the flags `real`, and asks its comparator only if both are set."""
    operands, attrs = [*sort.operands, real], {name: sort.attributes[name] for name in sort.attributes}
    flagged = ir.Operation.create(sort.name, [x.type for x in operands], operands, attrs, regions=1, loc=b.loc, ip=b.ip)
    sort.regions[0].blocks[0].append_to(flagged.regions[0])
    sort.erase()
    block = flagged.regions[0].blocks[0]
    left, right = (block.add_argument(ir.RankedTensorType.get([], b.i1), b.loc) for _ in range(2))
    returned = block.operations[len(block.operations) - 1]
    with b.at(ir.InsertionPoint(returned)):
        by_flags = b.like("and", right, b.like("not", left)) if come_last else b.like("and", left, b.like("not", right))
        returned.operands[0] = b.select(b.like("and", left, right), returned.operands[0], by_flags)
    return list(flagged.results)[:-1]


def emit_top_k(site: Site, rule: TopKRule) -> Sequence[ir.Value]:
    b, dim, axes, (x,) = site.b, rule.dim, site.choice.axes[rule.dim], site.operands
    if not axes:
        return _top(b, x, rule.k)
    shape = shape_of(x)
    if rule.sizes[dim] % ax.count(axes):  # Padding loses even a tie, since ties go to the lower index.
        x = b.select(b.within(shape, {dim: site.valid(0, dim)}), x, b.broadcast(_lowest(b, element_of(x)), shape, []))
    values, indices = _top(b, x, rule.k)
    indices = b.like("add", indices, b.broadcast(b.index(b.coordinate(axes, shape[dim])), shape_of(indices), []))
    values, indices = (site.gather(own, axes, dim, "selects along") for own in (values, indices))
    values, winners = _top(b, values, rule.k)
    batch = list(range(dim))
    numbers = stablehlo.GatherDimensionNumbers.get([], [dim], batch, batch, [dim], dim + 1)
    attrs = {"dimension_numbers": numbers, "slice_sizes": array([1] * (dim + 1))}
    return [values, b.op("gather", shape_of(winners), b.i32, indices, winners, **attrs)]


def _top(b: HloOps, x: ir.Value, k: int) -> list[ir.Value]:
    *batch, size = shape_of(x)
    k = min(size, k)
    types = [ir.RankedTensorType.get([*batch, k], element) for element in (element_of(x), b.i32)]
    return list(ir.Operation.create("chlo.top_k", types, [x], {"k": int_attr(k)}, loc=b.loc, ip=b.ip).results)


def _lowest(b: HloOps, element: ir.Type) -> ir.Value:
    """The least value in the total order that top-k uses; for floats that is a negative NaN."""
    if isinstance(element, ir.IntegerType):
        return b.scalar(element, identity("Max", element))
    return b.op("bitcast_convert", [], element, b.scalar(ir.IntegerType.get_signless(element.width), -1))
