"""Convolutions, which are split along their batch, their channels or, with halos, their space."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dtensor_lower.torch._recording.calls import Kernel
from dtensor_lower.torch._rules.factors import Function, OpRule, Site, Window
from dtensor_lower.torch._rules.registry import rule_for
from dtensor_lower.torch._rules.shapes import margins


@rule_for("convolution convolution_backward")
def _convolution(call: Kernel) -> OpRule:
    weight, is_transposed = call.get("weight"), call.get("transposed")
    source, made = call.get("input"), call.get("grad_output") or call.results[0]
    dims, nowhere = range(2, weight.rank), [None] * (weight.rank - 2)
    is_spatial = not is_transposed and all(
        len(call.get(name)) == len(dims) for name in ("stride", "padding", "dilation")
    )
    space = dims if is_spatial else nowhere
    into, out = ("in", "out") if call.get("groups") == 1 else (None, None)
    x, y, w = (
        ["batch", into, *space],
        ["batch", out, *space],
        [*((into, out) if is_transposed else (out, into)), *nowhere],
    )
    of_input = call.name != "convolution" and call.get("output_mask")[0]
    fetched, driver = (0, source) if of_input else (call.operands.index(source), made)
    windows = [
        Window(fetched, dim, dim, driver.shape[dim], -padding, stride, (weight.shape[dim] - 1) * dilation + 1, of_input)
        for dim, stride, padding, dilation in zip(dims, call.get("stride"), call.get("padding"), call.get("dilation"))
        if is_spatial
    ]
    flops = 2 * math.prod((source if is_transposed else made).shape) * math.prod(weight.shape[1:])
    rule = OpRule([x, w, y], [into], flops=flops, windows=windows, local=functools.partial(_convolved, windows))
    if call.name == "convolution":
        return rule
    return rule.but(labels=[y, x, w, x if of_input else w], summed=[out] if of_input else ["batch", *space])


def _convolved(windows: Sequence[Window], site: Site) -> Function:
    """Where space is split, the operand comes with its halo, and gets its zeros here."""
    if not (windows := [window for window in windows if window.label in site.spans]):
        return site.kernel.bound()
    kernel, widths, fetched = site.kernel, margins(site, windows), windows[0].operand
    padding, shape, crop = list(kernel.get("padding")), list(site.shape), [0, 0] * len(site.shape)
    for window in windows:
        padding[window.dim - 2], span = 0, site.spans[window.label]
        if window.is_inverse:  # It gives the gradient of all the input that the fetched outputs have read.
            first, last = window._replace(is_inverse=False).reach(*window.reach(span.start, span.stop))
            shape[window.dim] = last - first
            crop[2 * ~window.dim], crop[2 * ~window.dim + 1] = first - span.start, span.stop - last
    run = kernel.bound(padding=padding)

    def convolve(*operands: Tensor) -> Any:
        given = [F.pad(x, widths) if index == fetched else x for index, x in enumerate(operands)]
        if not windows[0].is_inverse:
            return run(*given)
        if 0 in given[0].shape:
            return given[0].new_zeros(site.shape), None, None
        return F.pad(run(given[0], given[0].new_zeros(()).expand(shape), given[2])[0], crop), None, None

    return convolve
