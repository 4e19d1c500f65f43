"""Emits slices, pads, concatenations and reversals."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ....emit.local import along, shape_of
from ....planners.window import ceil_div
from ...rules.rule import Halo
from ...rules.splice import Piece, ReverseRule, Span, SpliceRule
from ..site import Site


def emit_splice(site: Site, rule: SpliceRule) -> Sequence[ir.Value]:
    b, shape, axes = site.b, site.shape, site.choice.axes
    batches = list(rule.batches(site.choice))
    if site.node.name == "stablehlo.concatenate" and not any(halos for _, halos in batches):
        parts = [site.operands[piece.operand] for piece in rule.pieces]
        return [b.concatenate(parts, site.node.attributes["dimension"])]
    result: ir.Value | None = None
    fill: ir.Value | None = None  # a scalar that fills all of `result`, which is not built yet
    for pieces, halos in batches:
        x, spans = site.operands[pieces[0].operand], pieces[0].spans
        if not shape_of(x):
            if result is None and fill is None:
                fill = x
                continue
            x, complete = b.broadcast(x, shape, []), False
        else:
            x = _sharded_part(site, x, spans, halos, fill)
            low = [0 if a else span.at for a, span in zip(axes, spans)]
            if not halos and result is not None:
                result = b.update(result, x, low)
                continue
            high = [0 if a else size - span.end for a, size, span in zip(axes, shape, spans)]
            x = b.pad(x, low, high, [0 if a else span.dilation - 1 for a, span in zip(axes, spans)], fill)
            complete = not halos  # then `fill` is around it wherever it should be
        if result is None and (fill is None or complete):
            result = x
        else:
            result = b.select(_mask(site, rule, pieces), x, b.broadcast(fill, shape, []) if result is None else result)
    return [b.broadcast(fill, shape, []) if result is None else result]


def _sharded_part(site: Site, x: ir.Value, spans: Sequence[Span], halos: list[Halo], fill: ir.Value | None) -> ir.Value:
    """The piece, in place along the sharded dimensions and only cut out along the others."""
    b, axes, zeros, ones = site.b, site.choice.axes, [0] * len(spans), [1] * len(spans)
    cuts = [Span(0, n) if a else span for a, n, span in zip(axes, shape_of(x), spans)]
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
    return site.clone([functools.reduce(site.fetch, rule.halos(site.choice), site.operands[0])])
