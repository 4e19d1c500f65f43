"""The ops with which Python code learns the shardings that propagation finds.

`custom_partitioning` and `inspect_array_sharding` call back while the program is partitioned, and a debug callback
with `partitioned=True` gets each device's shard while it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect import hlo_sharding
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import int_attr
from dtensor_dialect.axes import Axes
from dtensor_dialect.edit import replace_op
from dtensor_dialect.errors import Error
from dtensor_dialect.sharding import Sharding
from dtensor_dialect.walk import all_ops, ops_named
from dtensor_lower.jax import _internals
from dtensor_lower.jax._meshes import DeclaredMesh, declare_mesh, manual_computation
from dtensor_passes import cudnn
from dtensor_passes.analysis.attributes import plain_attributes
from dtensor_passes.spmd.read.annotations import HLO, SDY, Annotations
from dtensor_passes.spmd.read.entry_functions import read_graphs
from dtensor_passes.spmd.read.prepare import prepare
from dtensor_passes.spmd.rules import RuleBook

_NUMBER = "dtensor.number"
"""Tells which call an op of the partitioner's working copy stands for."""
_Body = Callable[[list[ir.Value]], ir.Operation]
"""Builds the one op of a manual region, on the operands' shards."""


class _Propagated(NamedTuple):
    call: ir.Operation
    operands: list[Sharding]
    results: list[Sharding]
    manual: Axes
    annotations: Annotations
    by_shardy: bool


class Inspection(NamedTuple):
    """An `@InspectSharding` call. Only XLA can call the function that its attributes point to."""

    sharding: Sharding
    attributes: dict[str, ir.Attribute]

    def emit(self, mesh: DeclaredMesh) -> None:
        """Has XLA inspect a small constant with this sharding."""
        zeros = ir.DenseElementsAttr.get(np.zeros(self.sharding.counts, np.int32))
        x = ir.Operation.create("stablehlo.constant", [zeros.type], attributes={"value": zeros}).result
        sharding = {"sharding": mesh.attribute(self.sharding)}
        x = ir.Operation.create("sdy.sharding_constraint", [x.type], [x], sharding).result
        ir.Operation.create("stablehlo.custom_call", [x.type], [x], self.attributes)


def resolve_callbacks(module: ir.Module) -> list[Inspection]:
    """Replaces each `custom_partitioning` with the manual region that its callback asks for. Takes inspections out."""
    calls = ops_named(module, ("stablehlo.custom_call",))
    inspected, custom, per_shard = (
        [call for call in calls if call.attributes["call_target_name"].value.startswith(target)]
        for target in ("InspectSharding", "CustomSPMDPartitioning", "xla_ffi_partitioned_python_")
    )
    custom = [call for call in custom if not _expose_attention(module, call)]
    while custom and (found := _propagated(module, custom)):
        # Without Shardy's rules, propagation gets past a call only once that has been replaced.
        for site in _first_sites(found) if found[0].by_shardy else found[:1]:
            custom = [call for call in custom if call is not site.call]
            _expand(module, site)
    for site in _first_sites(_propagated(module, per_shard)):
        if not site.manual:
            _call_on_each_shard(module, site)
    inspections = [Inspection(site.operands[0], _attributes(site.call)) for site in _propagated(module, inspected)]
    for call in inspected:
        call.erase()
    return inspections


def _propagated(module: ir.Module, calls: list[ir.Operation]) -> list[_Propagated]:
    """In program order. A call in a function is listed once for each call of that function."""
    if not calls:
        return []
    for number, call in enumerate(calls):
        call.attributes[_NUMBER] = int_attr(number)
    prepared = prepare(module, None)
    for call in calls:
        del call.attributes[_NUMBER]
    found = []
    for node in (node for graph in read_graphs(prepared, RuleBook()) for node in graph.body.walk()):
        if node.name == "stablehlo.custom_call" and _NUMBER in node.attributes:
            operands, results = (
                [Sharding(value.sharding.devices, value.sharding.dims) for value in side]
                for side in (node.operands, node.results)
            )
            call = calls[node.attributes[_NUMBER]]
            found.append(_Propagated(call, operands, results, node.manual, prepared.annotations, prepared.by_shardy))
    return found


def _first_sites(sites: list[_Propagated]) -> list[_Propagated]:
    first: dict[ir.Operation, _Propagated] = {}
    for site in sites:
        first.setdefault(site.call, site)
    return list(first.values())


def _attributes(call: ir.Operation) -> dict[str, ir.Attribute]:
    return {name: call.attributes[name] for name in call.attributes if name not in (HLO, SDY)}


def _expose_attention(module: ir.Module, call: ir.Operation) -> bool:
    """Puts cuDNN's own call at global shapes in its place, if our rule covers that. The plan then chooses its split."""
    callbacks = _internals.CustomPartitioning(call)
    if not callbacks.is_cudnn:
        return False
    whole = (["{replicated}"] * len(side) for side in (call.operands, call.results))
    body = ir.Module.parse(callbacks.partition(*whole)[0])
    if not all(cudnn.can_split(plain_attributes(op, {})) for op in ops_named(body, ("stablehlo.custom_call",))):
        return False
    callee, ip = _merged(module, body, call), ir.InsertionPoint(call)
    exposed = ir.Operation.create(
        "func.call", call.results.types, list(call.operands), callee, loc=call.location, ip=ip
    )
    replace_op(call, exposed.results)
    return True


def _merged(module: ir.Module, body: ir.Module, call: ir.Operation) -> dict[str, ir.Attribute]:
    """Adds the functions that a callback has made, at the line of its call. Gives the attributes that call them."""
    for op in all_ops(body):
        op.location = call.location
    return {"callee": ir.FlatSymbolRefAttr.get(_internals.merge_modules(module, "custom_partitioning", body))}


def _expand(module: ir.Module, site: _Propagated) -> None:
    call, callbacks = site.call, _internals.CustomPartitioning(site.call)
    operands, results = (list(map(hlo_sharding.to_text, side)) for side in (site.operands, site.results))
    if callbacks.infers_results:
        results = callbacks.infer_results(operands)
    bytecode, operands, results = callbacks.partition(operands, results)
    callee = _merged(module, ir.Module.parse(bytecode), call)
    types = ir.SymbolTable(module.operation)[callee["callee"].value].attributes["function_type"].value.results
    entering, leaving = (
        [hlo_sharding.parse(text, x.type.rank, site.annotations.devices) for text, x in zip(texts, values)]
        for texts, values in ((operands, call.operands), (results, call.results))
    )
    for sharding, x in zip(entering + leaving, [*call.operands, *call.results]):
        if not sharding.is_even(x.type.shape):
            raise Error(f"custom_partitioning splits {x.type} unevenly, into {list(sharding.counts)}", call.location)
    _replace(module, site, entering, leaving, lambda shards: ir.Operation.create("func.call", types, shards, callee))


def _call_on_each_shard(module: ir.Module, site: _Propagated) -> None:
    call = site.call
    entering = [site.annotations.for_boundary(x.type.shape, s) for x, s in zip(call.operands, site.operands)]
    attributes = _attributes(call) | ({} if site.by_shardy else {HLO: ir.StringAttr.get("{manual}")})
    if entering and not len(call.results):
        _replace(module, site, entering, [], lambda shards: ir.Operation.create(call.name, [], shards, attributes))


def _replace(
    module: ir.Module, site: _Propagated, entering: list[Sharding], leaving: list[Sharding], body: _Body
) -> None:
    """Puts a manual region in the place of the call."""
    call = site.call
    shard_types = [
        ir.RankedTensorType.get(list(sharding.shard_shape(x.type.shape)), x.type.element_type)
        for x, sharding in zip(call.operands, entering)
    ]
    with ir.InsertionPoint(call), call.location:
        if site.by_shardy:
            mesh, shardings = _common_mesh(module, site, entering + leaving)
            entering, leaving = shardings[: len(entering)], shardings[len(entering) :]
            manual = manual_computation(mesh, call.operands, entering, call.results.types, leaving, site.manual)
            with ir.InsertionPoint(block := ir.Block.create_at_start(manual.regions[0], shard_types)):
                ir.Operation.create("sdy.return", [], list(body(list(block.arguments)).results))
            results = list(manual.results)
        else:
            shards = list(map(_to_shard, call.operands, entering, shard_types))
            results = list(map(_to_global, body(shards).results, leaving, call.results.types))
    replace_op(call, results)


def _common_mesh(
    module: ir.Module, site: _Propagated, shardings: list[Sharding]
) -> tuple[DeclaredMesh, list[Sharding]]:
    """One of the module's meshes if that can spell the shardings, since propagation stops between meshes."""
    for symbol, mesh in site.annotations.meshes.items():
        if mesh.mesh.size == site.annotations.devices:
            own = [axis for name in mesh.mesh.names for axis in mesh.axes(name)]
            respelt = [s._replace(dims=tuple(ax.refactored(axes, own) for axes in s.dims)) for s in shardings]
            if all(mesh.are_whole(axes) for sharding in respelt for axes in sharding.dims):
                return DeclaredMesh(symbol, mesh), respelt
    used = ax.ordered(axis for sharding in shardings for axis in sharding.axes)
    if site.manual or not ax.independent(used):
        raise Error("custom_partitioning asks for shardings that no one mesh can spell", site.call.location)
    return declare_mesh(module, used, site.annotations.devices), shardings


def _to_shard(x: ir.Value, sharding: Sharding, type_: ir.Type) -> ir.Value:
    """The way into a manual region with Shardy off."""
    placed = _marker("Sharding", x, x.type, hlo_sharding.to_text(sharding))
    return _marker("SPMDFullToShardShape", placed, type_, "{manual}")


def _to_global(x: ir.Value, sharding: Sharding, type_: ir.Type) -> ir.Value:
    manual = _marker("Sharding", x, x.type, "{manual}")
    return _marker("SPMDShardToFullShape", manual, type_, hlo_sharding.to_text(sharding))


def _marker(target: str, x: ir.Value, type_: ir.Type, sharding: str) -> ir.Value:
    attributes = {"call_target_name": ir.StringAttr.get(target), HLO: ir.StringAttr.get(sharding)}
    return ir.Operation.create("stablehlo.custom_call", [type_], [x], attributes).result
