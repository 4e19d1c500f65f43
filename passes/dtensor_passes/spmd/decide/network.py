"""The problem as a search sees it: variables with a few labels each, and prices that depend on two of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
Labels = Sequence[int]
Pairs = dict[tuple[int, int], Array]

FIXED = 0
"""The variable with one label. A price that depends on one variable pairs it with this one."""


class PriceTable(Protocol):
    """A row for each label of one variable, and a column for each label of another."""

    @property
    def estimate(self) -> Array:
        """The prices. Those that `price` has not been asked for may be too low."""

    @property
    def held(self) -> Array:
        """The bytes of memory that are taken."""

    def price(self, row: int, column: int) -> float: ...


@dataclass(frozen=True, eq=False)
class ExactTable:
    estimate: Array
    held: Array

    def price(self, row: int, column: int) -> float:
        return float(self.estimate[row, column])


class Term(NamedTuple):
    """A table over the variables `a` and `b`, which is paid `weight` times."""

    a: int
    b: int
    table: PriceTable
    weight: float


Hold = tuple[int, int, int]
"""The index of a term, and the positions of the program from which and until which its bytes are held."""


class Network:
    """`sizes` gives each variable's number of labels. `hubs` are the variables that choose a shared copy."""

    def __init__(
        self, sizes: list[int], terms: list[Term], holds: Sequence[Hold], hubs: frozenset[int] = frozenset()
    ) -> None:
        self.sizes, self.terms, self.hubs = sizes, terms, hubs
        self._held_term, self._start, self._end = (
            np.fromiter(itertools.chain.from_iterable(holds), np.int64).reshape(-1, 3).T
        )

    def price(self, labels: Labels) -> float:
        return sum(weight * table.price(labels[a], labels[b]) for a, b, table, weight in self.terms if weight)

    def peak(self, labels: Labels) -> tuple[int, int]:
        """The most bytes that are held at once, and where."""
        held = np.array([table.held[labels[a], labels[b]] for a, b, table, _ in self.terms])[self._held_term]
        length = self._end.max(initial=0) + 2
        profile = np.cumsum(np.bincount(self._start, held, length) - np.bincount(self._end + 1, held, length))
        return round(profile.max()), int(profile.argmax())

    def live(self, position: int) -> Array:
        """How many times each term's bytes are held at a position."""
        is_live = (self._start <= position) & (position <= self._end)
        return np.bincount(self._held_term, is_live, len(self.terms)).astype(float)

    def summed(self, matrices: Sequence[Array], sizes: Sequence[int]) -> tuple[list[Array], Pairs]:
        """Adds up a matrix for each term into one vector for each variable and one matrix for each pair `a < b`."""
        single = [np.zeros(size) for size in sizes]
        pairs: Pairs = {}
        for (a, b, _, _), matrix in zip(self.terms, matrices):
            if a == b:
                single[a] += matrix.diagonal()
            elif sizes[a] == 1 or sizes[b] == 1:
                single[b if sizes[a] == 1 else a] += matrix.ravel()
            else:
                key, matrix = ((a, b), matrix) if a < b else ((b, a), matrix.T)
                pairs[key] = pairs[key] + matrix if key in pairs else matrix
        return single, pairs
