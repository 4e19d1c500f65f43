"""Emits Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir, stablehlo

from ....emit.local import shape_of
from ....emit.stablehlo import HloOps, array
from ...rules.fft import FftRule
from ..site import Site


def emit_fft(site: Site, rule: FftRule) -> Sequence[ir.Value]:
    """The op transforms the last dimensions, so those of the rule are moved there for the while."""
    b, rank = site.b, len(site.shape)
    order = [d for d in range(rank) if d not in rule.dims] + list(rule.dims)
    x = _fenced(b, b.transpose(site.operands[0], order))
    attrs = {"fft_type": stablehlo.FftTypeAttr.get(rule.kind), "fft_length": array(rule.lengths)}
    (x,) = site.clone([x], [site.shape[d] for d in order], **attrs)
    return [b.transpose(_fenced(b, x), [order.index(d) for d in range(rank)])]


def _fenced(b: HloOps, x: ir.Value) -> ir.Value:
    """XLA's CPU kernel refuses the layouts that nearby collectives spread, and those stop at a flat array."""
    flat = b.like("optimization_barrier", b.reshape(x, [math.prod(shape_of(x))]))
    return b.reshape(flat, shape_of(x))
