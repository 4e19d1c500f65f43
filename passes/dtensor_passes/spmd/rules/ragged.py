"""Ragged dots: products in which consecutive groups along one dimension of the left operand are treated apart.

[m, k], [g, k, n] -> [m, n]      the rows of each group meet that group's matrix
[m, k], [k, n] -> [g, m, n]      each group of the contracted dimension gives a matrix of its own
[b, m, k], [b, k, n] -> [b, m, n]      the groups are of a batch dimension, and change nothing
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sharding import Shape

from ...planners.cost import Transfer
from ...planners.factors import Assignment, Dims, FactorTable, has_factor
from ..graph import Node
from .book import rules_for
from .rule import Choice, Rule, can_contract, is_even, shard_bytes

_LHS, _RHS, _SIZES, _RESULT = range(4)


@dataclass(frozen=True, eq=False, kw_only=True)
class RaggedDotRule(Rule):
    """The last dimension of the groups' sizes is never split, since each device needs all that come before its own."""

    ragged: int
    """The factor that is divided into groups."""
    groups: int | None
    """The factor that counts them, unless they are of a batch dimension."""

    def flops(self, node: Node, choice: Choice) -> int:
        """Each element of the ragged dimension is in only one group. The groups are taken to be equally long."""
        flops = super().flops(node, choice)
        return flops if self.groups is None else flops // self.sizes[self.groups]


@dataclass(frozen=True, eq=False, kw_only=True)
class HoppingRule(RaggedDotRule):
    """The `groups` factor is also the major part of the ragged dimension, which it cuts into *spans*. Each group's
    matrix travels to the devices whose spans have its rows.

    Sorted rows are near their groups, so the matrices hop from neighbour to neighbour only as far as some must.
    One hop each way is counted. It suffices while no device's groups reach beyond the spans next to its own.
    """

    groups: int
    matrices: int
    """Which tensor has the groups: the right operand, or the result."""

    def flops(self, node: Node, choice: Choice) -> int:
        """The first rule has the same factors, in their true sizes."""
        return node.rules[0].flops(node, choice)

    def traffic(self, node: Node, choice: Choice) -> list[Transfer] | None:
        axes = choice.axes[self.groups]
        # All devices meet in each permute, so all must count the same hops, which those of a manual region may not.
        if ax.count(axes) != self.sizes[self.groups] or not is_even(node, choice) or node.manual:
            return None
        return [Transfer("collective_permute", axes, shard_bytes(node, choice)[self.matrices])] * 2


@dataclass(frozen=True, eq=False, kw_only=True)
class SlottedRule(RaggedDotRule):
    """The rows lie in blocks of slots, as `rearrange/slots.py` leaves them. The sizes have a row for each block, and a
    fourth operand counts the hops. The `groups` factor is the devices that hold the matrices.

    No hop is counted, and no work for an empty slot. That is right while the spare slots suffice.
    """

    groups: int
    spreads: bool
    """Whether the matrices are the right operand. Otherwise they are the result."""
    filled: int
    """How many of a block's slots have a row, on average."""

    def legal(self, assignment: Sequence[Axes]) -> Assignment:
        fixed = self.pinned[self.groups]
        return super().legal([axes if ax.independent(fixed + axes) else () for axes in assignment])

    def flops(self, node: Node, choice: Choice) -> int:
        return Rule.flops(self, node, choice) // self.sizes[self.ragged] * self.filled


@dataclass(frozen=True, eq=False, kw_only=True)
class DealRule(Rule):
    """From the experts of a block's rows: each slot's row, each row's slot, each slot's label, and the most hops.

    A label counts the experts from those of the slot's device backward. An empty slot's is `experts`, and its
    row is past the last.
    """

    devices: int
    experts: int


class ArgsortRule(Rule):
    """The stable order of each block's keys."""


def grouped_rule(node: Node) -> RaggedDotRule | None:
    """The first rule of a ragged dot that has one list of sizes and a matrix for each, and can be split in any way."""
    rule = node.rules[0] if node.rules else None
    if type(rule) is not RaggedDotRule or rule.groups is None or rule.whole or node.owner is not None:
        return None
    return rule if len(node.operands[_SIZES].shape) == 1 else None


def slotted_rule(rule: RaggedDotRule, axes: Axes, blocks: int, slots: int) -> Rule:
    """For the rule's op on so many slots in all, with its matrices split along `axes`."""
    assert rule.groups is not None
    groups, others, devices = rule.groups, len(rule.sizes), ax.count(axes)
    lhs, rhs, result = (
        tuple((groups, others, *dim) if dim == (rule.ragged,) else dim for dim in dims)
        for dims in (*rule.operands[:2], *rule.results)
    )
    sizes = dict(enumerate(rule.sizes)) | {groups: devices, rule.ragged: slots // blocks, others: blocks // devices}
    return rule.as_kind(
        SlottedRule,
        sizes=tuple(sizes.values()),
        operands=(lhs, rhs, ((groups, others), ()), ()),
        results=(result,),
        reduced=frozenset(others if f == rule.ragged else f for f in rule.reduced - {groups}),
        whole=frozenset([rule.ragged]),
        pinned={groups: axes},
        ragged=rule.ragged,
        groups=groups,
        spreads=has_factor(rule.operands[_RHS], groups),
        filled=rule.sizes[rule.ragged] // blocks,
    )


def ragged_dot_rule(numbers: Mapping[str, Any], shapes: Sequence[Shape]) -> RaggedDotRule:
    """For these dimension numbers, and the shapes of the three operands and the result."""
    lhs, rhs, sizes, _ = shapes
    batch, summed = numbers["lhs_batching_dimensions"], numbers["lhs_contracting_dimensions"]
    rhs_batch, rhs_summed = numbers["rhs_batching_dimensions"], numbers["rhs_contracting_dimensions"]
    (ragged,), rhs_groups = numbers["lhs_ragged_dimensions"], numbers["rhs_group_dimensions"]
    free = tuple(d for d in range(len(lhs)) if d not in batch + summed)
    rhs_free = [d for d in range(len(rhs)) if d not in rhs_batch + rhs_summed + rhs_groups]

    # The sizes may differ along the batch dimensions, and along those of the ragged one's kind that come before it.
    alike = batch + summed if ragged in summed else batch + free
    varying = alike[: alike.index(ragged)] if len(sizes) > 1 else ()
    first = 1 if ragged in summed else 0  # of the result's dimensions, after its groups
    places: dict[int, list[tuple[int, int]]] = {d: [(_LHS, d)] for d in range(len(lhs))}
    for d, other in zip(batch + summed, rhs_batch + rhs_summed):
        places[d].append((_RHS, other))
    for position, d in enumerate(batch + free, first):
        places[d].append((_RESULT, position))
    for position, d in enumerate(varying):
        places[d].append((_SIZES, position))

    table = FactorTable(*shapes)
    for d, size in enumerate(lhs):  # So factor `d` is dimension `d` of the left operand.
        table.add(size, *places[d])
    for position, d in enumerate(rhs_free, first + len(batch + free)):
        table.add(rhs[d], (_RHS, d), (_RESULT, position))
    groups, reduced = None, set(summed)
    if ragged in summed:
        groups = table.add(sizes[-1], (_RESULT, 0))
    elif rhs_groups:
        groups = table.add(sizes[-1], (_RHS, rhs_groups[0]))
        reduced.add(groups)
    # A device's groups are shifted to the start of the ragged dimension, which needs one offset for all of a tensor.
    whole = {groups} if varying and groups is not None else set()
    return RaggedDotRule(
        *table.split(3),
        reduced=frozenset(reduced),
        whole=frozenset(whole),
        heavy=True,
        verb="contracts",
        ragged=ragged,
        groups=groups,
    )


@rules_for("chlo.ragged_dot", "ragged_dot_dimension_numbers")
def ragged_dot(node: Node) -> list[Rule]:
    """As a dot, and it stays one grouped product. Where the ragged dimension or the groups are split, each device cuts
    the groups' sizes down to its own part. Where the same axes split both, the matrices hop between neighbours.
    Rows that were sorted for it are [sent to their experts](#sorted-routing) instead."""
    shapes = [value.shape for value in node.operands + node.results]
    rule = ragged_dot_rule(node.attributes["ragged_dot_dimension_numbers"], shapes)
    if not can_contract(node):
        return [replace(rule, whole=rule.whole | rule.reduced)]
    if rule.groups is None or len(shapes[_SIZES]) > 1:
        return [rule]
    spans = math.gcd(rule.sizes[rule.groups], rule.sizes[rule.ragged], node.results[0].sharding.devices)
    return [rule, *(_hopping(rule, rule.groups, n) for n in range(2, spans + 1) if spans % n == 0)]


def _hopping(rule: RaggedDotRule, groups: int, spans: int) -> Rule:
    def spanned(tensors: tuple[Dims, ...]) -> tuple[Dims, ...]:
        return tuple(tuple((groups, *dim) if dim == (rule.ragged,) else dim for dim in dims) for dims in tensors)

    sizes = dict(enumerate(rule.sizes)) | {groups: spans, rule.ragged: rule.sizes[rule.ragged] // spans}
    return rule.as_kind(
        HoppingRule,
        sizes=tuple(sizes.values()),
        operands=spanned(rule.operands),
        results=spanned(rule.results),
        reduced=rule.reduced - {groups},
        ragged=rule.ragged,
        groups=groups,
        matrices=_RHS if has_factor(rule.operands[_RHS], groups) else _RESULT,
    )
