"""The solver against exhaustive search, on made-up networks and on those of small programs."""

import itertools
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import dtensor_lower
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_passes.machine.topology import TimeModel, Topology
from dtensor_passes.spmd.decide.freedom import Freedom
from dtensor_passes.spmd.decide.greedy import choose_greedily
from dtensor_passes.spmd.decide.menus import Menus
from dtensor_passes.spmd.decide.network import integer_program
from dtensor_passes.spmd.decide.network.elimination import Elimination
from dtensor_passes.spmd.decide.network.encode import Encoding
from dtensor_passes.spmd.decide.network.minimize import Effort, minimize
from dtensor_passes.spmd.decide.network.network import Limit, Network, Term
from dtensor_passes.spmd.decide.network.solve import Work, solve
from dtensor_passes.spmd.decide.peaks import Peak
from dtensor_passes.spmd.decide.prices import Prices
from dtensor_passes.spmd.decide.problem import Problem
from dtensor_passes.spmd.decide.repeats import Repeats
from dtensor_passes.spmd.read.planned_modules import read_open
from dtensor_passes.spmd.rules import RuleBook
from sharding_problems import lowered

EXHAUSTIVE = Work(is_thorough=True, may_be_exhaustive=True)


class Underestimated:
    """Its estimates are well below its prices until those are asked for."""

    def __init__(self, rng, shape, lowest=0.5):
        self.prices, self.held = rng.integers(0, 100, shape) * 1.0, rng.integers(0, 50, shape) * 1.0
        self.estimate = self.prices * rng.uniform(lowest, 1, shape)

    def price(self, row, column):
        self.estimate[row, column] = self.prices[row, column]
        return self.prices[row, column]


def made_up(seed, pairs=None, lowest=0.5):
    rng = np.random.default_rng(seed)
    sizes = [1, *rng.integers(2, 4, 5).tolist()]
    pairs = pairs or rng.integers(0, len(sizes), (14, 2)).tolist()
    terms = [Term(a, b, Underestimated(rng, (sizes[a], sizes[b]), lowest), int(rng.integers(1, 4))) for a, b in pairs]
    return Network(sizes, terms, [Limit(rng.integers(0, 3, len(terms)) * 1.0, 0) for _ in range(3)])


def of_program(text, topology):
    module, mesh = dtensor_lower.parse(text), SdyMesh(Mesh.of({"x": 4}))
    with module.context, ir.Location.unknown():
        groups = Repeats(problem := Problem(read_open(module.operation, mesh, RuleBook())[0]), 1)
        prices, units = Prices(TimeModel(topology=topology, mesh=mesh.mesh)), [mesh.axes("x")]
        menus = Menus(units, units, prices, Freedom(opens_boundary=True))
        everything = Peak(dict.fromkeys(problem.origins, 1), {}, 0)
        return Encoding(groups, choose_greedily(groups, prices), menus, prices, [everything], 0).network


def all_labels(network):
    return itertools.product(*map(range, network.sizes))


def check_against_exhaustive_search(network):
    """The network's limits are 0, so that its excess is the most bytes that any of them counts."""

    def solved(budget):
        limits = [] if budget is None else [limit._replace(most=budget) for limit in network.limits]
        (labels,), gap = solve(Network(network.sizes, network.terms, limits, network.hubs), None, EXHAUSTIVE)
        assert gap is None
        return network.price(labels), network.excess(labels)

    unlimited = solved(None)  # before the estimates are all corrected
    plans = [(network.price(labels), network.excess(labels)) for labels in all_labels(network)]
    least, fastest = min(peak for _, peak in plans), min(plans)[1]
    assert unlimited[0] == pytest.approx(min(plans)[0], rel=1e-6)
    for budget in (least, (least + fastest) // 2):
        price, peak = solved(budget)
        assert price == pytest.approx(min(price for price, peak in plans if peak <= budget), rel=1e-6)
        assert peak <= budget
    assert solved(least - 1)[1] == least


@pytest.mark.parametrize("seed", range(15))
def test_made_up_networks(seed):
    check_against_exhaustive_search(made_up(seed))


@pytest.mark.parametrize("topology", ["default", "tpu-v5e"])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: jnp.tanh(x @ w).sum(0), [(4096, 2048), (2048, 1024)]),
        (lambda x, w: w - x.T @ x, [(64, 512), (512, 512)]),
        (lambda x: (x @ x).T, [(1024, 1024)]),
    ],
)
def test_networks_of_programs(function, shapes, topology):
    check_against_exhaustive_search(of_program(lowered(function, *shapes), Topology.load(topology)))


@pytest.mark.parametrize("seed", range(10))
def test_one_pass_solves_chains_and_rings_exactly(seed):
    network = made_up(seed, [(1, 2), (2, 3), (3, 4), (4, 1), (2, 4), (4, 5), (0, 3)], lowest=1)
    assert network.price(minimize(network, Effort(1, 1))) == min(map(network.price, all_labels(network)))


@pytest.mark.parametrize("seed", range(10))
def test_no_pass_is_worse_than_its_start(seed):
    network = made_up(seed, list(itertools.combinations(range(6), 2)))
    for start in itertools.islice(all_labels(network), 0, None, 7):
        assert network.price(minimize(network, Effort(1, 1), start)) <= network.price(start)


def test_messages_change_a_long_ladder_of_labels_together():
    """Neighbours must agree. Each variable likes label 0 a little, and the last one likes label 1 much more."""
    count, disagreement = 40, np.array([[0.0, 100], [100, 0]])
    pairs = {(a, b): disagreement for a in range(count) for b in range(a + 1, min(a + 4, count))}
    single = [*[np.array([0.0, 1])] * (count - 1), np.array([60.0, 0])]
    assert Elimination(single, pairs, frozenset()).labels_by_messages() == [1] * count


def test_an_error_of_the_solver_is_no_finished_search(monkeypatch):
    failed = SimpleNamespace(x=None, status=4, message="Solve error", mip_dual_bound=None)
    monkeypatch.setattr(integer_program.optimize, "milp", lambda *args, **kwargs: failed)
    assert solve(made_up(0), None, EXHAUSTIVE).gap > 0


def test_the_users_of_a_shared_copy_give_it_up_together():
    """The copy costs 12, and doing without it costs each of three users 3."""
    needs_it, unrelated = np.array([[0.0, 100], [0, 0]]), np.zeros((2, 2))
    pairs = {(a, b): needs_it if a == 0 else unrelated for a, b in itertools.combinations(range(4), 2)}
    single = [np.array([0.0, 12]), *[np.array([3.0, 0])] * 3]
    assert Elimination(single, pairs, frozenset([0])).with_better_hubs([1] * 4) == [0] * 4
