"""Computes the tensors that follow from constants alone, such as the indices of `x[::2]` or of an enlarged image."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..graph import COPY, Node, Value
from ..uses import BARRIER, moved_operands

MAX_ELEMENTS, _MAX_DEPTH, _MAX_DOUBT = 1 << 20, 32, 2
_FLOATS = {"f32": np.float32, "f64": np.float64}
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "round_nearest_even": np.rint}
_EXACT: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "select": np.where,
    "sign": np.sign,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
_KEEP_ORDER = {COPY, *_ROUNDINGS, "add", "clamp", "convert", "maximum", "minimum", "sign"}


class _Bounds(NamedTuple):
    """A back end may fuse float ops, or multiply by a reciprocal. So a float is only known to lie between these, and
    so is an integer that is rounded from it."""

    low: np.ndarray
    high: np.ndarray


class _UnknownError(Exception):
    pass


def known_bounds(value: Value, most: int = MAX_ELEMENTS) -> _Bounds | None:
    """The least and the most that each element of a tensor of integers can be. No tensor of over `most` is computed."""
    try:
        with np.errstate(all="ignore"):
            return _bounds(value, {}, _MAX_DEPTH, most) if value.tensor.dtype.is_integer else None
    except _UnknownError:
        return None


def known_integers(value: Value, most: int = MAX_ELEMENTS) -> np.ndarray | None:
    """The elements of a tensor of integers, if every back end would compute the same."""
    bounds = known_bounds(value, most)
    return bounds.low if bounds and np.array_equal(*bounds) else None


def _sure(bounds: _Bounds) -> np.ndarray:
    if bounds.low is not bounds.high and not np.array_equal(*bounds):
        raise _UnknownError
    return bounds.low


def _numpy_type(value: Value) -> np.dtype:
    dtype = value.tensor.dtype
    if dtype.is_integer and dtype.bits in (8, 16, 32, 64):
        return np.dtype(f"{'u' if dtype.kind == 'unsigned' else 'i'}{dtype.itemsize}")
    if dtype.kind != "bool" and dtype.name not in _FLOATS:
        raise _UnknownError
    return np.dtype(_FLOATS.get(dtype.name, bool))


def _bounds(value: Value, found: dict[Value, _Bounds], depth: int, most: int) -> _Bounds:
    if value not in found:
        node = value.node
        if node is None or not depth or not 0 < math.prod(value.shape) <= most:
            raise _UnknownError
        if node.name == BARRIER:  # `jax.checkpoint` passes the constants that its function uses through one.
            found[value] = _bounds(node.operands[node.results.index(value)], found, depth - 1, most)
        elif node.rules and node.rules[0].cheap:
            found[value] = _evaluate(node, [_bounds(operand, found, depth - 1, most) for operand in node.operands])
        else:
            raise _UnknownError
    return found[value]


def _evaluate(node: Node, operands: list[_Bounds]) -> _Bounds:
    name, dtype = node.name.removeprefix("stablehlo."), _numpy_type(node.results[0])
    if dtype.kind == "f" and name in ("add", "subtract", "multiply", "divide"):
        return _rounded(name, operands[0], operands[1], dtype)
    keeps_order = name in _KEEP_ORDER or moved_operands(node)
    if name == "compare" and node.attributes["comparison_direction"] not in ("EQ", "NE"):
        operands = [operands[0], _Bounds(*operands[1][::-1])]  # It is sure if both extremes give the same.
    elif all(low is high for low, high in operands) or not keeps_order or dtype.kind == "b":
        return _Bounds(x := _apply(node, name, list(map(_sure, operands)), dtype), x)
    low, high = (_apply(node, name, list(side), dtype) for side in zip(*operands))
    if dtype.kind == "b" or np.array_equal(low, high):
        return _Bounds(x := _sure(_Bounds(low, high)), x)
    if dtype.kind != "f" and not ((low <= high) & (high.astype(float) - low <= _MAX_DOUBT)).all():  # It may wrap.
        raise _UnknownError
    return _Bounds(low, high)


def _rounded(name: str, x: _Bounds, y: _Bounds, dtype: np.dtype) -> _Bounds:
    """Arithmetic is sure where its numbers are so short that nothing rounds. Elsewhere it may be a few steps off."""
    corners = np.array([getattr(np, name)(a, b, dtype=np.float64) for a in x for b in y])
    low, high = corners.min(0), corners.max(0)
    if not np.isfinite(corners).all() or (name == "divide" and (np.sign(y.low) != np.sign(y.high)).any()):
        raise _UnknownError
    is_exact = (low == high) & (low.astype(np.float32) == low)
    for operand in (x, y):
        is_exact &= operand.low.astype(np.float32) == operand.low
    if name == "divide":
        is_exact &= np.abs(np.frexp(y.low)[0]) == 0.5
    scale = np.abs(corners).max(0) if name in ("multiply", "divide") else np.abs(x.high) + np.abs(y.high)
    error = np.where(is_exact, 0, 4 * np.finfo(dtype).eps * scale)
    return _Bounds((low - error).astype(dtype), (high + error).astype(dtype))


def _apply(node: Node, name: str, operands: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    shape, attributes = node.results[0].shape, node.attributes
    if name == "constant":
        elements = attributes["$splat"] if attributes["$is_splat"] else attributes.get("$table")
        if elements is None:
            raise _UnknownError
        x = np.array(elements).astype(dtype)
    elif name == "iota":
        x = _spread(np.arange(shape[dim := attributes["iota_dimension"]]), (dim,), len(shape))
    elif name == "broadcast_in_dim":
        x = _spread(operands[0], attributes["broadcast_dimensions"], len(shape))
    elif name in ("reshape", COPY):
        x = operands[0].reshape(shape)
    elif name == "transpose":
        x = operands[0].transpose(attributes["permutation"])
    elif name == "reverse":
        x = np.flip(operands[0], attributes["dimensions"])
    elif name == "slice":
        x = operands[0][tuple(map(slice, *(attributes[key] for key in ("start_indices", "limit_indices", "strides"))))]
    elif name == "pad" and not any(attributes["interior_padding"]):
        edges = list(zip(attributes["edge_padding_low"], attributes["edge_padding_high"]))
        x = np.pad(operands[0], np.maximum(edges, 0), constant_values=operands[1]) if edges else operands[0]
        x = x[tuple(slice(max(0, -low), max(0, -low) + size) for (low, _), size in zip(edges, shape))]
    elif name == "concatenate":
        x = np.concatenate(operands, attributes["dimension"])
    else:
        x = _elementwise(node, name, operands, dtype)
    return np.broadcast_to(np.asarray(x).astype(dtype, copy=False), shape)


def _spread(x: np.ndarray, dims: tuple[int, ...], rank: int) -> np.ndarray:
    return np.expand_dims(x.transpose(np.argsort(dims).tolist()), tuple(d for d in range(rank) if d not in dims))


def _elementwise(node: Node, name: str, operands: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
    if name in _EXACT or name in _ROUNDINGS:
        return (_EXACT | _ROUNDINGS)[name](*operands)
    if name == "compare" and node.attributes.get("compare_type") != "TOTALORDER":
        return np.asarray(_COMPARISONS[node.attributes["comparison_direction"]](*operands))
    if name == "convert":
        (x,) = operands
        if x.dtype.kind != "f" or dtype.kind not in "iu" or np.array_equal(np.trunc(x), x.astype(dtype)):
            return x
    if name.startswith("shift_right") and (operands[0].astype(f"i{dtype.itemsize}") >= 0).all():  # Both kinds agree.
        return np.asarray(np.right_shift(*operands))
    if name in ("divide", "remainder") and dtype.kind in "iu" and (operands[1] > 0).all():
        rest = np.asarray(np.fmod(*operands))
        return rest if name == "remainder" else (operands[0] - rest) // operands[1]
    raise _UnknownError
