"""Emits slices and updates at offsets that are known when the program runs."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ....emit.local import Index, element_of, identity, shape_of
from ....emit.stablehlo import HloOps
from ...rules.dynamic import DynamicSliceRule, DynamicUpdateRule
from ..site import Site


def clamped(b: HloOps, index: ir.Value, low: int, high: int) -> ir.Value:
    """Indices of any integer type as i32, limited to `[low, high]` before anything can overflow."""
    element = element_of(index)
    if element.width < 32:
        index, element = b.convert(index, b.i32), b.i32
    b.index(high)  # refuses a bound that does not fit
    bounds = [b.scalar(element, max(0, bound) if element.is_unsigned else bound) for bound in (low, high)]
    return b.convert(b.op("clamp", shape_of(index), element, bounds[0], index, bounds[1]), b.i32)


def _offsets(site: Site, sizes: Sequence[int], op_clamps: bool = False) -> list[ir.Value]:
    """The clamped offsets, from the start of this device's shard.

    A local slice must not be left to clamp them: XLA merges it with one before or after it, and clamps wrongly.
    If the `op_clamps`, i32 offsets stay as they are, since XLA pipelines a loop only if it can follow its counter.
    """
    b, found, rank = site.b, [], len(sizes)
    for d, (index, total) in enumerate(zip(site.operands[len(site.operands) - rank :], site.node.operands[0].shape)):
        if sizes[d] == total:
            found.append(b.index(0))
            continue
        if op_clamps and element_of(index) == b.i32:
            found.append(index)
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


def emit_dynamic_slice(site: Site, rule: DynamicSliceRule) -> Sequence[ir.Value]:
    b, x = site.b, site.operands[0]
    cut = [d for d in sorted(rule.reduced) if site.choice.axes[d]]
    offsets = _offsets(site, site.node.results[0].shape)
    bounds = {d: _overlap(b, offsets[d], shape_of(x)[d]) for d in cut}
    return [b.masked(_around(b, x, offsets, site.shape, cut), bounds, identity("Add", element_of(x)))]


def emit_dynamic_update(site: Site, rule: DynamicUpdateRule) -> Sequence[ir.Value]:
    b, (x, update, *_), sizes = site.b, site.operands, site.node.operands[1].shape
    cut = [d for d, axes in enumerate(site.choice.axes) if axes and sizes[d] != rule.sizes[d]]
    if not any(site.choice.axes):
        return site.clone(site.operands)
    if not cut:
        return [b.update(x, update, _offsets(site, sizes, op_clamps=True))]
    # Only a block the size of the update is read and written, wherever in the shard it falls.
    shape, offsets = list(map(min, shape_of(x), shape_of(update))), _offsets(site, sizes)
    starts = [clamped(b, o, 0, shape_of(x)[d] - shape[d]) if d in cut else o for d, o in enumerate(offsets)]
    shifts = [b.like("subtract", starts[d], o) if d in cut else b.index(0) for d, o in enumerate(offsets)]
    mask = b.within(shape, {d: _overlap(b, shifts[d], sizes[d]) for d in cut})
    block = b.select(mask, _around(b, update, shifts, shape, cut), b.block(x, starts, shape))
    return [b.update(x, block, starts)]
