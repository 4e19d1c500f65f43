"""Reads and checks the `tf.DTensor*` ops. Everything here raises ValueError, which the caller locates.

Users' tests match the messages about layouts, so those keep TensorFlow's wording.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import read_layout, read_mesh, read_string, read_table
from dtensor_dialect.collective import DYNAMIC, Collective, Kind, Tiling, reduction_named
from dtensor_dialect.groups import Groups
from dtensor_dialect.layout import Layout, Wildcard, spec_text
from dtensor_dialect.mesh import Mesh

KINDS: dict[str, Kind] = {
    "tf.DTensorAllReduce": "all_reduce",
    "tf.DTensorReduceScatter": "reduce_scatter",
    "tf.DTensorAllGather": "all_gather",
    "tf.DTensorAllScatter": "all_scatter",
    "tf.DTensorAllToAll": "all_to_all",
}
# TensorFlow's other ops for DTensor. No pass here lowers them.
OTHER_OPS = (
    "tf.CopyToMesh",
    "tf.CopyToMeshGrad",
    "tf.DTensorLayout",
    "tf.DTensorRecv",
    "tf.DTensorRestoreV2",
    "tf.DTensorSend",
    "tf.DTensorSetGlobalTPUArray",
    "tf.DTensorShardedPrefix",
    "tf.RelayoutLike",
)
# The constant operands that follow the data.
CONSTANTS: dict[Kind, tuple[str, ...]] = {
    "all_reduce": ("group_assignment",),
    "reduce_scatter": ("group_assignment", "scatter_dimension"),
}


def attribute_names(kind: Kind) -> tuple[str, ...]:
    if kind in CONSTANTS:
        return ("_layout", "reduce_op", "device_type")
    return ("_layout", "input_layout", "output_layout")


def result_layout(attribute: Any) -> Layout | None:
    """The layout in an op's `_layout`, unless it is missing or empty."""
    if isinstance(attribute, ir.ArrayAttr):
        attribute = attribute[0] if len(attribute) else None
    layout = None if attribute is None else read_layout(attribute, "_layout")
    return layout if layout and layout.mesh.size else None


def read(kind: Kind, fields: Mapping[str, Any], operand: ir.Type, result: ir.Type, lenient: bool) -> Collective:
    """`fields` holds the op's attributes, its constant operands, and the `_mesh` of the cluster around it."""
    name = next(name for name in KINDS if KINDS[name] == kind).removeprefix("tf.")
    try:
        layout = result_layout(fields["_layout"])
    except ValueError as error:
        raise ValueError(f"has a bad `_layout`. Malformed layout specification for {name} op found: {error}") from None
    cluster = None if fields["_mesh"] is None else read_mesh(fields["_mesh"], "_mesh")
    if kind in CONSTANTS:
        if (mesh := layout.mesh if layout else cluster) is None:
            needs = f"a {name} op must have layout specification `_layout`"
            raise ValueError(f"has no mesh; outside a cluster with a `_mesh`, {needs}")
        collective = _read_reduction(kind, fields, mesh, operand)
    else:
        source, target = (read_layout(fields[name], name) for name in ("input_layout", "output_layout"))
        collective = _read_relayout(kind, source, target)
        _check_local_shapes(source, target, operand, result)
    if not lenient:
        mesh = collective.mesh
        collective.groups.check_covers(mesh)
        if cluster and cluster.size not in (0, mesh.size):
            raise ValueError(f"runs on a mesh of {mesh.size} devices, inside a cluster of {cluster.size}")
        if layout and layout.mesh.device_type not in (None, collective.device_type):
            raise ValueError(f"runs on {collective.device_type}, but its `_layout` is on {layout.mesh.device_type}")
    return collective


def _read_reduction(kind: Kind, fields: Mapping[str, Any], mesh: Mesh, operand: ir.Type) -> Collective:
    for name in CONSTANTS[kind]:
        if fields[name] is None:
            raise ValueError(f"{name} must be a constant")
    groups = Groups(read_table(fields["group_assignment"], "group_assignment"))
    split: Tiling = ()
    if kind == "reduce_scatter":
        dims = read_table(fields["scatter_dimension"], "scatter_dimension")
        if dims.size != 1:
            raise ValueError(f"scatter_dimension has {dims.size} elements; expected one")
        split = ((dims.item(), groups.size),)
    device = read_string(fields["device_type"], "device_type")
    named = re.search(r"(?<![A-Za-z_])([A-Za-z_]++)(:\d++)?$", device.strip())
    device_type = named[1].upper() if named else mesh.device_type
    reduce_op = reduction_named(read_string(fields["reduce_op"], "reduce_op"))
    return Collective(kind, mesh, groups, None, reduce_op, split, device_type=device_type)


def _read_relayout(kind: Kind, source: Layout, target: Layout) -> Collective:
    if len(source.specs) != len(target.specs):
        raise ValueError(
            f"received input and output layouts of unequal ranks {len(source.specs)} and {len(target.specs)}"
        )
    mesh, other = source.mesh, target.mesh
    if not mesh.size or any(isinstance(spec, Wildcard) for spec in source.specs + target.specs):
        raise ValueError("needs layouts that say where each dimension lies: not empty_layout, any or match")
    if any(getattr(mesh, field) != getattr(other, field) for field in ("names", "sizes", "ids", "device_type")):
        raise ValueError("has input and output layouts on different meshes")

    joined, cut = {}, {}  # the dimension that each axis leaves, and enters
    for dim, (before, after) in enumerate(zip(source.specs, target.specs)):
        if before == after:
            continue
        if isinstance(after, str):
            if kind == "all_gather":
                raise ValueError(_more_sharded(dim, "output", spec_text(after), "input", spec_text(before)))
            cut[after] = dim
        if isinstance(before, str):
            if kind == "all_scatter":
                raise ValueError(_more_sharded(dim, "input", spec_text(before), "output", spec_text(after)))
            joined[before] = dim
    if kind == "all_to_all" and (joined.keys() != cut.keys() or set(joined.values()) & set(cut.values())):
        raise ValueError("needs layouts that differ only by moving mesh axes to unsharded dimensions")
    axes = tuple(axis for axis in mesh.names if axis in joined or axis in cut)
    split, concat = (tuple((dims[a], mesh.axis_size(a)) for a in axes if a in dims) for dims in (cut, joined))
    return Collective(kind, mesh, Groups.along(mesh, axes), axes, None, split, concat, device_type=mesh.device_type)


def _more_sharded(dim: int, finer: str, spec: str, coarser: str, other: str) -> str:
    return (
        f"dimension {dim} of {finer} layout has sharding spec {spec} "
        f"which is more sharded then the {coarser} layout spec {other}"
    )


def _check_local_shapes(source: Layout, target: Layout, operand: ir.Type, result: ir.Type) -> None:
    for side, layout, type_ in (("input", source, operand), ("output", target, result)):
        if not isinstance(type_, ir.RankedTensorType):
            return
        if len(layout.specs) != type_.rank:
            raise ValueError(f"{side} layout rank {len(layout.specs)} is not equal to {side} rank {type_.rank}")
    for dim, (before, after) in enumerate(zip(operand.shape, result.shape)):
        computed, remainder = divmod(before * source.shards(dim), target.shards(dim))
        if DYNAMIC not in (before, after) and not remainder and computed != after:
            raise ValueError(
                f"computed output shape {computed} at dimension {dim} is not equal to actual output shape {after}"
            )


def check_layout_op(attribute: Any, operands: Sequence[ir.Type]) -> None:
    """`tf.DTensorLayout` annotates a global tensor, which its layout must divide."""
    layout = read_layout(attribute)
    if len(operands) != 1:
        raise ValueError(f"has {len(operands)} operands; expected one")
    type_ = operands[0]
    if layout.kind in ("empty", "maximal") or not isinstance(type_, ir.RankedTensorType):
        return
    if str(type_.element_type).startswith("!tf_type.resource"):
        return  # the layout is that of the variable behind the handle
    if len(layout.specs) != type_.rank:
        raise ValueError(
            f"requires matching rank for layout and input, but got {len(layout.specs)} for the layout "
            f"and {type_.rank} for the input"
        )
    for dim, size in enumerate(type_.shape):
        if size != DYNAMIC and size % layout.shards(dim):
            raise ValueError(
                f"requires dimension {dim} to be divisible by sharding specified in DTensorLayout, but got dimension "
                f"size={size} is not divisible by number of shards in layout for this dimension={layout.shards(dim)}."
            )
