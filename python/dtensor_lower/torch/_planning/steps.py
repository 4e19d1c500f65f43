"""The steps of the planner's `Plan`, in its order, as plain data that can be sent to the ranks.

They name no size, so they serve all programs that differ only in those. A collective starts where its step stands, and
is waited for when its result is first read, or at a `Wait`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from dtensor_dialect.sharding import Sharding
from dtensor_lower.torch._placements import MeshAxes, Spec, sharding_of, whole_spec
from dtensor_lower.torch._planning.graph import OP, Built
from dtensor_lower.torch._recording.boundary import Boundary
from dtensor_lower.torch._recording.program import COTANGENT, Program
from dtensor_passes.planners.factors import Assignment
from dtensor_passes.spmd.graph import Value
from dtensor_passes.spmd.plan import BucketStep, ComputeStep, Copy, MoveStep, Plan, WaitStep, WholeStep
from dtensor_passes.spmd.rules.placement import goes_to_host, is_placement


class Held(NamedTuple):
    """A value of the program in one sharding. `slot` is where a rank keeps its shard."""

    slot: int
    value: int
    sharding: Sharding


class Compute(NamedTuple):
    """The program's op with this index, by one of its rules. With no `axes`, nothing is split."""

    op: int
    rule: int
    axes: Assignment
    operands: tuple[Held, ...]
    results: tuple[Held, ...]


class Move(NamedTuple):
    """A pending sum is finished into `via`. `averages` is the argument, if the ranks' own gradients are moved.

    Where ranks run different programs, `parameter` is the name by which they know that they move the same.
    """

    source: Held
    target: Held
    via: Sharding | None = None
    averages: int | None = None
    parameter: str = ""


class Moves(NamedTuple):
    """They travel together."""

    moves: tuple[Move, ...]


class Wait(NamedTuple):
    slots: tuple[int, ...]


class Offload(NamedTuple):
    """Starts to copy a shard to the host, or back. A `Wait` for the target lets go of the source."""

    source: Held
    target: Held
    to_host: bool


Step: TypeAlias = Compute | Moves | Wait | Offload


@dataclass(frozen=True, eq=False)
class Schedule:
    """`cotangents` go by the root's number and are sharded as their outputs are; `gradients` go by argument."""

    arguments: Sequence[Held]
    cotangents: dict[int, Held]
    steps: Sequence[Step]
    outputs: Sequence[Held]
    gradients: dict[int, Held]

    @functools.cached_property
    def passes(self) -> tuple[list[Step], list[int], list[Step]]:
        """The forward pass, which is what the outputs and the host need; the slots that it saves; the backward pass."""
        outputs, gradients = ([held.slot for held in side] for side in (self.outputs, self.gradients.values()))
        forward, _ = needed_steps(self.steps, outputs)
        if leaving := [step.target for step in self.steps if isinstance(step, Offload) and step.to_host]:
            made = {held.value for step in forward for held in made_by(step)}
            _, wanted = needed_steps(self.steps, gradients)
            outputs += [held.slot for held in leaving if held.value in made and held.slot in wanted]
            forward, _ = needed_steps(self.steps, outputs)
        there = {held.slot for held in self.arguments} | {held.slot for step in forward for held in made_by(step)}
        backward, read = needed_steps(self.steps, gradients, there)
        return forward, sorted(read & there), backward

    @functools.cached_property
    def free_slot(self) -> int:
        """It and all later ones are unused."""
        made = (held for step in self.steps for held in made_by(step))
        everything = itertools.chain(self.arguments, self.cotangents.values(), made)
        return max((held.slot + 1 for held in everything), default=0)


def made_by(step: Step) -> Sequence[Held]:
    if isinstance(step, Compute):
        return step.results
    if isinstance(step, Offload):
        return [step.target]
    return [move.target for move in step.moves] if isinstance(step, Moves) else ()


def needed_steps(
    steps: Sequence[Step], results: Iterable[int], there: frozenset[int] | set[int] = frozenset()
) -> tuple[list[Step], set[int]]:
    """Those that lead to these slots from the ones that are `there`, and all slots that they read."""
    needed, kept = set(results), list[Step]()
    for step in reversed(steps):
        if isinstance(step, Compute | Offload):
            if any(held.slot in needed and held.slot not in there for held in made_by(step)):
                kept.append(step)
                needed.update(held.slot for held in (step.operands if isinstance(step, Compute) else [step.source]))
        elif isinstance(step, Wait):
            kept.append(step)
        elif moves := tuple(
            move for move in step.moves if move.target.slot in needed and move.target.slot not in there
        ):
            kept.append(Moves(moves))
            needed.update(move.source.slot for move in moves)
    return kept[::-1], needed


class PlanReader:
    """A plan's copy has the slot of its number. The others are for the boundary, and for cotangents."""

    def __init__(self, program: Program, built: Built, mesh: MeshAxes) -> None:
        self._program, self._given, self._mesh = program, built.given, mesh
        self._values: dict[Value, int] = {}
        self._spare, self._steps = itertools.count(1 << 30), list[Step]()
        self._cotangents: dict[int, Held] = {}

    def read(self, plan: Plan, boundary: Boundary, specs: Sequence[Spec], of_outputs: Sequence[Spec]) -> Schedule:
        program, body = self._program, plan.body
        self._values = {copy.value: x for copy, x in zip(body.arguments, self._given) if x is not None}
        for op in (op for op in program.ops if op.kernel.name == COTANGENT):
            at, rank = boundary.roots.get(root := op.kernel.root), op.kernel.results[0].rank
            self._cotangents[root] = self._new(op.used[0], whole_spec(rank) if at is None else of_outputs[at])
        arguments = [self._new(value, spec) for value, spec in enumerate(specs[: len(program.recorded)])]
        given = {held.value: held for held in (*arguments, *self._cotangents.values())}
        for held in (self._held(copy) for copy in body.arguments if copy.value in self._values):
            self._steps.append(Moves((Move(given[held.value], held),)))
        for step in body.steps:
            self._step(step)
        results, values = [], [*program.outputs, *program.gradients.values()]
        for copy, value, spec in zip(body.results, values, [*of_outputs, *(specs[at] for at in program.gradients)]):
            results.append(self._new(value, spec))
            self._steps.append(Moves((Move(Held(copy.number, value, copy.sharding), results[-1]),)))
        gradients = dict(zip(program.gradients, results[len(of_outputs) :]))
        return Schedule(arguments, self._cotangents, self._steps, results[: len(of_outputs)], gradients)

    def _new(self, value: int, spec: Spec) -> Held:
        return Held(next(self._spare), value, sharding_of(spec, self._mesh))

    def _held(self, copy: Copy) -> Held:
        value = copy.value
        while value not in self._values:
            assert value.node
            if OP in value.node.attributes:
                used = self._program.ops[value.node.attributes[OP]].used
                return Held(copy.number, used[value.node.results.index(value)], copy.sharding)
            value = value.node.operands[value.node.results.index(value)]  # through a copy or a barrier
        return Held(copy.number, self._values[value], copy.sharding)

    def _step(self, step: Any) -> None:
        if isinstance(step, WaitStep):
            self._steps.append(Wait(tuple(copy.number for copy in step.copies)))
        elif isinstance(step, MoveStep | BucketStep):
            self._steps.append(Moves(tuple(map(self._move, step.moves if isinstance(step, BucketStep) else [step]))))
        elif isinstance(step, WholeStep):  # a barrier
            pairs = zip(step.operands, step.results)
            self._steps.append(Moves(tuple(Move(self._held(old), self._held(new)) for old, new in pairs)))
            if arriving := tuple(copy.number for copy in step.operands if copy.value.on_host):
                self._steps.append(Wait(arriving))
        elif is_placement(step.node):
            source, target = map(self._held, step.operands + step.results)
            self._steps.append(Offload(source, target, goes_to_host(step.node)))
        else:
            assert isinstance(step, ComputeStep)
            index, choice = step.node.attributes[OP], step.choice
            operands, results = (tuple(map(self._held, copies)) for copies in (step.operands, step.results))
            if (kernel := self._program.ops[index].kernel).name == COTANGENT:
                self._steps.append(Moves((Move(self._cotangents[kernel.root], results[0]),)))
            else:
                rule = 0 if kernel.name == "reshape" else step.node.rules.index(choice.rule)
                self._steps.append(Compute(index, rule, choice.axes, operands, results))

    def _move(self, step: MoveStep) -> Move:
        stops: list[Sharding] = [part.after for part in step.move.route.steps if step.source.sharding.partial]
        via = next((stop for stop in stops if not stop.partial and stop.owner is None), None)
        return Move(self._held(step.source), self._held(step.target), via)
