"""Makes the MLIR op of a node: a copy of its source, or a new op for a node that was built."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dtensor_dialect._jaxlib import ir, stablehlo
from dtensor_dialect.attributes import int_attr

from ... import cudnn
from ...emit.local import element_of
from ...emit.stablehlo import HloOps, array, pairs_attr
from ...planners.pending import COMBINER_OPS
from ..graph import Node
from ..read.originals import Originals


def clone(
    b: HloOps,
    originals: Originals,
    node: Node,
    operands: Sequence[ir.Value],
    types: Sequence[ir.Type],
    attrs: dict[str, Any],
) -> list[ir.Value]:
    """The node's op without its annotations, on other operands, with other result types and some other attributes."""
    if node.edits:
        attrs = _edits(node) | attrs
    if node.is_built:
        return _built(b, node, operands, types, attrs)
    if node.name == "stablehlo.custom_call" and node.attributes["call_target_name"] in cudnn.TARGETS:
        config = cudnn.resized(node.attributes["backend_config"], types[0].shape)
        attrs = attrs | {"backend_config": ir.StringAttr.get(config)}
    op, source = originals.op(node), node.source
    assert source
    is_bare = len(source.attributes) == len(node.annotations) and not node.reducers and node.name == source.name
    if is_bare and len(types) == 1:  # as most ops are; building one is quicker than editing a copy
        return [ir.Operation.create(source.name, types, operands, attrs, loc=op.location, ip=b.ip).result]
    op = op.clone(b.ip)
    inputs, outputs, attributes = op.operands, op.results, op.attributes
    for i, x in enumerate(operands):
        inputs[i] = x
    for name in node.annotations:
        del attributes[name]
    for name, attr in attrs.items():
        attributes[name] = attr
    results = []
    for i, type_ in enumerate(types):
        results.append(result := outputs[i])
        result.set_type(type_)
    return results


def attributes_of(originals: Originals, node: Node) -> dict[str, ir.Attribute]:
    """Those that the node's per-device op has."""
    written = {} if node.is_built else originals.op(node).attributes
    return {name: written[name] for name in written if name not in node.annotations} | _edits(node)


def _built(
    b: HloOps, node: Node, operands: Sequence[ir.Value], types: Sequence[ir.Type], attrs: dict[str, Any]
) -> list[ir.Value]:
    op = ir.Operation.create(node.name, types, operands, attrs, regions=len(node.reducers), loc=b.loc, ip=b.ip)
    for region, reduction in zip(op.regions, node.reducers):
        assert reduction
        b.reducer(region, COMBINER_OPS[reduction], element_of(op.result))
    return list(op.results)


def _edits(node: Node) -> dict[str, ir.Attribute]:
    """Names that start with `$` or `sdy.` are only for the rules."""
    return {name: _encoded(name, data) for name, data in node.edits.items() if not name.startswith(("$", "sdy."))}


def _encoded(name: str, data: Any) -> ir.Attribute:
    """The inverse of `analysis.attributes.plain`, for the attributes that built nodes have."""
    if name == "comparison_direction":
        return ir.Attribute.parse(f"#stablehlo<comparison_direction {data}>")
    if name == "channel_handle":
        return ir.Attribute.parse(f"#stablehlo.channel_handle<handle = {data['handle']}, type = {data['type']}>")
    if name == "dot_dimension_numbers":
        return stablehlo.DotDimensionNumbers.get(**{key: list(dims) for key, dims in data.items()})
    if name == "dimension_numbers":
        return stablehlo.GatherDimensionNumbers.get(**data)
    if name == "source_target_pairs":
        return pairs_attr(data)
    if isinstance(data, bool):
        return ir.BoolAttr.get(data)
    if isinstance(data, int):
        return int_attr(data)
    if isinstance(data, str):
        return ir.StringAttr.get(data)
    if isinstance(data, Mapping):
        return ir.DictAttr.get({key: _encoded(key, entry) for key, entry in data.items()})
    if all(isinstance(entry, int) for entry in data):
        return array(data)
    return ir.ArrayAttr.get([_encoded("", entry) for entry in data])
