"""Graphs that are built without MLIR are planned, materialised and run."""

import numpy as np
from jaxlib.mlir import ir

import dtensor_lower
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding
from dtensor_dialect.syntax import bytecode_of
from dtensor_lower.runtime import shards
from dtensor_lower.runtime.jobs import Job, run_all
from dtensor_passes.machine.topology import Topology, timed
from dtensor_passes.planners.cost import BYTES
from dtensor_passes.planners.dtypes import F32, I32
from dtensor_passes.spmd.axis_names import AxisNames
from dtensor_passes.spmd.build import GraphBuilder, GraphCopier
from dtensor_passes.spmd.decide.search import Planner
from dtensor_passes.spmd.graph import Tensor
from dtensor_passes.spmd.materialize.functions import materialize
from dtensor_passes.spmd.read.entry_functions import read_graphs
from dtensor_passes.spmd.read.originals import Originals
from dtensor_passes.spmd.read.prepare import prepare
from dtensor_passes.spmd.rules import RuleBook
from partitioning import array, exported

MESH = SdyMesh(Mesh.of({"x": 2, "y": 4}))
X = np.arange(32, dtype=np.float32).reshape(8, 4)


def run(module, graph, originals, *inputs):
    planner = Planner(timed(BYTES, Topology.load(None), graph.names.mesh), by_time=False)
    materialize(module, [planner.plan(graph).plan], originals)
    dtensor_lower.PassManager.parse("lower-collectives{target=stablehlo}").run(module)
    (got,) = run_all(
        [Job(bytecode_of(module), shards.split_all(inputs, [x.sharding for x in graph.body.arguments], 8))]
    )
    return [shards.assemble(parts, x.sharding, x.shape) for x, parts in zip(graph.body.results, zip(*got))]


def test_a_graph_from_nothing():
    b, stages = GraphBuilder(AxisNames([MESH]), RuleBook()), MESH.axes("y")
    x = b.argument(Tensor.of((8, 4), F32), Sharding(8, (stages, MESH.axes("x"))))
    numbers = b.iota(Tensor.of((4,), I32), 0)
    with b.within(stages):
        stage, own = b.reshape(b.enter(numbers, stages, 0), ()), b.enter(x, stages, 0)

        def trip(index, state):
            (y,) = b.case(b.lookup([1, 0, 1], index), [lambda: state, lambda: [b.like("add", state[0], own)]])
            return [b.permute(y, stages, {s: (s + 1) % 4 for s in range(4)}, "a test")]

        (turned,) = b.loop(3, [own], trip)
        weight = b.convert(stage, F32)
    turned, weights = b.leave(turned, stages, 0), b.leave(weight, stages, summed=True)
    results = [b.resize(turned, (9, 3)), b.sum(b.barrier([x])[0], [1]), weights]
    graph = b.graph("main", [x], [b.result(y) for y in results])
    module = dtensor_lower.parse("module {}")
    with module.context, ir.Location.unknown():
        got = run(module, graph, Originals(ir.Module.create().operation.clone(ip=False)), X)
    want = np.roll(np.roll(2 * X, 4, 0) + X, 2, 0)
    np.testing.assert_array_equal(got[0], np.pad(want[:, :3], ((0, 1), (0, 0))))
    np.testing.assert_array_equal(got[1], X.sum(1))
    assert got[2] == 6


def test_nodes_are_copied_on_other_shapes():
    module = dtensor_lower.parse(exported(lambda x: x @ x.T, array((8, 4), "x", "y")))
    with module.context, ir.Location.unknown():
        prepared, book = prepare(module, None), RuleBook()
        (graph,) = read_graphs(prepared, book)
        transpose, dot, _ = graph.body.nodes
        b, x = GraphCopier(graph, book), graph.body.arguments[0]

        def half(index, state):
            start = [b.like("multiply", index, 4), 0]
            (rows,) = b.copy(dot, [b.block(b.values[x], start, (4, 4)), b.values[transpose.results[0]]], [(4, 8)])
            return [b.update(state[0], rows, start)]

        def in_halves():
            (b.values[dot.results[0]],) = b.loop(2, [b.fill(dot.results[0].tensor, 0)], half)

        b.replace([dot], in_halves)
        np.testing.assert_array_equal(run(module, b.rewritten(), prepared.originals, X)[0], X @ X.T)
        assert "stablehlo.while" in str(module)
