"""A graph that was read is plain data."""

import gc
import types

import pytest

import dtensor_lower
from dtensor_passes.spmd.read.entry_functions import read_graphs
from dtensor_passes.spmd.read.prepare import prepare
from dtensor_passes.spmd.rules import RuleBook
from partitioning import partitioned

PROGRAM = """
func.func @main(%x: tensor<8x4xf32> {mhlo.sharding = "{devices=[2,1]0,1}"}, %z: tensor<2xcomplex<f32>>)
    -> (tensor<8x4xf32>, tensor<2xcomplex<f32>>, tensor<4xi32>, tensor<2xbf16>, tensor<2xi4>, tensor<2xi1>) {
  %0 = "stablehlo.sort"(%x) ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %less = stablehlo.compare LT, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %less : tensor<i1>
  }) {dimension = 1 : i64, huge = dense<1> : tensor<100000000000xi32>} : (tensor<8x4xf32>) -> tensor<8x4xf32>
  %1 = stablehlo.constant dense<[(1.0, 2.0), (3.0, 4.0)]> : tensor<2xcomplex<f32>>
  %2 = stablehlo.add %z, %1 : tensor<2xcomplex<f32>>
  %3 = stablehlo.constant dense<[3, 1, 4, 1]> : tensor<4xi32>
  %4 = stablehlo.constant dense<[1.0, 2.0]> : tensor<2xbf16>
  %5 = stablehlo.constant dense<[1, 2]> : tensor<2xi4>
  %6 = stablehlo.constant dense<[true, false]> : tensor<2xi1>
  return %0, %2, %3, %4, %5, %6
      : tensor<8x4xf32>, tensor<2xcomplex<f32>>, tensor<4xi32>, tensor<2xbf16>, tensor<2xi4>, tensor<2xi1>
}
"""


def read(text):
    module = dtensor_lower.parse(text)
    with module.context, module.operation.location:
        prepared = prepare(module, 2)
        return *read_graphs(prepared, RuleBook()), prepared


def reachable(root):
    found, pending = {}, [root]
    while pending:
        if id(each := pending.pop()) not in found and not isinstance(
            each, type | types.ModuleType | types.FunctionType
        ):
            found[id(each)] = each
            pending += gc.get_referents(each)
    return found.values()


def test_a_graph_holds_no_mlir():
    def mlir_in(root):
        return [each for each in reachable(root) if "mlir" in type(each).__module__]

    graph, prepared = read(PROGRAM)
    assert mlir_in(prepared) and not mlir_in(graph)
    assert graph.body.nodes[0].location == "<input>:4:8"


def test_constants_of_any_type_are_told_apart():
    graph, _ = read(PROGRAM)
    constants = [node.attributes for node in graph.body.nodes if node.name == "stablehlo.constant"]
    assert len({attributes["$literal"] for attributes in constants}) == 5
    assert [attributes["$table"].tolist() for attributes in constants if "$table" in attributes] == [
        [3, 1, 4, 1],
        [True, False],
    ]


def test_large_constants_are_equal_only_if_their_elements_are():
    tables = [list(range(100)), [*range(99), 0], list(range(100))]
    lines = [f"%{i} = stablehlo.constant dense<{table}> : tensor<100xi32>" for i, table in enumerate(tables)]
    results = ", ".join(["tensor<100xi32>"] * 3)
    graph, _ = read("\n".join([f"func.func @main() -> ({results}) {{", *lines, f"return %0, %1, %2 : {results}", "}"]))
    first, second, third = (node.attributes["$literal"] for node in graph.body.nodes[:3])
    assert first == third != second


@pytest.mark.parametrize("form", ["%s", "[%s]", "{scale = %s}"])
def test_calls_that_differ_in_a_complex_attribute_are_read_and_told_apart(form):
    first, second = (form % f"dense<(1.0, {n}.0)> : tensor<complex<f32>>" for n in (2, 3))
    text = f"""
    sdy.mesh @mesh = <["x"=2]>
    func.func @main(%x: tensor<8xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{{}}]>}}) -> tensor<8xf32> {{
      %0 = stablehlo.custom_call @kernel(%x) {{setting = {first}}} : (tensor<8xf32>) -> tensor<8xf32>
      %1 = stablehlo.custom_call @kernel(%x) {{setting = {second}}} : (tensor<8xf32>) -> tensor<8xf32>
      %2 = stablehlo.add %0, %1 : tensor<8xf32>
      return %2 : tensor<8xf32>
    }}"""
    graph, _ = read(text)
    assert len({node.attributes["setting"] for node in graph.body.nodes if "setting" in node.attributes}) == 2
    assert dtensor_lower.explain(partitioned(text)).bytes_per_device == 0
