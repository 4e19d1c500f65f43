"""Says what a plan is in an engineer's words, such as "data 4 × stage 8 × model 8, 64 micro-batches"."""

from __future__ import annotations

import math
from collections import Counter

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes
from dtensor_dialect.sdy_sharding import SdyMesh

from ..machine.timeline import is_priced, walk
from ..planners.timetable import Timetable
from ..spmd.decide.search import Planned
from ..spmd.graph import Graph, Value
from ..spmd.plan import ComputeStep, Plan
from .roles import updated_arguments

_WRITES = ("stablehlo.dynamic_update_slice", "stablehlo.scatter")
_ORDER = ("data", "fully sharded data", "sequence", "stage", "expert", "model", "replicated")


def describe(roles: dict[str, int], table: Timetable | None) -> str:
    words = " × ".join(f"{role} {size}" for role, size in roles.items()) or "one device"
    if table is None:
        return words
    schedule = "" if table.schedule == "gpipe" else f", {table.schedule}"
    return f"{words}{schedule}, {table.microbatches} micro-batches"


def unknown_kernels(planned: Planned) -> tuple[str, ...]:
    """What the plan could not know of each kernel, and what follows from that."""
    graph, events = planned.plan.graph, walk(planned.simulation.timeline)
    unpriced = {getattr(event.tag, "node", None) for event, runs in events if runs and not is_priced(event)}
    found = dict[str, None]()
    for node in (node for node in graph.body.walk() if node.name == "stablehlo.custom_call"):
        name = f"{node.label} at {node.location}" if node.location else node.label
        if not node.rules and node.owner is None and ax.count(node.manual) < graph.devices:
            found[f"{name} has no rule, so it is not split"] = None
        if node in unpriced:
            found[f"{name} has no known FLOPs, so the forecast is too short"] = None
    return tuple(found)


def roles_of(plan: Plan, mesh: SdyMesh, stages: Axes) -> dict[str, int]:
    """The size of each kind of parallelism. An axis counts as what it splits in most of the work on weights."""
    products = _products(plan)
    sizes = dict[str, int]()
    for name, size in zip(mesh.mesh.names, mesh.mesh.sizes):
        if axes := mesh.axes(name):
            role = "stage" if axes[0] in stages else _role(plan, products, axes)
            sizes[role] = sizes.get(role, 1) * size
    return {role: sizes[role] for role in _ORDER if role in sizes}


def _products(plan: Plan) -> list[tuple[ComputeStep, int, Value, float]]:
    """Each heavy op, with which of its operands is most likely a weight, that weight, and its work."""
    origins, found = _origins(plan.graph), []
    caches = {origins.get(node.operands[0]) for node in plan.graph.body.walk() if node.name in _WRITES}
    for step, runs in plan.body.walk():
        if isinstance(step, ComputeStep) and step.choice.rule.heavy:
            read = [(i, origins[x]) for i, x in enumerate(step.node.operands) if x in origins]
            found.append((step, [(i, argument) for i, argument in read if argument not in caches], runs))
    # Where some arguments are trained, the others are data. A decoder updates only its cache.
    trained = {x for _, read, _ in found for _, x in read}.intersection(updated_arguments(plan.graph).values())
    weighted = (
        (step, [pair for pair in read if pair[1] in trained or not trained], runs) for step, read, runs in found
    )
    return [(step, *weights[-1], runs * step.cost.flops) for step, weights, runs in weighted if weights]


def _origins(graph: Graph) -> dict[Value, Value]:
    """For each value that is only cast, cut or rearranged from an argument of the function, that argument."""
    origins = {argument: argument for argument in graph.body.arguments}
    for node in graph.body.walk():
        if node.name in ("stablehlo.while", "stablehlo.optimization_barrier"):
            sides = [node.results, *(region.arguments for region in node.regions)]
            pairs = [pair for side in sides for pair in zip(node.operands, side)]
        elif node.regions or any(math.prod(operand.shape) > 1 for operand in node.operands[1:]):
            pairs = []
        else:
            pairs = list(zip(node.operands, node.results))
        origins.update({result: origins[operand] for operand, result in pairs if operand in origins})
    return origins


def _role(plan: Plan, products: list[tuple[ComputeStep, int, Value, float]], axes: Axes) -> str:
    work, stored = Counter[str](), {copy.value: copy.sharding for copy in plan.body.arguments}
    for step, index, weight, flops in products:
        role = _role_in(step, index, axes)
        is_stored_split = role == "data" and axes[0] in stored[weight].tiled
        work["fully sharded data" if is_stored_split else role] += round(flops)
    return max(work, key=work.__getitem__, default="data")


def _role_in(step: ComputeStep, weight: int, axes: Axes) -> str:
    rule = step.choice.rule
    factor = next((f for f, own in enumerate(step.choice.axes) if axes[0] in own), None)
    if factor is None:
        return "replicated"
    of_weight, of_result = (sum(dims, ()) for dims in (rule.operands[weight], rule.results[0]))
    rows = [f for i, dims in enumerate(rule.operands) if i != weight for f in sum(dims, ())]
    if factor in of_weight:
        return "expert" if factor in rows and factor in of_result else "model"
    own_rows = [f for f in rows if f not in of_weight]
    return "sequence" if factor in own_rows[1:] else "data"
