"""The ATen ops that become StableHLO: matrix products, and those that only move elements.

Their arguments name sizes and offsets of the whole tensor, which the partitioner knows how to rewrite for a shard.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from dtensor_dialect.errors import Error
from dtensor_lower.torch._calls import AtenCall
from dtensor_lower.torch._hlo import HloBuilder, HloValue

Lowering = Callable[..., HloValue | list[HloValue]]
"""Takes a builder, a call, and the call's operands."""

LAYOUT_OPS: dict[str, Lowering] = {}
FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full", "fill"), None),
}
"""The ops that fill a tensor with one number. It is None where an argument gives it."""


def _lowers(names: str) -> Callable[[Lowering], Lowering]:
    def register(lower: Lowering) -> Lowering:
        LAYOUT_OPS.update(dict.fromkeys(names.split(), lower))
        return lower

    return register


def _taken(call: AtenCall, size: int) -> range:
    """The indices that a slice or a select takes."""
    if call.name.startswith("select"):
        return range(call.get("index") % size, call.get("index") % size + 1)
    return range(size)[call.get("start") : call.get("end") : call.get("step")]


def _with_dim(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


@_lowers("view _unsafe_view view_copy _reshape_alias squeeze unsqueeze clone detach alias lift_fresh_copy")
def _reshape(b: HloBuilder, call: AtenCall, x: HloValue) -> HloValue:
    return b.reshape(x, call.results[0].shape)


@_lowers("as_strided as_strided_copy as_strided_scatter")
def _as_strided(b: HloBuilder, call: AtenCall, *operands: HloValue) -> HloValue:
    """Only where the view is a reshape of the whole tensor."""
    base, sizes = call.operands[0], call.get("size")
    steps = enumerate(zip(sizes, call.get("stride")))
    is_dense = all(size == 1 or stride == math.prod(sizes[dim + 1 :]) for dim, (size, stride) in steps)
    if (
        not is_dense
        or not base.is_contiguous
        or math.prod(sizes) != math.prod(base.shape)
        or call.get("storage_offset")
    ):
        raise Error("as_strided reads a tensor's storage, which a sharded tensor does not have", str(call.source))
    return b.reshape(operands[-1], call.results[0].shape)


@_lowers("t transpose permute")
def _transpose(b: HloBuilder, call: AtenCall, x: HloValue) -> HloValue:
    order = list(range(rank := len(x.shape)))
    if call.name == "permute":
        return b.transpose(x, call.dims(rank, "dims"))
    if rank > 1:
        i, j = (0, 1) if call.name == "t" else (call.get("dim0"), call.get("dim1"))
        order[i], order[j] = order[j], order[i]
    return b.transpose(x, order)


@_lowers("expand")
def _expand(b: HloBuilder, call: AtenCall, x: HloValue) -> HloValue:
    return b.broadcast(x, call.results[0].shape)


@_lowers("flip")
def _flip(b: HloBuilder, call: AtenCall, x: HloValue) -> HloValue:
    return b.reverse(x, call.dims(len(x.shape), "dims")) if call.get("dims") and x.shape else x


@_lowers("slice select")
def _slice(b: HloBuilder, call: AtenCall, x: HloValue) -> HloValue:
    (dim,) = call.dims(len(x.shape))
    return b.reshape(b.slice(x, dim, _taken(call, x.shape[dim])), call.results[0].shape)


@_lowers("split split_with_sizes unsafe_split unsafe_split_with_sizes unbind")
def _split(b: HloBuilder, call: AtenCall, x: HloValue) -> list[HloValue]:
    (dim,) = call.dims(len(x.shape))
    borders = itertools.accumulate(
        (1 if call.name == "unbind" else part.shape[dim] for part in call.results), initial=0
    )
    pairs = zip(call.results, itertools.pairwise(borders))
    return [b.reshape(b.slice(x, dim, range(*bounds)), part.shape) for part, bounds in pairs]


@_lowers("slice_backward select_backward")
def _slice_backward(b: HloBuilder, call: AtenCall, x: HloValue) -> HloValue:
    shape = call.results[0].shape
    (dim,) = call.dims(len(shape))
    taken = _taken(call, shape[dim])
    return b.pad(b.reshape(x, _with_dim(shape, dim, len(taken))), dim, taken, shape[dim])


@_lowers("slice_scatter select_scatter")
def _slice_scatter(b: HloBuilder, call: AtenCall, x: HloValue, update: HloValue) -> HloValue:
    """Of a slice without gaps. `_decompositions` rewrites the others."""
    (dim,) = call.dims(len(x.shape))
    taken, size = _taken(call, x.shape[dim]), x.shape[dim]
    if not taken:
        return x
    before, after = b.slice(x, dim, range(taken[0])), b.slice(x, dim, range(taken[-1] + 1, size))
    return b.concatenate([before, b.reshape(update, _with_dim(x.shape, dim, len(taken))), after], dim)


@_lowers("cat")
def _cat(b: HloBuilder, call: AtenCall, *parts: HloValue) -> HloValue:
    return b.concatenate(parts, *call.dims(call.results[0].rank))


@_lowers("mm bmm")
def _matmul(b: HloBuilder, call: AtenCall, x: HloValue, y: HloValue) -> HloValue:
    return b.matmul(x, y)
