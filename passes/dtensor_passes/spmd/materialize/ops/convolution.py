"""Emits convolutions."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ....emit.local import Index, shape_of
from ....emit.stablehlo import array, i64, pairs_attr
from ....planners.window import ceil_div
from ...rules.convolution import ConvolutionRule, Split
from ..site import Site


def emit_convolution(site: Site, rule: ConvolutionRule) -> Sequence[ir.Value]:
    b, choice = site.b, site.choice
    # Back ends multiply by zeros to keep groups and dot dimensions apart, which would spread a NaN in padding.
    apart = {s.factor for s in rule.spatial if s.split in (Split.ALL, Split.KERNEL_AND_OUTPUTS)}
    if rule.group_count:
        apart.add(0)
    operands = site.without_padding(frozenset(apart))
    for halo in rule.halos(choice):
        operands[halo.operand] = site.fetch(operands[halo.operand], halo, 0)

    shape = list(site.shape)
    starts: list[Index] = [0] * len(shape)
    padding, strides, base = [], [], []
    for s in rule.spatial:
        input_dim, kernel_dim, output_dim = s.dims
        taps = shape_of(operands[1])[kernel_dim]
        if local := rule.local_window(s, choice):
            shape[output_dim] = local.outputs
            starts[output_dim] = b.lookup(choice.axes[s.factor], local.skip or [0])
            padding.append(local.padding)
        elif s.split is Split.KERNEL_AND_OUTPUTS:
            padding.append((taps - 1, taps - 1))
        else:
            padding.append((s.window.low, s.window.high))
        strides.append(max(1, taps - 1) if s.split is Split.ALL else s.window.stride)
        base.append(taps if s.split is Split.ALL else s.window.base)
        # In jaxlib 0.10, XLA's CPU kernel reads past its input if padding crops one end and extends the other.
        (low, high), sizes = padding[-1], list(shape_of(operands[0]))
        if base[-1] == 1 and -sizes[input_dim] < low < 0 < high:
            sizes[input_dim] += low
            operands[0] = b.block(operands[0], [-low if d == input_dim else 0 for d in range(len(sizes))], sizes)
            padding[-1] = 0, high
    attrs = {"padding": pairs_attr(padding), "window_strides": array(strides), "lhs_dilation": array(base)}
    if rule.group_count:
        attrs[rule.group_count] = i64(ceil_div(rule.sizes[0], ax.count(choice.axes[0])))
    return [b.block(site.clone(operands, shape, **attrs)[0], starts, site.shape)]
