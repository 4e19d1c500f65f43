"""A network as an integer program on HiGHS.

Each label is a 0/1 column. Each pair of labels of two neighbours is a column that sums to either
label's. Each watched position of the program adds a row that bounds the bytes held there.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from ..spmd.decide.network import Array, Indices, Labels, Network

_MARGIN = 4
_OPTIMAL, _INFEASIBLE = 0, 2
"""The statuses of a search that finished. After a time limit or an error, a better plan may exist."""
_FEW_COLUMNS, _ROUNDS_IF_FEW, _ROUNDS = 1000, 50, 2
"""Each round watches one more position. Only a small program can afford to watch all that matter."""
_COLUMN_NODES, _NODE_LIMIT = 50_000, "Solution limit"
"""Branching ends after about this many nodes for one column, which HiGHS reports in these words."""
_COST_RANGE = 1e7  # HiGHS's tolerances are absolute, and the costs that break ties are small


class Outcome(NamedTuple):
    labels: Labels | None
    bound: float
    """No plan costs less."""
    finished: bool


class IntegerProgram:
    """Over the labels in `kept`, at their exact prices.

    A plan that costs `ceiling` is known, so pairs whose estimate alone is far beyond that are left out unpriced.
    """

    def __init__(self, network: Network, kept: list[Indices], ceiling: float) -> None:
        self._network, self._kept = network, kept
        self._sizes = sizes = [len(labels) for labels in kept]
        self._starts = starts = np.cumsum([0, *sizes])
        self._held = [table.held[np.ix_(kept[a], kept[b])] for a, b, table, _ in network.terms]
        estimates = [table.estimate[np.ix_(kept[a], kept[b])] for a, b, table, _ in network.terms]
        slack = max(0, ceiling - sum(term.weight * estimate.min() for term, estimate in zip(network.terms, estimates)))
        costs = []
        for (a, b, table, weight), estimate in zip(network.terms, estimates):
            costs.append(cost := np.full((sizes[a], sizes[b]), np.inf))
            excess = estimate - estimate.min()
            for i, j in np.argwhere((weight * excess <= _MARGIN * slack) & (np.eye(sizes[a]) > 0 if a == b else True)):
                cost[i, j] = weight * table.price(kept[a][i], kept[b][j])
        single, pairs = network.summed(costs, sizes)
        parts = [part.ravel() for part in (*single, *pairs.values())]
        self._floor = sum(part.min() for part in parts)
        self._costs = np.concatenate([part - part.min() for part in parts])

        row, column = len(sizes), starts[-1]
        entries = [(np.repeat(range(row), sizes), np.arange(column), np.ones(column))]
        for a, b in pairs:
            places = np.arange(sizes[a] * sizes[b])
            for v, label in zip((a, b), np.divmod(places, sizes[b])):
                own = np.arange(sizes[v])
                entries += [(row + label, column + places, np.ones(len(places)))]
                entries += [(row + own, starts[v] + own, -np.ones(len(own)))]
                row += sizes[v]
            column += len(places)
        rows, columns, values = map(np.concatenate, zip(*entries))
        matrix = sparse.csr_array((values, (rows, columns)), shape=(row, column + 1))
        totals = (np.arange(row) < len(sizes)).astype(float)
        self._consistent = optimize.LinearConstraint(matrix, totals, totals)

    def cheapest(self, budget: int | None, watched: list[int], gap: float, deadline: float) -> Outcome:
        """The cheapest plan within the budget. Positions at which the budget turns out to matter join `watched`."""
        finite = np.isfinite(self._costs)
        scale = _COST_RANGE / self._costs[finite].max(initial=1)
        found = self._solve(
            np.append(np.where(finite, self._costs, 0) * scale, 0), budget, True, watched, gap, deadline
        )
        return found._replace(bound=self._floor + found.bound / scale)

    def smallest(self, start: int, watched: list[int], deadline: float) -> Outcome:
        """The plan with the least peak, which is at most `start`."""
        return self._solve(np.append(np.zeros(len(self._costs)), _COST_RANGE), start, False, watched, 0, deadline)

    def _solve(
        self, costs: Array, limit: int | None, fixed: bool, watched: list[int], gap: float, deadline: float
    ) -> Outcome:
        """The last column is the peak, as a fraction of `limit`."""
        upper, bound = np.append(np.isfinite(self._costs), 1.0), 0.0
        rounds_left = _ROUNDS_IF_FEW if len(costs) <= _FEW_COLUMNS else _ROUNDS
        while (left := deadline - time.monotonic()) > 0:
            if not rounds_left:
                return Outcome(None, bound, True)
            rounds_left -= 1
            rows = [
                np.append(self._bytes_at(position) / (limit or 0.5), -1) for position in watched if limit is not None
            ]
            memory = [optimize.LinearConstraint(np.array(rows) * 1e4, ub=0)] if rows else []
            with _stdout_to_stderr() if rows and threading.active_count() == 1 else contextlib.nullcontext():
                result = optimize.milp(
                    costs,
                    integrality=np.arange(len(costs)) < self._starts[-1],
                    bounds=optimize.Bounds(0, upper),
                    constraints=[self._consistent, *memory],
                    options={"time_limit": left, "mip_rel_gap": gap, "node_limit": max(1, _COLUMN_NODES // len(costs))},
                )
            bound = max(bound, result.mip_dual_bound or 0)
            is_finished = result.status in (_OPTIMAL, _INFEASIBLE) or _NODE_LIMIT in result.message
            if result.x is None:
                return Outcome(None, bound, is_finished)
            labels = [int(kept[result.x[s : s + len(kept)].argmax()]) for kept, s in zip(self._kept, self._starts)]
            peak, position = self._network.peak(labels)
            if limit is None or (peak <= limit if fixed else position in watched):
                return Outcome(labels, bound, is_finished)
            if position in watched:  # over the limit by less than HiGHS's tolerance
                upper[-1] -= 1e-5
            else:
                watched.append(position)
        return Outcome(None, bound, False)

    def _bytes_at(self, position: int) -> Array:
        held: Sequence[Array] = [count * held for count, held in zip(self._network.live(position), self._held)]
        single, pairs = self._network.summed(held, self._sizes)
        return np.concatenate([part.ravel() for part in (*single, *pairs.values())])


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """HiGHS prints a line when it repairs a rounded solution, and standard output may be carrying the module.

    All threads share that output, so it is only turned aside in a process that has no others.
    """
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
