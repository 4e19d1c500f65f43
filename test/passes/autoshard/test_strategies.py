"""Each of Alpa's strategies, by its name, is among ours with the same shardings and the same all-reduce."""

import math

import jax
import pytest

import dtensor_lower
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_passes.machine.topology import TimeModel, Topology
from dtensor_passes.planners.reshard import plan_reshard
from dtensor_passes.spmd.decide.choices import unsplit
from dtensor_passes.spmd.decide.freedom import Freedom
from dtensor_passes.spmd.decide.menus import Menus
from dtensor_passes.spmd.decide.prices import Prices
from dtensor_passes.spmd.decide.problem import Problem
from dtensor_passes.spmd.read.planned_modules import read_open
from dtensor_passes.spmd.rules import RuleBook
from sharding_problems import lowered


def convolution(lhs, rhs, **groups):
    return lowered(lambda x, k: jax.lax.conv_general_dilated(x, k, (1,), "VALID", **groups), lhs, rhs)


OPS = {
    "dot": lambda: lowered(jax.numpy.dot, (16, 32), (32, 64)),
    "batched": lambda: lowered(jax.numpy.matmul, (8, 16, 24, 32), (8, 16, 32, 64)),
    "convolution": lambda: convolution((16, 32, 5), (64, 32, 3)),
    "depthwise": lambda: convolution((16, 32, 5), (32, 1, 3), feature_group_count=32),
    # A depthwise filter gradient: the groups are in the batch of the input, and its features are summed over.
    "depthwise backward": lambda: convolution((32, 16, 5), (32, 16, 3), batch_group_count=32),
}

# The op; Alpa's name; the mesh axes on each dimension of lhs, rhs and result; the axes of the all-reduce.
# "a" and "b" stand for the mesh axes 0 and 1 in either order, and "." for a whole dimension.
ALPA = [
    ("dot", "SS = SR x RS @ {a,b}", "a .", ". b", "a b", ""),
    ("dot", "SR = SS x SR @ {a,b} (allreduce @ b)", "a b", "b .", "a .", "b"),
    ("dot", "RS = RS x SS @ {a,b} (allreduce @ a)", ". a", "a b", ". b", "a"),
    ("dot", "RR = RS x SR @ {a} (allreduce @ a)", ". a", "a .", ". .", "a"),
    ("dot", "Si = Si x R @ 0", "01 .", ". .", "01 .", ""),
    ("dot", "R = Sk x Sk @ 0 (allreduce @ 0)", ". 01", "01 .", ". .", "01"),
    ("batched", "Sb_0 = Sb x Sb @ {a}", "a . . .", "a . . .", "a . . .", ""),
    ("batched", "Sb_1 = Sb x Sb @ {a}", ". a . .", ". a . .", ". a . .", ""),
    ("batched", "Sb = Sb x Sb @ {a,b}", "a b . .", "a b . .", "a b . .", ""),
    ("batched", "SbSi = SbSi x SbR @ {a,b}", "a . b .", "a . . .", "a . b .", ""),
    ("batched", "SbSj = SbR x SbSj @ {a,b}", "a . . .", "a . . b", "a . . b", ""),
    ("batched", "SbR = SbSk x SbSk @ {a,b} (allreduce @ b)", "a . . b", "a . b .", "a . . .", "b"),
    ("batched", "Sb_0 = Sb x Sb @ {0} 1d", "01 . . .", "01 . . .", "01 . . .", ""),
    ("batched", "Sb_1 = Sb x Sb @ {0} 1d", ". 01 . .", ". 01 . .", ". 01 . .", ""),
    ("convolution", "SS = SR x RS @ {a,b}", "a . .", "b . .", "a b .", ""),
    ("convolution", "SR = SS x SR @ {a,b} (allreduce @ b)", "a b .", ". b .", "a . .", "b"),
    ("convolution", "RS = RS x SS @ {a,b} (allreduce @ a)", ". a .", "b a .", ". b .", "a"),
    ("convolution", "Si = Si x R @ 0", "01 . .", ". . .", "01 . .", ""),
    ("convolution", "R = Sk x Sk @ 0 (allreduce @ 0)", ". 01 .", ". 01 .", ". . .", "01"),
    ("depthwise", "SS = SS x RS @ {a,b}", "a b .", "b . .", "a b .", ""),
    # Alpa puts axis a on the input's features, which are summed over, and leaves out the all-reduce that this needs.
    ("depthwise backward", "SS = SS x RS @ {a,b}", "b a .", "b a .", ". b .", "a"),
]
MESH = SdyMesh(Mesh.of({"0": 2, "1": 4}))
UNITS = (MESH.axes("0"), MESH.axes("1"))


def axes(word):
    return sum((MESH.axes(name) for name in word.strip(".")), ())


def choices(op, batch=None, units=UNITS, **options):
    module = dtensor_lower.parse(OPS[op]())
    with module.context, ir.Location.unknown():
        mesh = SdyMesh(Mesh.of({"all": units[0][0].devices}))
        problem = Problem(read_open(module.operation, mesh, RuleBook())[0])
        (node,) = (node for node in problem.of_node if node.rules[0].heavy)
        freedom = Freedom(opens_boundary=True, batch={} if batch is None else {node: batch}, **options)
        prices = Prices(TimeModel(topology=Topology.load(), mesh=mesh.mesh))
        menu = Menus(units, units, prices, freedom).menu(problem.of_node[node], unsplit(node, node.rules[0]), ())
        return node.results[0].shape, menu.choices


@pytest.mark.parametrize("order", ["01", "10"])
@pytest.mark.parametrize("row", ALPA, ids=lambda row: f"{row[0]}: {row[1]}")
def test_alpa_strategy_is_offered(row, order):
    *tensors, summed = (text.translate(str.maketrans("ab", order)) for text in row[2:])
    wanted = [tuple(map(axes, text.split())) for text in tensors]
    shape, offered = choices(row[0])
    (made,) = {c.results[0] for c in offered if [s.dims for s in c.operands + c.results] == wanted}
    assert made.partial == axes(summed)

    # Alpa all-reduces one shard of the result. So do we, on the devices that the strategy uses.
    used = axes("".join(sorted(set("".join(tensors)) & {"0", "1"})))
    idle = tuple(axis for axis in axes("01") if axis not in used)
    made = made._replace(manual=idle)
    transfers = plan_reshard(shape, made, made.with_partial(())).transfers
    shard_bytes = 4 * math.prod(shape) // math.prod(axis.size for dim in wanted[2] for axis in dim)
    assert [transfer[:3] for transfer in transfers] == [("all_reduce", axes(summed), shard_bytes)] * bool(summed)


def test_without_mixed_meshes_no_factor_takes_two_axes():
    assert {own for c in choices("dot", mixed_mesh=False)[1] for own in c.axes} == {(), *UNITS}


def test_split_batch_splits_both_batch_dimensions():
    assert {c.axes[:2] for c in choices("batched", split_batch=True)[1]} == {UNITS, UNITS[::-1]}


def test_batch_axis_is_on_the_batch():
    assert {c.results[0].dims[0] for c in choices("dot", batch=0, batch_axis=UNITS[1])[1]} == {UNITS[1]}


def test_a_mesh_of_rank_three_splits_three_factors():
    mesh = SdyMesh(Mesh.of({"x": 2, "y": 2, "z": 2}))
    units = tuple(map(mesh.axes, "xyz"))
    assert units in [c.axes for c in choices("dot", units=units)[1]]
