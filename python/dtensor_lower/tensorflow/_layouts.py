"""The layouts that a user gives, as Shardy's annotations on a module."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dtensor_dialect._jaxlib import ir, sdy
from dtensor_dialect.errors import Error
from dtensor_dialect.layout import Layout, Wildcard
from dtensor_dialect.mesh import Mesh
from dtensor_lower.runtime.tensorflow import tf

DimAxes = tuple[tuple[str, ...], ...]
"""The mesh axes of each dimension."""

_SYMBOL = "mesh"


def leaf_axes(values: Any, layouts: Any, mesh: Mesh, where: str) -> list[DimAxes | None]:
    """The layout of each leaf of a nest of values, if it has one. One layout for a nest holds for all its leaves."""
    if not tf.nest.is_nested(values):
        if isinstance(values, tf.Tensor | tf.Variable):
            return [None if layouts is None else _axes(layouts, len(values.shape), mesh, where)]
        return [None] * len(tf.nest.flatten(values, expand_composites=True))
    keys = sorted(values) if isinstance(values, Mapping) else range(len(values))
    if layouts is None or _is_one_layout(layouts):
        layouts = dict.fromkeys(keys, layouts)
    elif list(keys) != (sorted(layouts) if isinstance(layouts, Mapping) else list(range(len(layouts)))):
        expected = f"the keys {list(keys)}" if isinstance(values, Mapping) else f"{len(keys)} entries"
        raise Error(f"{where} is {layouts!r}; expected one layout, or {expected}")
    return [axes for key in keys for axes in leaf_axes(values[key], layouts[key], mesh, f"{where}[{key!r}]")]


def _is_one_layout(layout: Any) -> bool:
    if isinstance(layout, list | tuple):
        return not layout or any(isinstance(item, str) for item in layout)
    return not isinstance(layout, Mapping)


def _axes(layout: Any, rank: int, mesh: Mesh, where: str) -> DimAxes:
    if hasattr(layout, "sharding_specs"):  # one of TensorFlow's
        layout = Layout.parse(layout.to_string())
    if isinstance(layout, Layout):
        if (layout.mesh.names, layout.mesh.sizes, layout.mesh.ids) != (mesh.names, mesh.sizes, mesh.ids):
            raise Error(f"{where} is on the mesh {layout.mesh}; expected {mesh}")
        if layout.kind != "static" or any(isinstance(spec, Wildcard) for spec in layout.specs):
            raise Error(f"{where} is {layout}; expected an axis or `unsharded` for each dimension")
        layout = layout.specs
    if not isinstance(layout, list | tuple) or len(layout) > rank:
        raise Error(f"{where} is {layout!r}; expected a Layout, or a tuple of at most {rank} axis names or None")
    dims: list[tuple[str, ...]] = [()] * rank
    for dim, spec in enumerate(layout):
        if spec is not None and spec != "unsharded":
            dims[dim] = tuple(spec) if isinstance(spec, list | tuple) else (spec,)
    used = [axis for axes in dims for axis in axes]
    for axis in used:
        if axis not in mesh.names or used.count(axis) > 1:
            raise Error(f"{where} is {layout!r}; expected each of the axes {list(mesh.names)} at most once")
    return tuple(dims)


def annotate(
    module: ir.Module, mesh: Mesh, arguments: Sequence[DimAxes | None], results: Sequence[DimAxes | None]
) -> None:
    """Declares the mesh, and the shardings of `@main`. Partition `p` is then the mesh's position `p`."""
    with module.context, module.operation.location:
        grid = sdy.MeshAttr.get([sdy.MeshAxisAttr.get(name, size) for name, size in zip(mesh.names, mesh.sizes)])
        attributes = {"sym_name": ir.StringAttr.get(_SYMBOL), "mesh": grid}
        ir.Operation.create("sdy.mesh", attributes=attributes, ip=ir.InsertionPoint.at_block_begin(module.body))
        main = ir.SymbolTable(module.operation)["main"]
        main.attributes["arg_attrs"] = ir.ArrayAttr.get([*map(_annotation, arguments)])
        main.attributes["res_attrs"] = ir.ArrayAttr.get([*map(_annotation, results)])


def _annotation(dims: DimAxes | None) -> ir.Attribute:
    if dims is None:
        return ir.DictAttr.get({})
    closed = [sdy.DimensionShardingAttr.get([*map(sdy.AxisRefAttr.get, axes)], is_closed=True) for axes in dims]
    return ir.DictAttr.get({"sdy.sharding": sdy.TensorShardingAttr.get(_SYMBOL, closed)})
