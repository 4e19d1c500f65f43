"""The files that stock JAX and XLA write partition as the StableHLO that they came from."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import dtensor_lower
from expected_values import assert_computes, boundary, per_device
from jax_settings import using_shardy
from partitioning import ADD, assert_right, on

A, B = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f")
MESH = on().mesh


def control_flow(a, b):
    def step(carry, row):
        return lax.with_sharding_constraint(jnp.sin(carry @ b / 8) + row, on("x", P.UNCONSTRAINED)), carry.sum()

    last, sums = lax.scan(step, a, b)
    return lax.cond(sums[0] > 0, lambda: last @ b, lambda: a - b), sums


def manual(a, b):
    def local(a, b):
        return lax.psum(a @ b, "y"), lax.all_gather(a, "x", tiled=True) + lax.axis_index("y")

    specs = {"in_specs": (P("x", "y"), P("y")), "out_specs": (P("x"), P(None, "y"))}
    rows = jax.shard_map(lambda: jnp.full((4, 8), lax.axis_index("x")), mesh=MESH, in_specs=(), out_specs=P("x"))
    product, gathered = jax.shard_map(local, mesh=MESH, check_vma=False, **specs)(a, b)
    return product + rows(), gathered


def nested_manual(a, b):
    inner = jax.shard_map(lambda a: lax.psum(a, "y"), in_specs=P(None, "y"), out_specs=P(), axis_names={"y"})
    outer = jax.shard_map(lambda a: inner(a * 2), mesh=MESH, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    return outer(a + b), b


def ops_of_xla(a, b):
    return lax.top_k(a * 2, 2)[0] + jnp.arcsinh(a[:, :2]), jnp.sort(jax.scipy.special.erf(b), 0)


def explicit(a, b):
    a, b = (lax.with_sharding_constraint(x, on()) for x in (a, b))
    product = jax.sharding.explicit_axes(
        lambda a, b: jnp.dot(a, b, out_sharding=P("x")), in_sharding=(P("x", "y"), P("y"))
    )
    with jax.sharding.use_abstract_mesh(MESH.abstract_mesh):
        return product(a, b), b


def jitted(function):
    """Its first result is annotated, and its second is left to propagation."""
    return jax.jit(function, in_shardings=(on("x"), on(None, "y")), out_shardings=(on("y"), None), keep_unused=True)


def dump_of(lowered, folder, stage="before_optimizations"):
    compiled = lowered.compile({"xla_dump_to": str(folder)})
    return next(folder.glob(f"*{stage}.txt")).read_text(), compiled


def counts(text, key):
    return [sharding.counts for sharding in boundary(per_device(text), key)]


def moved(source):
    return dtensor_lower.explain(per_device(source)).bytes_per_device


@pytest.mark.parametrize(
    ("function", "with_shardy"),
    [(f, True) for f in (control_flow, manual, nested_manual, ops_of_xla, explicit)]
    + [(control_flow, False), (manual, False)],
)
def test_hlo_text_dumps_and_exports(function, with_shardy, tmp_path):
    with using_shardy(with_shardy):
        lowered = jitted(function).lower(A, B)
        dump, compiled = dump_of(lowered, tmp_path)
        export = jax.export.export(jitted(function))(A, B).mlir_module_serialized
        sources = [dump, lowered.compiler_ir("hlo").as_hlo_text(), export]
    want = compiled(A, B)
    for source in sources:
        assert_computes(source, [A, B], want)
        if with_shardy:
            assert moved(source) == moved(lowered.as_text())
            assert counts(source, "res_attrs") == counts(lowered.as_text(), "res_attrs")
    if not with_shardy:  # Only the dump says that the second result is left to propagation.
        shapes = [sharding.shard_shape(x.shape) for sharding, x in zip(boundary(per_device(dump), "res_attrs"), want)]
        assert shapes == [x.sharding.shard_shape(x.shape) for x in want]


def test_a_callback_in_a_dump_runs_on_one_device(tmp_path):
    def function(a, b):
        jax.debug.print("{}", a.sum())
        return jax.pure_callback(np.sin, a, a), b

    lowered = jitted(function).lower(A, B)
    dump, _ = dump_of(lowered, tmp_path)
    assert moved(dump) == moved(lowered.as_text())
    assert str(per_device(dump)).count("stablehlo.case") == 2


def test_xla_itself_takes_a_restored_manual_computation():
    assert_right(jitted(manual).lower(A, B).compiler_ir("hlo").as_hlo_text())


def test_groups_barriers_and_tokens_that_xla_kept():
    text = r"""HloModule m, frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["x"=4]>}}
    body {
      p = f32[2,8] parameter(0)
      t = token[] parameter(1)
      ROOT r = (f32[2,8], token[]) tuple(p, t)
    }
    ENTRY main {
      a = f32[8,8] parameter(0), frontend_attributes={xla.sdy.sharding="#sdy.sharding<@mesh, [{}, {\"x\"}]>"}
      i = f32[8,8] iota(), iota_dimension=0
      g = () custom-call(a), custom_call_target="xla.sdy.ShardingGroup", GROUP
      h = () custom-call(i), custom_call_target="xla.sdy.ShardingGroup", GROUP
      b = f32[8,8] custom-call(a), custom_call_target="xla.sdy.PropagationBarrier",
        frontend_attributes={xla.sdy.allowed_direction="0 : i32"}
      t = token[] after-all()
      l = (f32[2,8], token[]) custom-call(b, t), custom_call_target="xla.sdy.GlobalToLocalShape",
        frontend_attributes={xla.sdy.in_shardings=ROWS, xla.sdy.manual_axes="#sdy<manual_axes{\"x\"}>"}
      c = (f32[2,8], token[]) call(l#0, l#1), to_apply=body
      o = (f32[8,8], token[]) custom-call(c#0, c#1), custom_call_target="xla.sdy.LocalToGlobalShape",
        frontend_attributes={xla.sdy.out_shardings=ROWS}
      ROOT r = (f32[8,8], f32[8,8]) tuple(i, o#0)
    }"""
    text = text.replace("GROUP", 'frontend_attributes={xla.sdy.sharding_group_id="3 : i64"}')
    text = text.replace("ROWS", r'"#sdy.sharding_per_value<[<@mesh, [{\"x\"}, {}]>, <@mesh, []>]>"')
    assert "sdy.propagation_barrier" in str(dtensor_lower.parse(text))
    assert counts(text, "res_attrs") == [(1, 4), (4, 1)]
    assert_computes(text, [A], [np.indices((8, 8), "f")[0], A])


def test_a_gpus_running_sum():
    function = jitted(lambda a, b: (jnp.cumsum(a, 1), jnp.cumsum(b, 1)))
    lowered = function.trace(A, B).lower(lowering_platforms=("cuda",))
    for source in (lowered.as_text(), lowered.compiler_ir("hlo").as_hlo_text()):
        assert_computes(source, [A, B], [A.cumsum(1), B.cumsum(1)])


def test_a_compiled_dump_is_refused_with_advice(tmp_path):
    dump, _ = dump_of(jitted(ops_of_xla).lower(A, B), tmp_path, "after_optimizations")
    with pytest.raises(dtensor_lower.Error, match="compiled already; give the dump named"):
        per_device(dump)


def test_bytecode_that_cannot_be_read_says_why():
    export = jax.export.export(jax.jit(jnp.tanh))(A).mlir_module_serialized
    with pytest.raises(dtensor_lower.Error, match=r"cannot read the bytecode of StableHLO|damaged"):
        dtensor_lower.parse(export[:-40])
    newer = re.sub(rb"StableHLO_v1", b"StableHLO_v9", export).replace(b"tanh_v", b"what_v")
    with pytest.raises(dtensor_lower.Error, match="so install a newer one"):
        dtensor_lower.parse(newer)
    with pytest.raises(dtensor_lower.Error, match="give its mlir_module_serialized"):
        dtensor_lower.parse(b"\xff\0\0\0" + export)


NAMED = "mesh['x'=2,'y'=4], device_ids=(3,1,2,0,7,5,6,4)"
NAMED_AXES = f"""HloModule m, num_partitions=8
{ADD}
body {{
  p = f32[4,2] parameter(0)
  q = f32[4,2] parameter(1)
  s = f32[4,2] all-reduce(p), channel_id=1, replica_groups={NAMED} {{'y':(2)2}}, use_global_device_ids=true, to_apply=add
  less = pred[4,2] compare(s, q), direction=LT, order=TOTAL
  ROOT r = f32[4,2] select(less, s, q)
}}
ENTRY main {{
  a = f32[8,8] parameter(0), sharding={{{NAMED}, [{{'y':(1)2}}, {{}}]}}
  b = f32[8,8] parameter(1), sharding={{mesh['x'=2,'y'=4], device_ids=([4,2]T(1,0)), replicated}}
  c = f32[8,8] custom-call(a), custom_call_target="Sharding", sharding={{{NAMED}, [{{'x'}}, {{'y'}}]}}
  d = f32[8,8] custom-call(b), custom_call_target="Sharding", sharding={{{NAMED}, [{{'x'}}, {{'y'}}]}}
  %in = (f32[4,2], f32[4,2]) custom-call(c, d), custom_call_target="xla.sdy.GlobalToLocalShape", sharding={{{{{NAMED}, manual}}, {{{NAMED}, manual}}}}
  e = f32[4,2] call(%in#0, %in#1), to_apply=body, sharding={{{NAMED}, manual}}, metadata={{op_name="a#1"}}
  ROOT f = f32[8,8] custom-call(e), custom_call_target="xla.sdy.LocalToGlobalShape", sharding={{{NAMED}, [{{'x'}}, {{'y'}}]}}
}}"""  # noqa: E501


def test_named_axes_keep_the_order_of_devices():
    sums = A.reshape(8, 2, 2, 2).sum(2, keepdims=True).repeat(2, 2).reshape(8, 8)
    assert_computes(NAMED_AXES, [A, B], [np.minimum(sums, B)])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[{'y':(1)2}, {}]", "[{'z'}, {}]", r"unknown axis name"),
        ("{'y':(2)2}", "{'z'}", r"9:1: error: cannot read HLO: .*z"),
        ("[4,2]T(1,0)", "[4,2]T(1,1)", "cannot read the device ids"),
        ("[4,2]T(1,0)", "[4000,2000]T(1,0)", "the limit is"),
        ("call(%in#0, %in#1), to_apply=body", "add(%in#0, %in#1)", "lacks the attributes or the neighbours"),
        ("parameter(1), sharding", 'parameter(1), frontend_attributes={xla.sdy.sharding="3"}, sharding', "not what"),
    ],
)
def test_a_mistake_in_what_xla_kept_for_shardy_is_named(old, new, message):
    with pytest.raises(dtensor_lower.Error, match=message):
        dtensor_lower.parse(NAMED_AXES.replace(old, new))


def test_the_boundary_is_open_where_the_module_allows_it():
    text = """HloModule m, num_partitions=4, allow_spmd_sharding_propagation_to_parameters={false,true,false},
      allow_spmd_sharding_propagation_to_output={false,true}
    ENTRY main {
      a = f32[8,8] parameter(0), sharding={devices=[4,1]<=[4]}
      b = f32[8,8] parameter(1)
      c = f32[8,8] parameter(2)
      d = f32[8,8] clamp(a, b, c)
      ROOT t = (f32[8,8], f32[8,8]) tuple(d, d), sharding={{replicated}, {replicated}}
    }"""
    assert counts(text, "arg_attrs") == [(4, 1), (4, 1), (1, 1)]
    assert counts(text, "res_attrs") == [(1, 1), (4, 1)]
    assert_computes(text, [A, B, A + 1], [np.clip(B, A, A + 1)] * 2)


@pytest.mark.parametrize("word", ["shard_as", "shard_like"])
def test_tensors_of_one_group_are_sharded_alike(word):
    text = f"""HloModule m, num_partitions=4, allow_spmd_sharding_propagation_to_output={{true}}
    ENTRY main {{
      a = f32[8,8] parameter(0), sharding={{devices=[1,4]<=[4] {word} 7}}
      b = f32[8,8] parameter(1), sharding={{devices=[4,1]<=[4]}}
      c = f32[8,8] tanh(b), sharding={{unknown {word} 2}}
      i = f32[8,8] iota(), iota_dimension=0, sharding={{unknown {word} 7}}
      j = f32[8,8] iota(), iota_dimension=1
      t = (f32[8,8]) tuple(j)
      k = f32[8,8] get-tuple-element(t), index=0, sharding={{unknown {word} 2}}
      ROOT r = (f32[8,8], f32[8,8]) tuple(i, k)
    }}"""
    assert counts(text, "res_attrs") == [(1, 4), (4, 1)]
    assert_computes(text, [A, B], np.indices((8, 8), "f"))
