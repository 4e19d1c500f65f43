"""Follows one dimension through the ops that treat all its positions alike, and so do not care for their order."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...planners.factors import has_factor
from ..graph import COPY, Node, Value
from ..rules import has_rule
from ..rules.convolution import ConvolutionRule
from ..rules.indexing import IndexedRule
from ..rules.ragged import RaggedDotRule
from ..rules.reduce import ReduceRule
from ..rules.rule import Rule
from ..rules.splice import SpliceRule
from ..uses import carries, only_carries

Places = dict[int, int]
"""The dimension that some of an op's tensors have in common, by their numbers, operands first."""


class Thread(NamedTuple):
    dims: dict[Value, int]
    """The values that have the dimension, and where."""
    nodes: dict[Node, Places]
    """The ops that it passes through."""
    ends: list[tuple[Node | None, Value]]
    """The other ops that make or use one of the values. None makes an argument."""


def places_of(node: Node, tensor: int, dim: int) -> Places | None:
    """Where the op's tensors have this dimension of one of them, if the op treats all positions along it alike."""
    rule = node.rules[0] if node.rules and has_rule(node.name) and node.owner is None else None
    if rule is None:
        return None
    tensors = rule.operands + rule.results
    if len(factors := tensors[tensor][dim]) != 1 or factors[0] in rule.whole or not _is_alike(node, factors[0]):
        return None
    found = rule.places(factors[0])
    return None if any(tensors[t][d] != factors or (t, d) in rule.elastic for t, d in found.items()) else found


def _is_alike(node: Node, factor: int) -> bool:
    rule = node.rules[0]
    if isinstance(rule, IndexedRule):
        is_of_indices = has_factor(rule.operands[rule.indices], factor) and factor not in rule.parallel
        is_known = any(isinstance(own, IndexedRule) and not all(map(own.is_placed, own.known)) for own in node.rules)
        return is_of_indices and not is_known and not node.attributes.get("indices_are_sorted")
    if isinstance(rule, ConvolutionRule):
        return rule.group_count is None and all(factor != spatial.factor for spatial in rule.spatial)
    if isinstance(rule, RaggedDotRule):
        return factor not in (rule.ragged, rule.groups)
    return node.name == COPY or type(rule) in (Rule, ReduceRule, SpliceRule)


def is_uniform(value: Value, dim: int) -> bool:
    node = value.node
    return dim in value.uniform or bool(node and node.name == "stablehlo.constant" and node.attributes["$is_splat"])


def follow(
    start: Value,
    dim: int,
    passes: Callable[[Node, int, int], Places | None] = places_of,
    includes: Callable[[Node, Value], bool] = lambda node, value: True,
    loops: Mapping[Value, Node] | None = None,
) -> Thread | None:
    """Forward and backward. It leaves out the operands that are uniform along the dimension, and the values of an op
    for which `includes` does not hold. None if it meets one value or op in two ways.

    Given the `loops` of all their arguments, it also passes through loops, branches and barriers.
    """
    thread, waiting = Thread({start: dim}, {}, []), [start]
    while waiting:
        value = waiting.pop()
        for node in dict.fromkeys([value.node or (loops or {}).get(value), *value.users]):
            own = thread.dims[value]
            if node and loops is not None and only_carries(node):
                met = [carry for carry in carries(node) if value in carry.sources + carry.targets]
                linked = [(x, own, x not in carry.targets) for carry in met for x in carry.sources + carry.targets]
            else:
                tensors = node.operands + node.results if node else []
                ways = [passes(node, t, own) for t, x in enumerate(tensors) if node and x is value]
                if node is None or not ways or (places := ways[0]) is None:
                    thread.ends.append((node, value))
                    continue
                if any(way != places for way in ways) or thread.nodes.setdefault(node, places) != places:
                    return None
                linked = [(tensors[t], d, t < len(node.operands)) for t, d in places.items()]
            for x, d, is_operand in linked:
                if thread.dims.get(x, d) != d:
                    return None
                if x not in thread.dims and includes(node, x) and not (is_operand and is_uniform(x, d)):
                    thread.dims[x] = d
                    waiting.append(x)
    return None if any(node in thread.nodes for node, _ in thread.ends) else thread
