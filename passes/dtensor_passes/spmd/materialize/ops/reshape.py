"""Emits reshapes that shift the borders between tiles."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ....emit.local import shape_of
from ...rules.reshape import ShiftingRule
from ..site import Site


def emit_shifting(site: Site, rule: ShiftingRule) -> Sequence[ir.Value]:
    halos = rule.halos(site.choice)
    site.choice, shape = rule.flattened(site.choice, shape_of(site.operands[0]))
    x = site.b.reshape(site.operands[0], shape)
    for halo in halos:
        x = site.fetch(x, halo)
    return [site.b.reshape(x, site.shape)]
