"""Reads and checks the `dtensor.*` ops. Everything here raises ValueError, which the caller locates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import expect, read_int, read_mesh, read_string, read_table
from dtensor_dialect.collective import DYNAMIC, Collective, Kind, Tiling, check_pairs, reduction_named
from dtensor_dialect.groups import Groups
from dtensor_dialect.mesh import Mesh

# The attributes that each op needs besides its mesh and groups.
FIELDS: dict[Kind, tuple[str, ...]] = {
    "all_reduce": ("reduce_op",),
    "all_gather": ("dim",),
    "all_scatter": ("dim",),
    "reduce_scatter": ("dim", "reduce_op"),
    "all_to_all": ("split_dim", "concat_dim"),
    "collective_permute": ("pairs",),
    "device_id": (),
}
VARIADIC = ("all_reduce", "all_gather", "reduce_scatter")
_DIMS = ("dim", "split_dim", "concat_dim")
_READERS = {"reduce_op": read_string, "pairs": read_table}


def read(kind: Kind, attributes: Mapping[str, Any]) -> Collective:
    mesh = read_mesh(attributes["mesh"])
    axes, groups = attributes["axes"], attributes["groups"]
    if axes is not None:
        axes = tuple(read_string(axis, "axes") for axis in expect(axes, ir.ArrayAttr, "axes", "a list of axis names"))
    if groups is not None:
        groups = Groups(read_table(groups, "groups"))
    fields = {name: _READERS.get(name, read_int)(attributes[name], name) for name in FIELDS[kind]}
    return describe(kind, mesh, axes, groups, **fields)


def describe(kind: Kind, mesh: Mesh, axes: tuple[str, ...] | None, groups: Groups | None, **fields: Any) -> Collective:
    """The collective with these attributes, given as Python values."""
    if not mesh.size:
        raise ValueError("needs a mesh with devices, but got empty_mesh")
    if axes is None and groups is None and kind in ("collective_permute", "device_id"):
        axes = mesh.names
    if axes is not None and groups is None:
        groups = Groups.along(mesh, axes)
    elif axes is None and groups is not None:
        groups.check_covers(mesh)
    else:
        raise ValueError("needs exactly one of the attributes `axes` and `groups`")

    pairs: tuple[tuple[int, int], ...] = ()
    if "pairs" in fields:
        if fields["pairs"].shape[1:] != (2,):
            raise ValueError(f"pairs have shape {list(fields['pairs'].shape)}; expected [number of pairs, 2]")
        pairs = tuple(map(tuple, fields["pairs"].tolist()))
        check_pairs(pairs, groups.size)
    tilings: dict[str, Tiling] = {name: ((int(fields[name]), groups.size),) for name in _DIMS if name in fields}
    if "dim" in tilings:
        tilings["concat_dim" if kind == "all_gather" else "split_dim"] = tilings["dim"]
    split, concat = tilings.get("split_dim", ()), tilings.get("concat_dim", ())
    reduce_op = reduction_named(fields["reduce_op"]) if "reduce_op" in fields else None
    return Collective(kind, mesh, groups, axes, reduce_op, split, concat, pairs, mesh.device_type)


def check_operands(collective: Collective, types: Sequence[ir.Type]) -> list[list[int] | None]:
    """The result's shape for each operand; None for an unranked one."""
    if not types or (len(types) > 1 and collective.kind not in VARIADIC):
        expected = "one or more" if collective.kind in VARIADIC else "one"
        raise ValueError(f"has {len(types)} operands; expected {expected}")
    shapes: list[list[int] | None] = []
    for type_ in types:
        if isinstance(type_, ir.RankedTensorType):
            shapes.append(collective.result_shape(type_.shape))
        elif isinstance(type_, ir.UnrankedTensorType) and not collective.split + collective.concat:
            shapes.append(None)
        else:
            raise ValueError(f"has an operand of type {type_}; expected a ranked tensor")
        if type_.element_type != types[0].element_type:
            raise ValueError(f"has operands of {types[0].element_type} and of {type_.element_type}; expected one type")
    if collective.reduce_op:
        collective.check_element(str(types[0].element_type))
    return shapes


def check_types(collective: Collective, operands: Sequence[ir.Type], results: Sequence[ir.Type]) -> None:
    if collective.kind == "device_id":
        if operands or [str(result) for result in results] != ["tensor<i32>"]:
            raise ValueError("must have the type () -> tensor<i32>")
        return
    shapes = check_operands(collective, operands)
    if len(results) != len(operands):
        raise ValueError(f"has {len(operands)} operands but {len(results)} results; expected one result for each")
    for operand, shape, result in zip(operands, shapes, results):
        expected = operand if shape is None else ir.RankedTensorType.get(shape, operand.element_type)
        if not _compatible(expected, result):
            raise ValueError(f"has the result type {result}, but an operand of {operand} gives {expected}")


def _compatible(expected: ir.Type, found: ir.Type) -> bool:
    if not isinstance(found, ir.RankedTensorType | ir.UnrankedTensorType):
        return False
    if found.element_type != expected.element_type:
        return False
    if not (expected.has_rank and found.has_rank):
        return True
    return expected.rank == found.rank and all(a == b or DYNAMIC in (a, b) for a, b in zip(expected.shape, found.shape))
