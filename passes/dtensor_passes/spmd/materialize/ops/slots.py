"""Emits the ops that deal rows into slots, and the ragged dots on those. `rearrange/slots.py` describes the slots."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr

from ....emit.local import along, element_of, shape_of
from ....emit.stablehlo import HloOps, array
from ....planners.cost import FILLED, RARE
from ...rules.ragged import ArgsortRule, DealRule, SlottedRule
from ..site import Site, part
from .ragged import product_from, running_sum


def emit_argsort(site: Site, rule: ArgsortRule) -> Sequence[ir.Value]:
    return [_sorted_by(site.b, site.operands[0], site.b.iota(site.shape, 1))]


def emit_deal(site: Site, rule: DealRule) -> Sequence[ir.Value]:
    """The rows queue for the slots of their devices, around a ring. What one device cannot take is the next one's
    `carry`, and comes before its own rows. The slots that stay `free` get the rows without an expert, and blanks."""
    b, (groups,), (blocks, slots) = site.b, site.operands, site.shape
    devices, each, rows = rule.devices, rule.experts // rule.devices, shape_of(groups)[1]

    def reduced(reduction: str, x: ir.Value) -> ir.Value:
        return b.reducing("reduce", reduction, x, shape_of(x)[:-1], dimensions=array([x.type.rank - 1]))

    def count(direction: str, x: ir.Value, numbers: ir.Value) -> ir.Value:
        """For each of a block's numbers, how many of its `x` compare so with it."""
        wide = (*shape_of(numbers), shape_of(x)[1])
        holds = b.compare(direction, b.broadcast(x, wide, [0, 2]), b.broadcast(numbers, wide, [0, 1]))
        return reduced("Add", b.convert(holds, b.i32))

    groups = b.pad(groups, [0, 0], [0, slots - rows], value=b.index(rule.experts))
    is_real, homes = b.compare("LT", groups, b.index(rule.experts)), b.arithmetic("divide", groups, each)
    excess = b.arithmetic("subtract", count("EQ", homes, b.iota((blocks, devices), 1)), slots // devices)
    # In a second lap, the carry has passed the device at which the ring's true carry is zero.
    sums = running_sum(b, b.pad(b.concatenate([excess, excess], 1), [0, 1], [0, -1]))
    carry = part(b, b.like("subtract", sums, running_sum(b, sums, "Min")), 1, devices, devices)
    free = b.arithmetic("maximum", b.like("negate", b.like("add", carry, excess)), 0)
    fillers = running_sum(b, b.convert(b.like("not", is_real), b.i32))
    queues = b.select(is_real, homes, count("LT", running_sum(b, free), fillers))
    places = b.iota(site.shape, 1)
    slot = _sorted_by(b, _sorted_by(b, queues, places), places)
    slot = b.arithmetic(
        "remainder", b.like("add", slot, b.broadcast(part(b, carry, 1, 0, 1), site.shape, [0, 1])), slots
    )

    hops = b.like("subtract", b.arithmetic("divide", slot, slots // devices), queues)
    hops = b.arithmetic("remainder", b.arithmetic("add", hops, devices), devices)
    labels = b.like("add", b.arithmetic("multiply", hops, each), b.arithmetic("remainder", groups, each))
    farthest = reduced("Max", b.select(is_real, hops, b.fill(site.shape, b.i32, 0)))
    source = _sorted_by(b, slot, places)
    return [source, part(b, slot, 1, 0, rows), _sorted_by(b, slot, b.select(is_real, labels, groups)), farthest]


def _sorted_by(b: HloOps, keys: ir.Value, x: ir.Value) -> ir.Value:
    """Both are blocks of i32. Ties keep their order."""
    attrs = {"dimension": int_attr(1), "is_stable": ir.BoolAttr.get(True)}
    sort = ir.Operation.create("stablehlo.sort", [keys.type, x.type], [keys, x], attrs, regions=1, loc=b.loc, ip=b.ip)
    with b.region(sort.regions[0], [ir.RankedTensorType.get([], b.i32)] * 4) as (left, right, *_):
        b.end([b.compare("LT", left, right)])
    return sort.results[1]


def emit_slotted(site: Site, rule: SlottedRule) -> Sequence[ir.Value]:
    """A device that has several blocks takes them in turn."""
    b, (lhs, rhs, sizes, hops), slots = site.b, site.without_padding(), rule.sizes[rule.ragged]
    blocks, dims = shape_of(sizes)[0], rule.places(rule.ragged)
    if blocks == 1:
        return [_block_product(site, rule, [lhs, rhs, sizes, hops], site.shape)]

    def trip(block: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        start, dim = b.arithmetic("multiply", block, slots), dims.get(len(rule.operands))
        rows = [part(b, x, dims[t], start, slots) if t in dims else x for t, x in enumerate((lhs, rhs))]
        shape = site.shape if dim is None else along(dim, slots, site.shape)
        new = _block_product(site, rule, [*rows, part(b, sizes, 0, block, 1), hops], shape)
        if dim is None:
            return [b.like("add", state[0], new)]
        return [b.update(state[0], new, along(dim, start, [0] * len(shape)))]

    return b.counted_loop(blocks, [b.fill(site.shape, site.element, 0)], trip)


def _block_product(site: Site, rule: SlottedRule, operands: list[ir.Value], shape: Sequence[int]) -> ir.Value:
    """The rows of the device's own experts come first. Those that have come further wait for their matrices."""
    b, (lhs, rhs, sizes, hops), axes = site.b, operands, rule.pinned[rule.groups]
    sizes = b.reshape(sizes, shape_of(sizes)[1:])
    each, starts = shape_of(sizes)[0] // ax.count(axes), running_sum(b, b.pad(sizes, [1], [0]))
    (own,) = site.clone([lhs, rhs, part(b, sizes, 0, 0, each)], shape, **{FILLED: int_attr(rule.filled)})
    if not axes:
        return own

    def product(distance: ir.Value, matrices: ir.Value) -> tuple[ir.Value, tuple[ir.Value, ir.Value]]:
        """With the bounds of its rows."""
        groups = b.arithmetic("multiply", distance, each)
        first, end = (b.reshape(part(b, starts, 0, b.arithmetic("add", groups, n), 1), []) for n in (0, each))
        return product_from(site, rule, first, [lhs, matrices, part(b, sizes, 0, groups, each)], shape), (first, end)

    def spread(trip: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        matrices = site.shift(state[1], axes, 1, "passes its groups' matrices along")
        new, bounds = product(b.arithmetic("add", trip, 1), matrices)
        return [
            b.select(b.within(shape, {rule.places(rule.ragged)[len(rule.operands)]: bounds}), new, state[0]),
            matrices,
        ]

    def collect(trip: ir.Value, state: list[ir.Value]) -> list[ir.Value]:
        """The farthest sums start first, and gain terms on their way home."""
        total = b.like("add", state[0], product(b.like("subtract", hops, trip), rhs)[0])
        return [site.shift(total, axes, -1, "passes its groups' matrices along")]

    first = [own, rhs] if rule.spreads else [b.fill(shape, element_of(own), 0)]
    result, *_ = b.counted_loop(hops, first, spread if rule.spreads else collect)
    result.owner.attributes[RARE] = ir.UnitAttr.get()
    return result if rule.spreads else b.like("add", own, result)
