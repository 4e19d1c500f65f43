"""Finds the cheapest labels of a network within a memory budget."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from ..spmd.decide.minimize import Effort, ever_smaller, minimize
from ..spmd.decide.network import Indices, Labels, Network
from .integer_program import IntegerProgram

_EFFORT, _RENTED_EFFORT = Effort(passes=16, patience=5), Effort(passes=4, patience=2)
_MAX_COLUMNS = 16000
"""The integer program gets every label if the pairs of labels are no more than this."""
_BUDGET_GAP = 0.005


class Solution(NamedTuple):
    """If no labels were found within the budget, these take the least memory."""

    labels: Labels
    price: float
    peak: int
    gap: float | None
    """How much of the price better labels might save, if time ran out."""


def solve(
    network: Network, start: Labels | None, budget: int | None, deadline: float, sweep: int | None = None
) -> Solution:
    """The search proposes labels, and an integer program takes the best for each variable from among the proposals.

    A network that is only one `sweep` of several gets less work: no exhaustive search, and only at first a proposal
    that owes nothing to `start`.
    """

    def merit(labels: Labels) -> tuple[int, float]:
        return 0 if budget is None else max(budget, network.peak(labels)[0]), network.price(labels)

    def fits(labels: Labels) -> bool:
        return budget is None or network.peak(labels)[0] <= budget

    plans = [minimize(network, _EFFORT, start)]
    if not sweep and start is not None and time.monotonic() < deadline:
        plans.append(minimize(network, _EFFORT))
    cheapest = min(plans, key=network.price)
    watched = [network.peak(cheapest)[1]]
    for labels in ever_smaller(network, _RENTED_EFFORT, cheapest, watched) if not fits(cheapest) else ():
        plans.append(labels)
        if fits(labels) or time.monotonic() > deadline:
            break
    best, is_small = min(plans, key=merit), sweep is None and _is_small(network)
    kept: list[Indices] = [np.arange(size) for size in network.sizes] if is_small else [*map(np.unique, zip(*plans))]
    program = IntegerProgram(network, kept, network.price(best) if fits(best) else np.inf)
    outcome = program.cheapest(budget, watched, 0 if is_small or fits(cheapest) else _BUDGET_GAP, deadline)
    if outcome.labels is None and not fits(best):
        outcome = program.smallest(network.peak(best)[0], watched, deadline)
        if outcome.labels is not None and outcome.finished:  # The cheapest of the smallest.
            best = min(outcome.labels, best, key=merit)
            outcome = program.cheapest(network.peak(best)[0], watched, 0 if is_small else _BUDGET_GAP, deadline)
    best = min(outcome.labels or best, best, key=merit)
    price = network.price(best)
    gap = None if outcome.finished else max(0, 1 - outcome.bound / price) if price else 0
    return Solution(best, price, network.peak(best)[0], gap)


def _is_small(network: Network) -> bool:
    pairs = {(min(a, b), max(a, b)) for a, b, _, _ in network.terms if a != b}
    return sum(network.sizes[a] * network.sizes[b] for a, b in pairs) <= _MAX_COLUMNS
