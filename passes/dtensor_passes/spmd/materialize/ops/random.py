"""Emits random numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dtensor_dialect._jaxlib import ir

from ....emit.local import element_of, identity
from ...rules.random import RngRule
from ..site import Site


def emit_rng(site: Site, rule: RngRule) -> Sequence[ir.Value]:
    b, sizes = site.b, ir.DenseElementsAttr.get(np.array(site.shape, np.int64))
    shape = b.op("constant", [len(site.shape)], sizes.type.element_type, value=sizes)
    (x,) = site.clone([*site.operands[:2], shape])
    return [b.only_on(x, site.choice.results[0].partial, 0, identity("Add", element_of(x)))]
