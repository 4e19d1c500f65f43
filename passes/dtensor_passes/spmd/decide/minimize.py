"""Finds cheap labels for a network with a bounded amount of work.

A pass takes the variables out one by one, those with the fewest neighbours first, and then labels them in reverse.

    a - v - b      becomes   a - b     with the best label of v for each pair: chains are solved exactly
    a = v < b, c   becomes   a < b, c  with v tied to a, the neighbour that it depends on most

Only the second step loses anything. It keeps the best labels so far within reach, so no pass makes things worse, and
each pass ties other variables together. A whole region of tied variables can change its labels at once.
"""

from __future__ import annotations

import copy
import heapq
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .network import Array, Labels, Network, Pairs

_NOISE, _DISAGREEMENT = 0.5, 0.01
_RENTS = [4.0**k for k in range(-3, 6)]
"""Prices of memory to try, in units of the cheapest labels' price over their peak."""
_least, _sum = np.minimum.reduce, np.add.reduce


class Effort(NamedTuple):
    """At most this many `passes`, and no more than `patience` in a row that gain nothing."""

    passes: int
    patience: int


class _Removed(NamedTuple):
    """The prices of a variable that was taken out, and its tables with its neighbours at that time."""

    prices: Array
    tables: dict[int, Array]


def minimize(network: Network, effort: Effort, start: Labels | None = None, rents: Array | None = None) -> Labels:
    """Each pass starts from the best labels so far, which are at first `start`.

    Passes work on estimates. What a pass chooses is priced exactly, which corrects the estimates for the next one.
    `rents` has, for each term, the price of a byte that it holds.
    """
    terms, rng = network.terms, random.Random(0)
    rented = [] if rents is None else [(i, rents[i]) for i in np.flatnonzero(rents)]

    def price(labels: Labels) -> float:
        paid = [rent * terms[i].table.held[labels[terms[i].a], labels[terms[i].b]] for i, rent in rented]
        return network.price(labels) + sum(paid)

    best, least = start, np.inf if start is None else price(start)
    core, idle = None, 0
    for _ in range(effort.passes):
        if core is None:
            estimates = [weight * table.estimate for _, _, table, weight in terms]
            for i, rent in rented:
                estimates[i] = estimates[i] + rent * terms[i].table.held
            core = _Elimination(*network.summed(estimates, network.sizes), network.hubs)
        labels = core.labels(best, rng)
        hoped = sum([matrix.item(labels[a], labels[b]) for matrix, (a, b, _, _) in zip(estimates, terms)])
        idle = 0 if hoped < least * (1 - 1e-3) else idle + 1
        if (found := price(labels)) < least:
            best, least = labels, found
        if found > hoped * (1 + 1e-4):
            core = None
        if idle >= effort.patience or (core and core.is_exact):
            break
    assert best is not None
    return best


def ever_smaller(network: Network, effort: Effort, cheapest: Labels, watched: list[int]) -> Iterator[Labels]:
    """Labels under a rising price of the memory at the `watched` positions, which each one's peak joins."""
    peak, position = network.peak(cheapest)
    unit, labels = network.price(cheapest) / max(1, peak), cheapest
    for rent in _RENTS:
        if position not in watched:
            watched.append(position)
        live = np.max([network.live(one) for one in watched], 0)
        yield (labels := minimize(network, effort, labels, rent * unit * live))
        _, position = network.peak(labels)


class _Elimination:
    """A network without its chains. `_near[a][b]` has a row for each label of `a`."""

    def __init__(self, single: list[Array], pairs: Pairs, hubs: frozenset[int]) -> None:
        self._hubs = hubs
        """These are tied late, since a shared copy only pays off for several users together."""
        self._pulls: dict[int, tuple[float, Array]] = {}
        """By the table's id. The table is kept too, so that no other gets that id."""
        self._single, self._removed = single, dict[int, _Removed]()
        self._near: list[dict[int, Array]] = [{} for _ in single]
        for (a, b), table in pairs.items():
            self._link(a, b, table)
        queue = list(range(len(single)))
        for v in queue:
            if v not in self._removed and len(self._near[v]) <= 2:
                self._remove_exactly(v)
                queue += self._near[v]
        self.is_exact = len(self._removed) == len(single)

    def labels(self, kept: Labels | None, rng: random.Random) -> list[int]:
        """One pass, whose outcome is no dearer than `kept`."""
        rest = copy.copy(self)
        rest._single, rest._near, rest._removed = list(self._single), [*map(dict, self._near)], dict(self._removed)
        rest._remove_all(kept, rng)
        labels = [0] * len(self._single)
        for v, (prices, tables) in reversed(rest._removed.items()):
            for other, table in tables.items():
                prices = prices + table[:, labels[other]]
            labels[v] = int(prices.argmin())
        return labels

    def _remove_all(self, kept: Labels | None, rng: random.Random) -> None:
        near = self._near
        delay = {v: rng.random() + int(v in self._hubs) for v in range(len(near)) if v not in self._removed}

        def turn(v: int) -> tuple[float, int]:
            return 0 if len(near[v]) <= 2 else len(near[v]) + delay[v], v

        heapq.heapify(queue := list(map(turn, delay)))
        while queue:
            _, v = entry = heapq.heappop(queue)
            if v in self._removed or entry != turn(v):
                continue
            if len(near[v]) <= 2:
                self._remove_exactly(v)
            else:
                self._tie(v, kept, rng)
            for other in near[v]:
                heapq.heappush(queue, turn(other))

    def _link(self, a: int, b: int, table: Array) -> None:
        if (old := self._near[a].get(b)) is not None:
            table = table + old
        self._near[a][b], self._near[b][a] = table, table.T

    def _take_out(self, v: int) -> _Removed:
        for other in self._near[v]:
            del self._near[other][v]
        removed = self._removed[v] = _Removed(self._single[v], self._near[v])
        return removed

    def _remove_exactly(self, v: int) -> None:
        prices, tables = self._take_out(v)
        if len(tables) == 1:
            ((a, table),) = tables.items()
            self._single[a] = self._single[a] + _least(table + prices[:, None])
        elif tables:
            (a, first), (b, second) = tables.items()
            self._link(a, b, _least((first + prices[:, None])[:, :, None] + second[:, None, :]))

    def _tie(self, v: int, kept: Labels | None, rng: random.Random) -> None:
        """Each label of the leader gets the label of `v` that goes best with it, and that suits the others."""
        prices, tables = self._take_out(v)
        leader = self._leader(v, prices, tables, kept, rng)
        wishes = 4 * prices
        for other, table in tables.items():
            if other != leader:
                at_best = _least(table + self._single[other] / 2, 1)
                wishes = wishes + at_best + at_best + (at_best if kept is None else table[:, kept[other]])
        follows = (tables[leader] + wishes[:, None] / 4).argmin(0)
        if kept is not None:
            follows[kept[leader]] = kept[v]
        self._single[leader] = self._single[leader] + tables[leader][follows].diagonal() + prices[follows]
        for other, table in tables.items():
            if other != leader:
                self._link(leader, other, table[follows])

    def _leader(self, v: int, prices: Array, tables: dict[int, Array], kept: Labels | None, rng: random.Random) -> int:
        """The neighbour that `v` depends on most, of those whose kept label goes with that of `v` if there are any."""
        pulls = {other: self._pull(table) * (1 + _NOISE * rng.random()) for other, table in tables.items()}
        strongest, *others = sorted(pulls, key=pulls.__getitem__, reverse=True)
        for other in (strongest, *others):
            if kept is None or pulls[other] < pulls[strongest] * _DISAGREEMENT:
                break
            given = tables[other][:, kept[other]] + prices
            if given[kept[v]] <= _least(given) + 1:
                return other
        return strongest

    def _pull(self, table: Array) -> float:
        """How much the price depends on both labels together, and not just on each."""
        if id(table) not in self._pulls:
            pull = _sum(table, None) / table.size - (_mean(_least(table)) + _mean(_least(table, 1))) / 2
            self._pulls[id(table)] = float(pull), table
        return self._pulls[id(table)][0]


def _mean(vector: Array) -> float:
    return sum(vector.tolist()) / len(vector)
