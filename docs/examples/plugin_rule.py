"""A sharding rule for a custom call that computes `relu(x) @ w`."""

import math

import dtensor_lower

dtensor_lower.register_rule(
    "relu_matmul",
    "([i, k], [k, j])->([i, j]) reduction={k}",
    flops=lambda operands, results: 2 * math.prod(operands[0]) * results[0][1],
)
