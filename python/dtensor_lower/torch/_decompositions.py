"""Rewrites the ops that no single rule describes into ops that have one.

A decomposition may call its own op, which is then recorded as it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions

from dtensor_lower.torch._calls import by_name, by_position, name_of
from dtensor_lower.torch._layout_ops import FILLS, LAYOUT_OPS
from dtensor_lower.torch._rules import USER_RULES, rule_of

aten = torch.ops.aten
Decomposition = Callable[..., Any]
_MEAN, _SUM = 1, 2  # ATen's codes for the reduction of a loss
_ATTENTION_BOOKKEEPING = ("cum_seq_q", "cum_seq_k", "philox_seed", "philox_offset")

_OWN: dict[str, Decomposition] = {}


def decomposition_of(op: torch._ops.OpOverload) -> Decomposition | None:
    return None if name_of(op) in USER_RULES else _decomposition_of(op)


@functools.cache
def _decomposition_of(op: torch._ops.OpOverload) -> Decomposition | None:
    name = name_of(op)
    if op._can_decompose():
        return op.decompose
    if name in _OWN and not op._schema.is_mutable:
        return functools.partial(_OWN[name], op)
    if name in LAYOUT_OPS or name in FILLS or rule_of(op) or (op._schema.is_mutable and "batch_norm" not in name):
        return None
    return _stock().get(op)


@functools.cache
def _stock() -> dict[torch._ops.OpOverload, Decomposition]:
    norms = "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training"
    others = "_batch_norm_with_update _batch_norm_no_update batch_norm_backward _fused_rms_norm linalg_vector_norm"
    return {**core_aten_decompositions(), **get_decompositions([getattr(aten, n) for n in f"{norms} {others}".split()])}


def _decomposes(names: str) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        _OWN.update(dict.fromkeys(names.split(), function))
        return function

    return register


@_decomposes("addmm baddbmm")
def _product_and_sum(op: Any, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """The bias is added once, after the parts of the product have been summed."""
    product = aten.mm(a, b) if a.ndim == 2 else aten.bmm(a, b)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@torch.library.custom_op("dtensor_lower::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return aten._grouped_mm(a, b, offsets).contiguous()


@_grouped_mm.register_fake
def _(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty([*(offsets.shape if b.ndim == 2 else ()), a.shape[0], b.shape[-1]])


@_decomposes("_grouped_mm")
def _grouped_product(op: Any, a: Tensor, b: Tensor, offs: Tensor | None = None, *others: Any) -> Any:
    """ATen's fake kernel takes only bf16, though its real one takes any floats."""
    return (
        NotImplemented if a.ndim != 2 or offs is None or any(x is not None for x in others) else _grouped_mm(a, b, offs)
    )


@_decomposes("convolution")
def _convolution(op: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    y = op(x, weight, None, *settings)
    return y if bias is None else y + bias.view(-1, *[1] * (y.ndim - 2))


@_decomposes("convolution_backward")
def _convolution_backward(op: Any, gradient: Tensor, x: Tensor, weight: Tensor, *settings: Any) -> Any:
    """Each gradient sums over other dimensions. An operand of which only the shape is read need not move."""
    *settings, wanted = settings  # type: ignore[assignment]
    like_x, like_weight = (tensor.new_zeros(()).expand(tensor.shape) for tensor in (x, weight))
    return (
        op(gradient, like_x, weight, *settings, [True, False, False])[0] if wanted[0] else None,
        op(gradient, x, like_weight, *settings, [False, True, False])[1] if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )


@_decomposes("native_layer_norm_backward native_group_norm_backward")
def _norm_backward(op: Any, *args: Any) -> Any:
    """The input's gradient keeps the batch, and the parameters' gradients sum over it."""
    *operands, (of_input, of_weight, of_bias) = args
    first = op(*operands, [True, False, False])[0] if of_input else None
    _, weight, bias = op(*operands, [False, of_weight, of_bias]) if of_weight or of_bias else (None, None, None)
    return first, weight, bias


@_decomposes(" ".join(f"_scaled_dot_product_{kind}_attention_backward" for kind in ("flash", "efficient", "cudnn")))
def _attention_backward(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Without dropout and nested tensors these operands are not read, and they have no batch to be split by."""
    given = by_name(op, args, kwargs)
    given |= {name: torch.zeros_like(given[name]) for name in _ATTENTION_BOOKKEEPING if given.get(name) is not None}
    args, kwargs = by_position(op, given)
    return op(*args, **kwargs)


@_decomposes("nll_loss_forward nll_loss2d_forward")
def _nll_loss(op: Any, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if reduction not in (_MEAN, _SUM):
        return op(x, target, weight, reduction, ignored)[0], x.new_zeros(())
    total, count = op(x, target, weight, _SUM, ignored)
    return total / count if reduction == _MEAN else total, count


def _widened(x: Tensor) -> Tensor:
    """A sum of halves may overflow where their mean does not."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


@_decomposes("mean")
def _mean(op: Any, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    total = aten.sum.dim_IntList(_widened(x), dim, keepdim)
    return (total / (x.numel() // max(1, total.numel()))).to(x.dtype)


@_decomposes("var_mean var")
def _variance(op: Any, x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    if x.is_complex():
        return NotImplemented
    mean = _widened(x).mean(dim, keepdim=True)
    squares = aten.sum.dim_IntList((x - mean).square(), dim, keepdim)
    count = x.numel() // max(1, squares.numel()) - (1 if correction is None else correction)
    variance = (squares / max(0, count)).to(x.dtype)
    return variance if name_of(op) == "var" else (variance, mean.view(variance.shape).to(x.dtype))


@_decomposes("repeat")
def _repeat(op: Any, x: Tensor, repeats: Sequence[int]) -> Tensor:
    pairs = list(zip(repeats, [1] * (len(repeats) - x.ndim) + list(x.shape)))
    spread = x.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.clone(memory_format=torch.contiguous_format).view([math.prod(pair) for pair in pairs])


@_decomposes("copy")
def _copy(op: Any, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.device, target.dtype).expand(target.shape).clone(memory_format=torch.contiguous_format)


@_decomposes("slice_scatter")
def _slice_scatter(
    op: Any, x: Tensor, update: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    if step == 1:
        return op(x, update.to(x.dtype), dim, start, end)
    parts = (torch.ones_like(update, dtype=torch.bool), update.to(x.dtype))
    bounds = slice(start, end).indices(x.shape[dim])[:2]
    return torch.where(*(aten.slice_backward(part, x.shape, dim, *bounds, step) for part in parts), x)
