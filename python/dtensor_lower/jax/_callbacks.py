"""The two ops with which JAX has the partitioner call Python: `custom_partitioning` and `inspect_array_sharding`.

Both are told the shardings that propagation finds.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect import hlo_sharding
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.axes import Axes
from dtensor_dialect.errors import Error
from dtensor_dialect.sharding import Sharding
from dtensor_dialect.walk import ops_named
from dtensor_lower.jax import _internals
from dtensor_lower.jax._meshes import DeclaredMesh, declare_mesh, manual_computation
from dtensor_passes.spmd.read.annotations import HLO, Annotations
from dtensor_passes.spmd.read.graphs import read_graphs
from dtensor_passes.spmd.read.prepare import prepare
from dtensor_passes.spmd.rules import RuleBook

_NUMBER = "dtensor.number"
"""Tells which call an op of the partitioner's working copy stands for."""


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
    inspected = [call for call in calls if call.attributes["call_target_name"].value == "InspectSharding"]
    custom = [call for call in calls if call.attributes["call_target_name"].value == "CustomSPMDPartitioning"]
    while custom and (found := _propagated(module, custom)):
        # Without Shardy's rules, propagation gets past a call only once that has been replaced.
        for site in {site.call: site for site in (found[::-1] if found[0].by_shardy else found[:1])}.values():
            custom = [call for call in custom if call is not site.call]
            _expand(module, site)
    inspections = [
        Inspection(site.operands[0], {name: site.call.attributes[name] for name in site.call.attributes})
        for site in (_propagated(module, inspected) if inspected else ())
    ]
    for call in inspected:
        call.erase()
    return inspections


def _propagated(module: ir.Module, calls: list[ir.Operation]) -> list[_Propagated]:
    """In program order. A call in a function is listed once for each call of that function."""
    for number, call in enumerate(calls):
        call.attributes[_NUMBER] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
    prepared = prepare(module, None)
    for call in calls:
        del call.attributes[_NUMBER]
    found = []
    for node in (node for graph in read_graphs(prepared, RuleBook()) for node in graph.body.walk()):
        if node.name == "stablehlo.custom_call" and _NUMBER in node.op.attributes:
            operands, results = (
                [Sharding(value.sharding.devices, value.sharding.dims) for value in side]
                for side in (node.operands, node.results)
            )
            call = calls[node.op.attributes[_NUMBER].value]
            found.append(_Propagated(call, operands, results, node.manual, prepared.annotations, prepared.by_shardy))
    return found


def _expand(module: ir.Module, site: _Propagated) -> None:
    call, callbacks = site.call, _internals.CustomPartitioning(site.call)
    operands, results = (list(map(hlo_sharding.to_text, side)) for side in (site.operands, site.results))
    if callbacks.infers_results:
        results = callbacks.infer_results(operands)
    bytecode, operands, results = callbacks.partition(operands, results)
    name = _internals.merge_modules(module, "custom_partitioning", ir.Module.parse(bytecode))
    function = ir.SymbolTable(module.operation)[name].operation
    with ir.InsertionPoint(call), call.location:
        if site.by_shardy:
            new = _manual_computation(module, site, function, operands, results)
        else:
            new = _between_manual_borders(call, function, operands, results)
    for old, x in zip(call.results, new):
        old.replace_all_uses_with(x)
    call.erase()


def _call(function: ir.Operation, operands: Sequence[ir.Value]) -> list[ir.Value]:
    callee = {"callee": ir.FlatSymbolRefAttr.get(function.attributes["sym_name"].value)}
    types = function.attributes["function_type"].value.results
    return list(ir.Operation.create("func.call", types, list(operands), callee).results)


def _manual_computation(
    module: ir.Module, site: _Propagated, function: ir.Operation, operands: list[str], results: list[str]
) -> list[ir.Value]:
    call, devices, values = site.call, site.annotations.devices, [*site.call.operands, *site.call.results]
    shardings = [hlo_sharding.parse(text, x.type.rank, devices) for text, x in zip(operands + results, values)]
    for sharding, x in zip(shardings, values):
        if not sharding.is_even(x.type.shape):
            raise Error(f"custom_partitioning splits {x.type} unevenly, into {list(sharding.counts)}", call.location)
    mesh, shardings = _common_mesh(module, site, shardings)
    entering, leaving = shardings[: len(operands)], shardings[len(operands) :]
    manual = manual_computation(mesh, call.operands, entering, call.results.types, leaving, site.manual)
    block = ir.Block.create_at_start(manual.regions[0], function.attributes["function_type"].value.inputs)
    with ir.InsertionPoint(block):
        ir.Operation.create("sdy.return", [], _call(function, block.arguments))
    return list(manual.results)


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


def _between_manual_borders(
    call: ir.Operation, function: ir.Operation, operands: list[str], results: list[str]
) -> list[ir.Value]:
    """The form that a manual region has with Shardy off."""

    def marker(target: str, x: ir.Value, type_: ir.Type, sharding: str) -> ir.Value:
        attributes = {"call_target_name": ir.StringAttr.get(target), HLO: ir.StringAttr.get(sharding)}
        return ir.Operation.create("stablehlo.custom_call", [type_], [x], attributes).result

    shards = [
        marker("SPMDFullToShardShape", marker("Sharding", x, x.type, sharding), type_, "{manual}")
        for x, sharding, type_ in zip(call.operands, operands, function.attributes["function_type"].value.inputs)
    ]
    return [
        marker("SPMDShardToFullShape", marker("Sharding", x, x.type, "{manual}"), type_, sharding)
        for x, sharding, type_ in zip(_call(function, shards), results, call.results.types)
    ]
