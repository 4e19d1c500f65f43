"""Auto-shards a module: searches for a plan, or follows a stored one, and writes it into the module."""

from __future__ import annotations

import functools
from dataclasses import replace

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding

from ..machine.topology import TimeModel
from ..spmd.decide.search import Planned, Planner
from ..spmd.graph import Graph, Node
from ..spmd.read.originals import Originals
from ..spmd.read.planned_modules import attach_plan, read_open
from ..spmd.read.prepare import prepare
from ..spmd.record import PlanRecord
from ..spmd.restructure.forms import Form
from ..spmd.transcript import Transcript
from .annotate import annotate
from .attempts import Attempt
from .layouts import MeshLayout
from .options import ShardingOptions, ShardingPlan, Spec
from .search import LayoutSearch
from .source import annotated_ops, kept_source, on_mesh, unplanned
from .summary import unknown_kernels


def plan_module(module: ir.Module, options: ShardingOptions) -> ShardingPlan:
    """Replaces the module's contents by the annotated program."""
    original = unplanned(module.operation)
    stated = prepare(original, None, False).annotations
    is_annotated = options.keep != "none" and stated.devices > 1 and bool(annotated_ops(original))
    search = LayoutSearch(options, module.operation.location, stated, is_annotated)
    source, originals = kept_source(original, options.keep, stated.devices, search.devices), dict[Node, Originals]()

    def read(mesh: SdyMesh, plain: bool) -> Graph:
        graph, its_originals = read_open(on_mesh(source, mesh), mesh, search.book, plain)
        originals[graph.function] = its_originals
        return graph

    read_plain = functools.cache(functools.partial(read, plain=True))
    best = search.best(lambda mesh, plain: read_plain(mesh) if plain else read(mesh, plain))
    record = PlanRecord.of(best.planned, best.layout.mesh, options.keep, options.random_bits, best.form)
    record = replace(record, program=Transcript.of(read_plain(best.layout.mesh)))
    return _written(module, best, originals[best.planned.plan.graph.function], record, search.runners_up(best))


def apply_record(module: ir.Module, record: PlanRecord) -> ShardingPlan:
    """Like `plan_module`, but without a search. A record of another program is refused, with the first difference."""
    original, mesh = unplanned(module.operation), record.mesh
    source = kept_source(original, record.keep, prepare(original, None, False).annotations.devices, mesh.mesh.size)
    try:
        graph, originals = record.read(on_mesh(source, mesh))
        planned = record.follow(graph, Planner(TimeModel(topology=record.topology, mesh=mesh.mesh), by_time=True))
    except ValueError as error:
        raise Error(f"the plan is for another program: {error}", module.operation.location) from None
    return _written(module, Attempt(MeshLayout(mesh), record.form, planned), originals, record, ())


def _written(
    module: ir.Module, attempt: Attempt, originals: Originals, record: PlanRecord, runners_up: tuple[str, ...]
) -> ShardingPlan:
    planned, mesh = attempt.planned, attempt.layout.mesh
    annotate(planned.plan, originals, mesh, in_regions=record.form == Form())
    attach_plan(originals.module, replace(record, program=None).to_json())
    _replace_contents(module, originals.module)
    return ShardingPlan(
        module,
        attempt.layout.sizes,
        *_boundary(planned, mesh),
        seconds=planned.simulation.seconds,
        bytes_per_device=round(planned.simulation.totals.received),
        peak_bytes=planned.peak_bytes,
        gap=planned.gap,
        topology=record.topology.name if record.topology.is_machine else None,
        parallelism=attempt.words,
        microbatches=attempt.table.microbatches if attempt.table else None,
        runners_up=runners_up,
        record=record,
        kernels=unknown_kernels(planned),
    )


def _boundary(planned: Planned, mesh: SdyMesh) -> tuple[tuple[Spec | None, ...], tuple[Spec | None, ...]]:
    arguments, _, results = planned.plan.body
    return tuple(_spec(copy.sharding, mesh) for copy in arguments), tuple(_spec(c.sharding, mesh) for c in results)


def _spec(sharding: Sharding, mesh: SdyMesh) -> Spec | None:
    units = {name: axes for name in mesh.mesh.names if (axes := mesh.axes(name))}
    spec = tuple(tuple(n for axis in axes for n in units if units[n][0] is axis) for axes in sharding.dims)
    spelt = Sharding(sharding.devices, tuple(sum((units[name] for name in names), ()) for names in spec))
    return spec if spelt == sharding else None


def _replace_contents(module: ir.Module, planned: ir.Operation) -> None:
    for view in list(module.body):
        view.operation.erase()
    for view in list(planned.regions[0].blocks[0]):
        module.body.append(view.operation.detach_from_parent())
    attributes = module.operation.attributes
    for name in list(attributes):
        del attributes[name]
    for name in planned.attributes:
        attributes[name] = planned.attributes[name]
