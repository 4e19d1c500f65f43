"""Attributes as plain Python data.

    array<i64: 1, 2>                        (1, 2)
    dense<[[0, 1]]> : tensor<1x2xi64>       ((0, 1),)
    #stablehlo<fft_type RFFT>               "RFFT"
    #stablehlo.dot<lhs_contracting_…>       {"lhs_contracting_dimensions": (1,), …}

All values are hashable. An attribute of a kind that has no typed class is given as its text.
"""

from __future__ import annotations

import math
from typing import Any

from dtensor_dialect._jaxlib import chlo, ir, sdy, stablehlo

_MOST_LISTED = 1 << 22
_SCALARS = (ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr, ir.FlatSymbolRefAttr)
_ARRAYS = (
    ir.DenseBoolArrayAttr,
    ir.DenseI8ArrayAttr,
    ir.DenseI16ArrayAttr,
    ir.DenseI32ArrayAttr,
    ir.DenseI64ArrayAttr,
    ir.DenseF32ArrayAttr,
    ir.DenseF64ArrayAttr,
)
_ENUMS = (
    stablehlo.ComparisonDirectionAttr,
    stablehlo.ComparisonTypeAttr,
    stablehlo.FftTypeAttr,
    stablehlo.PrecisionAttr,
    stablehlo.RngAlgorithmAttr,
    stablehlo.RngDistributionAttr,
    stablehlo.TransposeAttr,
)
_RECORDS = (
    stablehlo.ChannelHandle,
    stablehlo.ConvDimensionNumbers,
    stablehlo.DotDimensionNumbers,
    stablehlo.GatherDimensionNumbers,
    stablehlo.OutputOperandAlias,
    stablehlo.ScatterDimensionNumbers,
    chlo.RaggedDotDimensionNumbers,
    sdy.DimMappingAttr,
    sdy.OpShardingRuleAttr,
    sdy.TensorMappingAttr,
)


class Record(dict[str, Any]):
    """The entries of a dictionary attribute, or the fields of a structured one. It is shared, and never changed."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def plain(attr: Any, known: dict[ir.Attribute, Any] | None = None) -> Any:
    """An attribute, or a field of one, as Python data. Callers share `known`, so that each is converted once."""
    if not isinstance(attr, ir.Attribute):
        return tuple(map(plain, attr)) if isinstance(attr, list) else attr
    known = {} if known is None else known
    if (found := known.get(attr)) is None:
        found = known[attr] = _converted(attr, known)
    return found


def _converted(attr: ir.Attribute, known: dict[ir.Attribute, Any]) -> Any:
    if isinstance(attr, _ARRAYS):
        return tuple(attr)
    if isinstance(attr, ir.ArrayAttr):
        return tuple([_entry(attr, i, known) for i in range(len(attr))])
    if isinstance(attr, _SCALARS):
        return attr.value
    if isinstance(attr, ir.StringAttr):
        return attr.value_bytes.decode(errors="surrogateescape")
    if isinstance(attr, ir.UnitAttr):
        return True
    if isinstance(attr, ir.DictAttr):
        return Record({(name := attr[i].name): _entry(attr, name, known) for i in range(len(attr))})
    if isinstance(attr, ir.DenseIntElementsAttr) and _is_table(attr.type):
        return _nested(tuple(attr), attr.type.shape)
    for kind in _ENUMS:
        if kind.isinstance(attr):
            return kind(attr).value
    for kind in _RECORDS:
        if kind.isinstance(attr):
            fields = (name for name, member in vars(kind).items() if isinstance(member, property))
            return Record({name: plain(getattr(kind(attr), name)) for name in fields})
    return str(attr)


def _entry(holder: Any, key: int | str, known: dict[ir.Attribute, Any]) -> Any:
    """Of an array, a dictionary or an op. The bindings cannot hand out dense complex numbers, and abort if they meet
    them while iterating. The holder's text stands for those."""
    is_op = not isinstance(holder, ir.Attribute)
    try:
        attr = (holder.attributes if is_op else holder)[key]
    except TypeError:
        return holder.get_asm(use_local_scope=True, assume_verified=True) if is_op else str(holder)
    return plain(attr, known)


def _is_table(type_: ir.Type) -> bool:
    """Whether the bindings can list its integers. A short text can stand for more of them than memory holds."""
    element = type_.element_type
    is_listed = isinstance(element, ir.IntegerType) and element.width in (1, 8, 16, 32, 64)
    return is_listed and math.prod(filter(None, type_.shape)) <= _MOST_LISTED


def _nested(flat: tuple[int, ...], shape: list[int]) -> Any:
    if not shape:
        return flat[0]
    length = len(flat) // max(shape[0], 1)
    return tuple(_nested(flat[i * length : (i + 1) * length], shape[1:]) for i in range(shape[0]))


def plain_attributes(op: ir.Operation, known: dict[ir.Attribute, Any]) -> dict[str, Any]:
    return {name: _entry(op, name, known) for name in op.attributes}
