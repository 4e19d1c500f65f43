"""Writes Shardy's meshes and manual computations for shardings that come without a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dtensor_dialect import axes as ax
from dtensor_dialect import sdy_sharding
from dtensor_dialect._jaxlib import ir, sdy
from dtensor_dialect.axes import Axes
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding


class DeclaredMesh(NamedTuple):
    symbol: str
    mesh: SdyMesh

    def attribute(self, sharding: Sharding) -> ir.Attribute:
        return ir.Attribute.parse("#sdy.sharding" + sdy_sharding.to_text(sharding, self.mesh, self.symbol))


def declare_mesh(module: ir.Module, axes: Axes, devices: int) -> DeclaredMesh:
    """Adds a mesh that has each of these independent axes as an axis of its own."""
    axes = ax.ordered(axes + ax.complement(axes, devices))
    sizes = {f"d{i}": axis.size for i, axis in enumerate(axes)}
    ids = [] if ax.are_digits(axes) else np.argsort(ax.coordinates(axes, devices)).tolist()
    attributes = {
        "sym_name": ir.StringAttr.get("dtensor_devices"),
        "mesh": sdy.MeshAttr.get([sdy.MeshAxisAttr.get(name, size) for name, size in sizes.items()], ids),
    }
    symbols, first = ir.SymbolTable(module.operation), ir.InsertionPoint.at_block_begin(module.body)
    symbol = symbols.insert(ir.Operation.create("sdy.mesh", attributes=attributes, ip=first))  # which makes it unique
    return DeclaredMesh(symbol.value, SdyMesh(Mesh.of(sizes, ids or None)))


def manual_computation(
    mesh: DeclaredMesh,
    operands: Sequence[ir.Value],
    entering: Sequence[Sharding],
    types: Sequence[ir.Type],
    leaving: Sequence[Sharding],
    outside: Axes = (),
) -> ir.Operation:
    """An op whose region is still empty, and manual on all axes of the mesh but those that are manual `outside`."""
    names = [name for name in mesh.mesh.mesh.names if not set(mesh.mesh.axes(name)) & set(outside)]
    attributes = {
        "in_shardings": sdy.TensorShardingPerValueAttr.get([mesh.attribute(s) for s in entering]),
        "out_shardings": sdy.TensorShardingPerValueAttr.get([mesh.attribute(s) for s in leaving]),
        "manual_axes": sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name in names]),
    }
    return ir.Operation.create("sdy.manual_computation", list(types), list(operands), attributes, regions=1).operation
