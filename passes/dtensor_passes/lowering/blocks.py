"""Between a tensor and a matrix with a row for each of its blocks, which is the form that every kernel can take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.collective import Collective, Tiling


class ShapeOps(Protocol):
    """What both builders of local ops offer. A size is an int, or anything else with `*` and `//`."""

    def convert(self, x: ir.Value, element: ir.Type) -> ir.Value: ...
    def reshape(self, x: ir.Value, shape: Sequence[Any]) -> ir.Value: ...
    def transpose(self, x: ir.Value, order: Sequence[int]) -> ir.Value: ...
    def block(self, x: ir.Value, starts: Sequence[int], shape: Sequence[int]) -> ir.Value: ...
    def concatenate(self, parts: Sequence[ir.Value], dim: int) -> ir.Value: ...


def block_shape(shape: Sequence[Any], tiling: Tiling) -> list[Any]:
    return [size // dict(tiling).get(dim, 1) for dim, size in enumerate(shape)]


def tiled_shape(block: Sequence[Any], tiling: Tiling) -> list[Any]:
    return [size * dict(tiling).get(dim, 1) for dim, size in enumerate(block)]


def _interleaving(rank: int, tiling: Tiling) -> list[int]:
    """The order of the dimensions [counts…, block…] that puts each count just before the dimension that it tiles."""
    counts = {dim: [index] for index, (dim, _) in enumerate(tiling)}
    return [axis for dim in range(rank) for axis in (*counts.get(dim, ()), len(tiling) + dim)]


def _moves_data(sizes: Sequence[Any], order: Sequence[int]) -> bool:
    moved = [axis for axis in order if sizes[axis] != 1]
    return moved != sorted(moved)


def on_rows(collective: Collective) -> Collective:
    """The same collective, for a matrix with a row for each rank."""
    leading = ((0, collective.groups.size),)
    return replace(collective, split=leading if collective.split else (), concat=leading if collective.concat else ())


def pack_rows(ops: ShapeOps, tensors: Sequence[ir.Value], blocks: Sequence[Sequence[Any]], tiling: Tiling) -> ir.Value:
    """Row r holds each tensor's block of rank r, side by side. Without a tiling there is one row."""
    counts, parts = [count for _, count in tiling], []
    for x, block in zip(tensors, blocks):
        sizes, order = [*counts, *block], _interleaving(len(block), tiling)
        if _moves_data(sizes, order):
            x = ops.reshape(x, [sizes[axis] for axis in order])
            x = ops.transpose(x, [order.index(axis) for axis in range(len(order))])
        parts.append(ops.reshape(x, [math.prod(counts), math.prod(block)]))
    return ops.concatenate(parts, 1)


def unpack_rows(ops: ShapeOps, rows: ir.Value, blocks: Sequence[Sequence[Any]], tiling: Tiling) -> list[ir.Value]:
    """The inverse of `pack_rows`."""
    counts, tensors, start = [count for _, count in tiling], [], 0
    for block in blocks:
        x, sizes, order = rows, [*counts, *block], _interleaving(len(block), tiling)
        if len(blocks) > 1:
            x = ops.block(rows, [0, start], [rows.type.shape[0], math.prod(block)])
            start += math.prod(block)
        if _moves_data(sizes, order):
            x = ops.transpose(ops.reshape(x, sizes), order)
        tensors.append(ops.reshape(x, tiled_shape(block, tiling)))
    return tensors
