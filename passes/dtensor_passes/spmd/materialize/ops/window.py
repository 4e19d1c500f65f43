"""Emits pooling and its gradient."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect._jaxlib import ir

from ....emit.local import element_of, identity
from ....emit.stablehlo import pairs_attr
from ...rules.window import ReduceWindowRule, SelectAndScatterRule, WindowRule
from ..site import Site
from .reduce import neutral


def emit_reduce_window(site: Site, rule: ReduceWindowRule) -> Sequence[ir.Value]:
    operands, count = list(site.operands), len(rule.results)
    for halo in rule.halos(site.choice):
        i = halo.operand
        operands[i] = site.fetch(operands[i], halo, neutral(site, i, operands[count + i]))
    return _run(site, rule, operands, {d: w.outputs for d, w in rule.local_windows(site.choice).items()})


def emit_select_and_scatter(site: Site, rule: SelectAndScatterRule) -> Sequence[ir.Value]:
    operands = list(site.operands)
    combiners = site.node.attributes.get("$selector"), site.node.reducers[0]
    for halo in rule.halos(site.choice):
        x, name = operands[halo.operand], combiners[halo.operand]
        operands[halo.operand] = site.fetch(x, halo, identity(name, element_of(x)) if name else 0)
    return _run(site, rule, operands, {d: w.input.length for d, w in rule.local_windows(site.choice).items()})


def _run(site: Site, rule: WindowRule, operands: list[ir.Value], lengths: dict[int, int]) -> list[ir.Value]:
    """The op on fetched operands, whose results have `lengths` along the split windows, cut down to the shard."""
    local, b = rule.local_windows(site.choice), site.b
    padding = [local[d].padding if d in local else (w.low, w.high) for d, w in enumerate(rule.windows)]
    shape = [lengths.get(d, size) for d, size in enumerate(site.shape)]
    starts = [b.lookup(axes, local[d].skip) if d in local else 0 for d, axes in enumerate(site.choice.axes)]
    return [b.block(x, starts, site.shape) for x in site.clone(operands, shape, padding=pairs_attr(padding))]
