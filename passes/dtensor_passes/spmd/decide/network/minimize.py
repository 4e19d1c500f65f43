"""Finds cheap labels for a network with a bounded amount of work, by repeated passes of `Elimination`."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .elimination import Elimination
from .network import Array, Labels, Network

_LEAST_GAIN = 1e-3
"""A pass that promises to save a smaller share of the price counts as idle."""
_ESTIMATE_ERROR = 1e-4
"""Labels whose price exceeds its estimate by this share have corrected the tables, which are then read again."""
_SMOOTH_PASSES = 3
"""Where later passes still gain, there are many local minima, and the passes may end in a poor one."""
_AFTER_ESCAPE = 3
"""At least so many passes are left for the labels that messages find."""
_RENTS = [4.0**k for k in range(-3, 6)]
"""Prices of memory to try, in units of the cheapest labels' price over their bytes."""


class Effort(NamedTuple):
    """At most this many `passes`, and no more than `patience` idle ones in a row.

    If it `escapes`, passes that gain only slowly go on from labels that are found in quite another way.
    """

    passes: int
    patience: int
    moves_hubs: bool = False
    escapes: bool = False


def minimize(network: Network, effort: Effort, start: Labels | None = None, rents: Array | None = None) -> Labels:
    """Each pass starts from the best labels so far, which are at first `start`. The network's limits are ignored.

    Passes work on estimates. What a pass chooses is priced exactly, which corrects the estimates for the next one.
    `rents` has, for each term, the price of a byte that it holds.
    """
    terms, rng = network.terms, random.Random(0)
    rented = {} if rents is None else {int(index): rents[index] for index in np.flatnonzero(rents)}

    def price(labels: Labels) -> float:
        paid = 0.0
        for index, rent in rented.items():
            a, b, table, _ = terms[index]
            paid += rent * table.held[labels[a], labels[b]]
        return network.price(labels) + paid

    best, best_price = start, np.inf if start is None else price(start)
    is_stale, idle = True, 0
    for done in range(effort.passes):
        if is_stale:
            estimates = [weight * table.estimate for _, _, table, weight in terms]
            for index, rent in rented.items():
                estimates[index] = estimates[index] + rent * terms[index].table.held
            elimination = Elimination(*network.summed(estimates, network.sizes), network.hubs)
        labels = elimination.labels(best, rng)
        estimated = sum([matrix.item(labels[a], labels[b]) for matrix, (a, b, _, _) in zip(estimates, terms)])
        idle = 0 if estimated < best_price * (1 - _LEAST_GAIN) else idle + 1
        if (exact := price(labels)) < best_price:
            best, best_price = labels, exact
            is_rugged = done >= _SMOOTH_PASSES and not idle and not elimination.is_exact
            if effort.escapes and is_rugged and (other := elimination.labels_by_messages()):
                rest = Effort(max(_AFTER_ESCAPE, effort.passes - done - 1), max(1, effort.patience // 2))
                return min(best, minimize(network, rest, other, rents), key=price)
        is_stale = exact > estimated * (1 + _ESTIMATE_ERROR)
        if idle >= effort.patience or (elimination.is_exact and not is_stale):
            break
    assert best is not None
    return min(best, elimination.with_better_hubs(best), key=price) if effort.moves_hubs else best


def ever_smaller(network: Network, effort: Effort, cheapest: Labels) -> Iterator[Labels]:
    """Labels under a rising price for the memory that the network's limits count, until some keep them all."""
    held = max(network.held(limit, cheapest) for limit in network.limits)
    unit, labels = network.price(cheapest) / max(1, held), cheapest
    counts = np.max([limit.counts for limit in network.limits], 0)
    for rent in _RENTS:
        yield (labels := minimize(network, effort, labels, rent * max(unit, 1 / max(1, held)) * counts))
        if not network.excess(labels):
            return
