"""Emits Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ....emit.local import shape_of
from ....emit.stablehlo import HloOps
from ...rules.fft import FftRule
from ..site import Site


def emit_fft(site: Site, rule: FftRule) -> Sequence[ir.Value]:
    return [_fenced(site.b, site.clone([_fenced(site.b, site.operands[0])])[0])]


def _fenced(b: HloOps, x: ir.Value) -> ir.Value:
    """XLA's CPU kernel refuses the layouts that nearby collectives spread, and those stop at a flat array."""
    flat = b.like("optimization_barrier", b.reshape(x, [math.prod(shape_of(x))]))
    return b.reshape(flat, shape_of(x))
