"""`dtensor-run --verify` and `dtensor_lower.verify`, with wrong rules planted for them to find."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import dtensor_lower
from dtensor_lower.cli.run import main
from dtensor_passes.spmd.materialize.site import Site
from dtensor_passes.spmd.rules import book
from partitioning import ADD, hlo, verification

EXAMPLE = Path(__file__).parents[2] / "docs/examples/sharded_layer.mlir"
SUM = hlo(
    """x = f32[2,7] parameter(0), sharding={devices=[1,2]0,1}
    e = f32[2,7] exponential(x)
    r = f32[2,7] reverse(e), dimensions={1}
    z = f32[] constant(0)
    ROOT s = f32[2] reduce(r, z), dimensions={1}, to_apply=add""",
    ADD,
)
LOOP = """
func.func @main(%a: tensor<8xf32> {mhlo.sharding = "{devices=[2]0,1}"}) -> tensor<8xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %0:2 = stablehlo.while(%i = %zero, %x = %a) : tensor<i32>, tensor<8xf32> cond {
    %more = stablehlo.compare LT, %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.add %i, %one : tensor<i32>
    %y = stablehlo.reverse %x, dims = [0] : tensor<8xf32>
    stablehlo.return %next, %y : tensor<i32>, tensor<8xf32>
  }
  return %0#1 : tensor<8xf32>
}"""


@pytest.fixture
def reverse_is_elementwise(monkeypatch):
    monkeypatch.setitem(book.FAMILIES, "stablehlo.reverse", book.FAMILIES["stablehlo.abs"])


def test_the_command(capsys, tmp_path):
    np.savez(tmp_path / "in.npz", arg0=np.ones((16, 32)), arg1=np.ones((32, 64)), arg2=np.ones((64, 32)))
    assert main(["--verify", str(EXAMPLE), "--inputs", str(tmp_path / "in.npz")]) == 0
    assert capsys.readouterr().out == "ok: on 8 devices, 1 of 1 results match the unsharded run\n"


def test_the_command_names_the_first_wrong_op(capsys, tmp_path, reverse_is_elementwise):
    (path := tmp_path / "sum.hlo").write_text(SUM)
    assert main([str(path), "--verify=strict"]) == 1
    message = capsys.readouterr().err
    assert f"{path}:9:5: error: 'stablehlo.reverse' op is the first that is wrong" in message
    assert 'operands sharded as [{}, {"axis_0"}]' in message and "device 0 has" in message and "index [0, 0]" in message


def test_padding_holds_nan(monkeypatch):
    monkeypatch.setattr(Site, "without_padding", lambda site: site.operands)
    difference = verification(SUM).difference
    assert difference.op == "stablehlo.reduce" and np.isnan(difference.got)


def test_a_wrong_op_inside_a_loop(reverse_is_elementwise):
    difference = verification(LOOP).difference
    assert (difference.op, difference.location) == ("stablehlo.reverse", "<input>:10:10")


def test_a_large_program_is_checked_op_by_op(monkeypatch):
    text = SUM.replace("z = ", "w = f32[2,7,99] broadcast(r), dimensions={0,1}\n v = f32[2,7,99] abs(w)\n z = ")
    text = text.replace("f32[2] reduce(r, z)", "f32[2,99] reduce(v, z)")
    result = verification(text, max_bytes=1000)
    assert result.ok and result.checked == 2 and "each run alone" in str(result)
    assert [line.split("'")[1] for line in result.skipped] == ["stablehlo.abs", "stablehlo.reduce"]
    monkeypatch.setitem(book.FAMILIES, "stablehlo.reverse", book.FAMILIES["stablehlo.abs"])
    assert verification(text, max_bytes=1000).difference.op == "stablehlo.reverse"


def test_a_result_that_is_all_nan_does_not_count():
    result = verification(SUM, [np.full((2, 7), np.nan)])
    assert result.checked == 0 and result.skipped == ("result 0 is NaN throughout, with these inputs",)


def test_the_function_reports_progress_and_leaves_its_module():
    module, messages = dtensor_lower.parse(SUM), []
    before = str(module)
    result = dtensor_lower.verify(module, progress=messages.append)
    assert dataclasses.astuple(result)[:1] == (2,) and result.ok and str(module) == before
    assert messages == ["partitioning", "running on 2 devices"]
    with pytest.raises(dtensor_lower.Error, match=r"input 0 has shape \[3\]; expected \[2, 7\]"):
        dtensor_lower.verify(module, inputs=[np.ones(3)])
