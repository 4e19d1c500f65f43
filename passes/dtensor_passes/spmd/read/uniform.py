"""Finds the dimensions along which a value repeats one element, because a broadcast made it so."""

from __future__ import annotations

from collections.abc import Iterable

from ..graph import Node

_BROADCASTS = ("stablehlo.broadcast_in_dim", "stablehlo.broadcast")


def find_uniform_dims(nodes: Iterable[Node]) -> None:
    """Sets `uniform` on the results of broadcasts, and of the elementwise ops, reshapes and transposes after them."""
    known: dict[tuple[object, ...], tuple[int, ...]] = {}
    for node in nodes:
        if not node.rules or not node.rules[0].cheap:
            continue
        operands = [value.uniform for value in node.operands]
        if any(operands) or node.name in _BROADCASTS:
            key = node.rules, node.name, *operands
            if key not in known:
                known[key] = _uniform_dims(node)
            node.results[0].uniform = known[key]


def _uniform_dims(node: Node) -> tuple[int, ...]:
    """Those whose factors vary in no operand. A factor that only the result has varies, except in a broadcast."""
    rule, shape = node.rules[0], node.results[0].shape
    seen, varying = set[int](), set(rule.whole)
    for i, (value, dims) in enumerate(zip(node.operands, rule.operands)):
        for d, factors in enumerate(dims):
            seen.update(factors)
            if d not in value.uniform or (i, d) in rule.elastic:
                varying.update(factors)
    if node.name not in _BROADCASTS:
        varying.update(f for f in range(len(rule.sizes)) if f not in seen)
    made = enumerate(rule.results[0])
    return tuple(d for d, factors in made if shape[d] > 1 and factors and varying.isdisjoint(factors))
