"""The kernels that make, rearrange, cut or join tensors, and compute nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dtensor_lower.torch._recording.calls import Kernel
from dtensor_lower.torch._recording.draws import draw
from dtensor_lower.torch._recording.program import ARRIVED, COTANGENT
from dtensor_lower.torch._rules.factors import Function, Labels, OpRule, Site, Window
from dtensor_lower.torch._rules.registry import batched, pointwise, rule_for, sized, tensors_of

aten = torch.ops.aten


def _rearranges(labels: Sequence[Labels], function: Callable[[Site], Any], **fields: Any) -> OpRule:
    linear = range(len(labels) - 1)
    return OpRule(labels, linear=linear, local=function, takes_any_strides=True, is_free=True).but(**fields)


@rule_for(f"full {COTANGENT}")
def _full(call: Kernel) -> OpRule:
    return _rearranges([range(call.results[0].rank)], _filled)


def _filled(site: Site) -> Function:
    (form,), value = site.kernel.results, site.kernel.given["value"]
    return lambda: torch.scalar_tensor(value, dtype=form.dtype, device=form.device).expand(site.shape)


@rule_for("draw")
def _draw(call: Kernel) -> OpRule:
    dims = range(call.results[0].rank)
    return OpRule([[], [None] * len(dims) if call.get("is_whole") else dims], local=_drawn)


def _drawn(site: Site) -> Function:
    (form,), given = site.kernel.results, site.kernel.given
    place = [given["number"], *(span.start for span in site.spans.values())]
    return lambda seed: draw(
        seed, place, list(site.shape), given["sampler"], given["parameters"], form.dtype, form.device
    )


@rule_for(f"expand {ARRIVED}")
def _expand(call: Kernel) -> OpRule:
    return _rearranges(pointwise(call).labels, lambda site: lambda x, *_: x.expand(site.shape))


@rule_for("permute")
def _permute(call: Kernel) -> OpRule:
    order = call.given["dims"]
    return _rearranges([range(len(order)), order], lambda site: lambda x: x.permute(order))


@rule_for("slice")
def _slice(call: Kernel) -> OpRule:
    dims, (dim,) = range(call.operands[0].rank), call.dims(call.operands[0].rank)
    taken = range(call.operands[0].shape[dim])[call.get("start") : call.get("end") : call.get("step")]
    return _rearranges([dims, dims], _sliced, windows=[Window(0, dim, dim, len(taken), taken.start, taken.step)])


def _sliced(site: Site) -> Function:
    """The window has cut the operand already."""
    (dim,), step = site.kernel.dims(len(site.shape)), site.kernel.get("step")
    return (lambda x: x) if step == 1 else lambda x: aten.slice.Tensor(x, dim, None, None, step)


@rule_for("slice_backward")
def _slice_backward(call: Kernel) -> OpRule:
    return batched(call, call.dims(call.operands[0].rank)).but(linear=(0,), local=sized("input_sizes"))


@rule_for("constant_pad_nd")
def _pad(call: Kernel) -> OpRule:
    shape, widths = call.results[0].shape, call.get("pad")
    sides = {len(shape) - 1 - i // 2: widths[i] for i in range(0, len(widths), 2) if widths[i] or widths[i + 1]}
    windows = [Window(0, dim, dim, shape[dim], -before) for dim, before in sides.items()]
    fields = {"windows": windows, "is_free": False, "linear": () if call.get("value") else (0,)}
    return _rearranges([range(len(shape))] * 2, functools.partial(_padded, windows), **fields)


def _padded(windows: Sequence[Window], site: Site) -> Function:
    widths, value = margins(site, windows) if windows else [], site.kernel.get("value")
    return lambda x: aten.constant_pad_nd.default(x, widths, value)


def margins(site: Site, windows: Sequence[Window]) -> list[int]:
    """By how much the windows go past the operand's ends, as `F.pad` lists it."""
    form = site.kernel.operands[windows[0].operand]
    widths = [0, 0] * form.rank
    for window in windows:
        span, length = site.spans.get(window.label, range(window.size)), form.shape[window.dim]
        low, high = window.reach(span.start, span.stop)
        before = min(high, 0) - min(low, 0)
        widths[2 * ~window.dim], widths[2 * ~window.dim + 1] = before, max(high, length) - max(low, length)
    return widths


@rule_for("cat")
def _cat(call: Kernel) -> OpRule:
    """An empty vector may be joined to anything."""
    (result,), windows, start = call.results, [], 0
    (dim,) = call.dims(result.rank)
    for index, x in enumerate(call.operands):
        if x.rank == result.rank:
            windows.append(Window(index, dim, dim, result.shape[dim], -start))
            start += x.shape[dim]
    labels = [range(x.rank) if x.rank == result.rank else [None] for x in tensors_of(call)]
    return _rearranges(labels, lambda site: lambda *parts: torch.cat(parts, dim), windows=windows, is_free=False)


@rule_for("view_as_real view_as_complex view unfold diagonal")
def _other_view(call: Kernel) -> OpRule:
    """A `view` here changes the type."""
    x, result = tensors_of(call)
    if call.name == "diagonal":
        kept = [d for d in range(x.rank) if d not in call.dims(x.rank, "dim1") + call.dims(x.rank, "dim2")]
        return OpRule([[d if d in kept else None for d in range(x.rank)], [*kept, None]])
    whole = call.dims(x.rank, "dimension") if call.name == "unfold" else []
    shared = [None if d in whole or a != b else d for d, (a, b) in enumerate(zip(x.shape, result.shape))]
    return OpRule([[*shared, None][: one.rank] for one in (x, result)])


@rule_for("roll flip")
def _roll(call: Kernel) -> OpRule:
    return batched(call, call.dims(call.operands[0].rank, "dims")).but(linear=(0,))
