"""Emits the ops that each device can run on its shards alone."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ...read.unshard import plain_constant
from ...rules.rule import Rule
from ..site import Site


def emit_local(site: Site, rule: Rule) -> Sequence[ir.Value]:
    """The original op on smaller shapes."""
    return site.clone(site.without_padding() if rule.reduced else site.operands)


def emit_identity(site: Site, rule: Rule) -> Sequence[ir.Value]:
    return site.operands


def emit_broadcast(site: Site, rule: Rule) -> Sequence[ir.Value]:
    (x,), rank = site.operands, len(site.shape)
    return [site.b.broadcast(x, site.shape, range(rank - x.type.rank, rank))]


def emit_constant(site: Site, rule: Rule) -> Sequence[ir.Value]:
    b, tensor, op = site.b, site.node.results[0].tensor, site.node.op
    if site.shape == tensor.shape:
        return [plain_constant(op, b.ip)]
    one = ir.DenseElementsAttr.get_splat(tensor.with_shape(()).type, op.attributes["value"].get_splat_value())
    return [b.broadcast(b.op("constant", [], tensor.element, value=one), site.shape, [])]


def emit_iota(site: Site, rule: Rule) -> Sequence[ir.Value]:
    b, shape, dim = site.b, site.shape, site.node.attributes["iota_dimension"]
    offset, element = b.coordinate(site.choice.axes[dim], shape[dim]), site.node.results[0].tensor.element
    if isinstance(offset, int):
        return [b.iota(shape, dim, element)]
    line = b.like("add", b.iota([shape[dim]], 0), b.broadcast(offset, [shape[dim]], []))
    return [b.broadcast(b.convert(line, element), shape, [dim])]
