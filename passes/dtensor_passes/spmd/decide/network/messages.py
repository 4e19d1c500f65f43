"""Proposes labels by passing messages, a kind of max-sum diffusion.

A variable tells each neighbour what each of that neighbour's labels would cost it, given all that it has heard from
the others. So a label's price travels far, and a long run of ops can change together. `Elimination` alone misses such
changes, as from a split residual stream to a whole one.

Variables of one *colour* are no neighbours, and so can all speak at once, in a few calls of NumPy.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from .network import Array

Tables = Mapping[int, Mapping[int, Array]]
"""For each variable and each of its neighbours, a table with a row for each of the variable's labels."""
Edge = tuple[int, int]

_ROUNDS, _MOST_ENTRIES = 40, 20_000_000
_OVERSHOOT = 0.5
"""A message goes beyond its new value by this share of its change. It then settles in a fraction of the rounds."""


def labels_by_messages(single: Sequence[Array], tables: Tables) -> dict[int, int] | None:
    """`single` has each variable's own prices. None if the network is too large."""
    colours = _colours(tables)
    edges = [(a, b) for colour in colours for a in colour for b in tables[a]]
    columns, width = {edge: column for column, edge in enumerate(edges)}, max(len(single[a]) for a in tables)
    if len(edges) * width**2 > _MOST_ENTRIES:
        return None
    heard = np.zeros((width, len(edges)), np.float32)
    for speakers in [_Speakers(colour, single, tables, columns, width) for colour in colours] * _ROUNDS:
        speakers.speak(heard)
    return _surest_first(single, tables, {(a, b): heard[: len(single[a]), i] for (a, b), i in columns.items()})


def _surest_first(single: Sequence[Array], tables: Tables, heard: Mapping[Edge, np.ndarray]) -> dict[int, int]:
    """Variables whose best labels tie wait for their neighbours. Else two could pick parts of different solutions."""
    beliefs = {a: sum([heard[a, b] for b in around], single[a]) for a, around in tables.items()}

    def doubt(variable: int) -> tuple[float, int]:
        best, second = sorted(beliefs[variable].tolist())[:2]
        return best - second, variable

    labels, queue = dict[int, int](), sorted(map(doubt, tables))
    while queue:
        _, a = entry = heapq.heappop(queue)
        if a not in labels and entry == doubt(a):  # Else it has been queued again since.
            labels[a] = int(beliefs[a].argmin())
            for b, table in tables[a].items():
                if b not in labels:
                    beliefs[b] = beliefs[b] - heard[b, a] + table[labels[a]]
                    heapq.heappush(queue, doubt(b))
    return labels


def _colours(tables: Tables) -> list[list[int]]:
    """The variables of each colour."""
    colour: dict[int, int] = {}
    for a, around in tables.items():
        taken = {colour.get(b) for b in around}
        colour[a] = next(c for c in itertools.count() if c not in taken)
    return [[a for a in tables if colour[a] == c] for c in range(1 + max(colour.values()))]


class _Speakers:
    """Variables of one colour. All are padded to `width` labels, with some that are never the cheapest."""

    def __init__(
        self, variables: list[int], single: Sequence[Array], tables: Tables, columns: Mapping[Edge, int], width: int
    ) -> None:
        edges = [(a, b) for a in variables for b in tables[a]]
        self._inbox = slice(columns[edges[0]], columns[edges[-1]] + 1)
        self._outbox = np.array([columns[b, a] for a, b in edges])
        self._degrees = np.array([len(tables[a]) for a in variables])
        self._firsts = np.cumsum(self._degrees) - self._degrees
        self._shares = (1 / self._degrees).astype(np.float32)
        self._single = np.full((width, len(variables)), np.inf, np.float32)
        for index, a in enumerate(variables):
            self._single[: len(single[a]), index] = single[a] - single[a].min()
        self._tables, self._sums = np.zeros((2, width, width, len(edges)), np.float32)
        """By the speaker's label, the listener's label, and the edge. NumPy likes the long dimension last."""
        for index, (a, b) in enumerate(edges):
            self._tables[: len(single[a]), : len(single[b]), index] = tables[a][b]

    def speak(self, heard: np.ndarray) -> None:
        """Column `(a, b)` of `heard` has what `a` has heard from `b`. Each neighbour gets an equal share."""
        inbox = heard[:, self._inbox]
        share = (np.add.reduceat(inbox, self._firsts, 1) + self._single) * self._shares
        from_others = np.repeat(share, self._degrees, 1) - inbox
        said = np.minimum.reduce(np.add(self._tables, from_others[:, None], out=self._sums))
        said -= np.minimum.reduce(said)  # Only differences matter, and small numbers keep more of their digits.
        heard[:, self._outbox] = said + _OVERSHOOT * (said - heard[:, self._outbox])
