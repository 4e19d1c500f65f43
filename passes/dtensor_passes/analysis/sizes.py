"""How large a value of the IR is."""

from __future__ import annotations

import math

from dtensor_dialect._jaxlib import ir


def bytes_of(value: ir.Value) -> float:
    """Infinite unless the value is a tensor of a static shape."""
    type_ = value.type
    if not isinstance(type_, ir.RankedTensorType) or not type_.has_static_shape:
        return math.inf
    element, parts = type_.element_type, 1
    if isinstance(element, ir.ComplexType):
        element, parts = element.element_type, 2
    if not isinstance(element, ir.IntegerType | ir.FloatType):
        return math.inf
    return math.prod(type_.shape) * parts * -(-element.width // 8)
