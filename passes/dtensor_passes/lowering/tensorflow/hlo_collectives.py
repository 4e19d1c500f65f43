"""Respells the StableHLO collectives of the input, such as those of a `shard_map`, as `dtensor.*` ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from dtensor_dialect import ops
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import read_table
from dtensor_dialect.edit import replace_op
from dtensor_dialect.errors import Error, op_error
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.replica_groups import GROUPED, channel_of, device_counts, tabulate_replica_groups
from dtensor_dialect.walk import ops_named

# The attributes of each `dtensor` op, by the names that StableHLO gives them.
_DIMS = {
    "all_reduce": {},
    "all_gather": {"dim": "all_gather_dim"},
    "reduce_scatter": {"dim": "scatter_dimension"},
    "all_to_all": {"split_dim": "split_dimension", "concat_dim": "concat_dimension"},
    "collective_permute": {},
}
_NUMERIC = {"add": "Add", "multiply": "Mul", "minimum": "Min", "maximum": "Max"}
_BOOLEAN = {"add": "Any", "maximum": "Any", "or": "Any", "multiply": "All", "minimum": "All", "and": "All"}


def import_collectives(module: ir.Module) -> None:
    """The devices are the module's partitions, or else its replicas."""
    found = ops_named(module, {f"stablehlo.{name}" for name in (*_DIMS, "partition_id", "replica_id")})
    replicas, partitions = device_counts(module)
    if replicas > 1 and partitions > 1:
        message = f"the module has {replicas} replicas of {partitions} partitions; target=tf takes only one of the two"
        raise Error(message, module.operation.location)
    mesh = Mesh.of({"devices": replicas * partitions})
    for op in found:
        if op.name in GROUPED:
            tabulate_replica_groups(op, module.operation)
        try:
            with ir.InsertionPoint(op), op.location:
                results = _respelled(op, mesh, "replica" if replicas > 1 else "partition")
        except ValueError as error:
            raise op_error(op, str(error)) from None
        for old, new in zip(op.results, results):
            if old.type != new.type:
                raise op_error(op, f"gives {old.type}, but on TensorFlow it would give {new.type}")
        replace_op(op, results)


def _respelled(op: ir.Operation, mesh: Mesh, devices_are: str) -> list[ir.Value]:
    kind, attributes = op.name.removeprefix("stablehlo."), op.attributes
    if kind == f"{devices_are}_id":
        return [ir.Operation.create("stablehlo.convert", op.results.types, [ops.device_id(mesh)]).result]
    if kind.endswith("_id"):
        zero = {"value": ir.Attribute.parse("dense<0> : tensor<ui32>")}
        return [ir.Operation.create("stablehlo.constant", op.results.types, [], zero).result]

    # StableHLO's rule: without a channel the table lists replicas. With one it lists partitions for these two kinds,
    # and for the others replicas with all their partitions, or with `use_global_device_ids` single devices.
    has_channel = channel_of(op) > 0
    by_partition = has_channel and kind in ("all_to_all", "collective_permute")
    names_devices = "use_global_device_ids" in attributes or by_partition == (devices_are == "partition")
    everyone = np.arange(mesh.size)[None]
    fields: dict[str, Any] = {name: attributes[theirs].value for name, theirs in _DIMS[kind].items()}
    if kind == "collective_permute":
        pairs = read_table(attributes["source_target_pairs"], "source_target_pairs")
        fields["pairs"] = pairs if names_devices or not pairs.size else np.repeat(everyone.T, 2, axis=1)
    elif names_devices:
        table = read_table(attributes["replica_groups"], "replica_groups")
        fields["groups"] = table if table.size else everyone
    else:  # among the one replica's partitions, or within one device
        fields["groups"] = everyone if has_channel and not by_partition else everyone.T
    if len(op.regions):
        fields["reduce_op"] = _reduction(op.regions[0].blocks[0])
    return [getattr(ops, kind)(x, mesh, **fields) for x in op.operands]


def _reduction(block: ir.Block) -> str:
    *body, last = (view.operation for view in block)
    names = _BOOLEAN if str(block.arguments[0].type) == "tensor<i1>" else _NUMERIC
    name = body[0].name.removeprefix("stablehlo.") if len(body) == 1 else None
    if name in names and set(body[0].operands) == set(block.arguments) and last.operands[0] == body[0].result:
        return names[name]
    raise ValueError(f"has a reducer that TensorFlow's kernels lack; expected one op of {', '.join(names)}")
