"""A graph that was read is plain data."""

import gc
import types

import dtensor_lower
from dtensor_passes.spmd.read.entry_functions import read_graphs
from dtensor_passes.spmd.read.prepare import prepare
from dtensor_passes.spmd.rules import RuleBook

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
