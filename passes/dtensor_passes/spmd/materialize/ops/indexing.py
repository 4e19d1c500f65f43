"""Emits gathers and scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ....emit.local import element_of, identity, shape_of
from ....emit.stablehlo import array
from ...rules.indexing import GatherRule, IndexedRule, ScatterRule
from ..site import Site
from .dynamic import clamped


class _LocalIndices(NamedTuple):
    indices: ir.Value
    """Counted from the start of this device's shard, with its margins."""
    inside: ir.Value | None
    """Whether each falls inside the shard; None if all do."""


def _margins(site: Site, rule: IndexedRule) -> list[int]:
    """How far a window that reaches into this device's tile may overhang it, along each dimension."""
    shape, axes = site.node.operands[0].shape, site.choice.axes
    return [window - 1 if axes[d] and window < shape[d] else 0 for d, window in enumerate(rule.window)]


def _local_indices(site: Site, rule: IndexedRule, clamp: bool) -> _LocalIndices | None:
    """None if the indices stay as they are. A gather clamps an index that is out of range, and a scatter skips it."""
    b, x, axes, shard = site.b, site.operands[rule.indices], site.choice.axes, shape_of(site.operands[0])
    # XLA makes a dynamic slice of a gather with a lone index, and that must get offsets that are in range.
    lone = clamp and math.prod(shape_of(x)) == len(rule.mapped) > 0
    if not lone and not any(axes[d] for d in rule.mapped):
        return None
    dim = rule.vector_dim
    before, after = shape_of(x)[:dim], shape_of(x)[dim + 1 :]
    x, part_shape = b.reshape(x, [*before, len(rule.mapped), *after]), [*before, 1, *after]
    parts, inside, margins = [], None, _margins(site, rule)
    for component, d in enumerate(rule.mapped):
        if d in rule.parallel and axes[d]:
            parts.append(b.iota(part_shape, rule.parallel[d]))
            continue
        size = site.node.operands[0].shape[d]
        cut = bool(axes[d]) and rule.window[d] != size
        part = b.block(x, [component if e == dim else 0 for e in range(len(part_shape))], part_shape)
        part = clamped(b, part, 0, size - rule.window[d]) if clamp else clamped(b, part, -size, size)
        if margins[d] and not clamp:  # A window that overhangs the whole operand is skipped, not cut.
            fits = b.both(b.compare("GE", part, b.index(0)), b.compare("LE", part, b.index(size - rule.window[d])))
            part = b.select(fits, part, b.fill(part_shape, b.i32, -size))
        if cut:
            start = b.lookup(axes[d], [t * shard[d] - margins[d] for t in range(ax.count(axes[d]))])
            part = b.like("subtract", part, b.broadcast(b.index(start), part_shape, []))
        if cut or (axes[d] and not clamp):
            flat, last = b.reshape(part, before + after), max(0, shard[d] + 2 * margins[d] - rule.window[d])
            inside = b.both(inside, b.both(b.compare("GE", flat, b.index(0)), b.compare("LE", flat, b.index(last))))
            if math.prod(part_shape) == 1:
                part = clamped(b, part, 0, last)
        parts.append(part)
    return _LocalIndices(b.concatenate(parts, dim), inside)


def emit_gather(site: Site, rule: GatherRule) -> Sequence[ir.Value]:
    b, element, margins = site.b, element_of(site.operands[0]), _margins(site, rule)
    nothing = identity("Add", element)
    x = b.pad(site.operands[0], margins, margins, value=b.scalar(element, nothing) if any(margins) else None)
    attrs = {"slice_sizes": array(list(map(min, rule.window, shape_of(x))))}
    local = _local_indices(site, rule, clamp=True)
    if local is None:
        return site.clone(site.operands, **attrs)
    (result,) = site.clone([x, local.indices], **attrs, indices_are_sorted=ir.BoolAttr.get(False))
    if local.inside is None:
        return [result]
    inside = b.broadcast(local.inside, site.shape, rule.batch_dims)
    return [b.select(inside, result, b.fill(site.shape, element, nothing))]


def emit_scatter(site: Site, rule: ScatterRule) -> Sequence[ir.Value]:
    b, operands, last = site.b, list(site.operands), len(site.operands) - 1
    if local := _local_indices(site, rule, clamp=False):
        operands[rule.indices] = local.indices
    if bounds := {d: site.valid(last, d) for d in site.padded_dims(last, rule.reduced)}:
        operands[last] = b.masked(operands[last], bounds, identity(rule.reduction, element_of(operands[last])))
    attrs = {}
    if local or not site.choice.operands[rule.indices].is_even(site.node.operands[rule.indices].shape):
        # Indices that were clamped, or are in padding, may repeat and be out of order.
        attrs = dict.fromkeys(("indices_are_sorted", "unique_indices"), ir.BoolAttr.get(False))
    margins, count = _margins(site, rule), len(rule.results)
    widened = [b.pad(x, margins, margins) for x in operands[:count]]
    results = site.clone(widened + operands[count:], shape_of(widened[0]), **attrs)
    results = [b.block(x, margins, site.shape) for x in results]
    if local and local.inside is not None and math.prod(shape_of(local.inside)) == 1:
        # A lone index was clamped: XLA miscompiles one that misses a shard which was itself made by slicing.
        inside = b.broadcast(b.reshape(local.inside, []), site.shape, [])
        return [b.select(inside, result, operand) for result, operand in zip(results, operands)]
    return results
