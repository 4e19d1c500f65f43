"""Every op of StableHLO, CHLO and Shardy is partitioned rightly, or refused by name.

The ops that have a rule are tested by random programs. Each of the others has a sample here.
"""

import importlib

import numpy as np
import pytest

import dtensor_lower
from dtensor_passes.spmd.rules import has_rule
from expected_values import assert_computes
from partitioning import bytes_moved, collectives, lowered, partitioned, verification

OPS = {
    op.OPERATION_NAME
    for dialect in ("stablehlo", "chlo", "sdy")
    for op in vars(importlib.import_module(f"jaxlib.mlir.dialects.{dialect}")).values()
    if hasattr(op, "OPERATION_NAME")
}
T, I, P = "tensor<8x8xf32>", "tensor<8x8xi32>", "tensor<8x8xi1>"  # noqa: E741
ROW, SCALAR, TOKEN = "tensor<8xf32>", "tensor<f32>", "!stablehlo.token"
XY = '<@m, [{"x"}, {"y"}]>'


def program(body, result=T):
    """`%a`, `%b` and the integers `%i` are sharded on both axes, `%row` on one. The body defines `%r`."""
    on = f"{{sdy.sharding = #sdy.sharding{XY}}}"
    return f"""sdy.mesh @m = <["x"=2, "y"=2]>
    func.func @main(%a: {T} {on}, %b: {T} {on}, %i: {I} {on},
                    %row: {ROW} {{sdy.sharding = #sdy.sharding<@m, [{{"y"}}]>}}) -> {result} {{
      {body}
      return %r : {result}
    }}
    func.func private @twice(%x: {T}) -> {T} {{
      %y = stablehlo.add %x, %x : {T}
      return %y : {T}
    }}"""


def sizes(name, *numbers):
    return f"%{name} = stablehlo.constant dense<{list(numbers)}> : tensor<{len(numbers)}xi32>\n"


def broadcasting(name, operand="%a", type_=T, result=T, attributes=""):
    scalar = type_.replace("8x8x", "")
    return program(
        f"""%s = stablehlo.constant dense<{"3" if type_ == I else "3.0"}> : {scalar}
        %r = chlo.broadcast_{name} {operand}, %s {{{attributes}}} : ({type_}, {scalar}) -> {result}""",
        result,
    )


def unreduced(then):
    """`%u` is a product whose sum over "y" is pending."""
    pending = '#sdy.sharding_per_value<[<@m, [{"x"}, {}], unreduced={"y"}>]>'
    return program(f"%u = stablehlo.dot %a, %b {{sdy.sharding = {pending}}} : ({T}, {T}) -> {T}\n{then}")


def batch_norm(name, operands, types):
    attributes = "{epsilon = 1.0 : f32, feature_index = 1 : i64}"
    names = "%r" if name == "inference" else "%r, %p, %q"
    results = T if name == "inference" else f"({T}, {ROW}, {ROW})"
    return program(f'{names} = "stablehlo.batch_norm_{name}"({operands}) {attributes} : ({types}) -> {results}')


S2 = "tensor<2xi32>"
SUM = f"({{ ^bb0(%p: {SCALAR}, %q: {SCALAR}): %s = stablehlo.add %p, %q : {SCALAR}\nstablehlo.return %s : {SCALAR} }})"
ONE_REPLICA = "replica_groups = dense<[[0]]> : tensor<1x1xi64>"
BRANCHES = f"({{ stablehlo.return %a : {T} }}, {{ stablehlo.return %b : {T} }})"
CHANNEL = "{channel_handle = #stablehlo.channel_handle<handle = 1, type = %d>, is_host_transfer = true}"
SCAN = f"""%z = stablehlo.constant dense<0.0> : {ROW}
    %r, %last = "chlo.scan"(%a, %z) <{{dimension = 0 : i64, is_reverse = true, operandSegmentSizes = array<i32: 1, 1>,
                                       resultSegmentSizes = array<i32: 1, 1>}}> ({{
    ^bb0(%p: {ROW}, %q: {ROW}):
      %s = stablehlo.add %p, %q : {ROW}
      stablehlo.return %s, %s : {ROW}, {ROW}
    }}) : ({T}, {ROW}) -> ({T}, {ROW})"""
NAMED = f"""%r = sdy.named_computation<"f">(%a) in_shardings=[<@m, [{{}}, {{"x", "y"}}]>] out_shardings=[{XY}]
    (%p: {T}) {{
      %s = stablehlo.tanh %p : {T}
      sdy.return %s : {T}
    }} : ({T}) -> {T}"""

# Each is run, and compared with the unsharded program.
RUN = {
    "stablehlo.batch_norm_inference": batch_norm("inference", "%a" + ", %row" * 4, T + f", {ROW}" * 4),
    "stablehlo.batch_norm_training": batch_norm("training", "%a, %row, %row", f"{T}, {ROW}, {ROW}"),
    "stablehlo.batch_norm_grad": batch_norm("grad", "%a, %row, %row, %row, %b", f"{T}, {ROW}, {ROW}, {ROW}, {T}"),
    "stablehlo.composite": program(f'%r = stablehlo.composite "my.twice" %a {{decomposition = @twice}} : ({T}) -> {T}'),
    "stablehlo.case stablehlo.return": program(
        f'%k = stablehlo.constant dense<1> : tensor<i32>\n%r = "stablehlo.case"(%k) {BRANCHES} : (tensor<i32>) -> {T}'
    ),
    "stablehlo.if": program(
        f'%k = stablehlo.constant dense<true> : tensor<i1>\n%r = "stablehlo.if"(%k) {BRANCHES} : (tensor<i1>) -> {T}'
    ),
    "stablehlo.while": program(f"""%k = stablehlo.constant dense<true> : tensor<i1>
        %go, %r = stablehlo.while(%c = %k, %x = %a) : tensor<i1>, {T}
        cond {{ stablehlo.return %c : tensor<i1> }} do {{
          %stop = stablehlo.not %c : tensor<i1>
          %y = stablehlo.add %x, %b : {T}
          stablehlo.return %stop, %y : tensor<i1>, {T}
        }}"""),
    "stablehlo.tuple stablehlo.get_tuple_element": program(
        f"%t = stablehlo.tuple %a, %b : tuple<{T}, {T}>\n"
        f"%r = stablehlo.get_tuple_element %t[1] : (tuple<{T}, {T}>) -> {T}"
    ),
    "stablehlo.optimization_barrier": program(f"%r = stablehlo.optimization_barrier %a : {T}"),
    "stablehlo.set_dimension_size": program(
        "%n = stablehlo.constant dense<8> : tensor<i32>\n"
        f"%r = stablehlo.set_dimension_size %a, %n, dim = 0 : ({T}, tensor<i32>) -> {T}"
    ),
    "stablehlo.dynamic_broadcast_in_dim": program(
        sizes("s", 8, 8) + f"%r = stablehlo.dynamic_broadcast_in_dim %row, %s, dims = [1] : ({ROW}, {S2}) -> {T}"
    ),
    "stablehlo.dynamic_iota": program(sizes("s", 8, 8) + f"%r = stablehlo.dynamic_iota %s, dim = 1 : ({S2}) -> {T}"),
    "stablehlo.dynamic_pad": program(
        sizes("low", 1, -1)
        + sizes("high", -1, 1)
        + sizes("inner", 0, 0)
        + f"%z = stablehlo.constant dense<7.0> : {SCALAR}\n"
        f"%r = stablehlo.dynamic_pad %a, %z, %low, %high, %inner : ({T}, {SCALAR}, {S2}, {S2}, {S2}) -> {T}"
    ),
    "stablehlo.real_dynamic_slice": program(
        sizes("from", 1, 0)
        + sizes("to", 7, 8)
        + sizes("by", 2, 1)
        + f"%r = stablehlo.real_dynamic_slice %a, %from, %to, %by : ({T}, {S2}, {S2}, {S2}) -> tensor<3x8xf32>",
        "tensor<3x8xf32>",
    ),
    "stablehlo.dynamic_gather": program(
        sizes("rows", 5, 2)
        + sizes("s", 1, 8)
        + f"""%r = "stablehlo.dynamic_gather"(%a, %rows, %s) {{dimension_numbers = #stablehlo.gather<offset_dims = [1],
        collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>}}
        : ({T}, {S2}, {S2}) -> tensor<2x8xf32>""",
        "tensor<2x8xf32>",
    ),
    **{
        f"chlo.broadcast_{name}": broadcasting(name)
        for name in ("add", "atan2", "divide", "maximum", "minimum", "multiply", "next_after", "remainder", "subtract")
    },
    **{
        f"chlo.broadcast_{name}": broadcasting(name, "%i", I, I)
        for name in ("and", "or", "xor", "power", "shift_left", "shift_right_arithmetic", "shift_right_logical")
    },
    "chlo.broadcast_complex": broadcasting("complex", result="tensor<8x8xcomplex<f32>>"),
    "chlo.broadcast_compare": broadcasting(
        "compare", "%i", I, P, "comparison_direction = #chlo<comparison_direction LT>"
    ),
    "chlo.broadcast_select": program(
        f"%p = stablehlo.compare LT, %a, %b : ({T}, {T}) -> {P}\n"
        f"%r = chlo.broadcast_select %p, %a, %b : ({P}, {T}, {T}) -> {T}"
    ),
    "chlo.constant chlo.constant_like": program(
        f"""%c = chlo.constant dense<2.0> : {T}
        %d = "chlo.constant_like"(%a) {{value = 3.0 : f32}} : ({T}) -> {T}
        %r = stablehlo.clamp %c, %a, %d : {T}"""
    ),
    "chlo.scan": program(SCAN),
    "sdy.mesh sdy.constant sdy.sharding_group sdy.propagation_barrier sdy.sharding_constraint sdy.reshard": program(
        f"""%c = sdy.constant dense<2.0> : {T}
        sdy.sharding_group %c group_id=0 : {T}
        sdy.sharding_group %a group_id=0 : {T}
        %d = sdy.propagation_barrier %a allowed_direction=NONE : {T}
        %e = sdy.sharding_constraint %d <@m, [{{"y"}}, {{?}}]> : {T}
        %f = sdy.reshard %e <@m, [{{}}, {{"x"}}]> : {T}
        %r = stablehlo.add %c, %f : {T}"""
    ),
    "sdy.manual_computation sdy.return": program(
        f"""%r = sdy.manual_computation(%a) in_shardings=[{XY}] out_shardings=[<@m, [{{"y"}}, {{"x"}}]>]
        manual_axes={{"x", "y"}} (%p: tensor<4x4xf32>) {{ sdy.return %p : tensor<4x4xf32> }} : ({T}) -> {T}"""
    ),
    "sdy.named_computation": program(NAMED),
    "sdy.data_flow_edge": program(
        f"%o = stablehlo.optimization_barrier %a : {T}\n%r = sdy.data_flow_edge %o sharding={XY} : {T}"
    ),
    "sdy.func_data_flow_edge": program(f"%o = call @twice(%a) : ({T}) -> {T}\n%r = sdy.func_data_flow_edge %o : {T}"),
    "sdy.all_gather sdy.all_slice sdy.all_to_all sdy.collective_permute": program(
        f"""%c = sdy.collective_permute %a out_sharding=<@m, [{{"y"}}, {{"x"}}]> : {T}
        %d = sdy.all_gather [{{}}, {{"x"}}] %c out_sharding=<@m, [{{"y"}}, {{}}]> : {T}
        %e = sdy.all_to_all [{{"y"}}: 0->1] %d out_sharding=<@m, [{{}}, {{"y"}}]> : {T}
        %r = sdy.all_slice [{{"x"}}, {{}}] %e out_sharding={XY} : {T}"""
    ),
    "sdy.all_reduce": unreduced(f'%r = sdy.all_reduce {{"y"}} %u out_sharding=<@m, [{{"x"}}, {{}}]> : {T}'),
    "sdy.reduce_scatter": unreduced(f'%r = sdy.reduce_scatter [{{}}, {{"y"}}] %u out_sharding={XY} : {T}'),
    "sdy.sharded_to_unreduced sdy.replicated_to_unreduced": program(
        f"""%c = sdy.all_gather [{{"x"}}, {{}}] %a out_sharding=<@m, [{{}}, {{"y"}}]> : {T}
        %d = sdy.sharded_to_unreduced [{{}}, {{"y"}}] %c out_sharding=<@m, [{{}}, {{}}], unreduced={{"y"}}> : {T}
        %e = sdy.replicated_to_unreduced {{"x"}} %d out_sharding=<@m, [{{}}, {{}}], unreduced={{"x", "y"}}> : {T}
        %r = sdy.all_reduce {{"x", "y"}} %e out_sharding=<@m, [{{}}, {{}}]> : {T}"""
    ),
}

# XLA cannot run these before they are rewritten, so each is compared with NumPy.
REWRITTEN = {
    "stablehlo.get_dimension_size stablehlo.dynamic_reshape": program(
        f"""%n = stablehlo.get_dimension_size %a, dim = 0 : ({T}) -> tensor<i32>
        %nn = stablehlo.multiply %n, %n : tensor<i32>
        %shape = stablehlo.reshape %nn : (tensor<i32>) -> tensor<1xi32>
        %flat = stablehlo.dynamic_reshape %a, %shape : ({T}, tensor<1xi32>) -> tensor<?xf32>
        %r = stablehlo.tanh %flat : (tensor<?xf32>) -> tensor<64xf32>""",
        "tensor<64xf32>",
    ),
    "stablehlo.dynamic_conv": program(
        f"""%x = stablehlo.reshape %a : ({T}) -> tensor<8x8x1xf32>
        %k = stablehlo.constant dense<[[[1.0]], [[2.0]]]> : tensor<2x1x1xf32>
        %pad = stablehlo.constant dense<[[1, 0]]> : tensor<1x2xi32>
        %r = "stablehlo.dynamic_conv"(%x, %k, %pad) {{batch_group_count = 1 : i64, feature_group_count = 1 : i64,
          dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>}}
          : (tensor<8x8x1xf32>, tensor<2x1x1xf32>, tensor<1x2xi32>) -> tensor<8x8x1xf32>""",
        "tensor<8x8x1xf32>",
    ),
    "chlo.ragged_dot": program(
        f"""%w = stablehlo.reshape %b : ({T}) -> tensor<2x8x4xf32>
        %n = stablehlo.constant dense<[3, 5]> : {S2}
        %r = "chlo.ragged_dot"(%a, %w, %n) {{ragged_dot_dimension_numbers = #chlo.ragged_dot<
          lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1], lhs_ragged_dimensions = [0],
          rhs_group_dimensions = [0]>}} : ({T}, tensor<2x8x4xf32>, {S2}) -> tensor<8x4xf32>""",
        "tensor<8x4xf32>",
    ),
    "stablehlo.unary_einsum": program(f'%r = stablehlo.unary_einsum %a, config = "ij->ji" : ({T}) -> {T}'),
}
EXPECTED = {
    "stablehlo.get_dimension_size stablehlo.dynamic_reshape": lambda a, b: np.tanh(a).ravel(),
    "stablehlo.dynamic_conv": lambda a, b: (np.pad(a, ((0, 0), (1, 0)))[:, :-1] + 2 * a)[..., None],
    "chlo.ragged_dot": lambda a, b: np.concatenate([a[:3] @ b.reshape(2, 8, 4)[0], a[3:] @ b.reshape(2, 8, 4)[1]]),
    "stablehlo.unary_einsum": lambda a, b: a.T,
}

# Each is run too. It has no rule, so it is replicated with a warning that names it.
REPLICATED = {
    "stablehlo.einsum": program(f'%r = stablehlo.einsum %a, %b, config = "ij,jk->ki" : ({T}, {T}) -> {T}'),
    "stablehlo.torch_index_select": program(
        sizes("rows", 5, 2)
        + f"""%r = "stablehlo.torch_index_select"(%a, %rows) {{dim = 0 : i64, batch_dims = 0 : i64}}
        : ({T}, {S2}) -> tensor<2x8xf32>""",
        "tensor<2x8xf32>",
    ),
    "stablehlo.cross-replica-sum": program(f'%r = "stablehlo.cross-replica-sum"(%a) {{{ONE_REPLICA}}} : ({T}) -> {T}'),
}

# XLA's CPU cannot run these, or takes long to compile them. Each gives a valid per-device program.
COMPILED = {
    "stablehlo.create_token stablehlo.after_all stablehlo.infeed stablehlo.outfeed": program(
        f"""%t = stablehlo.create_token : {TOKEN}
        %u = stablehlo.after_all %t : {TOKEN}
        %v = "stablehlo.outfeed"(%a, %u) : ({T}, {TOKEN}) -> {TOKEN}
        %r, %w = "stablehlo.infeed"(%v) : ({TOKEN}) -> ({T}, {TOKEN})"""
    ),
    "stablehlo.send stablehlo.recv": program(
        f"""%t = stablehlo.create_token : {TOKEN}
        %c = stablehlo.constant dense<1.0> : {T}
        %u = "stablehlo.send"(%c, %t) {CHANNEL % 2} : ({T}, {TOKEN}) -> {TOKEN}
        %r, %v = "stablehlo.recv"(%u) {CHANNEL % 3} : ({TOKEN}) -> ({T}, {TOKEN})"""
    ),
    "stablehlo.custom_call": program(f"%r = stablehlo.custom_call @mine(%a) : ({T}) -> {T}"),
    "stablehlo.async_start stablehlo.async_done": program(
        f"""%f = "stablehlo.async_start"(%a) ({{ ^bb0(%x: {T}):
          %y = "stablehlo.all_reduce"(%x) {SUM} {{{ONE_REPLICA}}} : ({T}) -> {T}
          stablehlo.return %y : {T}
        }}) : ({T}) -> !stablehlo.future<{T}>
        %r = "stablehlo.async_done"(%f) : (!stablehlo.future<{T}>) -> {T}"""
    ),
    "stablehlo.collective_reduce": program(
        f'%r = "stablehlo.collective_reduce"(%a) {SUM} {{{ONE_REPLICA}}} : ({T}) -> {T}'
    ),
    "chlo.broadcast_polygamma": broadcasting("polygamma"),
    "chlo.broadcast_zeta": broadcasting("zeta"),
    "chlo._asin_acos_kernel": program(
        """%z = stablehlo.complex %a, %b : tensor<8x8xcomplex<f32>>
        %r = "chlo._asin_acos_kernel"(%z) : (tensor<8x8xcomplex<f32>>) -> tensor<8x8xcomplex<f32>>""",
        "tensor<8x8xcomplex<f32>>",
    ),
}

DATA = f"%s = stablehlo.slice %i [0:1, 0:2] : ({I}) -> tensor<1x2xi32>\n"
DATA += f"%n = stablehlo.reshape %s : (tensor<1x2xi32>) -> {S2}\n"
# These ops, or these forms of them, are refused by name.
REFUSED = {
    "stablehlo.uniform_quantize": program(
        f"""%q = stablehlo.uniform_quantize %a : ({T}) -> tensor<8x8x!quant.uniform<i8:f32, 0.5>>
        %r = stablehlo.uniform_dequantize %q : (tensor<8x8x!quant.uniform<i8:f32, 0.5>>) -> {T}"""
    ),
    "chlo.scan": program(SCAN.replace("stablehlo.add", "stablehlo.subtract")),
    "stablehlo.dynamic_pad": program(
        DATA + f"%z = stablehlo.constant dense<7.0> : {SCALAR}\n"
        f"%r = stablehlo.dynamic_pad %a, %z, %n, %n, %n : ({T}, {SCALAR}, {S2}, {S2}, {S2}) -> {T}"
    ),
    "stablehlo.dynamic_iota": program(
        DATA + f"%r = stablehlo.dynamic_iota %n, dim = 0 : ({S2}) -> tensor<?x?xf32>", "tensor<?x?xf32>"
    ),
}


def cases(samples):
    """Those whose ops this jaxlib has."""
    return [
        pytest.param(text, names, id=names.split()[0]) for names, text in samples.items() if {*names.split()} <= OPS
    ]


def test_every_op_has_a_rule_or_a_sample():
    assert len(OPS) > 180
    sampled = {
        name
        for samples in (RUN, REWRITTEN, REPLICATED, COMPILED, REFUSED)
        for names in samples
        for name in names.split()
    }
    assert {name for name in OPS - sampled if not has_rule(name)} == set()


def assert_holds(text, names):
    generic = dtensor_lower.parse(text).operation.get_asm(print_generic_op_form=True)
    assert all(f'"{name}"' in generic for name in names.split())


@pytest.mark.parametrize(("text", "names"), cases(RUN))
def test_an_op_without_a_rule_is_rewritten_or_read(text, names):
    assert_holds(text, names)
    result = verification(text, strict=True)
    assert result.ok and result.checked, str(result)


@pytest.mark.filterwarnings("ignore:.*'stablehlo.einsum' op has no sharding rule")
@pytest.mark.parametrize(("text", "names"), cases(REWRITTEN))
def test_an_op_that_xla_lacks_is_rewritten(text, names):
    assert_holds(text, names)
    a, b = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("f")
    assert_computes(text, [a, b, a.astype("i"), a[0]], [EXPECTED[names](a, b)])


@pytest.mark.parametrize(("text", "names"), cases(REPLICATED))
def test_a_deprecated_op_is_replicated_with_a_warning(text, names):
    with pytest.warns(UserWarning, match=f"'{names}' op has no sharding rule"):
        result = verification(text)
    assert result.ok and result.checked, str(result)


@pytest.mark.filterwarnings("ignore:.*has no sharding rule")
@pytest.mark.parametrize(("text", "names"), cases(COMPILED))
def test_an_op_that_cannot_run_here_is_partitioned(text, names):
    assert_holds(text, names)
    module = dtensor_lower.parse(lowered(text))
    assert module.operation.verify() and "tensor<4x4xf32>" in str(module)


@pytest.mark.parametrize(("text", "names"), cases(REFUSED))
def test_a_form_that_cannot_be_partitioned_is_refused_by_name(text, names):
    with pytest.raises(dtensor_lower.Error, match=rf"^<input>:\d+:\d+: error: '{names}' op "):
        partitioned(text)


def test_a_named_computation_keeps_its_shardings():
    by_columns = NAMED.replace(f"out_shardings=[{XY}]", 'out_shardings=[<@m, [{}, {"x", "y"}]>]')
    assert "-> (tensor<8x2xf32>" in partitioned(program(by_columns))


def test_shardys_collectives_move_what_they_say():
    assert collectives(RUN["sdy.all_reduce"])[-1] == "all_reduce"
    gather = f'%r = sdy.all_gather [{{}}, {{"y"}}] %a out_sharding=<@m, [{{"x"}}, {{}}]> : {T}'
    assert bytes_moved(program(gather)) == 4 * 4 * 4


@pytest.mark.parametrize(
    "op", ["chlo.broadcast_add %a, %row", "stablehlo.dynamic_broadcast_in_dim %a, %s, dims = [0, 1]"]
)
def test_the_annotation_of_a_rewritten_op_binds(op):
    attributes = 'sdy.sharding = #sdy.sharding_per_value<[<@m, [{}, {"x"}]>]>'
    attributes += ", broadcast_dimensions = array<i64: 1>" if "chlo" in op else ""
    text = program(sizes("s", 8, 8) + f"%r = {op} {{{attributes}}} : ({T}, {ROW if 'chlo' in op else S2}) -> {T}")
    assert "-> (tensor<8x4xf32>" in partitioned(text)


def test_a_slice_whose_start_is_data():
    body = DATA + sizes("size", 2, 3) + sizes("by", 1, 1) + f"%end = stablehlo.add %n, %size : {S2}\n"
    body += f"%r = stablehlo.real_dynamic_slice %a, %n, %end, %by : ({T}, {S2}, {S2}, {S2}) -> tensor<2x3xf32>"
    a = np.arange(64, dtype="f").reshape(8, 8)
    result = verification(program(body, "tensor<2x3xf32>"), [a, a, a + 3, a[0]], strict=True)
    assert result.ok and result.checked, str(result)
