"""How the dimensions of the ops that stay in ATen relate to each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

import dtensor_lower
from dtensor_lower.torch._calls import DRAW, AtenCall, AtenValue, name_of

Labels = Sequence[Hashable]
"""For each dimension of a tensor, the name of its factor, or None if it is never split."""


class OpRule(NamedTuple):
    """An einsum, with `labels` for the call's operands and then its results.

    The parts of a factor in `summed` add up to the results that lack it. A dimension of size 1 is broadcast. One that
    is a multiple of the factor's size has it as its major part, as query heads have the heads of their keys.
    """

    labels: Sequence[Labels]
    summed: Collection[Hashable] = ()
    linear: Sequence[int] = ()
    flops: int | None = None


Builder = Callable[[AtenCall], OpRule]
USER_RULES: set[str] = set()
_RULES: dict[str, Builder] = {}


def register_rule(
    op: Any,
    rule: str | Callable[..., str],
    *,
    linear: Sequence[int] | Callable[..., Sequence[int]] = (),
    flops: Callable[..., float] | None = None,
) -> None:
    """Says how an operator may be split. The other arguments are those of `dtensor_lower.register_rule`.

        register_rule(torch.ops.acme.scale_rows, "([i, j], [i])->([i, j])")

    `op` is an entry of `torch.ops`, the function that `torch.library.custom_op` returns, or a name such as
    "acme::scale_rows". The rule serves all its overloads. It lists the tensors among the op's arguments and results,
    and the other arguments are its attributes.
    """
    op = getattr(op, "_opoverload", op)
    qualified = getattr(getattr(op, "overloadpacket", op), "_qualified_op_name", op)
    if not isinstance(qualified, str) or qualified.count("::") != 1:
        raise ValueError(f"{op!r} is not an operator; expected one of torch.ops, or a name such as 'acme::scale_rows'")
    name = qualified.removeprefix("aten::").replace("::", ".")
    dtensor_lower.register_rule(f"torch.ops.{name}", rule, linear=linear, flops=flops)
    USER_RULES.add(name)


def rule_of(op: torch._ops.OpOverload) -> Builder | None:
    name = name_of(op)
    is_pointwise = torch.Tag.pointwise in op.tags and name not in ("add", "sub")
    return pointwise if is_pointwise else _RULES.get(name)


def _rule_for(names: str) -> Callable[[Builder], Builder]:
    def register(build: Builder) -> Builder:
        _RULES.update(dict.fromkeys(names.split(), build))
        return build

    return register


def _tensors(call: AtenCall) -> list[AtenValue]:
    return call.operands + call.results


def _from_the_end(rank: int) -> list[int]:
    """Labels for tensors that broadcast against each other."""
    return list(range(-rank, 0))


def _batched(call: AtenCall, whole: Collection[int]) -> OpRule:
    """Tensors of the first one's rank share its dimensions, except `whole` and those in which any of them differs."""
    shape = call.operands[0].shape
    alike = [x.shape for x in _tensors(call) if x.rank == len(shape)]
    labels = [None if d in whole or any(other[d] != size for other in alike) else d for d, size in enumerate(shape)]
    return OpRule([labels if x.rank == len(shape) else [None] * x.rank for x in _tensors(call)])


def _is_zero(value: AtenValue) -> bool:
    while value.call and value.call.name in ("clone", "detach", "alias"):
        value = value.call.operands[0]
    return value.call is not None and value.call.name in ("zeros", "zeros_like", "new_zeros", "zero")


@_rule_for("""_to_copy masked_fill where floor_divide rsub polar complex hardswish hardswish_backward hardtanh_backward
    hardsigmoid_backward leaky_relu_backward elu_backward softplus_backward mish_backward
    prims.convert_element_type scalar_tensor""")
def pointwise(call: AtenCall) -> OpRule:
    return OpRule([_from_the_end(x.rank) for x in _tensors(call)])


@_rule_for("add sub")
def _add(call: AtenCall) -> OpRule:
    is_sum = call.name == "add" and len(call.operands) == 2 and call.get("alpha") == 1
    return pointwise(call)._replace(linear=(0, 1) if is_sum and len({x.dtype for x in _tensors(call)}) == 1 else ())


@_rule_for("arange linspace logspace eye tril_indices triu_indices histc")
def replicated(call: AtenCall) -> OpRule:
    return OpRule([[None] * x.rank for x in _tensors(call)])


@_rule_for(DRAW)
def _draw(call: AtenCall) -> OpRule:
    dims = range(call.results[0].rank)
    return OpRule([[], *([d] for d in dims), dims])


@_rule_for("view_as_real view_as_complex")
def _complex_view(call: AtenCall) -> OpRule:
    shared = min(x.rank for x in _tensors(call))
    return OpRule([[*range(shared), None][: x.rank] for x in _tensors(call)])


@_rule_for("sum prod amax amin max min argmax argmin any all logsumexp")
def _reduction(call: AtenCall) -> OpRule:
    x, result = call.operands[0], call.results[0]
    if len(call.operands) > 1:
        return pointwise(call)
    gone = call.dims(x.rank)
    kept = [None if d in gone else d for d in range(x.rank) if result.rank == x.rank or d not in gone]
    if len(kept) != result.rank:  # `any` and `all` reduce nothing if they are given an empty list
        return replicated(call)
    labels = [range(x.rank), *[kept] * len(call.results)]
    return OpRule(labels, gone, (0,) if x.dtype == result.dtype else ()) if call.name == "sum" else OpRule(labels)


@_rule_for("""_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod
    cummax cummin logcumsumexp sort topk glu glu_backward gather scatter scatter_add scatter_reduce""")
def _along_a_dimension(call: AtenCall) -> OpRule:
    return _batched(call, call.dims(call.operands[0].rank))


@_rule_for("roll")
def _roll(call: AtenCall) -> OpRule:
    return _batched(call, call.dims(call.operands[0].rank, "dims"))


@_rule_for("constant_pad_nd")
def _pad(call: AtenCall) -> OpRule:
    rank = call.operands[0].rank
    return _batched(call, [rank - 1 - i // 2 for i, width in enumerate(call.get("pad")) if width])


def _on_last(count: int) -> Builder:
    return lambda call: _batched(call, range(call.operands[0].rank - count, call.operands[0].rank))


_rule_for("tril triu")(_on_last(2))
_rule_for("grid_sampler_2d grid_sampler_2d_backward")(_on_last(3))
for _count, _smooth in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _form in (
        *("max_pool{}d_with_indices", "avg_pool{}d", "adaptive_max_pool{}d", "_adaptive_avg_pool{}d"),
        *("reflection_pad{}d", "replication_pad{}d", "upsample_nearest{}d", "_upsample_nearest_exact{}d"),
        *("upsample_bicubic{}d", f"upsample_{_smooth}{{}}d"),
    ):
        _rule_for(f"{_form.format(_count)} {_form.format(_count)}_backward")(_on_last(_count))


@_rule_for("native_layer_norm native_layer_norm_backward")
def _layer_norm(call: AtenCall) -> OpRule:
    rank = call.operands[0].rank
    batch = range(rank - len(call.get("normalized_shape")))
    return _batched(call, range(len(batch), rank))._replace(summed=batch)


@_rule_for("native_group_norm native_group_norm_backward")
def _group_norm(call: AtenCall) -> OpRule:
    return OpRule([["batch", *[None] * (x.rank - 1)] if x.rank > 1 else [None] for x in _tensors(call)], ["batch"])


@_rule_for("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")
def _nll_loss(call: AtenCall) -> OpRule:
    if not call.get("target").rank:
        return replicated(call)
    labels = [["batch", *[None] * x.rank][: x.rank] if x is not call.get("weight") else [None] for x in _tensors(call)]
    return OpRule(labels, ["batch"] if call.get("reduction") else [])


@_rule_for("embedding")
def _embedding(call: AtenCall) -> OpRule:
    batch = range(call.get("indices").rank)
    return OpRule([[None, "width"], batch, [*batch, "width"]])


@_rule_for("embedding_dense_backward")
def _embedding_backward(call: AtenCall) -> OpRule:
    batch = range(call.get("indices").rank)
    summed = [] if call.get("scale_grad_by_freq") else batch
    return OpRule([[*batch, "width"], batch, [None, "width"]], summed, linear=(0,))


def _into_table(call: AtenCall, labels: Sequence[Labels], batch: Collection[Hashable]) -> OpRule:
    """Of an op that adds its last operand to rows of its first. Ranks can each add their own only to zeros."""
    return OpRule(labels, batch, linear=(len(call.operands) - 1,)) if _is_zero(call.operands[0]) else OpRule(labels)


@_rule_for("index_select index_add")
def _rows(call: AtenCall) -> OpRule:
    table, index = call.get("self"), call.get("index")
    if not table.rank or not index.rank:
        return replicated(call)
    whole: Labels = [None if d in call.dims(table.rank) else d for d in range(table.rank)]
    picked: Labels = ["row" if label is None else label for label in whole]
    if call.name == "index_select":
        return OpRule([whole, ["row"], picked])
    return _into_table(call, [whole, ["row"], picked, whole], ["row"])


@_rule_for("index _unsafe_index index_put _unsafe_index_put")
def _advanced_index(call: AtenCall) -> OpRule:
    table, listed = call.get("self"), call.get("indices")
    indices = [index for index in listed if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return replicated(call)
    indexed = [d for d, index in enumerate(listed) if index is not None]
    whole = [None if d in indexed else d for d in range(table.rank)]
    batch, rest = _from_the_end(max(index.rank for index in indices)), [d for d in whole if d is not None]
    at = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0  # as in NumPy
    picked = [*rest[:at], *batch, *rest[at:]]
    labels: list[Labels] = [whole, *(_from_the_end(index.rank) for index in indices)]
    if (values := call.get("values")) is None:
        return OpRule([*labels, picked])
    of_values = [*[None] * values.rank, *picked][len(picked) :]
    labels += [of_values, whole]
    return _into_table(call, labels, batch) if call.get("accumulate") else OpRule(labels)


@_rule_for("convolution convolution_backward")
def _convolution(call: AtenCall) -> OpRule:
    weight, is_transposed = call.get("weight"), call.get("transposed")
    space = [None] * (weight.rank - 2)
    into, out = ("in", "out") if call.get("groups") == 1 else (None, None)
    x, y, w = (
        ["batch", into, *space],
        ["batch", out, *space],
        [*((into, out) if is_transposed else (out, into)), *space],
    )
    strided = call.get("input") if is_transposed else call.get("grad_output") or call.results[0]
    flops = 2 * math.prod(strided.shape) * math.prod(weight.shape[1:])
    if call.name == "convolution":
        return OpRule([x, w, y], [into], flops=flops)
    of_input = call.get("output_mask")[0]
    return OpRule([y, x, w, x if of_input else w], [out if of_input else "batch"], flops=flops)


@_rule_for("dtensor_lower.grouped_mm")
def _grouped_product(call: AtenCall) -> OpRule:
    """The offsets count rows of the first operand, or the contracted dimension, which then stay whole."""
    a, b, _ = call.operands
    flops = 2 * math.prod(a.shape) * b.shape[-1]
    if b.rank == 3:
        return OpRule([[None, "k"], [None, "k", "j"], [None], [None, "j"]], ["k"], flops=flops)
    return OpRule([["i", None], [None, "j"], [None], [None, "i", "j"]], flops=flops)


_ATTENTIONS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


@_rule_for(" ".join(f"_scaled_dot_product_{kind}{way}" for kind in _ATTENTIONS for way in ("", "_backward")))
def _attention(call: AtenCall) -> OpRule:
    """Tensors are [batch, heads, ...], and a mask may lack leading dimensions."""
    query, mask = call.get("query"), call.get("attn_mask") or call.get("attn_bias")

    def labels(x: AtenValue) -> Labels:
        full = ["batch", "heads", None, None]
        return full[4 - x.rank :] if x is mask else full[: x.rank] if x.rank > 2 else [None] * x.rank

    products = 5 if call.name.endswith("backward") else 2
    flops = 2 * products * math.prod(query.shape) * call.get("key").shape[2]
    return OpRule([labels(x) for x in _tensors(call)], flops=flops)
