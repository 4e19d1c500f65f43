"""Runs auto-sharding: tries each mesh, writes the best plan, and holds it against the memory budget."""

from __future__ import annotations

import time
from typing import NamedTuple

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error, diagnostics_to, remark, warn
from dtensor_dialect.quoting import quote
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding

from ..analysis.forecast import forecast
from ..analysis.liveness import live_bytes
from ..analysis.traffic import kernels_of
from ..lowering.lower_collectives import LowerCollectives
from ..machine import record_machine, record_spare_bytes
from ..optimize.optimize_collectives import OptimizeCollectives
from ..options import TargetName
from ..planners.topology import TimeModel, Topology
from ..spmd.read.annotations import BUDGETED
from ..spmd.read.prepare import prepare
from ..spmd.spmd_partition import SpmdPartition
from .menus import Restrictions
from .meshes import candidate_meshes
from .options import ShardingOptions, ShardingPlan, Spec
from .roles import batch_factors
from .solver import Solved, solve_graph
from .source import read_source
from .write import Writer

_QUIET_SECONDS = 2
_TIGHTENINGS, _MARGIN = 3, 0.995
_SPARE_SHARES = (1, 1 / 3)  # Reordering and combining may each spend the spare bytes.


class _Written(NamedTuple):
    """A plan that is written into its graph's module, with the figures of the per-device program that follows."""

    mesh: SdyMesh
    solved: Solved
    seconds: float
    received: float
    peak: int


class Planner:
    def __init__(self, module: ir.Module, options: ShardingOptions) -> None:
        self._module, self._options, self._location = module, options, module.operation.location
        self._start, self._gaps = time.monotonic(), list[float]()
        self._topology, self._stated = Topology.load(options.topology), prepare(module, None, False).annotations
        try:
            if not options.time_limit > 0:
                raise ValueError(f"time-limit is {options.time_limit}; expected a positive number of seconds")
            is_annotated = options.keep != "none" and self._stated.devices > 1
            any_order = is_annotated or bool(self._topology.axes or options.batch_axis)
            self._meshes = candidate_meshes(options.mesh, self._stated, any_order)
            for mesh in self._meshes if options.batch_axis else ():
                mesh.axes(options.batch_axis or "")
        except ValueError as error:
            raise Error(str(error), self._location) from None
        for name, _ in self._topology.axes:
            if name not in self._meshes[-1].mesh.names:
                warn(self._location, f"the topology describes the axis {quote(name)}, which is not in the mesh")

    def plan(self) -> ShardingPlan:
        mesh, (plan, _), seconds, received, peak = self._with_overlap(self._within_budget())
        gap = max(self._gaps, default=None)
        if (budget := self._options.memory_budget) is not None and peak > budget:
            least = "the least that fits" if gap is None else "the least that was found within the time limit"
            raise Error(f"no plan fits memory-budget={budget}; {least} is {peak} bytes", self._location)
        if gap is not None:
            warn(self._location, f"auto-shard stopped at its time limit; a better plan may save up to {gap:.1%}")
        _replace(self._module, plan.graph.module)
        inputs, outputs = (
            tuple(_spec(c.sharding, mesh) for c in side) for side in (plan.body.arguments, plan.body.results)
        )
        sizes = dict(zip(mesh.mesh.names, mesh.mesh.sizes))
        machine = self._topology.name if self._topology.is_machine else None
        return ShardingPlan(self._module, sizes, inputs, outputs, seconds, round(received), peak, gap, machine)

    def _within_budget(self) -> _Written:
        """The solver can only estimate the peak, so its limit is scaled by how far off it was the last time."""
        budget, attempts = self._options.memory_budget, [last := self._attempt(None)]
        for tightening in range(_TIGHTENINGS + 1):
            if budget is None or last.peak <= budget:
                return last
            scale = budget / last.peak * _MARGIN**tightening if tightening < _TIGHTENINGS else 0
            limit = int(last.solved.solution.peak * scale)
            attempts.append(last := self._attempt(limit))
            if last.solved.solution.peak > limit:  # the smallest that the solver knows
                break
        return min(attempts, key=lambda attempt: attempt.peak)

    def _with_overlap(self, attempt: _Written) -> _Written:
        """Lets the partitioner spend the rest of the budget on hiding communication, as far as that proves to fit."""
        planned, budget = attempt.solved.plan.graph.module, self._options.memory_budget
        if budget is None or attempt.peak > budget or not self._topology.is_machine:
            return attempt
        for share in _SPARE_SHARES:
            record_spare_bytes(planned, int((budget - attempt.peak) * share))
            overlapped = _Written(attempt.mesh, attempt.solved, *self._measure(planned, attempt.mesh))
            if overlapped.peak <= budget:
                return overlapped
        record_spare_bytes(planned, 0)
        return attempt

    def _attempt(self, limit: int | None) -> _Written:
        """The fastest plan whose estimated peak is within `limit`, or else the smallest."""
        found = []
        for index, mesh in enumerate(self._meshes):
            now = time.monotonic()
            deadline = now + (self._start + self._options.time_limit - now) / (len(self._meshes) - index)
            found.append((mesh, solved := self._solve(mesh, limit, deadline)))
            if solved.solution.gap is not None:
                self._gaps.append(solved.solution.gap)

        def merit(solved: Solved) -> tuple[int, float]:
            return 0 if limit is None else max(limit, solved.solution.peak), solved.solution.price

        mesh, solved = min(found, key=lambda pair: merit(pair[1]))
        Writer(solved.plan, mesh).write()
        if self._options.memory_budget is not None:
            solved.plan.graph.module.attributes[BUDGETED] = ir.UnitAttr.get()
        record_machine(solved.plan.graph.module, None)
        return _Written(mesh, solved, *self._measure(solved.plan.graph.module, mesh))

    def _solve(self, mesh: SdyMesh, limit: int | None, deadline: float) -> Solved:
        options = self._options

        def progress(message: str) -> None:
            if (elapsed := time.monotonic() - self._start) > _QUIET_SECONDS:
                remark(self._location, f"auto-shard, after {elapsed:.0f} s, mesh {list(mesh.mesh.sizes)}: {message}")

        graph = read_source(self._module, options.keep, self._stated.devices, mesh.mesh.size)
        units = [axes for name in mesh.mesh.names if (axes := mesh.axes(name))]
        restrictions = Restrictions(units, options.mixed_mesh, options.split_batch)
        if options.batch_axis:
            restrictions = restrictions._replace(
                batch_axis=mesh.axes(options.batch_axis), batch=batch_factors(graph.body)
            )
        model = TimeModel(topology=self._topology, mesh=mesh.mesh)
        return solve_graph(graph, model, restrictions, limit, deadline, progress)

    def _measure(self, planned: ir.Operation, mesh: SdyMesh) -> tuple[float, float, int]:
        """A step's seconds, the bytes that a device receives and the most that it holds, as in `dtensor-explain`."""
        _replace(module := ir.Module.create(), planned.clone(ip=False))
        with diagnostics_to(lambda diagnostic: None):
            SpmdPartition(topology=self._options.topology).run(module)
            OptimizeCollectives().run(module)
            LowerCollectives(target=TargetName("stablehlo")).run(module)
        kernels = kernels_of(module)
        seconds = forecast(module, self._topology, [mesh.mesh], kernels).seconds
        return seconds, sum(kernel.received for kernel in kernels), max(size for size, _ in live_bytes(module))


def _replace(module: ir.Module, planned: ir.Operation) -> None:
    for view in list(module.body):
        view.operation.erase()
    for view in list(planned.regions[0].blocks[0]):
        module.body.append(view.operation.detach_from_parent())
    attributes = module.operation.attributes
    for name in list(attributes):
        del attributes[name]
    for name in planned.attributes:
        attributes[name] = planned.attributes[name]


def _spec(sharding: Sharding, mesh: SdyMesh) -> Spec | None:
    units = {name: axes for name in mesh.mesh.names if (axes := mesh.axes(name))}
    spec = tuple(tuple(n for axis in axes for n in units if units[n][0] is axis) for axes in sharding.dims)
    spelt = Sharding(sharding.devices, tuple(sum((units[name] for name in names), ()) for names in spec))
    return spec if spelt == sharding else None
