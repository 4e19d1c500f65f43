"""Products and sums, and the kernels that work along some dimensions and are split along the others."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dtensor_lower.torch._recording.calls import Form, Kernel
from dtensor_lower.torch._rules.factors import Function, Inner, OpRule, Site
from dtensor_lower.torch._rules.registry import Builder, batched, pointwise, replicated, rule_for, sized, tensors_of

aten = torch.ops.aten


@rule_for("add")
def _add(call: Kernel) -> OpRule:
    return pointwise(call).but(linear=(0, 1) if len(call.operands) == 2 and call.get("alpha") == 1 else ())


@rule_for("matmul")
def _matmul(call: Kernel) -> OpRule:
    result, operands = call.results[0], []
    for order, labels in zip(call.given["orders"], ("bik", "bkj")):
        operands.append([labels[-result.rank :][order.index(dim)] for dim in range(result.rank)])
    flops = 2 * math.prod(call.operands[0].shape) * result.shape[-1]
    return OpRule([*operands, "bij"[-result.rank :]], "k", flops=flops, local=_multiplied, takes_any_strides=True)


def _multiplied(site: Site) -> Function:
    product = (aten.mm if len(site.shape) == 2 else aten.bmm).default
    of_a, of_b = (list(order) != sorted(order) and order for order in site.kernel.given["orders"])
    return lambda a, b: product(a.permute(of_a) if of_a else a, b.permute(of_b) if of_b else b)


@rule_for("sum prod amax amin max min argmax argmin any all logsumexp")
def _reduction(call: Kernel) -> OpRule:
    x, result = call.operands[0], call.results[0]
    if len(call.operands) > 1:
        return pointwise(call)
    gone = call.dims(x.rank)
    kept = [None if d in gone else d for d in range(x.rank) if result.rank == x.rank or d not in gone]
    if len(kept) != result.rank:  # `any` and `all` reduce nothing if they are given an empty list
        return replicated(call)
    rule = OpRule([range(x.rank), *[kept] * len(call.results)], takes_any_strides=True)
    return rule.but(summed=gone, linear=(0,)) if call.name == "sum" else rule


@rule_for("""cumsum cumprod cummax cummin logcumsumexp sort topk glu glu_backward gather scatter scatter_add
    scatter_reduce _fft_r2c _fft_c2r _fft_c2c""")
def _along_a_dimension(call: Kernel) -> OpRule:
    return batched(call, call.dims(call.operands[0].rank))


@rule_for("searchsorted bucketize")
def _search(call: Kernel) -> OpRule:
    keys = call.get("self")
    if not isinstance(keys, Form) or any(x.rank > 1 for x in call.operands if x is not keys):
        return replicated(call)
    return OpRule([range(x.rank) if x is keys or x is call.results[0] else [None] for x in tensors_of(call)])


@rule_for("_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data")
def _softmax(call: Kernel) -> OpRule:
    x, count = call.operands[0], 1 if "backward" in call.name else 2
    shares = [(dim, max(1, 4 / x.dtype.itemsize) / max(1, x.shape[dim])) for dim in call.dims(x.rank)]
    inner = [Inner("all_reduce", dim, 0, share, is_of_whole=True) for dim, share in shares] * count
    return batched(call, ()).but(inner=inner, local=_across_ranks)


def _across_ranks(site: Site) -> Function:
    """And its logarithm, and their gradients. The ranks exchange one or two numbers for each row.

    It works in place, since logits are large and the plan counts only operands and results.
    """
    kernel, form = site.kernel, site.kernel.results[0]
    if not form.rank or (dim := kernel.dims(form.rank)[0]) not in site.spans:
        return kernel.bound()
    dtype, is_log = torch.promote_types(form.dtype, torch.float32), "log" in kernel.name
    rows = Form((*form.shape[:dim], 1, *form.shape[dim + 1 :]), (), dtype, form.device).dense()
    whole = site.shardings[-1].with_dim(dim, ())
    largest, total = (site.mover.now(rows, whole.with_partial(site.axes[dim], way), whole) for way in ("Max", "Add"))

    def forward(x: Tensor) -> Tensor:
        top = largest(x.amax(dim, keepdim=True).to(dtype))
        sums = total((powers := (x - top).exp_()).sum(dim, keepdim=True))
        y = powers.copy_(x).sub_(top).sub_(sums.log()) if is_log else powers.div_(sums)
        return (y.masked_fill_(top == -math.inf, 0) if kernel.name == "_safe_softmax" else y).to(form.dtype)

    def backward(gradient: Tensor, y: Tensor) -> Tensor:
        if is_log:
            sums = total(gradient.sum(dim, keepdim=True, dtype=dtype))
            return y.to(dtype).exp().mul_(-sums).add_(gradient).to(form.dtype)
        terms = gradient.to(dtype) * y
        return terms.addcmul_(y, total(terms.sum(dim, keepdim=True)), value=-1).to(form.dtype)

    return backward if "backward" in kernel.name else forward


def _on_last(count: int) -> Builder:
    def build(call: Kernel) -> OpRule:
        rule = batched(call, range(call.operands[0].rank - count, call.operands[0].rank))
        return rule.but(local=sized("input_size")) if "input_size" in call.given else rule

    return build


rule_for("tril triu")(_on_last(2))

rule_for("grid_sampler_2d grid_sampler_2d_backward")(_on_last(3))

for _count, _smooth in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _form in (
        *("max_pool{}d_with_indices", "avg_pool{}d", "adaptive_max_pool{}d", "_adaptive_avg_pool{}d"),
        *("reflection_pad{}d", "replication_pad{}d", "upsample_nearest{}d", "_upsample_nearest_exact{}d"),
        *("upsample_bicubic{}d", f"upsample_{_smooth}{{}}d"),
    ):
        rule_for(f"{_form.format(_count)} {_form.format(_count)}_backward")(_on_last(_count))


@rule_for("""linalg_cholesky_ex linalg_inv_ex _linalg_det _linalg_slogdet _linalg_eigh _linalg_svd linalg_qr
    linalg_lu_factor_ex linalg_solve_triangular""")
def _matrices(call: Kernel) -> OpRule:
    is_alike = len({x.rank for x in call.operands}) == 1
    return _leading(call, call.operands[0].shape[:-2]) if is_alike else replicated(call)


def _leading(call: Kernel, batch: Sequence[int]) -> OpRule:
    """The tensors whose shapes begin with `batch` share those dimensions."""
    count = len(batch)
    if any(x.rank >= count and x.shape[:count] != tuple(batch) and 0 not in x.shape for x in tensors_of(call)):
        return replicated(call)
    return OpRule(
        [
            [*range(count), *[None] * (x.rank - count)] if x.shape[:count] == tuple(batch) else [None] * x.rank
            for x in tensors_of(call)
        ]
    )


@rule_for(
    "_thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward"
)
def _cell(call: Kernel) -> OpRule:
    return OpRule([["batch", None] if x.rank == 2 else [None] * x.rank for x in tensors_of(call)])


@rule_for("native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward")
def _layer_norm(call: Kernel) -> OpRule:
    rank = call.operands[0].rank
    batch = range(rank - len(call.get("normalized_shape")))
    return batched(call, range(len(batch), rank)).but(summed=batch)


@rule_for("_weight_norm_interface_backward")
def _weight_norm(call: Kernel) -> OpRule:
    return batched(call, set(range(call.operands[0].rank)) - {call.get("dim")})


@rule_for("native_group_norm native_group_norm_backward")
def _group_norm(call: Kernel) -> OpRule:
    labels = [["batch", *[None] * (x.rank - 1)] if x.rank > 1 else [None] for x in tensors_of(call)]
    return OpRule(labels, ["batch"], local=_own_groups)


def _own_groups(site: Site) -> Function:
    return site.kernel.bound(N=len(site.spans.get("batch", range(site.kernel.operands[0].shape[0]))))


@rule_for("native_batch_norm native_batch_norm_backward")
def _batch_norm(call: Kernel) -> OpRule:
    """With given statistics."""
    dims = range(call.operands[0].rank)
    return OpRule([dims if x.rank > 1 else [1] for x in tensors_of(call)], [0, *dims[2:]])
