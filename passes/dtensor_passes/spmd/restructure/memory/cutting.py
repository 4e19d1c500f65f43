"""Proposes where to cut the batch, and into how many parts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....planners.window import ceil_div
from ...graph import Graph, Region, Value
from ...uses import defined_by
from ..batch import batch_sizes
from ..facts import is_heavy
from .crossings import Crossing
from .parts import CUTTER
from .prices import LocalPrices
from .stretches import Parts, find_stretch
from .unstacked import feeding_products

_MAX_PARTS = 256
_MOST_ALIKE = 12
"""If more products are as wide as the widest, each layer has one, and cutting one of them gains nothing."""


class _Found(NamedTuple):
    parts: Parts
    """With all rows in one part."""
    bytes: int
    """Of all the values that have its rows."""
    nodes: int


def batch_parts(graph: Graph, crossings: Sequence[Crossing], prices: LocalPrices) -> list[Parts]:
    """The whole step in about 2, 4, 8, … parts. An eager one would have to be written out as often, and has none."""
    if graph.is_eager:
        return []
    seeds = _seeds(graph, crossings, prices, with_loops=True)
    batches = (one for seed in seeds for one in _batches(graph, seed, prices, False))
    found = max(batches, key=lambda one: one.bytes, default=None)
    if found is None:
        return []
    counts = (1 << exponent for exponent in range(1, _MAX_PARTS.bit_length()))
    sizes = dict.fromkeys(_rows_for(found.parts.rows, count) for count in counts)
    return [found.parts._replace(rows=rows) for rows in sizes if rows < found.parts.rows]


def wide_parts(graph: Graph, crossings: Sequence[Crossing], prices: LocalPrices, limit: float) -> Parts | None:
    """The few ops around the widest product in parts, so that its result takes about `limit` bytes."""
    seed = max(_seeds(graph, crossings, prices, with_loops=False), key=prices.bytes_of, default=None)
    if seed is None or (count := min(math.ceil(prices.bytes_of(seed) / limit), _MAX_PARTS)) < 2:
        return None
    alike = (node for node in graph.body.walk() if node.results and node.results[0].tensor is seed.tensor)
    if sum(map(is_heavy, alike)) > _MOST_ALIKE:
        return None
    if graph.is_eager:
        return graph.function.attributes[CUTTER].wide_parts(graph, seed, count, prices)
    found = [one for one in _batches(graph, seed, prices, True) if one.nodes > 1]
    best = max(found, key=lambda one: (round(math.log2(one.bytes)), min(one.parts.rows, count)), default=None)
    return best and best.parts._replace(rows=_rows_for(best.parts.rows, count))


def _seeds(graph: Graph, crossings: Sequence[Crossing], prices: LocalPrices, with_loops: bool) -> list[Value]:
    """Of the region that has both passes, and of those around it. It is a loop's if the batch is in parts already."""
    step = crossings[0].region if crossings else graph.body
    around = [x for x in graph.body.regions() if any(inner is step for node in x.walk() for inner in node.regions)]
    return [seed for region in (step, *around) if (seed := _widest(region, prices, with_loops))]


def _widest(region: Region, prices: LocalPrices, with_loops: bool) -> Value | None:
    """Of the results of products that later products need. So it is an activation, and not a weight's gradient."""
    heavy = [node for node in region.nodes if is_heavy(node) and (with_loops or not node.regions)]
    wanted = feeding_products(region.nodes, {})
    results = [value for node in heavy for value in node.results]
    return max([value for value in results if value in wanted] or results, key=prices.bytes_of, default=None)


def _batches(graph: Graph, seed: Value, prices: LocalPrices, is_wide_only: bool) -> Iterator[_Found]:
    """Along each dimension of the seed of which a device has several rows."""
    assert seed.node
    for dim, (total, local) in enumerate(zip(seed.shape, prices.shard_shape(seed))):
        for size in batch_sizes(total, graph.body.walk()):
            shards = math.gcd(ceil_div(total, max(local, 1)), size)
            parts = Parts(seed.node.position, seed.node.results.index(seed), dim, size, shards, 0, is_wide_only)
            if size > shards and (stretch := find_stretch(graph, seed, parts)).nodes:
                held = sum(prices.bytes_of(value) for value in defined_by(stretch.nodes) if value in stretch.batch.rows)
                yield _Found(parts._replace(rows=size // shards), max(held, 1), len(stretch.nodes))
                if not is_wide_only and not any(map(is_heavy, set(stretch.region.nodes).difference(stretch.nodes))):
                    return  # No other dimension could reach further.


def _rows_for(rows: int, count: int) -> int:
    """For about `count` parts. Parts that divide the rows are better, since the last of any others repeats some."""
    wanted = ceil_div(rows, count)
    return next((n for n in range(wanted, wanted // 2, -1) if rows % n == 0), wanted)
