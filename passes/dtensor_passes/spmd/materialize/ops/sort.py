"""Emits the sorts and top-k in which each device sends only its first k elements."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir, stablehlo

from ....emit.local import element_of, identity, shape_of
from ....emit.stablehlo import HloOps, array, i64
from ...rules.sort import CutSortRule, TopKRule, TournamentRule
from ..site import Site


def _first(b: HloOps, rule: TournamentRule, values: Sequence[ir.Value]) -> list[ir.Value]:
    shape = [min(n, rule.k) if d == rule.dim else n for d, n in enumerate(shape_of(values[0]))]
    return [b.resize(x, shape) for x in values]


def emit_cut_sort(site: Site, rule: CutSortRule) -> Sequence[ir.Value]:
    b, dim, axes, values = site.b, rule.dim, site.choice.axes[rule.dim], site.operands
    tile, tiles = shape_of(values[0])[dim], ax.count(axes)
    uneven = tile * tiles > rule.sizes[dim]
    values = _sorted(site, rule, values, b.within(shape_of(values[0]), {dim: site.valid(0, dim)}) if uneven else None)
    if not axes:
        return values
    values, real = [site.gather(x, axes, dim, "sorts") for x in values], None
    if uneven:
        sent = sum(max(0, min(tile, rule.k, rule.sizes[dim] - t * tile)) for t in range(tiles))
        real = b.within(shape_of(values[0]), {dim: (0, sent)})
    return _sorted(site, rule, values, real)


def _sorted(site: Site, rule: CutSortRule, values: list[ir.Value], real: ir.Value | None) -> list[ir.Value]:
    """The first k. Elements that are not `real` come last."""
    results = site.clone(values, shape_of(values[0]))
    if real is not None:
        results = _real_first(site.b, results[0].owner.operation, real)
    return _first(site.b, rule, results)


def _real_first(b: HloOps, sort: ir.Operation, real: ir.Value) -> list[ir.Value]:
    """Replaces a sort by one that also sorts the flags `real`, and asks its comparator only if both are set."""
    operands, attrs = [*sort.operands, real], {name: sort.attributes[name] for name in sort.attributes}
    flagged = ir.Operation.create(sort.name, [x.type for x in operands], operands, attrs, regions=1, loc=b.loc, ip=b.ip)
    sort.regions[0].blocks[0].append_to(flagged.regions[0])
    sort.erase()
    block = flagged.regions[0].blocks[0]
    left, right = (block.add_argument(ir.RankedTensorType.get([], b.i1), b.loc) for _ in range(2))
    returned = block.operations[len(block.operations) - 1]
    with b.at(ir.InsertionPoint(returned)):
        only_left = b.like("and", left, b.like("not", right))
        returned.operands[0] = b.select(b.like("and", left, right), returned.operands[0], only_left)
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
    values, indices = (site.gather(part, axes, dim, "selects along") for part in (values, indices))
    values, winners = _top(b, values, rule.k)
    batch = list(range(dim))
    numbers = stablehlo.GatherDimensionNumbers.get([], [dim], batch, batch, [dim], dim + 1)
    attrs = {"dimension_numbers": numbers, "slice_sizes": array([1] * (dim + 1))}
    return [values, b.op("gather", shape_of(winners), b.i32, indices, winners, **attrs)]


def _top(b: HloOps, x: ir.Value, k: int) -> list[ir.Value]:
    *batch, size = shape_of(x)
    k = min(size, k)
    types = [ir.RankedTensorType.get([*batch, k], element) for element in (element_of(x), b.i32)]
    return list(ir.Operation.create("chlo.top_k", types, [x], {"k": i64(k)}, loc=b.loc, ip=b.ip).results)


def _lowest(b: HloOps, element: ir.Type) -> ir.Value:
    """The least value in the total order that top-k uses; for floats that is a negative NaN."""
    if isinstance(element, ir.IntegerType):
        return b.scalar(element, identity("Max", element))
    return b.op("bitcast_convert", [], element, b.scalar(ir.IntegerType.get_signless(element.width), -1))
