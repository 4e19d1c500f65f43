"""Finds the stretch of a region that can run on one part of the batch after another.

Rows may meet in a sum, but the stretch ends there, because whoever reads a sum needs all its terms. It also ends at an
op that needs several rows at once. Each op runs as late as it can. So the count of the tokens, which the backward pass
divides by, is computed before the stretch, and the forward pass is in it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from ...graph import Graph, Node, Region, Value
from ...uses import depending_on, inputs_of, needed_for, only_carries, with_inner
from ..batch import Batch, Follower, Rows, sums_in
from ..facts import is_repeatable
from ..rows import Split
from .late_sums import late_sums

NARROWER = 4
"""A value that has this many times fewer elements than the widest one is no part of the wide stretch."""


class Parts(NamedTuple):
    """A stretch and its parts, as plain data. The batch is that of one result of the node at `position`."""

    position: int
    result: int
    dim: int
    batch: int
    """The number of rows. They are the major part of the dimension."""
    shards: int
    rows: int
    """Those that a part takes from each shard."""
    is_wide_only: bool
    """Whether the stretch has only the ops on values about as wide as that result."""

    @property
    def split(self) -> Split:
        return Split(self.batch // self.shards, self.rows)


class Stretch(NamedTuple):
    region: Region
    nodes: list[Node]
    batch: Batch


def find_stretch(graph: Graph, seed: Value, parts: Parts, splits_loops: bool = True) -> Stretch:
    """If it `splits_loops`, it may hold loops that can run on a part only once their late sums are taken out.

    Only the rows of one shard are followed, since no more of them enter a `shard_map`.
    """
    region = next(region for region in graph.body.regions() if seed.node in region.nodes)
    rows = Rows(parts.dim, seed.shape[parts.dim] // parts.batch)
    batch = Follower(region.nodes).follow({seed: rows}, parts.split.shard)

    def is_cuttable(node: Node) -> bool:
        if not _works_on_rows(node, batch):
            return False
        return not sums_in(node, batch).needed_whole or (splits_loops and late_sums(node, batch) is not None)

    assert seed.node
    nodes = _stretch_around(seed.node, region.nodes, batch, is_cuttable)
    return Stretch(region, _wide_stretch(seed, nodes) if parts.is_wide_only else nodes, batch)


def stretches_of_passes(passes: Sequence[Sequence[Node]], seeds: Sequence[Value], dim: int) -> tuple[list[Node], Batch]:
    """The wide stretch of each of several passes that are called one by one. The batch is a dimension of the seeds."""
    everything = [node for nodes in passes for node in nodes]
    batch = Follower(everything).follow(dict.fromkeys(seeds, Rows(dim)), seeds[0].shape[dim])
    cuttable = {node for node in batch.cuts if _works_on_rows(node, batch)}
    wide, found = _wide_nodes(seeds, cuttable, batch.rows.__contains__), list[Node]()
    for nodes in passes:
        members = [node for node in nodes if node in wide]
        closed, seen, best = _closed(members, nodes), set[Node](), list[Node]()
        for seed in members:
            if seed not in seen:
                seen.update(stretch := _stretch_around(seed, closed, batch, cuttable.__contains__))
                best = max(best, stretch, key=lambda one: len(wide.intersection(one)))
        found += filter(cuttable.__contains__, best)
    return found, batch


def _stretch_around(seed: Node, nodes: Sequence[Node], batch: Batch, is_cuttable: Callable[[Node], bool]) -> list[Node]:
    """The longest stretch that has `seed`. It is empty if the seed itself cannot run on a part."""
    cuttable = set(filter(is_cuttable, nodes))
    ends_after: dict[Node, int] = {}
    """For each node, how many stretches must end between it and the last op on rows that depends on it."""
    readers: dict[Value, list[Node]] = {}
    for node in reversed(nodes):
        terms, counts = sums_in(node, batch).terms if node in cuttable else (), [0] if node in cuttable else []
        for value in node.results:
            for user in readers.get(value, ()):
                is_plain = value not in batch.rows and not batch.touches(user) and is_repeatable(user)
                ends = node in cuttable and (value in terms or not (user in cuttable or is_plain))
                ends |= not is_repeatable(node)
                counts += [ends_after[user] + ends] if user in ends_after else []
        if counts:
            ends_after[node] = max(counts)
        for value in inputs_of(node):
            readers.setdefault(value, []).append(node)
    members = [node for node in nodes if node in cuttable and ends_after[node] == ends_after.get(seed)]
    return _closed(members, nodes) if seed in cuttable else []


def _wide_stretch(seed: Value, stretch: Sequence[Node]) -> list[Node]:
    """Those nodes of a stretch that work on a wide value, such as the logits, and on its like.

    It is empty if they, with all that lies between them, are most of the stretch.
    """
    found = _wide_nodes([seed], set(stretch), lambda value: not value.depth)
    closed = _closed([node for node in stretch if node in found], stretch)
    return closed if 2 * len(list(with_inner(closed))) <= len(list(with_inner(stretch))) else []


def _wide_nodes(seeds: Sequence[Value], among: Container[Node], counts: Callable[[Value], bool]) -> set[Node]:
    """Those that the seeds lead to, through the values that `counts` takes and that are about as wide."""
    least, found, wide, pending = _elements(seeds[0]) / NARROWER, set[Node](), set(seeds), list(seeds)
    while pending:
        value = pending.pop()
        for node in (value.node, *value.users):
            if node and node in among and node not in found and not node.regions:
                found.add(node)
                like = [x for x in node.operands + node.results if _elements(x) >= least and counts(x)]
                pending += [x for x in like if x not in wide]
                wide.update(like)
    return found


def _works_on_rows(node: Node, batch: Batch) -> bool:
    """Whether the node has rows to work on, and neither an effect nor an op in which they meet."""
    inner = list(with_inner([node]))
    has_rows = any(x in batch.cuts for x in inner) or (only_carries(node) and batch.touches(node))
    is_constant = bool(node.results) and node.results[0].depth > 0  # Each use builds what it needs of it.
    return has_rows and not is_constant and is_repeatable(node) and not any(x in batch.meetings for x in inner)


def _closed(members: list[Node], nodes: Sequence[Node]) -> list[Node]:
    """With the nodes on the ways from one member to another."""
    after = set(depending_on([value for node in members for value in node.results], nodes))
    before = set(needed_for([value for node in members for value in inputs_of(node)], nodes))
    inside = after.intersection(before).union(members)
    return [node for node in nodes if node in inside]


def _elements(value: Value) -> int:
    return math.prod(value.shape)
