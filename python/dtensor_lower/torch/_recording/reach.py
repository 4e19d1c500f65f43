"""Tells which backward passes get to a node of autograd's graph. One may start at some outputs only, and may be asked
for some gradients only."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch


class Reach(NamedTuple):
    """Of a node: the `bits` of the roots that lead to it, and of the roots and arguments to which it leads.

    Of a pass: those of the roots at which it starts, and of what it is asked for. -1 stands for everything.
    """

    above: int = -1
    below: int = -1

    def covers(self, node: Reach) -> bool:
        return bool(self.above & node.above) and (self.below == -1 or bool(self.below & node.below))


def bits(roots: Iterable[int] = (), arguments: Iterable[int] = ()) -> int:
    """Roots go by their numbers, and arguments by their values in the record."""
    return sum({1 << 2 * root for root in roots} | {2 << 2 * value for value in arguments})


def graph_from(tensors: Iterable[torch.Tensor], first: int = 0) -> dict[Any, list[Any]]:
    """Each node with those that follow it. Nodes that were made before the one numbered `first` are not entered."""
    graph, nodes = dict[Any, list[Any]](), [x.grad_fn for x in tensors if x.grad_fn]
    for node in nodes:
        if node not in graph:
            graph[node] = [other for other, _ in node.next_functions if other and node._sequence_nr() >= first]
            nodes += graph[node]
    return graph


def reaches(graph: Mapping[Any, list[Any]], roots: Sequence[Any], leaves: Mapping[Any, int]) -> dict[Any, Reach]:
    """`roots` are nodes, and `leaves` has the arguments' values by their nodes."""
    order, own = [*graphlib.TopologicalSorter(graph).static_order()], dict.fromkeys([*graph, None], 0)
    for number, node in enumerate(roots):
        own[node] |= bits([number])
    above, below = dict(own), {node: bits((), [leaves[node]]) if node in leaves else 0 for node in graph}
    for node in order:
        for other in graph[node]:
            below[node] |= below[other] | own[other]
    for node in reversed(order):
        for other in graph[node]:
            above[other] |= above[node]
    return {node: Reach(above[node], below[node]) for node in graph}
