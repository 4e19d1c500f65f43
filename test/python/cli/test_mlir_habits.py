"""`dtensor-opt` and `PassManager` behave as users of `mlir-opt` and of MLIR's pass manager expect."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from dtensor_lower import Error, PassManager, parse

DUMP = (Path(__file__).parents[3] / "docs/examples/matmul_dump.mlir").read_text()
GOOD = """
func.func @main(%a: tensor<3xf32>) -> tensor<3xf32> {
  %0 = stablehlo.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
  %1 = stablehlo.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
  %2 = stablehlo.add %0, %1 : tensor<3xf32>
  return %2 : tensor<3xf32>
}
"""
SHARDED = """
sdy.mesh @m = <["x"=2]>
func.func @main(%a: tensor<8xf32> {sdy.sharding = #sdy.sharding<@m, [{"x"}]>}) -> tensor<8xf32> {
  %0 = stablehlo.tanh %a : tensor<8xf32>
  return %0 : tensor<8xf32>
}
"""
# Its groups name devices that the mesh lacks, as some of TensorFlow's tests do.
INCONSISTENT = """
func.func @main(%id: tensor<i32>, %a: tensor<4xf32>) {
  %g = "tf.Const"() {value = dense<[[0, 1], [2, 3]]> : tensor<2x2xi32>} : () -> tensor<2x2xi32>
  %0 = "tf.DTensorAllReduce"(%a, %g) {_layout = ["sharding_specs:unsharded, mesh:|x=2|*CPU"], device_type = "CPU",
    reduce_op = "Add"} : (tensor<4xf32>, tensor<2x2xi32>) -> tensor<4xf32>
  return
}
"""


def gather(name, axis="x", element="f32"):
    attributes = f'mesh = #dtensor.mesh<|x=2|*CPU>, axes = ["{axis}"], dim = 0'
    op = f'%0 = "dtensor.all_gather"(%a) {{{attributes}}} : (tensor<1x{element}>) -> tensor<2x{element}>'
    return f"func.func @{name}(%a: tensor<1x{element}>) {{ {op} return }}\n"


def headings(dumps):
    return re.findall(r"IR Dump (.*?) //", dumps)


def test_every_error_of_mlirs_own_verifier_is_reported(opt):
    body = "%0 = stablehlo.reshape %a : (tensor<2xf32>) -> tensor<3xf32> return"
    status, _, diagnostics = opt("".join(f"func.func @{name}(%a: tensor<2xf32>) {{ {body} }}\n" for name in "fg"))
    assert (status, re.findall(r"(?m)^in.mlir:(\d+):", diagnostics)) == (1, ["1", "2"])


def test_every_error_is_reported(opt):
    text = gather("f", "p") + gather("g") + gather("h", "q")
    status, output, diagnostics = opt(text)
    assert (status, output, re.findall(r"(?m)^in.mlir:(\d+):", diagnostics)) == (1, "", ["1", "3"])
    with pytest.raises(Error, match=r'(?s)axis "p".*axis "q"') as caught:
        PassManager().run(parse(text))
    assert len(caught.value.diagnostics) == 2 and '"q"' not in caught.value.message


def test_a_bad_part_hides_no_other_but_writes_no_file(opt):
    text = "// -----\n".join([gather("f"), gather("g", "q"), gather("h")])
    status, output, _ = opt(text, "--split-input-file")
    assert (status, re.findall(r"@\w", output)) == (1, ["@f", "@h"])
    assert opt(text, "--split-input-file", "-o", "out.mlir")[:2] == (1, "") and not Path("out.mlir").exists()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--mlir-print-ir-before-all", ["Before cse", "Before inline"]),
        ("--mlir-print-ir-before=inline -mlir-print-ir-after cse", ["After cse", "Before inline"]),
        ("--mlir-print-ir-after=cse,inline", ["After cse", "After inline"]),
        ("--mlir-print-ir-after-all --mlir-print-ir-after-change", ["After cse"]),
        ("--mlir-print-ir-after-all --mlir-print-ir-after-failure", []),
    ],
)
def test_which_dumps_are_printed(opt, flags, expected):
    assert headings(opt(GOOD, "--cse", "--inline", *flags.split())[2]) == expected


def test_the_dump_after_a_failure(opt):
    status, _, dumps = opt(gather("f", element="i4"), "--cse", "--lower-collectives", "--mlir-print-ir-after-failure")
    assert (status, headings(dumps)) == (1, ["After lower-collectives Failed"]) and "dtensor.all_gather" in dumps


def test_large_constants_are_elided_from_the_output_and_the_dumps(opt):
    _, output, dumps = opt(GOOD, "--cse", "--mlir-print-ir-before-all", "--mlir-elide-elementsattrs-if-larger=2")
    assert (output.count("__elided__"), dumps.count("__elided__")) == (1, 2)


@pytest.mark.parametrize(
    ("text", "flag", "message"),
    [
        (GOOD, "--mlir-print-ir-after=sce", "there is no pass 'sce'"),
        (GOOD, "--mlir-elide-elementsattrs-if-larger=-1", "expected a number of elements"),
        (GOOD, "--spmd-partition=topology=my files/net.json", 'needs quotes of its own: topology="…"'),
        (GOOD, "--spmd-partition=topology=my files", 'needs quotes of its own: topology="…"'),
        (DUMP, "--spmd-partition", "partitioned already: use --lower-collectives"),
        (DUMP, "--auto-shard=mesh=x:2", "partitioned already: use --lower-collectives"),
        ("func.func @f() { tf_executor.graph { tf_executor.fetch } return }", "--cse", "tf-executor-to-functional"),
    ],
)
def test_errors_say_what_to_do(opt, text, flag, message):
    status, _, diagnostics = opt(text, flag)
    assert status == 1 and message in diagnostics


def test_an_executor_graph_in_generic_form_is_lowered(opt):
    graph = """
      !t = tensor<f32>
      func.func @main(%a: !t) -> !t {
        %0 = "tf_executor.graph"() ({
          %1:2 = "tf_executor.island"() ({
            %2 = "dtensor.all_reduce"(%a) {mesh = #dtensor.mesh<|x=2|*CPU>, axes = ["x"], reduce_op = "Add"}
              : (!t) -> !t
            "tf_executor.yield"(%2) : (!t) -> ()
          }) : () -> (!t, !tf_executor.control)
          "tf_executor.fetch"(%1#0) : (!t) -> ()
        }) : () -> !t
        return %0 : !t
      }"""
    assert "tf.CollectiveReduceV2" in opt(graph, "--lower-collectives")[1]


def test_show_dialects(opt):
    listed = opt("", "--show-dialects")[1].removeprefix("Available Dialects:").strip().split(",")
    assert {"dtensor", "func", "sdy", "stablehlo", "tf"} <= set(listed)


def test_shardys_passes_in_a_new_process():
    command = [Path(sys.executable).with_name("dtensor-opt"), "--pass-pipeline=sdy-propagation-pipeline"]
    assert "sdy.sharding_per_value" in subprocess.run(command, input=SHARDED, capture_output=True, text=True).stdout


def test_jaxlibs_passes_are_flags_even_those_for_functions(opt):
    assert "sdy.sharding_per_value" in opt(SHARDED, "--sdy-propagation-pipeline")[1]
    assert "sdy.op_sharding_rule" in opt(SHARDED, "--sdy-populate-op-sharding-rules")[1]


def test_inlining_past_the_limit_is_refused(opt):
    text = "".join(f"func.func @f{n}() {{ {f'call @f{n + 1}() : () -> () ' * 2} return }}" for n in range(40))
    assert "more than the limit of 1000000 ops" in opt(text + "func.func @f40() { return }", "--inline")[2]


def test_only_tensorflows_flags_take_inconsistent_ops(opt):
    preset = "-dtensor-mixed-precision-reduce"
    assert opt(INCONSISTENT, preset, "-dtensor-collective-type-lowering")[0] == 0
    for flags in (["--cse", preset], [preset, "--cse"], [preset, "--cse", preset]):
        assert "groups must hold each of the mesh's positions" in opt(INCONSISTENT, *flags)[2]


def test_a_manager_runs_on_an_operation_with_functions_of_op_and_pass(capsys):
    module, seen = parse(SHARDED), []
    manager = PassManager.parse("builtin.module(spmd-partition,lower-collectives)", context=module.context)
    manager.add(lambda op, pass_: seen.append(op), "look")
    manager.enable_ir_printing()
    manager.run(module.operation)
    assert seen == [module.operation] and "stablehlo.tanh %arg0 : tensor<4xf32>" in str(module)
    assert headings(capsys.readouterr().err) == ["After spmd-partition", "After lower-collectives", "After look"]


def test_only_jaxlibs_passes_run_on_a_function():
    module = parse(GOOD)
    PassManager.parse("func.func(cse)").run(module.body.operations[0])
    assert str(module).count("stablehlo.constant") == 1
    with pytest.raises(Error, match="lower-collectives, which takes a whole module"):
        PassManager.parse("lower-collectives").run(module.body.operations[0])


def test_an_emitted_error_fails_the_run_and_stops_it():
    def complain(module):
        for op in [*module.body.operations[0].regions[0].blocks[0]][:2]:
            op.location.emit_error("no constants")

    later = []
    with pytest.raises(Error) as caught:
        PassManager().add(complain).add(later.append).run(parse(GOOD, "in.mlir"))
    assert (str(caught.value), later) == ("in.mlir:3:8: error: no constants\nin.mlir:4:8: error: no constants", [])


def test_a_signalled_failure_fails_the_run():
    with pytest.raises(Error, match=r"in\.mlir.*the pass mine failed"):
        PassManager().add(lambda op, pass_: pass_.signal_pass_failure(), "mine").run(parse(GOOD, "in.mlir"))
