"""From which position of the program to which each value takes memory, whatever is decided.

This is `analysis.liveness` ahead of time: the search needs it before there is a per-device program to measure.
It leaves out fusion and scratch copies, so auto-sharding scales its limit by the ratio of the two.
"""

from __future__ import annotations

from ..graph import Value
from .problem import Decision, Kind, Problem, Use, is_handed_on, last_position

Lifetime = tuple[int, int]


class Lifetimes:
    def __init__(self, problem: Problem) -> None:
        self._problem, self._donated = problem, problem.graph.donated
        self._returned = set(problem.graph.body.results)
        origins = (problem.origins[value] for value in self._returned if value in problem.origins)
        self._stored = {use.value for origin in origins for use in origin.decision.uses}

    def of(self, values: list[Value]) -> list[Lifetime]:
        """For values that are made and used alike. There are none if they live in a loop's buffer."""
        origins, uses, first = self._problem.origins, self._problem.uses, values[0]
        decision, index = origins[first]
        if any(map(_is_yielded, uses[first])) or not _has_buffer(decision, index):
            return []
        if decision.kind is not Kind.OP or not uses[first]:
            return [self._of_one(value) for value in values]
        last = max(range(len(uses[first])), key=lambda i: uses[first][i].until)
        early = int(self._is_overwritten(uses[first][last]))
        return [(origins[value].decision.node.position, uses[value][last].until - early) for value in values]

    def _of_one(self, value: Value) -> Lifetime:
        """A constraint's result takes over the buffer of its operand."""
        decision = self._problem.origins[value].decision
        start = decision.node.position
        if decision.kind is Kind.STATED:
            start = 0 if value.node is None else max([use.position + 1 for use in decision.uses], default=start)
            if value in self._returned or (value.node is None and value not in self._donated):
                return start, self._problem.end
        ends = [use.until - int(self._is_overwritten(use)) for use in self._problem.uses[value]]
        return start, max([start, last_position(decision.node), *ends])

    def _is_overwritten(self, use: Use) -> bool:
        """Whether the op may write its result over this operand, if it is its last user."""
        decision = use.decision
        if decision.kind is Kind.CARRIED:
            return use.until == decision.node.position
        if decision.kind is not Kind.OP or decision.node.rules[0].heavy or use.until > use.position:
            return False
        return use.value in self._donated or decision.results[0] not in self._stored


def _has_buffer(decision: Decision, index: int) -> bool:
    """A loop's arguments are its result's buffer, and what it only hands on stays in its operand's."""
    if decision.kind is not Kind.CARRIED:
        return True
    return index == 0 and not is_handed_on(decision.node, decision.node.results.index(decision.results[0]))


def _is_yielded(use: Use) -> bool:
    return use.decision.kind is Kind.CARRIED and use.decision.node.name == "stablehlo.while" and use.index == 1
