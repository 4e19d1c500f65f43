"""The kernels that join the results of a batch's parts. The first part makes the total, and the others update it."""

from __future__ import annotations

from torch import Tensor

from dtensor_lower.torch._recording.calls import Kernel
from dtensor_lower.torch._recording.program import ADD_PART, PUT_PART
from dtensor_lower.torch._rules.factors import Function, OpRule, Site, Window
from dtensor_lower.torch._rules.registry import pointwise, rule_for


@rule_for(ADD_PART)
def _add_part(call: Kernel) -> OpRule:
    add = Tensor.add_ if call.operands[1:] else lambda term: term.to(call.results[0].dtype, copy=True)
    return pointwise(call).but(linear=range(len(call.operands)), local=lambda site: add, updates=2)


@rule_for(PUT_PART)
def _put_part(call: Kernel) -> OpRule:
    count, dim = len(call.operands), call.get("dim")
    window = Window(count - 1, dim, dim, call.results[0].shape[dim], call.get("start"), call.get("step"), 1, True)
    return pointwise(call).but(
        labels=[range(call.results[0].rank)] * (count + 1), linear=range(count), windows=[window], local=_put, updates=1
    )


def _put(site: Site) -> Function:
    dim, start, step = map(site.kernel.get, ("dim", "start", "step"))
    first = (start - site.spans.get(dim, range(0)).start) % step

    def put(*operands: Tensor) -> Tensor:
        total = operands[0] if operands[1:] else operands[0].new_empty(site.shape)
        total.movedim(dim, 0)[first::step].copy_(operands[-1].movedim(dim, 0))
        return total

    return put
