"""Emits pooling and its gradient, and running reductions."""

from __future__ import annotations

from collections.abc import Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect._jaxlib import ir

from ....emit.local import Index, along, element_of, identity, shape_of
from ....emit.stablehlo import array, pairs_attr
from ...rules.window import ReduceWindowRule, RunningRule, SelectAndScatterRule, WindowRule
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


def emit_running(site: Site, rule: RunningRule) -> Sequence[ir.Value]:
    """Each device puts the total of all earlier parts in front of its own part, and runs the op on that.

    1 2 | 3 4 | 5 6      totals 3, 7, 11      (0) 1 2 | (3) 3 4 | (10) 5 6      1 3 | 6 10 | 15 21
    """
    b, dim, axes = site.b, rule.dim, site.choice.axes[rule.dim]
    if not axes:
        return site.clone(site.operands)
    count, rank, tile, tiles = len(rule.results), len(site.shape), site.shape[dim], ax.count(axes)
    parts, inits = site.operands[:count], site.operands[count:]
    neutrals = [neutral(site, i, init) for i, init in enumerate(inits)]

    def only(values: list[ir.Value], bounds: tuple[Index, Index]) -> list[ir.Value]:
        shape = shape_of(values[0])
        mask = b.within(shape, {dim: bounds})
        return [b.select(mask, x, b.broadcast(fill, shape, [])) for x, fill in zip(values, neutrals)]

    def combined(values: list[ir.Value], initial: list[ir.Value], padding: tuple[int, int]) -> list[ir.Value]:
        """The op with a window as long as `values`."""
        window = array(along(dim, shape_of(values[0])[dim], [1] * rank))
        padded = pairs_attr(along(dim, padding, [(0, 0)] * rank))
        shape = along(dim, 1 + sum(padding), site.shape)
        return site.clone(values + initial, shape, window_dimensions=window, padding=padded)

    if rule.backward:  # Padding is at the end, so only then does it come before real elements.
        parts = only(parts, site.valid(0, dim))
    totals = [site.gather(x, axes, dim, "runs along") for x in combined(parts, neutrals, (0, 0))]
    earlier = (b.lookup(axes, range(1, tiles + 1)), tiles) if rule.backward else (0, b.coordinate(axes))
    carries = combined(only(totals, earlier), neutrals, (0, 0))
    longer = [b.concatenate([x, carry] if rule.backward else [carry, x], dim) for x, carry in zip(parts, carries)]
    results = combined(longer, inits, (0, tile) if rule.backward else (tile, 0))
    return [b.block(x, along(dim, 0 if rule.backward else 1, [0] * rank), site.shape) for x in results]
