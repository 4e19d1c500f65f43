"""Slices and updates at offsets that are known when the program runs."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ...emit.local import Index, element_of, identity, shape_of
from ...emit.stablehlo import HloOps
from ..graph import Node, splat_of
from .book import rules_for, table_for
from .rule import Rule, Site
from .splice import Piece, Span, splice_rule, whole_box


def clamped(b: HloOps, index: ir.Value, low: int, high: int) -> ir.Value:
    """Indices of any integer type as i32, limited to `[low, high]` before anything can overflow."""
    element = element_of(index)
    if element.width < 32:
        index, element = b.convert(index, b.i32), b.i32
    b.index(high)  # refuses a bound that does not fit
    bounds = [b.scalar(element, max(0, bound) if element.is_unsigned else bound) for bound in (low, high)]
    return b.convert(b.op("clamp", shape_of(index), element, bounds[0], index, bounds[1]), b.i32)


def _known_starts(node: Node, sizes: Sequence[int]) -> list[int] | None:
    """The offsets after clamping, if they are constants or cannot matter."""
    starts = []
    for index, size, total in zip(node.operands[len(node.operands) - len(sizes) :], sizes, node.operands[0].shape):
        if (start := 0 if size == total else splat_of(index)) is None:
            return None
        starts.append(max(0, min(int(start), total - size)))
    return starts


def _offsets(site: Site, sizes: Sequence[int]) -> list[ir.Value]:
    """The clamped offsets, from the start of this device's shard.

    The local op must not be left to clamp them: XLA merges a slice with one before or after it, and clamps wrongly.
    """
    b, found, rank = site.b, [], len(sizes)
    for d, (index, total) in enumerate(zip(site.operands[len(site.operands) - rank :], site.node.operands[0].shape)):
        if sizes[d] == total:
            found.append(b.index(0))
            continue
        start = b.coordinate(site.choice.axes[d], shape_of(site.operands[0])[d])
        index = clamped(b, index, 0, total - sizes[d])
        found.append(index if isinstance(start, int) else b.like("subtract", index, start))
    return found


def _overlap(b: HloOps, offset: ir.Value, size: int) -> tuple[Index, Index]:
    """The `i` for which `offset + i` is in `range(size)`."""
    return b.like("negate", offset), b.like("subtract", b.index(size), offset)


def _around(b: HloOps, x: ir.Value, offsets: Sequence[ir.Value], shape: Sequence[int], dims: Sequence[int]) -> ir.Value:
    """The block at `offsets`, which may overhang `x` along `dims`."""
    margins = [size - 1 if d in dims else 0 for d, size in enumerate(shape)]
    starts = [b.like("add", offset, b.index(m)) if m else offset for offset, m in zip(offsets, margins)]
    return b.block(b.pad(x, margins, margins), starts, shape)


class _Slice(Rule):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, x = site.b, site.operands[0]
        cut = [d for d in sorted(self.reduced) if site.choice.axes[d]]
        offsets = _offsets(site, site.node.results[0].shape)
        bounds = {d: _overlap(b, offsets[d], shape_of(x)[d]) for d in cut}
        return [b.masked(_around(b, x, offsets, site.shape, cut), bounds, identity("Add", element_of(x)))]


@rules_for("dynamic_slice", None)
def dynamic_slice(node: Node) -> list[Rule]:
    """Dimensions taken whole with no traffic. Along a cut one each device adds what it holds to a pending sum. With
    constant offsets it is a slice."""
    old, new, table = node.operands[0].shape, node.results[0].shape, table_for(node)
    if old and (starts := _known_starts(node, new)) is not None:
        return splice_rule(node, [Piece(0, tuple(map(Span, starts, new)))])
    for d, size in enumerate(old):
        table.add(size, (0, d), *[(-1, d)] * (size == new[d]))
    cut = frozenset(d for d, size in enumerate(old) if size != new[d])
    return [_Slice(*table.split(len(node.operands)), reduced=cut, linear=(0,), verb="picks elements along")]


class _Update(Rule):
    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, (x, update, *_), sizes = site.b, site.operands, site.node.operands[1].shape
        cut = [d for d, axes in enumerate(site.choice.axes) if axes and sizes[d] != self.sizes[d]]
        if not any(site.choice.axes):
            return site.clone(site.operands)
        if not cut:
            return [b.update(x, update, _offsets(site, sizes))]
        # Only a block the size of the update is read and written, wherever in the shard it falls.
        shape, offsets = list(map(min, shape_of(x), shape_of(update))), _offsets(site, sizes)
        starts = [clamped(b, o, 0, shape_of(x)[d] - shape[d]) if d in cut else o for d, o in enumerate(offsets)]
        shifts = [b.like("subtract", starts[d], o) if d in cut else b.index(0) for d, o in enumerate(offsets)]
        mask = b.within(shape, {d: _overlap(b, shifts[d], sizes[d]) for d in cut})
        block = b.select(mask, _around(b, update, shifts, shape, cut), b.block(x, starts, shape))
        return [b.update(x, block, starts)]


@rules_for("dynamic_update_slice", None)
def dynamic_update_slice(node: Node) -> list[Rule]:
    """Any dimension. Along a cut one each device takes the whole update and writes its own part; with constant offsets
    it fetches only that part."""
    shape, sizes, table = node.results[0].shape, node.operands[1].shape, table_for(node)
    if shape and (starts := _known_starts(node, sizes)) is not None:
        update = Piece(1, tuple(Span(0, size, start) for size, start in zip(sizes, starts)))
        return splice_rule(node, [Piece(0, whole_box(shape)), update], disjoint=False)
    for d, size in enumerate(shape):
        table.add(size, (0, d), (-1, d), *[(1, d)] * (size == sizes[d]))
    return [_Update(*table.split(len(node.operands)), linear=(0, 1))]
