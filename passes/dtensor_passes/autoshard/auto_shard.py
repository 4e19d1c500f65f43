"""The `auto-shard` pass."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Literal

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error, remark, warn
from dtensor_dialect.quoting import quote
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding

from ..options import ByteSize

_QUIET_SECONDS = 2

Spec = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class ShardingPlan:
    """The annotated module, and what is predicted of one step on one device.

    A sharding lists the axes of each dimension, as a `PartitionSpec` does. It is None for a kept
    annotation that whole axes of `mesh` cannot spell. `gap` is None if the search finished, and
    otherwise the fraction of the time that a better plan might save.
    """

    module: ir.Module = field(repr=False)
    mesh: dict[str, int]
    in_shardings: tuple[Spec | None, ...]
    out_shardings: tuple[Spec | None, ...]
    seconds: float
    bytes_per_device: int
    peak_bytes: int
    gap: float | None

    def __str__(self) -> str:
        mesh = ",".join(f"{name}:{size}" for name, size in self.mesh.items())
        figures = f"{self.seconds:.3g} s, {self.bytes_per_device} bytes received and a peak of {self.peak_bytes} bytes"
        return f"mesh {mesh}: a step is predicted to take {figures} per device"


@dataclass(frozen=True)
class AutoShard:
    """Chooses the shardings that make a step fastest, and writes them as Shardy annotations.

        %0 = stablehlo.dot %x, %w : (tensor<512x64xf32>, tensor<64x64xf32>) -> tensor<512x64xf32>

    becomes, with mesh=data:8 and with annotations on the function's arguments and results,

        %0 = stablehlo.dot %x, %w {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"data"}, {}]>]>} : ...

    mesh: axes such as data:2,model:4, or auto:N to choose the shape too; by default the module's.
    memory-budget: the most bytes that a device may hold at once.
    keep: which of the input's annotations bind.
    topology: a preset or a JSON file that gives the speeds of devices and links.
    time-limit: seconds after which the best plan so far is taken.
    mixed-mesh: one dimension may be split along several axes.
    split-batch: a batched dot always splits its batch dimensions.
    batch-axis: dots and convolutions split the batch along this axis.
    """

    mesh: str | None = None
    memory_budget: ByteSize | None = None
    keep: Literal["none", "boundary", "all"] = "all"
    topology: str | None = None
    time_limit: float = 120
    mixed_mesh: bool = True
    split_batch: bool = False
    batch_axis: str | None = None

    def run(self, module: ir.Module) -> None:
        remark(module.operation.location, str(self.plan(module)))

    def plan(self, module: ir.Module) -> ShardingPlan:
        """Like `run`, but returns the figures instead of reporting them."""
        # `dtensor-opt --help` imports every pass, and SciPy is slow to import.
        from ..planners.topology import TimeModel, Topology
        from ..spmd.read.annotations import BUDGETED
        from ..spmd.read.prepare import prepare
        from .decisions import Decisions
        from .meshes import candidate_meshes
        from .prices import Prices
        from .solve import solve
        from .source import read_source
        from .strategies import Strategies
        from .write import Writer

        start, location, budget = time.monotonic(), module.operation.location, self.memory_budget

        def progress(message: str) -> None:
            if (elapsed := time.monotonic() - start) > _QUIET_SECONDS:
                remark(location, f"auto-shard, after {elapsed:.0f} s: {message}")

        with location:
            topology, stated = Topology.load(self.topology), prepare(module, None, propagate=False).annotations
            try:
                if not self.time_limit > 0:
                    raise ValueError(f"time-limit is {self.time_limit}; expected a positive number of seconds")
                annotated = self.keep != "none" and stated.devices > 1
                meshes = candidate_meshes(self.mesh, stated, annotated or bool(topology.axes or self.batch_axis))
                batch_axes = [mesh.axes(self.batch_axis) if self.batch_axis else () for mesh in meshes]
            except ValueError as error:
                raise Error(str(error), location) from None
            for name, _ in topology.axes:
                if name not in meshes[-1].mesh.names:
                    warn(location, f"the topology describes the axis {quote(name)}, which is not in the mesh")
            source, found = read_source(module, self.keep, stated.devices, meshes[0].mesh.size), []
            for i, (mesh, batch_axis) in enumerate(zip(meshes, batch_axes)):
                progress(f"listing the strategies on a mesh of shape {list(mesh.mesh.sizes)}")
                units = tuple(axes for name in mesh.mesh.names if (axes := mesh.axes(name)))
                strategies = Strategies(units, self.mixed_mesh, self.split_batch, batch_axis)
                prices = Prices(TimeModel(topology=topology, mesh=mesh.mesh))
                decisions = Decisions(source.function, source.body, strategies, prices)
                deadline = start + self.time_limit * (i + 1) / len(meshes)
                found.append((solve(decisions.network, budget, deadline, progress), mesh, decisions))
            best, mesh, decisions = min(
                found, key=lambda f: (budget is not None and max(budget, f[0].peak), f[0].price)
            )
            gap = max((solution.gap for solution, *_ in found if solution.gap is not None), default=None)
            if budget is not None and best.peak > budget:
                least = "the least that fits" if gap is None else "the least that was found within the time limit"
                raise Error(f"no plan fits memory-budget={budget}; {least} is {best.peak} bytes", location)
            if gap is not None:
                warn(location, f"auto-shard stopped at its time limit; a better plan may save up to {gap:.1%}")
            Writer(source, mesh, decisions, best.labels).write()
            _replace(module, source.prepared.module)
            if budget is not None:
                module.operation.attributes[BUDGETED] = ir.UnitAttr.get()
        inputs, outputs = (
            tuple(_spec(decisions.placed[value].chosen(best.labels), mesh) for value in values)
            for values in (source.body.arguments, source.body.results)
        )
        sizes = dict(zip(mesh.mesh.names, mesh.mesh.sizes))
        return ShardingPlan(
            module, sizes, inputs, outputs, best.price.seconds, round(best.price.received), best.peak, gap
        )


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
