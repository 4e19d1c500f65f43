"""The solver against exhaustive search, on made-up networks and on those of small programs."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
import pytest

import dtensor_lower
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_passes.autoshard.decisions import Decisions
from dtensor_passes.autoshard.network import Network, Price, Table, Term
from dtensor_passes.autoshard.prices import Prices
from dtensor_passes.autoshard.solve import solve
from dtensor_passes.autoshard.source import read_source
from dtensor_passes.autoshard.strategies import Strategies
from dtensor_passes.planners.topology import TimeModel, Topology
from sharding_problems import lowered


def table(rng, shape):
    """Its estimates are well below its prices, so that only the integer program can be right."""
    costs = rng.integers(0, 100, shape).astype(float)
    return Table(costs * rng.uniform(0.5, 1, shape), rng.integers(0, 50, shape) * 1.0, lambda i, j: Price(costs[i, j]))


def made_up(seed):
    rng = np.random.default_rng(seed)
    sizes, terms = [1, *rng.integers(2, 4, 5).tolist()], []
    for a, b in rng.integers(0, len(sizes), (14, 2)).tolist():
        span = sorted(rng.integers(0, 6, 2).tolist())
        terms.append(Term(a, b, table(rng, (sizes[a], sizes[b])), int(rng.integers(1, 4)), *span))
    return Network(sizes, terms)


def of_program(text, topology):
    module, mesh = dtensor_lower.parse(text), SdyMesh(Mesh.of({"x": 4}))
    with module.context, ir.Location.unknown():
        source, prices = read_source(module, "all", 4, 4), Prices(TimeModel(topology=topology, mesh=mesh.mesh))
        return Decisions(source.function, source.body, Strategies((mesh.axes("x"),)), prices).network


def check_against_exhaustive_search(network):
    everything = itertools.product(*map(range, network.sizes))
    plans = [(network.price(labels).cost, network.peak(labels)[0]) for labels in everything]
    plans = [plan for plan in plans if plan[0] < math.inf]
    least, fastest = min(peak for _, peak in plans), min(plans)[1]
    for budget in (None, least, (least + fastest) // 2):
        found = solve(network, budget, math.inf, print)
        best = min(cost for cost, peak in plans if budget is None or peak <= budget)
        assert (found.price.cost, found.gap) == (pytest.approx(best, rel=1e-9), None)
        assert budget is None or found.peak <= budget
    assert solve(network, least - 1, math.inf, print).peak == least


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


def test_repeated_layers_share_their_variables():
    rng, layers = np.random.default_rng(0), 100
    within, between = table(rng, (3, 4)), table(rng, (4, 3))
    terms = [Term(v, v + 1, within if v % 2 else between, 1, v, v) for v in range(1, 2 * layers)]
    whole = Network([1, *[3, 4] * layers], terms)
    folded, variables = whole.folded()
    assert len(folded.sizes) < 12
    labels = [int(rng.integers(size)) for size in folded.sizes]
    assert folded.price(labels) == whole.price([labels[v] for v in variables])
    assert folded.peak(labels) == whole.peak([labels[v] for v in variables])
