"""Finds the decisions that repeat, as those of a model's layers do, so that each is made once.

Two decisions share a group when they are the same, and so are their neighbours up to some number of ops away. That
number is as large as a limit on the groups allows, so in a small program every decision is made on its own.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph import Value
from .lifetimes import lifetimes
from .problem import Decision, Kind, Problem, Use

GROUP_LIMIT = 1000
_LEAST_RADIUS, _MOST_RADIUS = 3, 12


class Net(NamedTuple):
    """A value with its uses. It stands for all `values` that join the same groups in the same way."""

    group: int
    index: int  # type: ignore[assignment]
    uses: list[Use]
    values: list[Value]


class Repeats:
    """Sets each decision's `group`. `firsts` has each group's first decision, and `runs` how often all of them run."""

    def __init__(self, problem: Problem, limit: int) -> None:
        self.problem, self.firsts, self.runs = problem, list[Decision](), list[float]()
        decisions = problem.decisions
        for index, decision in enumerate(decisions):
            decision.group = index
        numbers: dict[Hashable, int] = {}
        for decision, key in zip(decisions, _keys(problem, limit) if len(decisions) > limit else range(len(decisions))):
            decision.group = group = numbers.setdefault(key, len(numbers))
            if group == len(self.firsts):
                self.firsts.append(decision)
                self.runs.append(0)
            self.runs[group] += decision.runs
        self.nets = self._nets()

    @functools.cached_property
    def lifetimes(self) -> dict[tuple[int, int], list[tuple[int, int]]]:
        """By group and index of a result: from where to where in the program each such value takes memory."""
        found: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for value, span in lifetimes(self.problem).items():
            decision, index, _ = self.problem.origins[value]
            found.setdefault((decision.group, index), []).append(span)
        return found

    def _nets(self) -> list[Net]:
        found: dict[Hashable, Net] = {}
        for value, uses in self.problem.uses.items():
            decision, index, _ = self.problem.origins[value]
            key = decision.group, index, *[(u.decision.group, u.index, u.runs, _rules(u)) for u in uses]
            if net := found.get(key):
                net.values.append(value)
            else:
                found[key] = Net(decision.group, index, uses, [value])
        return list(found.values())


def _rules(use: Use) -> Hashable:
    return use.through and tuple([node.rules for node in use.through])


def _description(decision: Decision) -> Hashable:
    """All that a decision's choices, and their costs, depend on."""
    node = decision.node
    return (
        decision.kind,
        (node.rules, node.pin, decision.is_fused) if decision.kind is Kind.OP else (node.name, node.owner),
        decision.runs,
        *[(value.tensor, value.sharding, value.bound, value.open, value.uniform) for value in decision.results],
        *[(value.tensor, value.sharding, value.depth > 0) for value in decision.operands],
    )


def _keys(problem: Problem, limit: int) -> list[Hashable]:
    """Each round mixes a hash of every decision with those of its neighbours. `group` is still the decision's index."""
    seen: dict[Hashable, int] = {}
    kinds = [seen.setdefault(_description(decision), len(seen)) for decision in problem.decisions]
    edges = [
        (origin.decision.group, use.decision.group, origin.index << 20 | use.index)
        for value, uses in problem.uses.items()
        for origin in [problem.origins[value]]
        for use in uses
    ]
    sources, users, places = np.array(edges, np.int64).reshape(-1, 3).T
    hashes, ports = _mixed(np.array(kinds, np.uint64)), _mixed(places.astype(np.uint64))
    for radius in range(_MOST_RADIUS):
        wider = _mixed(hashes)
        np.add.at(wider, users, _mixed(hashes[sources] + ports))
        np.add.at(wider, sources, _mixed(hashes[users] - ports))
        if radius >= _LEAST_RADIUS and len(np.unique(wider)) > limit:
            break
        hashes = wider
    return list(zip(kinds, hashes.tolist()))


def _mixed(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(29)) * np.uint64(0xD6E8FEB86659FD93)
    return x ^ x >> np.uint64(32)
