"""From which position of the program to which each value takes memory, whatever is decided.

This is `analysis.liveness` ahead of time: the search needs it before there is a per-device program to measure.
"""

from __future__ import annotations

from ..graph import Value
from .problem import Decision, Kind, Problem, Use, is_handed_on, last_position


def lifetimes(problem: Problem) -> dict[Value, tuple[int, int]]:
    """Leaves out the values that live in a loop's buffer."""
    graph, found = problem.graph, {}
    returned = set(graph.body.results)
    stored = {use.value for value in returned if (o := problem.origins.get(value)) for use in o.decision.uses}
    for decision in problem.decisions:
        for value, start in _starts(decision):
            uses = problem.uses.get(value, [])
            is_kept = value in returned or (value.node is None and value not in graph.donated)
            if is_kept and decision.kind is Kind.STATED:
                found[value] = start, problem.end
            elif not any(map(_is_yielded, uses)):
                ends = [use.until - int(_is_overwritten(use, stored, graph.donated)) for use in uses]
                found[value] = start, max([start, last_position(decision.node), *ends])
    return found


def _starts(decision: Decision) -> list[tuple[Value, int]]:
    """The results that have a buffer of their own. A constraint's takes over that of its operand."""
    node, first = decision.node, decision.results[:1]
    if decision.kind is Kind.STATED:
        positions = [use.position + 1 for use in decision.uses]
        return list(zip(decision.results, [0, *positions] if node.name == "function" else positions))
    if decision.kind is Kind.CARRIED:
        return [] if is_handed_on(node, node.results.index(first[0])) else [(first[0], node.position)]
    return [(value, node.position) for value in decision.results]


def _is_yielded(use: Use) -> bool:
    return use.decision.kind is Kind.CARRIED and use.decision.node.name == "stablehlo.while" and use.index == 1


def _is_overwritten(use: Use, stored: set[Value], donated: frozenset[Value]) -> bool:
    """Whether the op may write its result over this operand, if it is its last user."""
    decision = use.decision
    if decision.kind is Kind.CARRIED:
        return use.until == decision.node.position
    if decision.kind is not Kind.OP or decision.node.rules[0].heavy or use.until > use.position:
        return False
    return use.value in donated or decision.results[0] not in stored
