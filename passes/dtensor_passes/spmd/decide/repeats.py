"""Finds the decisions that repeat, as those of a model's layers do, so that each is made once.

Two decisions share a group when they, and their neighbours up to four ops away, are the same. In a small program
every decision is made on its own. A higher effort looks further, and calls more programs small.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph import Value
from .problem import Decision, Kind, Problem, Use

ALIKE = "$alike"
"""Marks the copies of an op that a rewrite has written out. Those with equal marks share a decision in any program."""
_SMALL, _RADIUS = 600, 3
_as_result = operator.attrgetter("tensor", "sharding", "bound", "open", "uniform", "on_host")


class Net(NamedTuple):
    """A value with its uses. It stands for all `values` that join the same groups in the same way."""

    group: int
    index: int  # type: ignore[assignment]
    uses: list[Use]
    values: list[Value]


class Repeats:
    """Sets each decision's `group`. `firsts` has each group's first decision, and `runs` how often all of them run."""

    def __init__(self, problem: Problem, effort: int) -> None:
        self.problem, self.firsts, self.runs = problem, list[Decision](), list[float]()
        decisions = problem.decisions
        for index, decision in enumerate(decisions):
            decision.group = index
        is_small = len(decisions) <= _SMALL * effort
        keys = range(len(decisions)) if is_small else _keys(problem, _RADIUS + effort)
        numbers: dict[Hashable, int] = {}
        for decision, key in zip(decisions, keys):
            if decision.kind is Kind.OP and ALIKE in decision.node.edits:
                key = decision.node.edits[ALIKE], _description(decision)
            decision.group = group = numbers.setdefault(key, len(numbers))
            if group == len(self.firsts):
                self.firsts.append(decision)
                self.runs.append(0)
            self.runs[group] += decision.runs
        self.nets = self._nets()

    @functools.cached_property
    def net_of(self) -> dict[Value, int]:
        """The index of each value's net."""
        return {value: index for index, net in enumerate(self.nets) for value in net.values}

    def _nets(self) -> list[Net]:
        found: dict[Hashable, Net] = {}
        for value, uses in self.problem.uses.items():
            decision, index = self.problem.origins[value]
            users = [(u.decision.group, u.index, u.runs, u.may_hide, u.through and _rules(u)) for u in uses]
            key = decision.group, index, *users
            if net := found.get(key):
                net.values.append(value)
            else:
                found[key] = Net(decision.group, index, uses, [value])
        return list(found.values())


def _rules(use: Use) -> Hashable:
    return tuple([node.rules for node in use.through])


def _description(decision: Decision) -> Hashable:
    """What a decision's choices, and their costs, depend on, apart from its neighbours."""
    node = decision.node
    return (
        decision.kind,
        (node.rules, decision.is_fused) if decision.kind is Kind.OP else (node.name, node.owner),
        decision.runs,
        decision.is_invariant,
        *map(_as_result, decision.results),
        *[(value.tensor, value.sharding.manual, value.depth and value.bound) for value in decision.operands],
    )


def _keys(problem: Problem, radius: int) -> list[Hashable]:
    """Each round mixes a hash of every decision with those of its neighbours. `group` is still the decision's index."""
    seen: dict[Hashable, int] = {}
    kinds = [seen.setdefault(_description(decision), len(seen)) for decision in problem.decisions]
    edges = [
        (origin.decision.group, use.decision.group, origin.index << 20 | use.index)
        for value, uses in problem.uses.items()
        for origin in [problem.origins[value]]
        for use in uses
    ]
    sources, users, places = np.fromiter(itertools.chain.from_iterable(edges), np.int64).reshape(-1, 3).T
    hashes, ports = _mixed(np.array(kinds, np.uint64)), _mixed(places.astype(np.uint64))
    for _ in range(radius):
        wider = _mixed(hashes)
        np.add.at(wider, users, _mixed(hashes[sources] + ports))
        np.add.at(wider, sources, _mixed(hashes[users] - ports))
        hashes = wider
    return list(zip(kinds, hashes.tolist()))


def _mixed(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(29)) * np.uint64(0xD6E8FEB86659FD93)
    return x ^ x >> np.uint64(32)
