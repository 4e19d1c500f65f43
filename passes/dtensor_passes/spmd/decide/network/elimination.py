"""One pass over a network: takes the variables out one by one, and then labels them in reverse.

A variable with at most two neighbours goes without loss. For each pair of their labels its own best label is known:

    a - v - b     becomes     a - b

A variable with more neighbours is *tied* to one of them, its leader. It gets one label for each label of the leader, so
its tables become the leader's:

    a - v - b     becomes     a - b
        |                     |
        c                     c

Tying can lose the best labels, but never those that were the best so far, so no pass makes things worse. Each pass
ties other variables together, and a whole region of tied variables can change its labels at once.
"""

from __future__ import annotations

import copy
import heapq
import random
from typing import NamedTuple

import numpy as np

from .messages import labels_by_messages
from .network import Array, Labels, Pairs

_NOISE = 0.5
"""How much chance may add to a neighbour's pull, so that each pass picks other leaders."""
_WEAKEST_LEADER = 0.01
"""A leader has at least this share of the strongest neighbour's pull."""
_least, _sum = np.minimum.reduce, np.add.reduce  # On small tables, `min` and `sum` take several times as long.


class _Removed(NamedTuple):
    """The prices of a variable that was taken out, and its tables with its neighbours at that time."""

    prices: Array
    tables: dict[int, Array]


class Elimination:
    """`single` has each variable's own prices. What can go without loss goes at once, and stays out for all passes.

    The `hubs` are tied late, since a shared copy only pays off for several users together.
    """

    def __init__(self, single: list[Array], pairs: Pairs, hubs: frozenset[int]) -> None:
        self._single, self._hubs = single, hubs
        self._removed: dict[int, _Removed] = {}
        self._tables: list[dict[int, Array]] = [{} for _ in single]
        """For each variable and each of its neighbours, a table with a row for each of the variable's labels."""
        self._pulls: dict[int, tuple[float, Array]] = {}
        """By the table's id. The table is kept too, so that no other gets that id."""
        for (a, b), table in pairs.items():
            self._link(a, b, table)
        queue = list(range(len(single)))
        for variable in queue:
            if variable not in self._removed and len(self._tables[variable]) <= 2:
                self._remove_without_loss(variable)
                queue += self._tables[variable]
        self.is_exact = len(self._removed) == len(single)
        """Whether nothing needs tying, so that a pass gives the best labels."""

    def labels(self, best: Labels | None, rng: random.Random) -> list[int]:
        """One pass, whose outcome is no dearer than `best`."""
        rest = copy.copy(self)
        rest._single, rest._tables, rest._removed = list(self._single), [*map(dict, self._tables)], dict(self._removed)
        rest._remove_all(best, rng)
        return rest._completed([0] * len(self._single))

    def labels_by_messages(self) -> list[int] | None:
        """Labels that owe nothing to those so far, for a network that needs tying. None if it is too large."""
        left = {variable: tables for variable, tables in enumerate(self._tables) if variable not in self._removed}
        if (found := labels_by_messages(self._single, left)) is None:
            return None
        return self._completed([found.get(variable, 0) for variable in range(len(self._single))])

    def with_better_hubs(self, best: Labels) -> list[int]:
        """Moves each hub together with its neighbours. A pass seldom gives up a shared copy, since to each user that is
        tied before the hub, the copy seems to be there anyway."""
        labels = list(best)
        for hub in sorted(self._hubs.difference(self._removed)):
            joint = {other: table + self._beside(other, labels, hub) for other, table in self._tables[hub].items()}
            moved = list(labels)
            moved[hub] = int(sum((_least(prices, 1) for prices in joint.values()), self._single[hub]).argmin())
            for other, prices in joint.items():
                moved[other] = int(prices[moved[hub]].argmin())
            labels = min(labels, moved, key=lambda own: self._price_around({hub, *joint}, own))
        return self._completed(labels)

    def _beside(self, variable: int, labels: Labels, without: int) -> Array:
        """The price of each of its labels, if all its neighbours but one keep theirs."""
        tables = self._tables[variable].items()
        return sum((table[:, labels[other]] for other, table in tables if other != without), self._single[variable])

    def _price_around(self, variables: set[int], labels: Labels) -> float:
        pairs = ((a, b) for a in variables for b in self._tables[a] if a < b or b not in variables)
        between = sum(self._tables[a][b].item(labels[a], labels[b]) for a, b in pairs)
        return between + sum(self._single[a].item(labels[a]) for a in variables)

    def _completed(self, labels: list[int]) -> list[int]:
        """Labels the variables that were taken out."""
        for variable, (prices, tables) in reversed(self._removed.items()):
            for neighbour, table in tables.items():
                prices = prices + table[:, labels[neighbour]]
            labels[variable] = int(prices.argmin())
        return labels

    def _remove_all(self, best: Labels | None, rng: random.Random) -> None:
        """Those with the fewest neighbours go first."""
        tables = self._tables
        left = [variable for variable in range(len(tables)) if variable not in self._removed]
        delay = {variable: rng.random() + (1 if variable in self._hubs else 0) for variable in left}

        def turn(variable: int) -> tuple[float, int]:
            neighbours = len(tables[variable])
            return 0 if neighbours <= 2 else neighbours + delay[variable], variable

        heapq.heapify(queue := list(map(turn, left)))
        while queue:
            _, variable = entry = heapq.heappop(queue)
            if variable in self._removed or entry != turn(variable):  # It has been queued again since.
                continue
            if len(tables[variable]) <= 2:
                self._remove_without_loss(variable)
            else:
                self._tie(variable, best, rng)
            for neighbour in tables[variable]:
                heapq.heappush(queue, turn(neighbour))

    def _link(self, a: int, b: int, table: Array) -> None:
        if (old := self._tables[a].get(b)) is not None:
            table = table + old
        self._tables[a][b], self._tables[b][a] = table, table.T

    def _take_out(self, variable: int) -> _Removed:
        for neighbour in self._tables[variable]:
            del self._tables[neighbour][variable]
        removed = self._removed[variable] = _Removed(self._single[variable], self._tables[variable])
        return removed

    def _remove_without_loss(self, variable: int) -> None:
        prices, tables = self._take_out(variable)
        if len(tables) == 1:
            ((a, with_a),) = tables.items()
            self._single[a] = self._single[a] + _least(with_a + prices[:, None])
        elif tables:
            (a, with_a), (b, with_b) = tables.items()
            of_all_three = (with_a + prices[:, None])[:, :, None] + with_b[:, None, :]
            self._link(a, b, _least(of_all_three))

    def _tie(self, variable: int, best: Labels | None, rng: random.Random) -> None:
        """Each label of the leader gets the label that goes best with it, and that suits the other neighbours."""
        prices, tables = self._take_out(variable)
        leader = self._leader(variable, prices, tables, best, rng)
        others = {neighbour: table for neighbour, table in tables.items() if neighbour != leader}
        expected = prices
        for neighbour, table in others.items():
            expected = expected + self._expected_prices(neighbour, table, best)
        follows = (tables[leader] + expected[:, None]).argmin(0)
        if best is not None:
            follows[best[leader]] = best[variable]
        self._single[leader] = self._single[leader] + tables[leader][follows].diagonal() + prices[follows]
        for neighbour, table in others.items():
            self._link(leader, neighbour, table[follows])

    def _expected_prices(self, neighbour: int, table: Array, best: Labels | None) -> Array:
        """A guess at what each label will pay in a table, whose other label is not known yet.

        The neighbour is twice as likely to adapt as to stay. Its other tables have a share in its own prices, and
        it may adapt them too, so neither counts in full.
        """
        if_it_adapts = _least(table + self._single[neighbour] / 2, 1)
        if_it_stays = if_it_adapts if best is None else table[:, best[neighbour]]
        return if_it_adapts / 2 + if_it_stays / 4

    def _leader(
        self, variable: int, prices: Array, tables: dict[int, Array], best: Labels | None, rng: random.Random
    ) -> int:
        """The neighbour with the most pull, preferably one whose label so far explains the variable's own."""
        pulls = {neighbour: self._pull(table) * (1 + _NOISE * rng.random()) for neighbour, table in tables.items()}
        ranked = sorted(pulls, key=pulls.__getitem__, reverse=True)
        for neighbour in ranked:
            if best is None or pulls[neighbour] < pulls[ranked[0]] * _WEAKEST_LEADER:
                break
            beside_it = tables[neighbour][:, best[neighbour]] + prices
            if beside_it[best[variable]] <= _least(beside_it) + 1:
                return neighbour
        return ranked[0]

    def _pull(self, table: Array) -> float:
        """What two labels gain, on average, if one may adapt to the other."""
        if id(table) not in self._pulls:
            if_adapted = (_mean(_least(table)) + _mean(_least(table, 1))) / 2
            self._pulls[id(table)] = float(_sum(table, None) / table.size - if_adapted), table
        return self._pulls[id(table)][0]


def _mean(vector: Array) -> float:
    return sum(vector.tolist()) / len(vector)
