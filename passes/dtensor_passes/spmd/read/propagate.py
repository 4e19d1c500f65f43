"""Propagates `mhlo.sharding` annotations with the factor rules, forward and backward."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Set
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.sharding import Sharding

from ...planners.factors import Assignment
from ..graph import COPY, Node, Region, Value
from ..rules.elementwise import aligned
from ..rules.rule import Rule
from .manual_regions import ENTER, LEAVE

_PER_DEVICE = {f"stablehlo.{name}" for name in ("partition_id", "all_gather", "all_reduce", "all_to_all")}
_PER_DEVICE |= {f"stablehlo.{name}" for name in ("collective_broadcast", "collective_permute", "reduce_scatter")}
_INDEXED = ("stablehlo.gather", "stablehlo.scatter")
_state = operator.attrgetter("tensor", "sharding", "open", "bound", "depth")


class Edge(NamedTuple):
    """Values whose shardings a rule ties together."""

    node: Node
    rule: Rule | None
    operands: list[Value]
    results: list[Value]


def edges(body: Region) -> Iterator[Edge]:
    def same(node: Node, sources: list[Value], targets: list[Value]) -> Edge:
        return Edge(node, aligned(targets[0].shape, len(sources), len(targets)), sources, targets)

    for node in body.walk():
        if node.name == "stablehlo.while":
            condition, step = node.regions
            for i, result in enumerate(node.results):
                yield same(
                    node, [node.operands[i], step.results[i]], [result, condition.arguments[i], step.arguments[i]]
                )
        elif node.regions:
            for i, result in enumerate(node.results):
                yield same(node, [region.results[i] for region in node.regions], [result])
        elif node.name == "stablehlo.optimization_barrier":
            yield from (same(node, [operand], [result]) for operand, result in zip(node.operands, node.results))
        else:
            yield Edge(node, node.rules[0] if node.rules else None, node.operands, node.results)


def spread_manual_axes(body: Region, devices: int) -> None:
    """A value is manual wherever one of its inputs is."""
    everything, changed = ax.strided(devices, devices), True
    found = [edge for edge in edges(body) if edge.node.name not in (ENTER, LEAVE)]
    while changed:
        changed = False
        for node, rule, operands, results in found:
            inputs = [v for v in operands if not v.depth and not v.tensor.is_token]
            if node.regions:  # Where devices take different paths, all that they compute differs.
                inputs += [
                    node.regions[0].results[0] if node.name == "stablehlo.while" else node.operands[0],
                    results[0],
                ]
            manual = max((v.sharding.manual for v in inputs), key=len, default=())
            if not manual and node.name in _PER_DEVICE and not node.manual and _crosses_partitions(node):
                manual = everything
            if manual and node.name in ("stablehlo.send", "stablehlo.recv"):
                node.owner = None  # Each device has its own value for the host.
            for value in results:
                if ax.count(value.sharding.manual) >= ax.count(manual) or value.tensor.is_token:
                    continue
                if not value.bound:
                    value.sharding, changed = value.sharding._replace(manual=manual), True
                elif rule:
                    raise node.error("has a manual operand but a result whose sharding is not manual")


def _crosses_partitions(node: Node) -> bool:
    return node.name == "stablehlo.partition_id" or "channel_handle" in node.attributes


def propagate(body: Region, only: Set[Value] | None = None) -> None:
    """Ops that keep their shape go first, then those that change it, then broadcasts that add elements.

    If `only` is given, no other value changes.
    """
    found = [edge for edge in edges(body) if edge.rule]
    if only is not None:
        found = [edge for edge in found if not only.isdisjoint(edge.operands + edge.results)]
    settler, touching = _Settler(only), defaultdict[Value, list[int]](list)
    ranks, is_settled = list[int](), list[bool]()
    for index, edge in enumerate(found):
        is_split = False
        for value in edge.operands + edge.results:
            touching[value].append(index)
            is_split = is_split or any(value.sharding.dims)
        ranks.append(_rank(edge))
        is_settled.append(not is_split)
    for stage in range(4):
        queued = [rank <= stage for rank in ranks]
        queue = deque(itertools.compress(range(len(found)), queued))
        while queue:
            queued[index := queue.popleft()] = False
            if is_settled[index]:
                continue
            for value in settler.settle(found[index]):
                for other in touching[value]:
                    is_settled[other] = False
                    if not queued[other] and ranks[other] <= stage:
                        queued[other] = True
                        queue.append(other)
            is_settled[index] = True


class _Settler:
    """Remembers what `_settle` has done, since a model's layers pose the same few cases again and again."""

    def __init__(self, only: Set[Value] | None) -> None:
        self._only, self._known = only, dict[Hashable, list[tuple[int, Sharding]]]()

    def settle(self, edge: Edge) -> list[Value]:
        """Gives the values that have changed."""
        values = edge.operands + edge.results
        if self._only is not None:
            return _settle_fully(edge, self._only)
        key = edge.rule, edge.node.name, *map(_state, values), *map(values.index, values)
        if (changes := self._known.get(key)) is None:
            changes = self._known[key] = [(values.index(value), value.sharding) for value in _settle_fully(edge, None)]
        for index, sharding in changes:
            values[index].sharding = sharding
        return [values[index] for index, _ in changes] if changes else []


def _rank(edge: Edge) -> int:
    assert edge.rule
    if edge.node.name == COPY:
        return 0
    if edge.node.name == "stablehlo.broadcast_in_dim":
        return 3 if math.prod(edge.results[0].shape) > math.prod(edge.operands[0].shape) else 1
    return 2 if edge.rule.heavy or edge.rule.reduced else 1


def _settle_fully(edge: Edge, only: Set[Value] | None) -> list[Value]:
    """Until nothing changes any more. Gives the values that have changed."""
    changed = list[Value]()
    while more := list(_settle(edge, only)):
        changed += more
    return changed


def _settle(edge: Edge, only: Set[Value] | None) -> Iterator[Value]:
    """Extends each value's sharding by what its neighbours have, and yields those that change.

    In a conflict the largest tensor wins, but indices win over their table: they carry the batch.
    """
    rule = edge.rule
    assert rule
    sides = [(v, dims, False) for v, dims in zip(edge.results, rule.results)]
    sides += [(v, dims, True) for v, dims in zip(edge.operands, rule.operands)]
    sides = [side for side in sides if side[0].bound or not side[0].depth]  # what is rebuilt ties nothing together
    indices = edge.operands[len(edge.operands) // 2] if edge.node.name in _INDEXED else None
    sides.sort(key=lambda side: (side[0] is not indices, -math.prod(side[0].shape)))
    wishes = [rule.project(dims, v.sharding, operand=operand) for v, dims, operand in sides if v.sharding.tiled]
    for value, dims, operand in sides if wishes else ():
        if (value.open is not None and not value.open) or value.sharding.owner is not None:
            continue
        if only is not None and value not in only:
            continue
        own, old = {f for dim in dims for f in dim}, value.sharding
        relevant: list[Assignment] = [tuple(a if f in own else () for f, a in enumerate(wish)) for wish in wishes]
        reserved = edge.node.manual + old.partial
        merged = rule.merged([rule.project(dims, old, operand=operand), *relevant], reserved)
        for d, axes in enumerate(rule.tiling(dims, merged, operand=operand)):
            have = value.sharding.dims[d]
            extends = len(axes) > len(have) and axes[: len(have)] == have and value.shape[d] > ax.count(have)
            is_open = value.open is None or d in value.open
            if extends and is_open and ax.independent(value.sharding.axes + axes[len(have) :]):
                value.sharding = value.sharding.with_dim(d, axes)
        if value.sharding != old:
            yield value
