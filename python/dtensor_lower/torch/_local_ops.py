"""The StableHLO ops of a per-device module, in PyTorch. They take tensors, or FX's proxies for them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch


class LocalOp(NamedTuple):
    """An op without its operands. `shape` and `dtype` are those of its result."""

    attributes: Mapping[str, Any]
    operand_shapes: Sequence[Sequence[int]]
    shape: Sequence[int]
    dtype: torch.dtype


def _broadcast(op: LocalOp, x: Any) -> Any:
    sizes = dict(zip(op.attributes["broadcast_dimensions"], op.operand_shapes[0]))
    if list(sizes) != sorted(sizes):
        x = x.permute([list(sizes).index(dim) for dim in sorted(sizes)])
    return x.reshape([sizes.get(dim, 1) for dim in range(len(op.shape))]).expand(op.shape)


def _slice(op: LocalOp, x: Any) -> Any:
    return x[tuple(map(slice, *(op.attributes[name] for name in ("start_indices", "limit_indices", "strides"))))]


def _pad(op: LocalOp, x: Any, value: torch.Tensor) -> Any:
    low, high, interior = (
        op.attributes[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding")
    )
    if any(interior):
        spread = [size - before - after for size, before, after in zip(op.shape, low, high)]
        for dim, gap in enumerate(interior):
            canvas = x.new_full([*spread[: dim + 1], *op.operand_shapes[0][dim + 1 :]], value.item())
            x = torch.slice_scatter(canvas, x, dim, 0, None, gap + 1)
    widths = [width for pair in zip(low[::-1], high[::-1]) for width in pair]
    return torch.constant_pad_nd(x, widths, value.item())


def _clamped(starts: Sequence[torch.Tensor], block: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [max(0, min(int(start), size - length)) for start, length, size in zip(starts, block, shape)]


def _dynamic_slice(op: LocalOp, x: Any, *starts: torch.Tensor) -> Any:
    corner = _clamped(starts, op.shape, op.operand_shapes[0])
    return x[tuple(slice(start, start + length) for start, length in zip(corner, op.shape))]


def _dynamic_update(op: LocalOp, x: Any, update: Any, *starts: torch.Tensor) -> Any:
    block = op.operand_shapes[1]
    corner = _clamped(starts, block, op.shape)

    def written(part: Any, dims: list[int]) -> Any:
        if not dims:
            return update
        dim, start = dims[0], corner[dims[0]]
        return torch.slice_scatter(
            part, written(part.narrow(dim, start, block[dim]), dims[1:]), dim, start, start + block[dim]
        )

    return written(x.contiguous(), [dim for dim, size in enumerate(op.shape) if block[dim] != size])


def _dot(op: LocalOp, x: Any, y: Any) -> Any:
    """Each operand has one contracted and one free dimension, and perhaps a batch."""
    numbers, matrices = op.attributes["dot_dimension_numbers"], []
    for side, operand in (("lhs", x), ("rhs", y)):
        batch, contracted = numbers[f"{side}_batching_dimensions"], numbers[f"{side}_contracting_dimensions"]
        free = [dim for dim in range(len(op.shape)) if dim not in batch + contracted]
        order = [*batch, *free, *contracted] if side == "lhs" else [*batch, *contracted, *free]
        matrices.append(operand if order == sorted(order) else operand.permute(order))
    return (torch.ops.aten.mm if len(op.shape) == 2 else torch.ops.aten.bmm).default(*matrices)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *operands: function(*operands)


LOCAL_OPS: dict[str, Callable[..., Any]] = {
    "reshape": lambda op, x: x.reshape(op.shape),
    "transpose": lambda op, x: x.permute(op.attributes["permutation"]),
    "broadcast_in_dim": _broadcast,
    "reverse": lambda op, x: torch.flip(x, op.attributes["dimensions"]),
    "concatenate": lambda op, *parts: torch.cat(parts, op.attributes["dimension"]),
    "slice": _slice,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "dot_general": _dot,
    "convert": lambda op, x: x.to(op.dtype),
    "bitcast_convert": lambda op, x: x.view(op.dtype),
    "iota": lambda op: torch.arange(*op.shape, dtype=op.dtype, device="cpu"),
    "compare": lambda op, x, y: getattr(operator, op.attributes["comparison_direction"].lower())(x, y),
    "select": _elementwise(torch.where),
    "complex": _elementwise(torch.complex),
    # These compute offsets and masks from the rank's position.
    "add": _elementwise(operator.add),
    "multiply": _elementwise(operator.mul),
    "divide": lambda op, x, y: torch.div(x, y, rounding_mode="trunc"),
    "remainder": _elementwise(torch.fmod),
    "and": _elementwise(operator.and_),
    "or": _elementwise(operator.or_),
}

FIRST_NUMBER = {"pad": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}
"""From this operand on, an op takes scalars that are known before the step runs."""
