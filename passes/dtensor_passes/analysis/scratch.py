"""The memory that an op needs only while it runs: copies of operands in the layout that its library wants."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dtensor_dialect._jaxlib import stablehlo

from .fusion import Launch, Sizes

_INDEX_BYTES = 4
_BLOCK_DIMENSIONS = {"stablehlo.all_gather": "all_gather_dim", "stablehlo.reduce_scatter": "scatter_dimension"}


def scratch_bytes(launch: Launch, sizes: Sizes) -> int:
    op = launch.op
    if launch.name == "stablehlo.dot_general":
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        sides = (
            (op.operands[0], numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions),
            (op.operands[1], numbers.rhs_batching_dimensions, numbers.rhs_contracting_dimensions),
        )
        return sum(sizes.of(x) for x, batch, summed in sides if not _is_matrix(x.type.shape, batch, summed))
    if launch.name == "stablehlo.convolution":
        return sum(map(sizes.of, (*op.operands, *op.results)))
    if attribute := _BLOCK_DIMENSIONS.get(launch.name):
        # The devices' blocks are sent whole, so they must lie one after the other.
        dimension = op.attributes[attribute].value
        pairs = [pair for pair in zip(op.operands, op.results) if math.prod(pair[0].type.shape[:dimension]) > 1]
        return sum(max(map(sizes.of, pair)) for pair in pairs)
    if launch.name == "stablehlo.select_and_scatter":
        # It becomes a search among the operand's elements and their indices, and a scatter.
        shape = op.operands[0].type.shape
        return sizes.of(op.operands[0]) + len(shape) * math.prod(shape) * _INDEX_BYTES
    return 0


def _is_matrix(shape: Sequence[int], batch: Sequence[int], summed: Sequence[int]) -> bool:
    """Whether an operand of a dot is a batch of matrices as it lies, transposed or not."""
    free = [d for d in range(len(shape)) if d not in batch and d not in summed]
    orders = ([d for d in (*batch, *rest) if shape[d] > 1] for rest in ([*free, *summed], [*summed, *free]))
    return any(order == sorted(order) for order in orders)
