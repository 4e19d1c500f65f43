"""Ops that only rearrange: slice, pad, concatenate, reverse, and updates at known offsets.

All but reverse are one thing, a splice: boxes of the operands placed in the result. Chains of
splices fuse, so that a rotation or a wrap-around pad is one exchange.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.sharding import Shape

from ...emit.local import Index, shape_of
from ...planners.cost import Transfer
from ...planners.window import Stretch, ceil_div
from ..graph import COPY, Node, Region, Value
from .book import numbers, rules_for, table_for
from .rule import Choice, Halo, Rule, Site, halo_traffic

_MAX_FUSED_PIECES = 16


class Span(NamedTuple):
    """`result[at + j * dilation] = operand[start + j * stride]` for `j` in `range(length)`."""

    start: int
    length: int
    at: int = 0
    stride: int = 1
    dilation: int = 1

    @property
    def end(self) -> int:
        return self.at + (self.length - 1) * self.dilation + 1

    def clipped(self, low: int, high: int) -> Span:
        """The part that lands in `[low, high)`."""
        first = max(0, ceil_div(low - self.at, self.dilation))
        length = max(0, min(self.length, ceil_div(high - self.at, self.dilation)) - first)
        return self._replace(start=self.start + first * self.stride, length=length, at=self.at + first * self.dilation)


class Piece(NamedTuple):
    """A box of an operand; a scalar operand fills its box. Later pieces cover earlier ones."""

    operand: int
    spans: tuple[Span, ...]


def whole_box(shape: Shape) -> tuple[Span, ...]:
    return tuple(Span(0, size) for size in shape)


def splice_rule(node: Node, pieces: Sequence[Piece], *, disjoint: bool = True) -> list[Rule]:
    shape, table = node.results[0].shape, table_for(node)
    pieces = [piece for piece in pieces if all(span.length for span in piece.spans)]
    data = [piece for piece in pieces if node.operands[piece.operand].shape]
    sources = sorted({piece.operand for piece in data})
    for d, size in enumerate(shape):
        table.add(size, *((i, d) for i in sources), (-1, d))
    elastic = frozenset(
        (piece.operand, d)
        for piece in data
        for d, span in enumerate(piece.spans)
        if span != Span(0, shape[d]) or node.operands[piece.operand].shape[d] != shape[d]
    )
    linear = tuple(sorted({piece.operand for piece in pieces}))
    fields: dict[str, Any] = {
        "elastic": elastic,
        "linear": linear,
        "cheap": True,
        "pieces": tuple(pieces),
        "disjoint": disjoint,
    }
    return [Splice(*table.split(len(node.operands)), **fields)]


@functools.lru_cache(4096)
def _stretch(spans: tuple[Span, ...], tile: int, tiles: int) -> Stretch:
    """What each tile of the result reads. Several spans have neither stride nor dilation."""
    first = spans[0]
    parts = []
    for low in range(0, tiles * tile, tile):
        own = [
            (span.clipped(low, low + tile), span.start + ceil_div(low - span.at, span.dilation) * span.stride)
            for span in spans
        ]
        parts.append(tuple((s.start, s.start + max(0, (s.length - 1) * s.stride + 1), origin) for s, origin in own))
    return Stretch((ceil_div(tile, first.dilation) - 1) * first.stride + 1, tuple(parts))


@dataclass(frozen=True, eq=False, kw_only=True)
class Splice(Rule):
    pieces: tuple[Piece, ...]
    disjoint: bool
    """Whether the boxes of the tensor operands do not overlap."""

    def _batches(self, choice: Choice) -> Iterator[tuple[list[Piece], list[Halo]]]:
        """The pieces in order, each with its halos. Those that differ only along one sharded dimension go together."""
        shard = choice.results[0].shard_shape(self.sizes)
        batches: dict[object, tuple[list[int], list[Piece]]] = {}
        for index, piece in enumerate(self.pieces):
            moved = [d for d, axes in enumerate(choice.axes) if axes and (piece.operand, d) in self.elastic]
            plain = self.disjoint and len(moved) == 1 and piece.spans[moved[0]][3:] == (1, 1)
            key = (piece.operand, piece.spans[: moved[0]], piece.spans[moved[0] + 1 :]) if plain else index
            batches.setdefault(key, (moved, []))[1].append(piece)
        for moved, pieces in batches.values():
            spans = {d: tuple(piece.spans[d] for piece in pieces) for d in moved}
            stretches = {d: _stretch(spans[d], shard[d], ax.count(choice.axes[d])) for d in moved}
            yield pieces, [Halo(pieces[0].operand, d, choice.axes[d], stretches[d]) for d in moved]

    def traffic(self, node: Node, choice: Choice) -> list[Transfer]:
        found = []
        for (piece, *_), halos in self._batches(choice):
            value = node.operands[piece.operand]
            shard = choice.operands[piece.operand].shard_shape(value.shape)
            shape = [n if axes else span.length for n, axes, span in zip(shard, choice.axes, piece.spans)]
            found += [
                transfer for halo in halos for transfer in halo_traffic(halo, choice, shape, value.tensor.itemsize)
            ]
        return found

    def emit(self, site: Site) -> Sequence[ir.Value]:
        b, shape, axes = site.b, site.shape, site.choice.axes
        batches = list(self._batches(site.choice))
        if site.node.name == "stablehlo.concatenate" and not any(halos for _, halos in batches):
            parts = [site.operands[piece.operand] for piece in self.pieces]
            return [b.concatenate(parts, site.node.op.attributes["dimension"].value)]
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
                x = self._sharded_part(site, x, spans, halos, fill)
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
                result = b.select(
                    self._mask(site, pieces), x, b.broadcast(fill, shape, []) if result is None else result
                )
        return [b.broadcast(fill, shape, []) if result is None else result]

    def _sharded_part(
        self, site: Site, x: ir.Value, spans: Sequence[Span], halos: list[Halo], fill: ir.Value | None
    ) -> ir.Value:
        """The piece, in place along the sharded dimensions and only cut out along the others."""
        b, axes, rank = site.b, site.choice.axes, len(spans)
        cuts = [Span(0, n) if a else span for a, n, span in zip(axes, shape_of(x), spans)]
        x = b.slice(x, [cut.start for cut in cuts], [cut.length for cut in cuts], [cut.stride for cut in cuts])
        for halo in halos:
            d, span, tile = halo.dim, spans[halo.dim], site.shape[halo.dim]
            x = site.fetch(x, halo)

            def along(value: Index, others: Sequence[int] = (0,) * rank, d: int = d) -> list[Any]:
                return [value if e == d else other for e, other in enumerate(others)]

            x = b.slice(x, along(0), along(ceil_div(tile, span.dilation), shape_of(x)), along(span.stride, [1] * rank))
            if holes := span.dilation - 1:
                x = b.pad(x, along(holes), along(holes), along(holes), fill)
                shift = [holes - (span.at - t * tile) % span.dilation for t in range(ax.count(halo.axes))]
                x = b.block(x, along(b.lookup(halo.axes, shift)), along(tile, shape_of(x)))
        return x

    def _mask(self, site: Site, pieces: Sequence[Piece]) -> ir.Value | None:
        b, masks = site.b, []
        for piece in pieces:
            bounds = {}
            for d, (span, axes, tile) in enumerate(zip(piece.spans, site.choice.axes, site.shape)):
                ends = (span.at, span.end if span.end < self.sizes[d] else tile * ax.count(axes))
                low, high = ([max(0, min(tile, end - t * tile)) for t in range(ax.count(axes))] for end in ends)
                bounds[d] = b.lookup(axes, low), b.lookup(axes, high)
            masks.append(b.within(site.shape, bounds))
        return functools.reduce(lambda first, second: b.like("or", first, second), masks)


@rules_for("slice", "start_indices strides")
def slice_(node: Node) -> list[Rule]:
    """Any dimension; each device fetches the elements of its tile."""
    spans = zip(numbers(node, "start_indices"), node.results[0].shape, numbers(node, "strides"))
    return splice_rule(node, [Piece(0, tuple(Span(start, size, stride=stride) for start, size, stride in spans))])


@rules_for("pad", "edge_padding_low interior_padding", takes_empty=True)
def pad(node: Node) -> list[Rule]:
    """Any dimension, with interior and negative padding; each device fetches the elements of its tile."""
    old, new = node.operands[0].shape, node.results[0].shape
    dims = zip(old, new, numbers(node, "edge_padding_low"), numbers(node, "interior_padding"))
    spans = tuple(Span(0, size, low, dilation=holes + 1).clipped(0, total) for size, total, low, holes in dims)
    return splice_rule(node, [Piece(1, whole_box(new)), Piece(0, spans)][not old :])


@rules_for("concatenate", "dimension", takes_empty=True)
def concatenate(node: Node) -> list[Rule]:
    """Any dimension; each device fetches the elements of its tile. Slices and pads that feed it are not built."""
    dim, at, pieces = node.op.attributes["dimension"].value, 0, []
    for i, value in enumerate(node.operands):
        pieces.append(Piece(i, tuple(Span(0, size, at if d == dim else 0) for d, size in enumerate(value.shape))))
        at += value.shape[dim]
    return splice_rule(node, pieces)


class _Reverse(Rule):
    def halos(self, choice: Choice) -> Sequence[Halo]:
        found = []
        for d in sorted(self.mirrored or {d for _, d in self.elastic}):
            size, tiles = self.sizes[d], ax.count(choice.axes[d])
            tile = ceil_div(size, tiles)
            starts = [size - (t + 1) * tile for t in range(tiles)]
            found.append(Halo(0, d, choice.axes[d], Stretch.of(tile, size, ((s, s + tile, s) for s in starts))))
        return found

    def emit(self, site: Site) -> Sequence[ir.Value]:
        return site.clone([functools.reduce(site.fetch, self.halos(site.choice), site.operands[0])])


@rules_for("reverse", "dimensions")
def reverse(node: Node) -> list[Rule]:
    """Any dimension; tiles swap devices, or stay where they are if the result's device order is the mirror image."""
    shape, dims = node.results[0].shape, frozenset(numbers(node, "dimensions"))
    same = tuple((d,) for d in range(len(shape)))
    plain = _Reverse(shape, (same,), (same,), elastic=frozenset((0, d) for d in dims), linear=(0,), cheap=True)
    return [plain, dataclasses.replace(plain, mirrored=dims, elastic=frozenset())]


def fuse_splices(body: Region) -> None:
    """Lets a splice read through the splices that feed it, where those would move data between devices."""
    for node in body.walk():
        rule = _fusable(node)
        if rule is None or node.results[0].depth:
            continue
        feeding = [_feeding(value, node.results[0]) for value in node.operands]
        if not any(feeding):
            continue
        operands: dict[Value, int] = {}
        pieces = []
        for piece in rule.pieces:
            source = feeding[piece.operand]
            if source is None or not isinstance(inner := source.rules[0], Splice):
                pieces.append(Piece(operands.setdefault(node.operands[piece.operand], len(operands)), piece.spans))
                continue
            for part in inner.pieces:
                cut = [(a.clipped(b.start, b.start + b.length), b) for a, b in zip(part.spans, piece.spans)]
                if all(a.length for a, _ in cut):
                    spans = tuple(a._replace(at=a.at - b.start + b.at) for a, b in cut)
                    pieces.append(Piece(operands.setdefault(source.operands[part.operand], len(operands)), spans))
        if len(pieces) <= max(_MAX_FUSED_PIECES, len(rule.pieces)):
            node.name, node.operands = "splice", list(operands)
            node.rules = tuple(splice_rule(node, sorted(pieces, key=lambda p: bool(node.operands[p.operand].shape))))


def _fusable(node: Node) -> Splice | None:
    rule = node.rules[0] if node.rules else None
    if not isinstance(rule, Splice) or not rule.disjoint or not rule.sizes:
        return None
    return rule if all(span[3:] == (1, 1) for piece in rule.pieces for span in piece.spans) else None


def _feeding(value: Value, result: Value) -> Node | None:
    """The splice behind a value, unless an annotation on the way asks for another sharding than the result's."""
    while value.node and not value.depth and not (value.bound and value.sharding != result.sharding):
        node = value.node
        if node.name != COPY:
            rule = _fusable(node)
            return node if rule and any(node.operands[i].sharding.dims[d] for i, d in rule.elastic) else None
        value = node.operands[0]
    return None
