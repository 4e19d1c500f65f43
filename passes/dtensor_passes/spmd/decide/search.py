"""Improves a choice for each group, for the whole program at once and with a bounded amount of work.

A sweep frees two axes of the mesh and looks for their best places on all ops together, while the other axes stay.
Its proposal is then priced exactly, and each connected part of it is taken only if it is cheaper.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes

from ..rules.rule import Choice
from .encode import Encoding
from .menus import Menus
from .minimize import Effort, ever_smaller, minimize
from .network import Labels, Network
from .prices import Need, Prices
from .repeats import Net, Repeats

_SWEEPS, _LEAST_PASSES, _MOST_PASSES, _PATIENCE = 6, 4, 12, 2
_VARIABLE_PASSES = 2400
"""A small network gets more passes than the least: about this many for one variable."""
_MEMORY_GROWTH, _NEGLIGIBLE_BYTES = 1.12, 4096


def improve(
    groups: Repeats, chosen: list[Choice], prices: Prices, units: Sequence[Axes], effort: int, divides_work: bool
) -> list[Choice]:
    """`units` are the axes of the mesh. The outcome is no dearer than `chosen`, and takes little more memory.

    Gathered copies that wait for later users do not count here, since the schedule keeps those within `share-limit`.
    """
    pairs = axis_pairs(units)
    idle, allowance, largest = 0, None, _largest_shard(groups, chosen) + _NEGLIGIBLE_BYTES
    for free in itertools.islice(itertools.cycle(pairs), _SWEEPS * effort):
        if idle == len(pairs) or _is_free(groups, chosen, prices):
            break
        encoding = Encoding(groups, chosen, Menus(free, prices, divides_work, largest), prices, holds_shared=False)
        start, before = encoding.labels(chosen), chosen
        if allowance is None:
            allowance = encoding.network.peak(start)[0] * _MEMORY_GROWTH + _NEGLIGIBLE_BYTES
        for labels in _proposals(encoding.network, start, effort, allowance):
            chosen = take_cheaper_parts(groups, chosen, encoding.choices(labels), prices)
        idle = idle + 1 if chosen == before else 1
    return chosen


def _largest_shard(groups: Repeats, chosen: Sequence[Choice]) -> int:
    """XLA reorders ops, so that a few very large tensors may be alive together whatever the estimated peak is."""
    sizes = (
        value.tensor.shard_bytes(sharding)
        for decision, choice in zip(groups.firsts, chosen)
        for value, sharding in zip(decision.operands + decision.results, choice.operands + choice.results)
    )
    return max(sizes, default=0)


def axis_pairs(units: Sequence[Axes]) -> list[tuple[Axes, ...]]:
    """Every two of the mesh's axes, the largest first, in an order that soon reaches each axis."""
    units = sorted(units, key=ax.count, reverse=True)
    pairs = sorted(itertools.combinations(range(len(units)), 2), key=lambda pair: (pair[1] - pair[0], pair[0] % 2))
    return [(units[i], units[j]) for i, j in pairs] or [tuple(units)]


def _proposals(network: Network, start: Labels, effort: int, allowance: float) -> Iterator[Labels]:
    """One from the current labels, and, if there is work to spare, one that owes nothing to them."""
    passes = effort * max(_LEAST_PASSES, _VARIABLE_PASSES // len(network.sizes))
    starts = [start, None] if passes >= 3 * _LEAST_PASSES else [start]
    each = Effort(min(passes // len(starts), _MOST_PASSES * effort), _PATIENCE * effort)
    for first in starts:
        cheapest = minimize(network, each, first)
        tries = itertools.chain([cheapest], ever_smaller(network, Effort(2, 1), cheapest, []))
        yield from itertools.islice((labels for labels in tries if network.peak(labels)[0] <= allowance), 1)


def take_cheaper_parts(groups: Repeats, chosen: list[Choice], proposal: list[Choice], prices: Prices) -> list[Choice]:
    """The changes fall into parts that no value joins, so that each part's saving is its own."""
    part = {group: group for group, (old, new) in enumerate(zip(chosen, proposal)) if old != new}

    def root(group: int) -> int:
        while part[group] != group:
            part[group] = part[part[group]]
            group = part[group]
        return group

    touched = []
    for net in groups.nets:
        if changed := [g for g in (net.group, *[use.decision.group for use in net.uses]) if g in part]:
            touched.append((changed[0], net))
            for group in changed[1:]:
                part[root(group)] = root(changed[0])
    savings = dict.fromkeys(part, 0.0)
    for group in part:
        savings[root(group)] += _running(groups, group, chosen, prices) - _running(groups, group, proposal, prices)
    for group, net in touched:
        savings[root(group)] += _serving(net, chosen, prices) - _serving(net, proposal, prices)
    return [new if g in part and savings[root(g)] > 0 else old for g, (old, new) in enumerate(zip(chosen, proposal))]


def _running(groups: Repeats, group: int, chosen: Sequence[Choice], prices: Prices) -> float:
    return groups.runs[group] * prices.running_price(groups.firsts[group], chosen[group])


def _needs(net: Net, chosen: Sequence[Choice], prices: Prices) -> list[Need]:
    return [Need(prices.needed(use, chosen[use.decision.group].operands[use.index]), use.runs) for use in net.uses]


def _serving(net: Net, chosen: Sequence[Choice], prices: Prices) -> float:
    home = chosen[net.group].results[net.index]
    return len(net.values) * prices.serving(net.values[0], home, _needs(net, chosen, prices)).price


def _is_free(groups: Repeats, chosen: Sequence[Choice], prices: Prices) -> bool:
    """Whether nothing moves at all, so that there is nothing to save."""
    for net in groups.nets:
        home = chosen[net.group].results[net.index]
        for need in _needs(net, chosen, prices):
            if need.sharding != home and prices.move(net.values[0], home, need.sharding).cost.collectives:
                return False
    costs = (prices.running(decision, choice) for decision, choice in zip(groups.firsts, chosen))
    return not any(cost and cost.collectives for cost in costs)
