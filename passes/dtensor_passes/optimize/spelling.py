"""Builds a described collective in the spelling of the ops that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dtensor_dialect import ops, tf_spelling
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.attributes import layout_attr, read_layout, table_attr
from dtensor_dialect.collective import Collective, Tiling
from dtensor_dialect.groups import Groups
from dtensor_dialect.layout import Layout
from dtensor_dialect.mesh import Mesh

from .program import CollectiveSite

_TF_NAMES = {kind: name for name, kind in tf_spelling.KINDS.items()}


@functools.lru_cache(1024)
def named_axes(mesh: Mesh, groups: Groups) -> tuple[str, ...] | None:
    """The mesh axes that give these groups, if any do."""
    coordinates = np.unravel_index(groups.table[0], mesh.sizes)
    periods = {name: int(np.argmax(along != along[0])) for name, along in zip(mesh.names, coordinates)}
    axes = tuple(sorted((name for name in periods if periods[name]), key=lambda name: -periods[name]))
    return axes if Groups.along(mesh, axes) == groups else None


def build_dtensor(chain: Sequence[Collective], x: ir.Value, before_op: ir.Operation) -> list[ir.Operation]:
    built, ip = [], ir.InsertionPoint(before_op)
    for c in chain:
        dims = [dim for dim, _ in c.split + c.concat]
        fields: dict[str, object] = dict(zip(("split_dim", "concat_dim") if c.kind == "all_to_all" else ("dim",), dims))
        if c.reduce_op:
            fields["reduce_op"] = c.reduce_op
        if c.kind == "collective_permute":
            fields["pairs"] = c.pairs
        axes = named_axes(c.mesh, c.groups)
        x = getattr(ops, c.kind)(x, c.mesh, axes, groups=c.groups if axes is None else None, ip=ip, **fields)
        built.append(x.owner.operation)
    return built


def tf_can_spell(c: Collective) -> bool:
    """Reductions take any groups. The other ops take layouts, which hold one whole mesh axis for each dimension."""
    if c.kind in tf_spelling.CONSTANTS:
        return True
    if c.kind == "collective_permute":
        return False
    axes = named_axes(c.mesh, c.groups) or ()
    sizes = [c.mesh.axis_size(axis) for axis in axes]
    in_order = list(axes) == sorted(axes, key=c.mesh.names.index)
    return in_order and all([n for _, n in tiling if n > 1] == sizes for tiling in (c.split, c.concat) if tiling)


def build_tf(
    chain: Sequence[Collective], x: ir.Value, old: Sequence[CollectiveSite], before_op: ir.Operation
) -> list[ir.Operation]:
    """Builds `chain` in place of the `old` ops. Layouts follow backwards from the last one's, if that has the rank."""
    final = old[-1].op.attributes
    layout = read_layout(final["output_layout"]) if "output_layout" in final else None
    layouts: list[tuple[Layout, Layout]] = []
    for collective in reversed(chain):
        layouts.insert(0, _layouts(collective, x.type.rank, layout))
        layout = layouts[0][0]
    built, ip = [], ir.InsertionPoint(before_op)
    for c, (before, after) in zip(chain, layouts):
        operands, attributes = [x], {"_layout": ir.ArrayAttr.get([ir.StringAttr.get(str(after))])}
        if c.kind in tf_spelling.CONSTANTS:
            origin = next(site for site in old if site.collective.reduce_op)
            reusable = origin is old[0] and origin.collective.groups == c.groups
            operands.append(origin.op.operands[1] if reusable else tf_constant(c.groups.table, ip))
            operands += [tf_constant(dim, ip) for dim, _ in c.split]
            attributes["device_type"] = origin.op.attributes["device_type"]
            attributes["reduce_op"] = ir.StringAttr.get(c.reduce_op)
        else:
            attributes |= {"input_layout": layout_attr(before), "output_layout": layout_attr(after)}
        result = ir.RankedTensorType.get(c.result_shape(x.type.shape), x.type.element_type)
        built.append(ir.Operation.create(_TF_NAMES[c.kind], [result], operands, attributes, ip=ip))
        x = built[-1].result
    return built


def _layouts(c: Collective, rank: int, result: Layout | None) -> tuple[Layout, Layout]:
    """The operand's and the result's layout. Dimensions that take no part keep their spec in `result`."""
    axes = named_axes(c.mesh, c.groups) or ()
    moved = {dim for dim, _ in c.split + c.concat}
    known = result.specs if result and len(result.specs) == rank else (None,) * rank
    others = [
        spec if d not in moved and spec in c.mesh.names and spec not in axes else None for d, spec in enumerate(known)
    ]

    def with_tiles(tiling: Tiling) -> Layout:
        dims = [dim for dim, count in tiling if count > 1]
        placed = dict(zip(dims, axes)) if len(dims) == len(axes) else {}
        return Layout(tuple(placed.get(d, spec) for d, spec in enumerate(others)), c.mesh)

    return with_tiles(c.concat), with_tiles(c.split)


def tf_constant(values: object, ip: ir.InsertionPoint) -> ir.Value:
    value = table_attr(np.asarray(values, np.int64), np.int32)
    return ir.Operation.create("tf.Const", [value.type], [], {"value": value}, ip=ip).result


@functools.lru_cache(1024)
def in_order_of(c: Collective, mesh: Mesh) -> Collective:
    """The same collective on `mesh`, which has its devices, if their order differs."""
    if c.mesh.ids == mesh.ids:
        return c
    position = {id_: index for index, id_ in enumerate(mesh.ids)}
    moved = np.array([position[id_] for id_ in c.mesh.ids])
    return replace(c, mesh=mesh, groups=Groups(moved[c.groups.table]), axes=None)
