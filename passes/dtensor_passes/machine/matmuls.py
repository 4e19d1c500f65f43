"""The arithmetic of dots, convolutions and kernels that declare theirs."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..planners.cost import FILLED, Matmul
from ..planners.dtypes import Dtype
from .tasks import ComputeTask

MATMULS = frozenset(("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution", "chlo.ragged_dot"))
_ALGORITHM = re.compile(r"lhs_precision_type = (?P<type>[bt]?f(?P<bits>\d+)).*primitive_operations = (?P<passes>\d+)")


def matmul_in(task: ComputeTask) -> Matmul | None:
    """None unless the task is a product, or a kernel whose FLOPs are known."""
    shards, flops = [buffer.shard for buffer in (*task.reads, *task.writes)], task.flops
    if not shards:
        return None
    name, attributes, touched = task.name, task.attributes, sum(shard.size for shard in shards)
    if flops is None and name in MATMULS:
        flops = 2 * _products(name, attributes, [shard.shape for shard in shards])
    if flops is not None:
        elements = tuple(math.prod(shard.shape) for shard in shards)
        if name not in MATMULS:
            return _typed(Matmul(flops, touched, 0, elements, is_kernel=True), shards[0].dtype, attributes)
        widest = max(shards[0].dtype, shards[1].dtype, key=lambda dtype: dtype.bits)
        return _typed(Matmul(flops, touched, 0, elements), widest, attributes)
    target = attributes.get("call_target_name", "") if name == "stablehlo.custom_call" else ""
    try:
        if target == "tpu_custom_call":
            flops, touched = _pallas_estimate(attributes.get("backend_config"))
        elif target.startswith("__cudnn$fmha"):
            flops = attention_flops(target, attributes.get("backend_config"), math.prod(shards[0].shape))
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    if flops is None or not (0 <= flops < math.inf and 0 <= touched < math.inf):
        return None
    floats = [shard.dtype for shard in shards if shard.dtype.kind == "float"]  # The first operands may be indices.
    return _typed(Matmul(flops, touched, 0, is_kernel=True), (floats or [shards[0].dtype])[0], attributes)


def _typed(matmul: Matmul, dtype: Dtype, attributes: Mapping[str, Any]) -> Matmul:
    """Says in which arithmetic the product is taken, by its operands' type and the precision that it asks for."""
    if algorithm := _ALGORITHM.search(attributes.get("algorithm", "")):
        bits, passes = int(algorithm["bits"]), int(algorithm["passes"])
        arithmetic = {"f32": "highest", "f8": "f8"}.get(algorithm["type"], "")
        return matmul._replace(bits=bits, arithmetic=arithmetic, passes=passes)
    arithmetic = ""
    if dtype.itemsize == 1:
        arithmetic = "f8" if dtype.kind == "float" else "i8"
    elif dtype.name == "f32":
        precisions = attributes.get("precision_config", ())
        arithmetic = next((name.lower() for name in ("HIGHEST", "HIGH") if name in precisions), "")
    return matmul._replace(bits=8 * dtype.itemsize, arithmetic=arithmetic)


def is_vector_product(task: ComputeTask) -> bool:
    """Whether a dot has only one row or one column. XLA makes it a sum, which can compute its operands itself."""
    if task.name != "stablehlo.dot_general" or "dot_dimension_numbers" not in task.attributes:
        return False
    shapes = [buffer.shard.shape for buffer in (*task.reads, *task.writes)]
    return _products(task.name, task.attributes, shapes) in map(math.prod, shapes[:2])


def rounds_to_half(task: ComputeTask) -> bool:
    """Whether a dot asks for an algorithm that takes its operands in 16 bits, whatever their type."""
    algorithm = _ALGORITHM.search(task.attributes.get("algorithm", ""))
    return bool(algorithm and algorithm["bits"] == "16" and algorithm["passes"] == "1")


def _products(name: str, attributes: Mapping[str, Any], shapes: Sequence[Sequence[int]]) -> int:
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
    products = math.prod(lhs) * math.prod(size for d, size in enumerate(rhs) if d not in shared)
    if isinstance(filled := attributes.get(FILLED), int) and products:
        return products // lhs[numbers["lhs_ragged_dimensions"][0]] * filled
    return products


def _pallas_estimate(config: object) -> tuple[float, int]:
    """The FLOPs and the bytes. Pallas writes the `cost_estimate` of a TPU kernel into the call's JSON configuration."""
    estimate = json.loads(str(config))["custom_call_config"]["cost_estimate"]
    return float(estimate["flops"]), int(estimate["bytes_accessed"])


def attention_flops(target: str, config: object, query_elements: int) -> float:
    """Of cuDNN's flash attention: two products, or five for the gradient, less the blocks that its mask hides."""
    settings = json.loads(str(config))["cudnn_fmha_backend_config"]
    keys = int(settings["intermediate_tensor_shape"]["dimensions"][-1])
    window = min(keys, int(settings.get("sliding_window_length") or keys))
    seen = window * (1 - window / (2 * keys)) if "CAUSAL" in settings["mask_type"] and keys else window
    return 2 * query_elements * seen * (5 if "Backward" in target else 2)
