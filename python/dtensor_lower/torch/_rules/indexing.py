"""The kernels that look up or write rows and classes by an index."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dtensor_lower.torch._recording.calls import Kernel
from dtensor_lower.torch._rules.experts import routed
from dtensor_lower.torch._rules.factors import Function, Inner, Labels, OpRule, Site
from dtensor_lower.torch._rules.registry import from_the_end, replicated, rule_for, tensors_of

aten = torch.ops.aten


_ELSEWHERE = -(1 << 30)
"""Stands for a class that another rank has."""


@rule_for("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward")
def _nll_loss(call: Kernel) -> OpRule:
    rank = call.get("self").rank
    if rank == 1:
        return replicated(call)
    space = list(range(2, rank))
    by_rank = {0: [], rank - 1: ["batch", *space], rank: ["batch", "class", *space]}
    labels = [["class"] if x is call.get("weight") else by_rank[x.rank] for x in tensors_of(call)]
    summed = ["class", "batch", *space] if call.get("reduction") else ["class"]
    return OpRule(labels, summed, local=_own_classes, placed=["class"])


def _own_classes(site: Site) -> Function:
    """A rank ignores the targets whose classes it lacks."""
    if (classes := site.spans.get("class")) is None:
        return site.kernel.bound()
    kernel, run = site.kernel, site.kernel.bound(ignore_index=_ELSEWHERE)
    at, count, ignored = (
        kernel.operands.index(kernel.get("target")),
        kernel.get("self").shape[1],
        kernel.get("ignore_index"),
    )

    def loss(*operands: Tensor) -> Any:
        is_skipped = _is_foreign(operands[at], classes, count) | (operands[at] == ignored)
        target = (operands[at].long() - classes.start).masked_fill(is_skipped, _ELSEWHERE)
        return run(*operands[:at], target, *operands[at + 1 :])

    return loss


@rule_for("embedding")
def _embedding(call: Kernel) -> OpRule:
    batch = range(call.get("indices").rank)
    return OpRule([["rows", "width"], batch, [*batch, "width"]], ["rows"], local=_look_up, placed=["rows"])


def _look_up(site: Site) -> Function:
    """A rank gives zeros for the rows of others. An index that no rank has is still an error."""
    if (rows := site.spans.get("rows")) is None:
        return site.kernel.bound()
    count = site.kernel.operands[0].shape[0]

    def look_up(table: Tensor, indices: Tensor) -> Tensor:
        is_foreign = _is_foreign(indices, rows, count)
        found = aten.embedding.default(table, (indices - rows.start).masked_fill(is_foreign, 0))
        return found.masked_fill(is_foreign[..., None], 0)

    return look_up


@rule_for("embedding_dense_backward")
def _embedding_backward(call: Kernel) -> OpRule:
    batch = range(call.get("indices").rank)
    summed = [] if call.get("scale_grad_by_freq") else batch
    return OpRule([[*batch, "width"], batch, ["rows", "width"]], summed, (0,), local=_add_to_rows, placed=["rows"])


def _add_to_rows(site: Site) -> Function:
    """The rows of others count as padding, in one more row."""
    if (rows := site.spans.get("rows")) is None:
        return site.kernel.bound()
    run, padding = site.kernel.bound(num_weights=len(rows) + 1, padding_idx=len(rows)), site.kernel.get("padding_idx")

    def add_up(gradient: Tensor, indices: Tensor) -> Tensor:
        is_skipped = (indices < rows.start) | (indices >= rows.stop) | (indices == padding)
        return run(gradient, (indices - rows.start).masked_fill(is_skipped, len(rows)))[:-1]

    return add_up


def _is_foreign(indices: Tensor, own: range, count: int) -> Tensor:
    return ((indices >= 0) & (indices < own.start)) | ((indices >= own.stop) & (indices < count))


@rule_for("index_select index_add")
def _rows(call: Kernel) -> OpRule | list[OpRule]:
    table, index = call.get("self"), call.get("index")
    if not table.rank or not index.rank:
        return replicated(call)
    whole: Labels = [None if d in call.dims(table.rank) else d for d in range(table.rank)]
    picked: Labels = ["row" if label is None else label for label in whole]
    if call.name == "index_select":
        return _or_routed(call, OpRule([whole, ["row"], picked]))
    rule = _into_table(call, [whole, ["row"], picked, whole], ["row"])
    return _or_routed(call, rule) if call.get("alpha") == 1 else rule


@rule_for("index _unsafe_index index_put _unsafe_index_put")
def _advanced_index(call: Kernel) -> OpRule | list[OpRule]:
    table, listed = call.get("self"), call.get("indices")
    indices = [index for index in listed if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        return replicated(call)
    indexed = [d for d, index in enumerate(listed) if index is not None]
    whole = [None if d in indexed else d for d in range(table.rank)]
    batch, rest = from_the_end(max(index.rank for index in indices)), [d for d in whole if d is not None]
    at = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0  # as in NumPy
    picked = [*rest[:at], *batch, *rest[at:]]
    labels: list[Labels] = [whole, *(from_the_end(index.rank) for index in indices)]
    if (values := call.get("values")) is None:
        return _or_routed(call, OpRule([*labels, picked]))
    of_values = [*[None] * values.rank, *picked][len(picked) :]
    labels += [of_values, whole]
    return _or_routed(call, _into_table(call, labels, batch) if call.get("accumulate") else OpRule(labels))


def _into_table(call: Kernel, labels: Sequence[Labels], batch: Collection[Hashable]) -> OpRule:
    """Of an op that adds its last operand to rows of its first. One rank adds to those, and the others to zeros."""
    return OpRule(labels, batch, linear=(0, len(call.operands) - 1), once=(0,))


def _or_routed(call: Kernel, rule: OpRule) -> list[OpRule]:
    """Where one vector indexes the first dimension, the table may be split along that too."""
    table, index, *others = call.operands
    rows = (others or call.results)[0]
    is_first = list(rule.labels[0]) == [None, *range(1, table.rank)] and table.rank > 1
    if not is_first or index.rank != 1 or others[1:] or rows.shape != (*index.shape, *table.shape[1:]):
        return [rule]
    inner = [
        Inner("all_to_all", "rows", 2)
        if others
        else Inner("all_to_all", "rows", 0, index.shape[0] / max(1, table.shape[0]))
    ]
    inner += [Inner("all_to_all", "rows", 1, share) for share in (0, 1)]
    return [rule, OpRule([["rows", *range(1, x.rank)] for x in tensors_of(call)], inner=inner, local=routed)]
