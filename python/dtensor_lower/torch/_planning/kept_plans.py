"""Plans a program, and keeps the schedules, so that one plan serves all sizes of a step."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from dtensor_dialect.quoting import quote
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_lower._explain.built import describe_plan
from dtensor_lower._explain.report import Report
from dtensor_lower.torch._placements import MeshAxes, Spec, nearest_spec
from dtensor_lower.torch._planning.budget_parts import ProgramCutter
from dtensor_lower.torch._planning.graph import Built, build_graph
from dtensor_lower.torch._planning.itinerary import Itinerary, itinerary_of
from dtensor_lower.torch._planning.parts import Marked
from dtensor_lower.torch._planning.steps import Compute, PlanReader, Schedule
from dtensor_lower.torch._planning.stretches import RowGraph, Stretch
from dtensor_lower.torch._recording.boundary import Boundary
from dtensor_lower.torch._recording.program import Program, digest_of
from dtensor_lower.torch._rules.registry import rules_of
from dtensor_lower.torch._running.local import flattened
from dtensor_passes.autoshard.layouts import MeshLayout
from dtensor_passes.autoshard.options import ShardingOptions
from dtensor_passes.autoshard.search import LayoutSearch
from dtensor_passes.machine.topology import Topology
from dtensor_passes.spmd.axis_names import AxisNames
from dtensor_passes.spmd.build import GraphBuilder, GraphCopier
from dtensor_passes.spmd.decide.freedom import Freedom
from dtensor_passes.spmd.decide.schedule.dataflow import bytes_in
from dtensor_passes.spmd.decide.search import Planned, Planner
from dtensor_passes.spmd.graph import Graph, collector_paused
from dtensor_passes.spmd.restructure.memory.pacing import HOST_RATE

_KEPT_PLANS = 64
_EARLY_SHARE = 32
"""What is gathered early or kept for later takes 1 GiB, or the budget over this. That is less than under XLA, which
packs its buffers beforehand, while PyTorch's allocator must find each large one a free block as the step runs."""


class Figures(NamedTuple):
    """Of one device in one step. `report` is that of `dtensor_lower.explain`."""

    bytes_per_device: int
    peak_bytes: int
    seconds: float
    report: Report


class PlannedStep(NamedTuple):
    """`specs` are those of the boundary's arguments. Within the budget it serves up to `room` bytes of activations.

    Ranks that have their own batches follow its `itinerary`, and others its `schedule`.
    """

    specs: tuple[Spec, ...]
    output_specs: tuple[Spec, ...]
    schedule: Schedule | None
    itinerary: Itinerary | None
    room: float
    figures: Figures
    stretch: Stretch | None = None

    def in_parts(self, program: Program) -> Program:
        """The one that the ranks run."""
        return _in_parts(program, self.stretch) if self.stretch else program


@functools.lru_cache(4)
def _in_parts(program: Program, stretch: Stretch) -> Program:
    return stretch.applied_to(program).program


@dataclass
class StepPlanner:
    """What the user has asked of every plan for a model, and the latest plans.

    The first plan chooses a `mesh` whose one axis is named "auto".
    """

    mesh: MeshAxes
    memory_budget: int | None = None
    optimizer_states: int = 2
    topology: Topology = field(default_factory=Topology.load)
    whole_outputs: bool | None = None
    reduce_dtype: torch.dtype | None = None
    plans: list[tuple[Hashable, PlannedStep]] = field(default_factory=list)

    def known(self, program: Program, boundary: Boundary) -> PlannedStep | None:
        """A plan that was made for this program, perhaps at other sizes. All ranks find the same."""
        specs = [argument.spec for argument in boundary.arguments]
        key_of = functools.cache(lambda one: _key(one, boundary, specs))
        steps = (step for key, step in reversed(self.plans) if key == key_of(step.in_parts(program)))
        return next((step for step in steps if self._serves(step, program)), None)

    def keep(self, program: Program, boundary: Boundary, step: PlannedStep) -> PlannedStep:
        self.plans.append((_key(step.in_parts(program), boundary, step.specs), step))
        del self.plans[:-_KEPT_PLANS]
        return step

    def plan(self, program: Program, boundary: Boundary, own: Collection[int] | None = None) -> PlannedStep:
        """If each rank has its `own` batch, those are the arguments whose gradients are averaged."""
        search = _Search(self, program, boundary, own)
        with collector_paused():
            layout, form, planned, *_ = search.best(
                lambda mesh, _: GraphCopier(search.cutter(mesh).built(None).graph, search.book).rewritten()
            )
        self.mesh, cutter, body = tuple(layout.sizes.items()), search.cutter(layout.mesh), planned.plan.body
        stretch = cutter.stretch(form.recipe.parts[0]) if form.recipe and form.recipe.parts else None
        room, built = self._room(planned) * max(1, program.activation_bytes), cutter.built(stretch)
        program = _in_parts(program, stretch) if stretch else program
        specs, of_results = (
            [nearest_spec(copy.sharding, copy.value.shape, self.mesh) for copy in copies]
            for copies in (body.arguments[: len(boundary.arguments)], body.results)
        )
        schedule, itinerary, of_outputs, updates = None, None, [], boundary.updates
        if own is None:
            of_outputs = [specs[updates[at]] if at in updates else of_results[at] for at in range(len(program.outputs))]
            schedule = PlanReader(program, built, self.mesh).read(planned.plan, boundary, specs, of_outputs)
        else:  # Without a machine a plan hides nothing. One bucket ahead is then a fair guess.
            names = {at: boundary.arguments[at].name for at in own}
            itinerary = itinerary_of(planned.plan, program, names, lead=0 if self.topology.is_machine else 1)
        figures = _figures(planned, boundary, self.topology)
        return PlannedStep(tuple(specs), tuple(of_outputs), schedule, itinerary, room, figures, stretch)

    def _room(self, planned: Planned) -> float:
        """By what factor all may grow that is no argument and no state."""
        fixed = planned.resident_bytes + bytes_in(planned.plan.body.arguments)
        on_host = planned.simulation.memory.host_bytes
        of_host = self.topology.host_room / on_host if on_host else math.inf
        return min(max(1, of_host), ((self.memory_budget or math.inf) - fixed) / max(1, planned.peak_bytes - fixed))

    def _serves(self, step: PlannedStep, program: Program) -> bool:
        assert step.schedule
        if program.activation_bytes > step.room:
            return False
        program = step.in_parts(program)
        for held, spec in zip(step.schedule.outputs, step.output_specs):
            if nearest_spec(held.sharding, program.forms[held.value].shape, self.mesh) != spec:
                return False
        return all(_can_follow(program, one) for one in step.schedule.steps if isinstance(one, Compute))


class _Search(LayoutSearch):
    def __init__(self, asked: StepPlanner, program: Program, boundary: Boundary, own: Collection[int] | None) -> None:
        mesh = ",".join(f"{quote(name)}:{size}" for name, size in asked.mesh)
        super().__init__(ShardingOptions(mesh, asked.memory_budget, topology=asked.topology, pipeline=False))  # type: ignore[arg-type]
        self._states = [argument.states for argument in boundary.arguments]

        def build(mesh: SdyMesh, marked: Marked, attributes: Mapping[str, Any]) -> Built:
            b = GraphBuilder(AxisNames([mesh]), self.book)
            rate = asked.topology.host_bandwidth * asked.topology.achieved.link / asked.topology.flops
            return build_graph(marked, boundary, b, asked.reduce_dtype, own, {**attributes, HOST_RATE: rate})

        rows = functools.cache(lambda: RowGraph(program, range(len(program.ops))))
        self.cutter = functools.cache(lambda mesh: ProgramCutter(program, rows, functools.partial(build, mesh)))

    def planner(self, graph: Graph, layout: MeshLayout) -> Planner:
        arguments, results = graph.body.arguments, graph.body.results
        places = self.cutter(layout.mesh).built(None).ties
        ties = {results[result]: arguments[argument] for result, argument in places.items()}
        resident = {value: count for value, count in zip(arguments, self._states) if count}
        freedom = Freedom(opens_boundary=True, ties=ties, resident=resident)
        planner = replace(super().planner(graph, layout), rings=None, freedom=freedom, keeps_order=True)
        return replace(planner, share_limit=max(1 << 30, (planner.budget or 0) // _EARLY_SHARE))


def _key(program: Program, boundary: Boundary, specs: Sequence[Spec | None]) -> Hashable:
    """Equal for programs whose ops have the same rules, but for their sizes, and are joined alike."""
    ops = [
        (
            op.kernel.name,
            op.kernel.root,
            op.operands,
            op.results,
            op.kernel.results[0].rank if op.kernel.name == "reshape" else [rule.pattern for rule in rules_of(op)],
        )
        for op in program.ops
    ]
    used = list(specs[: len(program.recorded)])
    return digest_of((ops, program.outputs, program.gradients, used, boundary.whole, boundary.updates, boundary.roots))


def _can_follow(program: Program, step: Compute) -> bool:
    if (op := program.ops[step.op]).kernel.name != "reshape":
        return not any(step.axes) or rules_of(op)[step.rule].allows(step.axes)
    (source,), (target,) = step.operands, step.results
    return bool(flattened(op.kernel.operands[0].shape, op.kernel.results[0].shape, source.sharding, target.sharding))


def _figures(planned: Planned, boundary: Boundary, topology: Topology) -> Figures:
    plan, simulation = planned.plan, planned.simulation
    labels = {value: argument.name for value, argument in zip(plan.graph.body.arguments, boundary.arguments)}
    report = describe_plan(plan, simulation, topology, "<model>", labels)
    return Figures(round(simulation.totals.received), planned.peak_bytes, simulation.seconds, report)
