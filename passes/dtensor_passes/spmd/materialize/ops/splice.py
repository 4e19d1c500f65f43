"""Emits slices, pads, concatenations and reversals."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ....emit.local import along, shape_of
from ....planners.window import ceil_div
from ...rules.rule import Halo
from ...rules.splice import IndexSpan, Piece, ReverseRule, SpliceRule
from ..site import Site


def emit_splice(site: Site, rule: SpliceRule) -> Sequence[ir.Value]:
    b, shape, axes = site.b, site.shape, site.choice.axes
    batches = list(rule.batches(site.choice))
    if site.node.name == "stablehlo.concatenate" and not any(halos for _, halos in batches):
        parts = [site.operands[piece.operand] for piece in rule.pieces]
        return [b.concatenate(parts, site.node.attributes["dimension"])]
    background: ir.Value | None = None  # a scalar that fills whatever no piece covers
    if batches and not shape_of(first := site.operands[batches[0].pieces[0].operand]):
        background, batches = first, batches[1:]
    result: ir.Value | None = None
    for pieces, halos in batches:
        x, spans = site.operands[pieces[0].operand], pieces[0].spans
        is_scalar = not shape_of(x)
        # Without halos, a piece fills the tile along the split dimensions, and needs no mask there.
        needs_mask = is_scalar or bool(halos)
        if is_scalar:
            x = b.broadcast(x, shape, [])
        else:
            x = _sharded_part(site, x, spans, halos, background)
            low = [0 if split else span.at for split, span in zip(axes, spans)]
            if result is not None and not needs_mask:
                result = b.update(result, x, low)
                continue
            high = [0 if split else size - span.end for split, size, span in zip(axes, shape, spans)]
            holes = [0 if split else span.dilation - 1 for split, span in zip(axes, spans)]
            x = b.pad(x, low, high, holes, background)
        if result is None and background is not None and needs_mask:
            result = b.broadcast(background, shape, [])
        result = x if result is None else b.select(_mask(site, rule, pieces), x, result)
    return [b.broadcast(background, shape, []) if result is None else result]


def _sharded_part(
    site: Site, x: ir.Value, spans: Sequence[IndexSpan], halos: list[Halo], fill: ir.Value | None
) -> ir.Value:
    """The piece, in place along the sharded dimensions and only cut out along the others."""
    b, axes, zeros, ones = site.b, site.choice.axes, [0] * len(spans), [1] * len(spans)
    cuts = [IndexSpan(0, n) if a else span for a, n, span in zip(axes, shape_of(x), spans)]
    x = b.slice(x, [cut.start for cut in cuts], [cut.length for cut in cuts], [cut.stride for cut in cuts])
    for halo in halos:
        d, span, tile = halo.dim, spans[halo.dim], site.shape[halo.dim]
        x = site.fetch(x, halo)
        x = b.slice(x, zeros, along(d, ceil_div(tile, span.dilation), shape_of(x)), along(d, span.stride, ones))
        if holes := span.dilation - 1:
            margins = along(d, holes, zeros)
            x = b.pad(x, margins, margins, margins, fill)
            shift = [holes - (span.at - t * tile) % span.dilation for t in range(ax.count(halo.axes))]
            x = b.block(x, along(d, b.lookup(halo.axes, shift), zeros), along(d, tile, shape_of(x)))
    return x


def _mask(site: Site, rule: SpliceRule, pieces: Sequence[Piece]) -> ir.Value | None:
    """Where in this device's tile the pieces land. One that reaches the end also takes the padding."""
    b, masks = site.b, []
    for piece in pieces:
        bounds = {}
        for d, (span, axes, tile) in enumerate(zip(piece.spans, site.choice.axes, site.shape)):
            ends = (span.at, span.end if span.end < rule.sizes[d] else tile * ax.count(axes))
            low, high = ([max(0, min(tile, end - t * tile)) for t in range(ax.count(axes))] for end in ends)
            bounds[d] = b.lookup(axes, low), b.lookup(axes, high)
        masks.append(b.within(site.shape, bounds))
    return functools.reduce(lambda first, second: b.like("or", first, second), masks)


def emit_reverse(site: Site, rule: ReverseRule) -> Sequence[ir.Value]:
    (x,) = site.operands
    for halo in rule.halos(site.choice):
        x = site.fetch(x, halo)
    return site.clone([x])
