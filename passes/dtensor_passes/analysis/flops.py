"""The arithmetic of the dots, convolutions and kernels of a per-device program."""

from __future__ import annotations

import json
import math

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import op_error

from ..planners.cost import Matmul
from ..spmd.read.op_attributes import OpAttributes
from ..spmd.rules.custom import Registered
from ..user_rules import Shapes
from .sizes import bytes_of

MATMULS = frozenset(("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution", "chlo.ragged_dot"))


def matmul_of(op: ir.Operation, known: dict[ir.Attribute, object]) -> Matmul | None:
    """None unless the op is a product, or a kernel whose FLOPs are stated. `known` caches attributes among calls."""
    name, count = op.name, len(op.operands)
    if name.startswith("stablehlo.") and name not in MATMULS and name != "stablehlo.custom_call":
        return None
    tensors = [*op.operands, *op.results]
    if not tensors or (touched := sum(map(bytes_of, tensors))) == math.inf:
        return None
    attributes, shapes = OpAttributes(op, known), [tuple(value.type.shape) for value in tensors]
    elements = tuple(map(math.prod, shapes))
    bits = int(8 * bytes_of(tensors[0]) / max(1, elements[0]))
    if name in MATMULS:
        return Matmul(2 * _products(name, attributes, shapes), touched, bits, elements)
    if (registered := Registered.of(name, attributes)) and registered.rule.flops:
        try:
            return Matmul(registered.flops(shapes[:count], shapes[count:]), touched, bits, elements)
        except ValueError as error:
            raise op_error(op, str(error)) from error
    if attributes.get("call_target_name") == "tpu_custom_call":
        return _pallas_estimate(attributes.get("backend_config"), bits)
    return None


def _products(name: str, attributes: OpAttributes, shapes: Shapes) -> int:
    """How many multiplications the op takes."""
    lhs, rhs, result = shapes[0], shapes[1], shapes[-1]
    if name == "stablehlo.dot":
        return math.prod(lhs) * math.prod(rhs[1:])
    if name == "stablehlo.convolution":
        features = rhs[attributes["dimension_numbers"]["kernel_output_feature_dimension"]]
        holes = math.prod(attributes.get("lhs_dilation", ()))  # The zeros of a dilated input are skipped.
        return math.prod(result) * math.prod(rhs) // max(1, features * holes)
    numbers = attributes.get("dot_dimension_numbers") or attributes["ragged_dot_dimension_numbers"]
    shared = numbers["rhs_batching_dimensions"] + numbers["rhs_contracting_dimensions"]
    shared += numbers.get("rhs_group_dimensions", ())
    return math.prod(lhs) * math.prod(size for d, size in enumerate(rhs) if d not in shared)


def _pallas_estimate(config: object, bits: int) -> Matmul | None:
    """Pallas writes the `cost_estimate` of a TPU kernel into the call's JSON configuration."""
    try:
        estimate = json.loads(str(config))["custom_call_config"]["cost_estimate"]
        flops, touched = float(estimate["flops"]), float(estimate["bytes_accessed"])
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
    return Matmul(flops, touched, bits) if 0 <= flops < math.inf and 0 <= touched < math.inf else None
