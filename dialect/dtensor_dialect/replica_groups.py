"""The devices of StableHLO's own collectives: a module's replicas and partitions, an op's channel and its groups."""

from __future__ import annotations

from collections.abc import Iterable

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir, sdy, stablehlo
from dtensor_dialect.attributes import table_attr
from dtensor_dialect.errors import Error, op_error
from dtensor_dialect.limits import MAX_DEVICES
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sdy_sharding import SdyMesh, axes_named

_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_broadcast", "collective_reduce")
GROUPED = {f"stablehlo.{kind}" for kind in _KINDS}


def device_counts(module: ir.Module) -> tuple[int, int]:
    """The module's replicas, and the partitions of each."""

    def count(name: str) -> int:
        stated = module.operation.attributes.get(name)
        if stated is not None and not (isinstance(stated, ir.IntegerAttr) and 1 <= stated.value <= MAX_DEVICES):
            raise Error(f"{name} is {stated}; expected an integer from 1 to {MAX_DEVICES}", module.operation.location)
        return 1 if stated is None else stated.value

    return count("mhlo.num_replicas"), count("mhlo.num_partitions")


def channel_of(op: ir.Operation) -> int:
    """The number of the op's channel, or 0 if it has none."""
    handle = op.attributes.get("channel_handle")
    if handle is None:
        return 0
    if op.name.startswith("mhlo."):
        from jaxlib.mlir.dialects import mhlo

        return mhlo.ChannelHandle(handle).handle
    return stablehlo.ChannelHandle(handle).handle


def tabulate_replica_groups(op: ir.Operation, module: ir.Operation) -> None:
    """Turns groups that name mesh axes, as JAX writes them since 0.12, into a table. `op` is one of `GROUPED`."""
    if isinstance(attr := op.attributes["replica_groups"], ir.DenseIntElementsAttr):
        return
    try:
        groups = stablehlo.ReplicaGroupMeshAxesAttr(attr)
        mesh = _mesh(module, groups.mesh)
        op.attributes["replica_groups"] = table_attr(
            groups_along(mesh, [axes_named([one], mesh, stablehlo) for one in groups.axes])
        )
    except (ValueError, KeyError) as error:
        raise op_error(op, f"has replica groups that cannot be read: {error}") from None


def groups_along(mesh: SdyMesh, parts: Iterable[ax.Axes]) -> ax.Table:
    """The groups of devices that differ only along these parts of the mesh, of which the first is the most major."""
    axes = sum(parts, ())
    rest = tuple(axis for name in mesh.mesh.names for axis in mesh.axes(name) if axis not in axes)
    return ax.groups(axes, rest, mesh.mesh.size)


def _mesh(module: ir.Operation, attr: ir.Attribute) -> SdyMesh:
    """`attr` is StableHLO's mesh or Shardy's, or the name of an op that has one."""
    if isinstance(attr, ir.FlatSymbolRefAttr):
        attr = ir.SymbolTable(module)[attr.value].attributes["mesh"]
    dialect = sdy if sdy.MeshAttr.isinstance(attr) else stablehlo
    mesh = dialect.MeshAttr(attr)
    sizes = {axis.name: axis.size for axis in map(dialect.MeshAxisAttr, mesh.axes)}
    return SdyMesh(Mesh.of(sizes, list(mesh.device_ids or ()) or None))
