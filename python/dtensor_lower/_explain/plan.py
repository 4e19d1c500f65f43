"""Compiles a module as `dtensor-opt` would, and describes the result."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Diagnostic, diagnostics_to
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.reader import KINDS, RESHARDS, find_collectives
from dtensor_dialect.sharding import Sharding
from dtensor_dialect.walk import ops_named
from dtensor_lower._pass_manager import PassManager
from dtensor_passes.planners.topology import Topology

from .causes import Causes, Reshard, WatchedPartition, type_text
from .memory import live_bytes
from .report import Boundary, Collective, Memory, Part, Report, Tiling, Work, number, totals
from .source import place_of
from .traffic import Kernel, entry_of, kernels_of
from .work import summed

_MEMORY_POINTS, _MAX_DRAWN_DEVICES = 200, 1024
_NO_LOCATIONS = (
    "The input has no source locations, so these are lines of the input itself. "
    "To see the lines of your model, export it with jax.jit(f).lower(...).as_text(debug_info=True)."
)
_UNKNOWN_TRIPS = "A loop's trip count is unknown. Its body is counted once, and marked with ?."
_BRANCHES = "Of a conditional's branches the costliest is counted; the collectives of the others have 0 trips."


class Plan(NamedTuple):
    report: Report
    causes: Causes
    reshards: dict[Reshard, float]
    """The bytes that each one costs in the end."""


def is_per_device(module: ir.Module) -> bool:
    marked = any("dtensor.sharding" in attributes for attributes in entry_of(module).attributes.get("arg_attrs") or ())
    lowered = any(
        "dtensor.reason" in op.attributes for op in ops_named(module, {f"stablehlo.{k}" for k in KINDS.values()})
    )
    return marked or lowered or bool(ops_named(module, {*KINDS, *RESHARDS}))


def make_plan(module: ir.Module, topology: Topology | None, options: dict[str, Any]) -> Plan:
    """Rewrites `module`."""
    causes, manager = Causes(getattr(module.context, "source_name", "<input>")), PassManager()
    diagnostics: list[Diagnostic] = []
    meshes: list[Mesh] = []
    work: list[Work] = []

    def survey(module: ir.Module) -> None:
        causes.claim_rest(module)
        work.extend(summed(causes.work))
        if causes.body:
            named = (mesh.mesh for mesh in causes.names.meshes.values() if mesh.mesh.size == causes.names.devices)
            meshes.append(next((mesh for mesh in named if mesh.names), causes.names.mesh))
        else:
            meshes.extend(dict.fromkeys(collective.mesh for _, collective in find_collectives(module)))

    if not is_per_device(module):
        manager.add(WatchedPartition(topology=topology, causes=causes, **options), "spmd-partition")  # type: ignore[arg-type]
    with diagnostics_to(diagnostics.append):
        manager.add(survey).add("optimize-collectives,lower-collectives{target=stablehlo}").run(module)
    count = module.operation.attributes["mhlo.num_partitions"].value
    describer = _Describer(causes, meshes or [Mesh.of({"devices": count})], Topology.load(topology))
    warnings = [str(diagnostic) for diagnostic in diagnostics if diagnostic.severity == "warning"]
    return Plan(describer.report(module, work, warnings), causes, describer.reshards)


class _Describer:
    def __init__(self, causes: Causes, meshes: list[Mesh], topology: Topology) -> None:
        self.causes, self.meshes, self.topology = causes, meshes, topology
        self.reshards: dict[Reshard, float] = {}
        self._shardings: dict[Sharding, int] = {}
        self._in_source = False

    def report(self, module: ir.Module, work: list[Work], warnings: list[str]) -> Report:
        kernels, memory, mesh = kernels_of(module), self._memory(module), self.meshes[0]
        collectives = [self._collective(kernel) for kernel in kernels]
        boundary = [
            Boundary(label, type_text(v.tensor.type), v.tensor.shard_bytes(v.sharding), self._index(v.sharding))
            for v, label in self.causes.labels.items()
        ]
        notes = {
            _NO_LOCATIONS: collectives and not self._in_source,
            _UNKNOWN_TRIPS: not all(c.trips_known for c in collectives),
            _BRANCHES: any(c.conditional for c in collectives),
        }
        return Report(
            input=self.causes.input_name,
            mesh=dict(zip(mesh.names, mesh.sizes)),
            topology=self.topology.name,
            bytes_per_device=number(math.fsum(kernel.received for kernel in kernels)),
            seconds=math.fsum(c.seconds for c in collectives),
            peak_bytes=max(point.bytes for point in memory),
            flops_per_device=sum(w.flops for w in work),
            replicated_flops=sum(w.flops - w.flops // w.copies for w in work),
            collectives=collectives,
            by_kind=totals((c.kind, c.bytes_per_device) for c in collectives),
            by_axes=totals((",".join(c.axes), c.bytes_per_device) for c in collectives),
            by_location=totals((part.location, part.bytes_per_device) for c in collectives for part in c.parts),
            replicated_work=sorted((w for w in work if w.copies > 1), key=lambda w: -w.flops),
            memory=memory,
            boundary=boundary,
            shardings=[*map(self._tiling, self._shardings)],
            notes=[*dict.fromkeys(warnings), *(note for note, applies in notes.items() if applies)],
        )

    def _collective(self, kernel: Kernel) -> Collective:
        causes = sorted(self.causes.of(kernel.op), key=lambda cause: -cause.operand_bytes)
        whole, parts, axes = sum(cause.operand_bytes for cause in causes), [], kernel.axes(self.meshes)
        for cause in causes:
            share = kernel.received * (cause.operand_bytes / whole if 0 < whole < math.inf else 1 / len(causes))
            source = target = None
            if reshard := cause.reshard:
                self.reshards[reshard] = self.reshards.get(reshard, 0) + share
                source, target = self._index(reshard.source), self._index(reshard.target)
            self._in_source |= cause.place.in_source
            parts.append(Part(cause.reason, str(cause.place), cause.shape, number(share), source, target))
        return Collective(
            kind=kernel.kind,
            axes=list(axes),
            group_size=math.prod(axes.values()) if "permute" in kernel.kind and axes else kernel.group_size,
            shape=" ".join(type_text(x.type, kernel.op.attributes.get("dtensor.keys_of")) for x in kernel.op.operands),
            bytes_per_trip=number(kernel.bytes_per_trip),
            trips=kernel.trips,
            trips_known=kernel.trips_known,
            conditional=kernel.conditional,
            bytes_per_device=number(kernel.received),
            seconds=kernel.trips
            * self.topology.seconds(kernel.priced_as, axes, kernel.group_size, kernel.operand_bytes),
            location=parts[0].location,
            reason="; ".join(dict.fromkeys(part.reason for part in parts)),
            parts=parts,
        )

    def _memory(self, module: ir.Module) -> list[Memory]:
        """The highest point of each stretch of the program."""
        points = live_bytes(module)
        step = -(-len(points) // _MEMORY_POINTS)
        highest = (max(points[i : i + step], key=lambda point: point[0]) for i in range(0, len(points), step))
        return [
            Memory(op.name.partition(".")[2], str(place_of([op.location], self.causes.input_name)), size)
            for size, op in highest
        ]

    def _index(self, sharding: Sharding) -> int:
        return self._shardings.setdefault(sharding, len(self._shardings))

    def _tiling(self, sharding: Sharding) -> Tiling:
        names, tiles = self.causes.names, None
        if sharding.devices <= _MAX_DRAWN_DEVICES:
            ids = np.array(self.meshes[0].ids)
            held = ax.coordinates(sharding.tiled, sharding.devices)[ids]
            tiles = (held if sharding.owner is None else np.where(ids == sharding.owner, held, -1)).tolist()
        text = names.describe(sharding).removeprefix("sharded as ")
        if sharding.partial:
            text = f"{text + ', ' if sharding.tiled else ''}partial over {names.name(sharding.partial)}"
        return Tiling(text, list(sharding.counts), tiles, bool(sharding.partial))
