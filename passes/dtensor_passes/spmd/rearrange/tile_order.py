"""Flattens split dimensions tile by tile, where nothing that follows depends on the order of the elements.

    a b | c d
    e f | g h        a b c d | e f g h  needs an exchange,  and  a b e f | c d g h  does not

That holds if the flat dimension is only ever reduced, counted or given its old shape again. A top-k gives it a shape of
rows again, and takes the largest of each row first, so that ties still go to the lower index.
"""

from __future__ import annotations

import functools
import math

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape

from ...planners.dtypes import I32
from ..graph import Node, Tensor, Value
from ..rules.reshape import groups_of
from ..rules.sort import TopKRule
from .editor import Editor, advised
from .threads import follow


def flatten_by_tiles(b: Editor) -> None:
    followed = set[tuple[Value, int]]()
    loops = {x: node for node in b.walked for region in node.regions for x in region.arguments}
    for node in b.walked:
        if node.name != "stablehlo.reshape" or not node.rules[0].sizes:
            continue
        (operand,), (flat,) = node.operands, node.results
        if len(operand.shape) < 2 or not any(operand.sharding.dims[1:]) or operand.depth:
            continue
        for sources, (dim, *others) in groups_of(operand.shape, flat.shape):
            sizes, axes = zip(*[(operand.shape[d], operand.sharding.dims[d]) for d in sources])
            if others or not _has_scattered_tiles(sizes, axes) or (flat, dim) in followed:
                continue
            if not (thread := follow(flat, dim, loops=loops)):
                continue
            followed.update(thread.dims.items())
            ends = [(end, x) for end, x in thread.ends if end and _can_end(end, x, thread.dims[x], sizes, axes)]
            if len(ends) == len(thread.ends) == len(dict(ends)) and b.are_untouched(dict(ends)):
                for end, value in ends:
                    b.edits[end] = functools.partial(_reshape_by_tiles, b, end, value, thread.dims[value], sizes, axes)
                for value, d in thread.dims.items():
                    if not value.bound:
                        advised(value, d, sum(axes, ()))


def _has_scattered_tiles(sizes: Shape, axes: tuple[Axes, ...]) -> bool:
    """Whether the dimensions are split evenly, and a tile's elements do not follow each other once they are merged."""
    counts = list(map(ax.count, axes))
    first = next((d for d, size in enumerate(sizes) if counts[d] != size), len(sizes))
    return any(axes[first + 1 :]) and all(size % count == 0 for size, count in zip(sizes, counts))


def _can_end(node: Node, flat: Value, dim: int, sizes: Shape, axes: tuple[Axes, ...]) -> bool:
    """Whether it is a reshape from or to the merged dimensions, or a top-k with few winners for the rows' length."""
    if node.rules and isinstance(rule := node.rules[0], TopKRule) and flat is node.operands[0]:
        return dim == rule.dim and not rule.whole and 2 * rule.k * ax.count(axes[-1]) ** 2 <= sizes[-1]
    if node.name != "stablehlo.reshape" or 0 in flat.shape:
        return False
    other = node.results[0] if flat is node.operands[0] else node.operands[0]
    return tuple(other.shape[d] for d in dict(groups_of(flat.shape, other.shape)).get((dim,), ())) == sizes


def _reshape_by_tiles(b: Editor, node: Node, flat: Value, dim: int, sizes: Shape, axes: tuple[Axes, ...]) -> None:
    """Each merged dimension becomes its tiles and the positions in a tile. On the flat side the tiles come first."""
    paired = [n for size, count in zip(sizes, map(ax.count, axes)) for n in (count, size // count)]
    order = [*range(0, len(paired), 2), *range(1, len(paired), 2)]
    if flat is node.operands[0]:
        paired, order = [paired[i] for i in order], [order.index(i) for i in range(len(order))]
    x = b.reshape(b.get(node.operands[0]), (*flat.shape[:dim], *paired, *flat.shape[dim + 1 :]))
    order = [*range(dim), *(dim + i for i in order), *range(dim + len(order), len(x.shape))]
    x = b.transpose(x, order)
    if node.name == "stablehlo.reshape":
        results = b.copy(node, [x])
    else:
        results = _top_k_by_rows(b, node, b.reshape(x, (*flat.shape[:dim], *sizes)))
    for old, new in zip(node.results, results):
        b.replace(old, new)


def _top_k_by_rows(b: Editor, node: Node, grid: Value) -> list[Value]:
    *batch, k = node.results[0].shape
    shape, flat = (*grid.shape[:-1], k), (*batch, math.prod(grid.shape[len(batch) : -1]) * k)
    values, columns = b.node("chlo.top_k", [grid], [grid.tensor.with_shape(shape), Tensor.of(shape, I32)], {"k": k})
    values, winners = b.node("chlo.top_k", [b.reshape(values, flat)], [x.tensor for x in node.results], {"k": k})
    starts = b.like("multiply", b.like("divide", winners, k), grid.shape[-1])
    return [values, b.like("add", starts, b.take(b.reshape(columns, flat), winners))]
