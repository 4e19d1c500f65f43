"""What a plan says to ranks that each have a batch of their own.

They may run different ops, such as attention with a mask and without, so they cannot share the plan's list of steps.
But they can share its collectives, since those move only parameters and gradients. So each collective is tied to the
names of parameters, and `gathering` puts it among a rank's own ops.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from dtensor_lower.torch._planning.graph import GRADIENT, OP
from dtensor_lower.torch._recording.program import Program
from dtensor_passes.spmd.graph import Value
from dtensor_passes.spmd.plan import BucketStep, ComputeStep, MoveStep, Plan, WholeStep
from dtensor_passes.spmd.restructure.memory.nodes import AGAIN
from dtensor_passes.spmd.rules.placement import goes_to_host, is_placement


class Trip(NamedTuple):
    """After how many of a step's products a value has arrived on the host, and after how many it starts back."""

    arrives: float = math.inf
    returns: float = math.inf


class Itinerary(NamedTuple):
    """Without one, each parameter is gathered when it is needed, and all gradients travel at the end."""

    gathers: Sequence[Sequence[str]] = ()
    """The buckets of parameters, in their order."""
    due: Mapping[tuple[str, bool], int] = MappingProxyType({})
    """How many of those have started when a parameter is first used in a pass. True stands for the backward one."""
    reductions: Mapping[str, int] = MappingProxyType({})
    """The bucket of each parameter's gradient."""
    again: frozenset[Hashable] = frozenset()
    """The `Program.names` of the ops that the backward pass repeats."""
    trips: Mapping[tuple[Hashable, int], Trip] = MappingProxyType({})
    """Of the values that wait on the host, each by its op's name and its place among the results."""


def itinerary_of(plan: Plan, program: Program, parameters: Mapping[int, str], lead: int) -> Itinerary:
    """`parameters` has the names of those arguments. Gathers start by `lead` buckets earlier than the plan has them."""
    names = {plan.body.arguments[at].value: name for at, name in parameters.items()}
    derived, gathers, due = program.forms_of(parameters), list[list[str]](), dict[tuple[str, bool], int]()
    buckets, repeated = dict[int | None, int](), set[int]()
    for index, step in enumerate(plan.body.steps):
        if isinstance(step, MoveStep | BucketStep):
            moves = step.moves if isinstance(step, BucketStep) else [step]
            whole = [
                move.source.value for move in moves if move.source.sharding.tiled and not move.target.sharding.tiled
            ]
            gathers += filter(None, [[names[value] for value in whole if value in names]])
            for move in (move for move in moves if move.source.sharding.partial):
                buckets.setdefault(_gradient_of(move.source.value), index)
        elif isinstance(step, WholeStep):  # a barrier
            names |= {
                new.value: names[old.value] for old, new in zip(step.operands, step.results) if old.value in names
            }
        elif isinstance(step, ComputeStep) and OP in step.node.attributes:
            op, is_repeated = program.ops[step.node.attributes[OP]], AGAIN in step.node.edits
            repeated.update([step.node.attributes[OP]] if is_repeated and not op.is_backward else [])
            for name in (names[value] for value in step.node.operands if value in names):
                if op.used[0] in derived:
                    names[step.node.results[0]] = name
                else:
                    due.setdefault((name, op.is_backward or is_repeated), len(gathers) + lead)
    reductions = {
        parameters[at]: buckets[x] for at, x in program.gradients.items() if at in parameters and x in buckets
    }
    again = frozenset(name for index, name in enumerate(program.names) if index in repeated)
    return Itinerary(gathers, due, reductions, again, _trips(plan, program))


def _trips(plan: Plan, program: Program) -> dict[tuple[Hashable, int], Trip]:
    trips, products = dict[tuple[Hashable, int], Trip](), 0

    def name_of(value: Value) -> tuple[Hashable, int]:
        while value.node and OP not in value.node.attributes:
            value = value.node.operands[value.node.results.index(value)]
        assert value.node
        return program.names[value.node.attributes[OP]], value.node.results.index(value)

    for step in plan.body.steps:
        if isinstance(step, WholeStep):
            trips |= {name_of(value): Trip(products) for value in step.node.operands if value.on_host}
        elif isinstance(step, ComputeStep):
            products += step.choice.rule.heavy
            if is_placement(step.node) and not goes_to_host(step.node):
                name = name_of(step.node.operands[0])
                trips[name] = trips.get(name, Trip())._replace(returns=products)
    return trips


def _gradient_of(value: Value) -> int | None:
    """The program's value of which this is the mean."""
    while value.node and GRADIENT not in value.node.attributes and value.node.operands:
        value = value.node.operands[value.node.results.index(value)]
    return value.node.attributes.get(GRADIENT) if value.node else None
