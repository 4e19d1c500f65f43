"""Partitioned programs against their unsharded runs: the kinds that the random ones do not cover."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

from dtensor_dialect import hlo_sharding
from dtensor_lower.runtime import shards, xla
from partitioning import ADD, array, assert_right, bytes_moved, collectives, exported, hlo, lowered, on

FOUR, HALVES = "sharding={devices=[4]<=[4]}", "sharding={devices=[2]0,1}"


def convolution(lhs, rhs, out, window, extra=""):
    """Each of the three is a shape and a tile grid over three devices, or None for replicated."""
    (a, x), (b, y), (c, z) = (
        (shape, f"{{devices=[{grid}]<=[3]}}" if grid else "{replicated}") for shape, grid in (lhs, rhs, out)
    )
    return hlo(f"""a = f32[{a}] parameter(0), sharding={x}
        b = f32[{b}] parameter(1), sharding={y}
        ROOT c = f32[{c}] convolution(a, b), window={{{window}}}, dim_labels=b0f_0io->b0f{extra}, sharding={z}""")


@pytest.mark.parametrize("side", ["lhs", "rhs"])
@pytest.mark.parametrize(
    ("text", "most"),
    [
        (convolution(("2,11,3", "1,3,1"), ("3,3,2", None), ("2,11,2", "1,3,1"), "size=3 pad=1_1 rhs_reversal=1"), 48),
        (convolution(("2,14,3", "1,3,1"), ("13,3,2", "3,1,1"), ("2,4,2", None), "size=13 pad=1_1 rhs_reversal=1"), 250),
        (convolution(("2,15,3", "1,3,1"), ("7,3,2", "3,1,1"), ("2,3,2", None), "size=7 pad=2_-2 rhs_dilate=2"), 170),
        (convolution(("2,1,3", None), ("7,3,2", "3,1,1"), ("2,7,2", "1,3,1"), "size=7 pad=6_6 rhs_reversal=1"), 0),
        (convolution(("2,7,3", "1,3,1"), ("7,3,2", "3,1,1"), ("2,7,2", "1,3,1"), "size=7 stride=6 lhs_dilate=7"), 0),
        (convolution(("2,11,3", None), ("3,3,2", None), ("2,5,2", "1,3,1"), "size=3 stride=2"), 0),
        (
            convolution(
                ("2,5,7", "1,1,3"), ("3,1,7", "1,1,3"), ("2,3,7", "1,1,3"), "size=3", ", feature_group_count=7"
            ),
            0,
        ),
    ],
    ids=[
        "reversed",
        "reversed kernel split",
        "dilated kernel split",
        "free dimension",
        "batch dimension",
        "replicated",
        "groups",
    ],
)
def test_convolution(text, most, side):
    assert_right(text, halo_side=side)
    assert bytes_moved(text, halo_side=side) <= most


def test_the_halo_side_is_the_operand_that_moves():
    text = convolution(("8,12,1", "1,3,1"), ("12,1,2", "3,1,1"), ("8,3,2", None), "size=12 pad=1_1")
    for side, moving in (("lhs", "8x1x1"), ("rhs", "1x1x2")):
        assert set(re.findall(r"collective_permute.*-> tensor<(.*)xf32>", lowered(text, halo_side=side))) == {moving}


PROGRAMS = {
    "a constant added to a pending sum counts once": hlo(
        f"""x = f32[10] parameter(0), {FOUR}
        one = f32[] constant(1)
        s = f32[] reduce(x, one), dimensions={{0}}, to_apply=add
        t = f32[] add(s, one)
        ROOT u = f32[] add(t, s)""",
        ADD,
    ),
    "an initial value counts where each shard has one element": hlo(
        f"""x = f32[4] parameter(0), {FOUR}
        five = f32[] constant(5)
        ROOT s = f32[] reduce(x, five), dimensions={{0}}, to_apply=add""",
        ADD,
    ),
    "a pending sum is finished before an op that is not linear": hlo("""
        a = s32[3,8] parameter(0), sharding={devices=[1,4]<=[4]}
        b = s32[8,3] parameter(1), sharding={devices=[4,1]<=[4]}
        d = s32[3,3] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
        c = s32[] constant(7)
        e = s32[3,3] broadcast(c), dimensions={}
        ROOT q = s32[3,3] divide(d, e)"""),
    "an offset along a dimension that is taken whole is clamped away": hlo("""
        x = f32[8,6] parameter(0)
        y = f32[8,6] copy(x), sharding={devices=[4,1]<=[4]}
        i = s32[] parameter(1)
        j = s32[] parameter(2)
        ROOT s = f32[8,2] dynamic-slice(y, i, j), dynamic_slice_sizes={8,2}, sharding={devices=[4,1]<=[4]}"""),
    "slices past the end, which are then split": hlo(f"""
        x = f32[101] parameter(0)
        i = s32[] parameter(1)
        j = s32[1] reshape(i)
        s = f32[96] dynamic-slice(x, i), dynamic_slice_sizes={{96}}
        g = f32[96] gather(x, j), offset_dims={{0}}, collapsed_slice_dims={{}}, start_index_map={{0}},
            index_vector_dim=0, slice_sizes={{96}}
        ROOT r = f32[96] add(s, g), {FOUR}"""),
    "a lone scatter index misses most shards": hlo(
        f"""x = f32[128] parameter(0)
        i = s32[1] parameter(1)
        u = f32[] parameter(2)
        ROOT s = f32[128] scatter(x, i, u), update_window_dims={{}}, inserted_window_dims={{0}},
            scatter_dims_to_operand_dims={{0}}, index_vector_dim=0, to_apply=add, {FOUR}""",
        ADD,
    ),
    "a variadic scatter with split updates": hlo(
        """x = f32[100,3] parameter(0), sharding={devices=[4,1]<=[4]}
        y = s32[100,3] parameter(1), sharding={devices=[4,1]<=[4]}
        i = s32[7,1] parameter(2), sharding={devices=[4,1]<=[4]}
        u = f32[7,3] parameter(3), sharding={devices=[4,1]<=[4]}
        v = s32[7,3] parameter(4), sharding={devices=[1,4]<=[4]}
        ROOT s = (f32[100,3], s32[100,3]) scatter(x, y, i, u, v), update_window_dims={1}, inserted_window_dims={0},
            scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=both""",
        """both { a = f32[] parameter(0)
            b = s32[] parameter(1)
            c = f32[] parameter(2)
            d = s32[] parameter(3)
            e = f32[] subtract(a, c)
            f = s32[] maximum(b, d)
            ROOT t = (f32[], s32[]) tuple(e, f) }""",
    ),
    "an FFT between gathers": hlo("""
        x = c64[2,3,7,4] parameter(0), sharding={devices=[1,1,2,2]<=[4]}
        f = c64[2,3,7,4] fft(x), fft_type=IFFT, fft_length={4}, sharding={devices=[1,1,4,1]<=[4]}
        ROOT r = f32[2,3,7,4] real(f)"""),
    "an all-to-all of a transposed tensor and its padding": hlo("""
        x = f32[7,2,1,2] parameter(0), sharding={devices=[1,2,1,1]<=[2]}
        y = f32[7,2,1,2] add(x, x)
        t = f32[1,2,2,7] transpose(y), dimensions={2,1,3,0}, sharding={devices=[1,2,1,1]<=[2]}
        ROOT r = f32[1,2,2,7] copy(t), sharding={devices=[2,1,1,1]<=[2]}"""),
    "complex constants and padding": hlo(f"""
        x = c64[5] parameter(0), {FOUR}
        c = c64[5] constant({{(1,2), (3,4), (5,6), (7,8), (9,0)}})
        y = c64[5] multiply(x, c)
        d = c64[] dot(y, x), lhs_contracting_dims={{0}}, rhs_contracting_dims={{0}}
        p = c64[12] pad(y, d), padding=1_2_1
        ROOT f = c64[12] fft(p), fft_type=FFT, fft_length={{12}}, {FOUR}"""),
    "nested tuples across devices": hlo("""
        p = (f32[5], (s32[2], pred[3])) parameter(0),
            sharding={{devices=[2]1,0}, {maximal device=1}, {maximal device=0}}
        a = f32[5] get-tuple-element(p), index=0, sharding={maximal device=1}
        b = (s32[2], pred[3]) get-tuple-element(p), index=1, sharding={{devices=[2]0,1}, {replicated}}
        ROOT t = ((s32[2], pred[3]), f32[5]) tuple(b, a),
            sharding={{maximal device=0}, {devices=[2]0,1}, {replicated}}"""),
    "batch normalisation": hlo("""
        x = f32[6,5,3] parameter(0), sharding={devices=[2,2,1]<=[4]}
        s = f32[3] parameter(1)
        o = f32[3] parameter(2)
        t = (f32[6,5,3], f32[3], f32[3]) batch-norm-training(x, s, o), epsilon=0.001, feature_index=2
        y = f32[6,5,3] get-tuple-element(t), index=0
        m = f32[3] get-tuple-element(t), index=1
        v = f32[3] get-tuple-element(t), index=2
        i = f32[6,5,3] batch-norm-inference(y, s, o, m, v), epsilon=0.001, feature_index=2
        z = f32[6,5,3] multiply(i, y)
        ROOT g = (f32[6,5,3], f32[3], f32[3]) batch-norm-grad(x, s, m, v, z), epsilon=0.001, feature_index=2"""),
    "a composite, and CHLO that broadcasts": """
        func.func @main(%a: tensor<6x4xf32> {mhlo.sharding = "{devices=[4,1]<=[4]}"}, %b: tensor<4xf32>)
            -> tensor<6x4xf32> {
          %0 = stablehlo.composite "my.erf" %a {decomposition = @erf} : (tensor<6x4xf32>) -> tensor<6x4xf32>
          %1 = chlo.broadcast_add %0, %b : (tensor<6x4xf32>, tensor<4xf32>) -> tensor<6x4xf32>
          return %1 : tensor<6x4xf32>
        }
        func.func private @erf(%a: tensor<6x4xf32>) -> tensor<6x4xf32> {
          %0 = chlo.erf %a : tensor<6x4xf32> -> tensor<6x4xf32>
          return %0 : tensor<6x4xf32>
        }""",
    "sub-axes and an unreduced argument": """
        sdy.mesh @mesh = <["x"=4, "y"=2]>
        func.func @main(%a: tensor<6x4xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"x":(2)2}, {}], unreduced={"y"}>})
            -> (tensor<24xf32> {sdy.sharding = #sdy.sharding<@mesh, [{"y", "x":(1)2}]>}) {
          %0 = stablehlo.reshape %a : (tensor<6x4xf32>) -> tensor<24xf32>
          %1 = stablehlo.tanh %0 : tensor<24xf32>
          return %1 : tensor<24xf32>
        }""",
    "manual subgroups": hlo(
        """x = f32[6,3] parameter(0), sharding={devices=[2,1,2]0,2,1,3 last_tile_dims={manual}}
        r = f32[6,3] all-reduce(x), to_apply=add, replica_groups={{0,2},{1,3}}, use_global_device_ids=true,
            channel_id=1, sharding={devices=[2,1,2]0,2,1,3 last_tile_dims={manual}}
        ROOT n = f32[6,3] negate(r), sharding={devices=[1,1,2,2]0,1,2,3 last_tile_dims={manual,replicated}}""",
        ADD,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    assert_right(PROGRAMS[name])


@pytest.mark.parametrize("shardy", [True, False])
@pytest.mark.parametrize("manual", [{"x", "y"}, {"x"}])
def test_shard_map(shardy, manual):
    def inside(a, b):
        return lax.psum(jnp.tanh(a @ b) * lax.axis_index("x"), "x"), lax.ppermute(a, "x", [(0, 1), (1, 0)]).sum(0)

    def function(a, b):
        specs = {"in_specs": (P("x"), P()), "out_specs": (P(), P("x"))}
        return jax.shard_map(inside, mesh=on().mesh, axis_names=manual, check_vma=False, **specs)(a * 2, b)

    assert_right(exported(function, array((8, 12), "x", "y"), array((12, 4), "y"), shardy=shardy))


def test_a_replicated_value_is_not_sliced_only_to_be_exchanged():
    text = exported(lambda x: jnp.abs(x[::2])[::-1], array((16,)), out=on("y"))
    assert_right(text)
    assert not collectives(text)


def test_a_plan_for_tensorflow_has_fewer_of_its_dear_permutes():
    text = hlo("""x = f32[16,16] parameter(0), sharding={devices=[4,1]<=[4]}
        ROOT r = f32[16,16] copy(x), sharding={devices=[2,1,2]0,2,1,3 last_tile_dim_replicate}""")
    assert collectives(text, backend="stablehlo") == ["collective_permute", "collective_permute"]
    assert collectives(text, backend="cpu") == ["collective_permute", "all_gather"]
    assert collectives(text, backend="cpu", topology="default") == ["collective_permute", "all_gather"]
    assert_right(text, backend="cpu")


def test_a_sum_over_a_loop_is_finished_once():
    def loss(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs)[0].sum()

    text = exported(jax.grad(loss), array((32, 32)), array((5, 16, 32), None, ("x", "y")), out=on())
    assert_right(text)
    assert bytes_moved(text) == 2 * 32 * 32 * 4 * 7 / 8


def test_threefry_bits_are_the_unsharded_ones_and_never_move():
    text = exported(
        lambda seed: jax.random.bits(jax.random.key(seed), (8, 12)), array((), dtype=np.int32), out=on("x", "y")
    )
    assert_right(text)
    assert not collectives(text)


def test_top_k_does_not_gather_its_operand_and_keeps_ties_in_order():
    def function(x):
        ordered = lax.sort((-x, lax.broadcasted_iota(jnp.int32, x.shape, 1)), 1, True)
        return lax.top_k(x, 3), [part[:, :3] for part in ordered]

    text = exported(function, array((2, 400), None, "y"), out=on())
    assert_right(text, [np.random.default_rng(0).integers(0, 60, (2, 400))])
    assert bytes_moved(text) <= 4 * 3 * (2 * 3 * 4)


def test_approximate_top_k_is_split_along_its_batch():
    text = exported(lambda x: lax.approx_max_k(x, 2), array((8, 16), "y"))
    assert_right(text)
    assert not collectives(text)


@pytest.mark.parametrize(
    ("element", "distribution", "mean", "deviation"),
    [
        ("f32", "uniform", 6, 8 / 12**0.5),
        ("bf16", "uniform", 6, 2.3),
        ("s32", "uniform", 5.5, 2.3),
        ("f32", "normal", 2, 10),
    ],
)
def test_rng_replicas_agree_and_shards_differ(element, distribution, mean, deviation):
    """Even where the back end's `rng` gives all devices the same, for which a constant stands in."""
    sharding = "{devices=[2,2]<=[4] last_tile_dim_replicate}"
    text = lowered(
        hlo(f"""a = {element}[] constant(2)
        b = {element}[] constant(10)
        ROOT r = {element}[8000] rng(a, b), distribution=rng_{distribution}, sharding={sharding}""")
    )
    fixed, count = re.subn(r"stablehlo.rng %.*-> ", "stablehlo.constant dense<7> : ", text)
    assert count == 1
    for program in (text, fixed):
        first, same, second, _ = (row[0].astype("f8") for row in xla.run_per_device(program, [[]] * 4))
        assert (first == same).all() and abs(np.corrcoef(first, second)[0, 1]) < 0.1
        assert np.allclose([first.mean(), first.std()], [mean, deviation], atol=deviation / 8)
        assert distribution == "normal" or 2 <= first.min() <= first.max() < 10


def test_uneven_feeds_carry_exactly_the_valid_rows():
    """XLA's Python client cannot feed, so each infeed is replaced with ones and each outfeed with a shape check."""
    text = lowered(
        hlo(
            f"""t = token[] after-all()
        i = (f32[5], token[]) infeed(t), sharding={{{{devices=[2]0,1}}, {{replicated}}}}
        x = f32[5] get-tuple-element(i), index=0
        o = token[] outfeed(x, t), outfeed_shape=f32[5], {HALVES}
        z = f32[] constant(0)
        s = f32[] reduce(x, z), dimensions={{0}}, to_apply=add
        ROOT r = (f32[5], f32[]) tuple(x, s), sharding={{{{devices=[2]0,1}}, {{replicated}}}}""",
            ADD,
        )
    )
    assert re.findall(r'"stablehlo.outfeed".*: \(tensor<(\d)xf32>', text) == ["3", "2"]
    ones = r'\1 = "stablehlo.optimization_barrier"(%ones\3, \2) : (tensor<\3xf32>, !stablehlo.token) -> (tensor<\3xf32>'
    text = re.sub(r'(%\S+) = "stablehlo.infeed"\((%\w+)\).* -> \(tensor<(\d)xf32>', ones, text)
    text = re.sub(r'"stablehlo.outfeed"\(%\S+, (%\w+)\).*', r"stablehlo.after_all \1 : !stablehlo.token", text)
    constants = "".join(f"%ones{n} = stablehlo.constant dense<1.0> : tensor<{n}xf32>\n" for n in (2, 3))
    results = xla.run_per_device(re.sub(r"(func.func @main.*\n)", rf"\1{constants}", text), [[], []])
    assert (
        shards.assemble([row[0] for row in results], hlo_sharding.parse("{devices=[2]0,1}", 1), [5]).tolist() == [1] * 5
    )
    assert [row[1] for row in results] == [5, 5]


def test_an_op_without_a_rule_runs_on_its_one_device():
    def on_one_device(match):
        return match[0] + ', mhlo.sharding = "{maximal device=5}"'

    text = exported(lambda a: jnp.linalg.qr(a)[1], array((8, 8), "y"), out=on("x"), shardy=False)
    text = re.sub(r'num_batch_dims = "0"}', on_one_device, text)
    assert_right(text)
    assert lowered(text).count('"stablehlo.case"') == text.count("maximal device=5") > 0
