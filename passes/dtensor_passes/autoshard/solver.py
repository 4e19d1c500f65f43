"""Plans a graph on one mesh, with the partitioner's own problem, prices and search, and an integer program on top."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ..planners.topology import TimeModel
from ..spmd.decide.copies import Sharing
from ..spmd.decide.encode import Encoding
from ..spmd.decide.greedy import choose_greedily
from ..spmd.decide.prices import Prices
from ..spmd.decide.problem import Problem
from ..spmd.decide.repeats import Repeats
from ..spmd.decide.schedule import schedule
from ..spmd.decide.search import axis_pairs
from ..spmd.graph import Graph
from ..spmd.plan import Plan
from .menus import OpenMenus, Restrictions
from .roles import updated_arguments
from .solve import Solution, solve

_EFFORT = 2
_ROUNDS = 2
"""How often each pair of axes is placed, on a mesh of more than two."""


class Solved(NamedTuple):
    plan: Plan
    solution: Solution


def solve_graph(
    graph: Graph,
    model: TimeModel,
    restrictions: Restrictions,
    budget: int | None,
    deadline: float,
    progress: Callable[[str], None],
) -> Solved:
    """Under a budget, a value keeps for later users only the copy that the solver has paid for."""
    problem, prices = Problem(graph, updated_arguments(graph)), Prices(model)
    groups = Repeats(problem, _EFFORT)
    chosen, pairs, idle, least = choose_greedily(groups, prices), axis_pairs(restrictions.mesh_axes), 0, math.inf
    for free in itertools.islice(itertools.cycle(pairs), _ROUNDS * len(pairs)):
        progress(f"searching among the choices of {len(groups.firsts)} decisions")
        encoding = Encoding(groups, chosen, OpenMenus(free, prices, restrictions), prices)
        solution = solve(encoding.network, encoding.labels(chosen), budget, deadline)
        chosen, idle = encoding.choices(solution.labels), idle + 1 if solution.price == least else 1
        least = solution.price
        if idle == len(pairs) or solution.gap is not None:
            break
    sharing = Sharing(math.inf, None if budget is None else encoding.hubs(solution.labels))
    return Solved(schedule(problem, chosen, prices, sharing), solution)
