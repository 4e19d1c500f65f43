"""Finds the rules of an op."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from dtensor_dialect._jaxlib import ir

from ...planners.factors import FactorTable
from ..graph import COPY, Node
from .rule import Rule

Builder = Callable[[Node], Sequence[Rule]]


class Family(NamedTuple):
    """`build` reads nothing of a node but its types, its combiners and `attributes`, unless those are None."""

    build: Builder
    attributes: tuple[str, ...] | None
    takes_empty: bool


FAMILIES: dict[str, Family] = {}
"""By op name; custom calls are `@target`, and `@` stands for all others."""


def rules_for(names: str, attributes: str | None = "", *, takes_empty: bool = False) -> Callable[[Builder], Builder]:
    """Registers a builder. Its docstring is the ops' entry in the manual. A bare name is StableHLO's."""

    def register(build: Builder) -> Builder:
        family = Family(build, None if attributes is None else tuple(attributes.split()), takes_empty)
        for name in names.split():
            FAMILIES[name if "." in name or name[0] == "@" or name == COPY else f"stablehlo.{name}"] = family
        return build

    return register


def has_rule(name: str) -> bool:
    return name in FAMILIES


def table_for(node: Node) -> FactorTable:
    """Tensors are numbered operands first, so -1 is the last result."""
    return FactorTable(*(value.shape for value in (*node.operands, *node.results)))


def numbers(node: Node, name: str, default: Sequence[int] = ()) -> list[Any]:
    attr = node.op.attributes.get(name)
    return list(default if attr is None else attr)


def pairs(node: Node, name: str, count: int) -> list[tuple[int, int]]:
    flat = numbers(node, name, [0] * 2 * count)
    return list(zip(flat[::2], flat[1::2]))


def pairs_attr(values: Sequence[tuple[int, int]]) -> ir.Attribute:
    listed = str([list(pair) for pair in values]) if values else ""
    return ir.Attribute.parse(f"dense<{listed}> : tensor<{len(values)}x2xi64>")


class RuleBook:
    def __init__(self, halo_side: str = "lhs") -> None:
        self._halo_side = halo_side
        self._known: dict[Hashable, tuple[Rule, ...]] = {}

    def for_node(self, node: Node) -> tuple[Rule, ...]:
        """The ways to partition the op, the most usual first; none if nothing is known about it."""
        name = node.name
        if name == "stablehlo.custom_call":
            family = FAMILIES.get(f"@{node.op.attributes['call_target_name'].value}") or FAMILIES["@"]
        elif (found := FAMILIES.get(name)) is not None:
            family = found
        else:
            return ()
        if family.attributes is None:
            return self._build(family, node)
        key: list[Hashable] = [family, node.reducers, len(node.operands)]
        key += [value.tensor for value in node.operands + node.results]
        if family.attributes:
            key += map(node.op.attributes.get, family.attributes)
        rules = self._known.get(frozen := tuple(key))
        if rules is None:
            rules = self._known[frozen] = self._build(family, node)
        return rules

    def _build(self, family: Family, node: Node) -> tuple[Rule, ...]:
        values = node.operands + node.results
        if not node.results or any(value.tensor.element is None for value in values):
            return ()
        if node.name != "stablehlo.custom_call" and any(0 in value.shape for value in values):
            nothing = len(node.results) == 1 and 0 in node.results[0].shape
            if nothing or not family.takes_empty:
                return (Rule(*table_for(node).split(len(node.operands)), cheap=nothing),)
        return tuple(rule for rule in family.build(node) if rule.halo_side in (None, self._halo_side))
