"""Bad programs get an error that gives their line and names the cause, in each of the three input forms."""

import re

import pytest

import dtensor_lower

T = "tensor<8x4xf32>"
MESH = 'sdy.mesh @m = <["x"=2, "y"=2]>'


def mlir(op=f"stablehlo.negate %a : {T}", argument="", result="", first="", type_=T, partitions=4):
    """The signature is on line 2, and the op on line 3."""
    return f"""module attributes {{mhlo.num_partitions = {partitions} : i32}} {{ {first}
      func.func @main(%a: {type_} {argument}) -> ({type_} {result}) {{
        %r = {op.replace(T, type_)}
        return %r : {type_} }} }}"""


def hlo(op="f32[8,4] negate(a)", parameter="f32[8,4] parameter(0)", partitions=4):
    return f"HloModule m, num_partitions={partitions} ENTRY e {{\n  a = {parameter}\n  ROOT r = {op}\n}}"


def old(sharding):
    return f'{{mhlo.sharding = "{sharding}"}}'


def sdy(sharding):
    return f"{{sdy.sharding = #sdy.sharding<{sharding}>}}"


def refusal(text, options=""):
    def partition():
        dtensor_lower.PassManager.parse(f"spmd-partition{{{options}}}").run(dtensor_lower.parse(text, "in"))

    with pytest.raises(dtensor_lower.Error) as raised:
        partition()
    return int(raised.value.location.split(":")[1]), raised.value.message


def check(text, line, cause, options=""):
    found, message = refusal(text, options)
    assert (found, bool(re.search(cause, message))) == (line, True), message


SHARDINGS = {
    "{devices=[2,2]0,1,1,3}": "device 1 twice",
    "{devices=[2,2]0,1,2,7}": "device 7",
    "{devices=[2,2]0,1,2,-1}": "device -1",
    "{maximal device=4}": "5 devices|device 4",
    "{maximal device=-2}": "device -2",
    "{devices=[2,2]0,1,2}": "3 devices for 4 tiles",
    "{devices=[2,2]0,1,2,3,4}": "5 devices for 4 tiles",
    "{devices=[4]<=[4]}": "tiles 1 dimensions, but the tensor has 2",
    "{devices=[2,1,2]<=[4]}": "tiles 3 dimensions, but the tensor has 2",
    "{devices=[2,2]<=[4] last_tile_dim_replicate}": "tiles 1 dimensions",
    "{devices=[4,2]<=[8]}": "8 devices, but there are 4 partitions",
    "{devices=[2,1]<=[2]}": "2 devices, but there are 4 partitions",
    "{devices=[2,2]<=[3]}": "no arrangement of 4",
    "{devices=[2,2]<=[2,2]T(0,0)}": "no arrangement of 4",
    "{devices=[0,2]<=[0]}": "0 devices",
    "{{replicated}, {replicated}}": "2 shardings for 1",
}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_bad_hlo_shardings(sharding):
    cause = SHARDINGS[sharding]
    check(mlir(argument=old(sharding)), 2, cause)
    check(mlir(result=old(sharding)), 2, cause)
    check(mlir(f"stablehlo.negate %a {old(sharding)} : {T}"), 3, cause)
    check(mlir(f"stablehlo.custom_call @Sharding(%a) {old(sharding)} : ({T}) -> {T}"), 3, cause)
    if sharding.startswith("{{"):
        return  # XLA's importer has a message of its own.
    in_header = sharding in ("{maximal device=4}", "{devices=[4,2]<=[8]}")  # where num_partitions is
    check(hlo(parameter=f"f32[8,4] parameter(0), sharding={sharding}"), 1 if in_header else 2, cause)
    check(hlo("f32[8,4] negate(b)", f"f32[8,4] parameter(0)\n b = f32[8,4] abs(a), sharding={sharding}"), 3, cause)


DYNAMIC, ROWS = "tensor<?x4xf32>", "{devices=[4,1]<=[4]}"
EFFECT = f"stablehlo.custom_call @log(%a) {{has_side_effect = true}} : ({T}) -> {T}"
UNREDUCED = sdy('@m, [{}, {}], unreduced={"x"}')
X = sdy('@m, [{"x"}, {}]')
CASES = {
    "sdy device twice": (mlir(first='sdy.mesh @m = <["x"=4], device_ids=[0,1,1,3]>'), 1, "device ids must be"),
    "sdy device out of range": (mlir(first='sdy.mesh @m = <["x"=4], device_ids=[0,1,2,9]>'), 1, "device ids must be"),
    "sdy owner out of range": (mlir(first="sdy.mesh @m = <[], device_ids=[4]>"), 1, "needs 5 devices"),
    "sdy rank": (mlir(argument=sdy('@m, [{"x"}]'), first=MESH), 2, "rank"),
    "sdy axis": (mlir(argument=sdy('@m, [{"z"}, {}]'), first=MESH), 2, 'unknown axis name: "z"'),
    "sdy axis twice": (mlir(argument=sdy('@m, [{"x"}, {"x"}]'), first=MESH), 2, "duplicate axis"),
    "sdy mesh": (mlir(argument=X), 2, "unknown mesh"),
    "sdy too few partitions": (mlir(argument=X, first=MESH, partitions=2), 1, "4 devices, but there are 2"),
    "sdy too many partitions": (mlir(argument=X, first=MESH, partitions=8), 2, "4 devices, but there are 8"),
    "no partitions": (mlir(partitions=0), 1, "0 devices"),
    "partitions as text": (mlir().replace("4 : i32", '"4"'), 1, "mhlo.num_partitions"),
    "sharding as number": (mlir(argument="{mhlo.sharding = 4}"), 2, "expected a string"),
    "sdy dynamic": (mlir(argument=X, first=MESH, type_=DYNAMIC), 3, "static shape"),
    "mhlo dynamic": (mlir(argument=old(ROWS), type_=DYNAMIC), 2, "static shapes"),
    "hlo dynamic": (hlo("f32[?,4] negate(a)", "f32[?,4] parameter(0)"), 1, "static shapes"),
    "hlo bounded": (hlo("f32[<=8,4] negate(a)", "f32[<=8,4] parameter(0)"), 1, "static shapes"),
    "sdy custom call": (mlir(EFFECT, X, first=MESH), 3, "@log has sharded operands and cannot be replicated"),
    "mhlo custom call": (mlir(EFFECT, old(ROWS)), 3, "@log has sharded operands and cannot be replicated"),
    "hlo custom call": (
        hlo(
            'f32[8,4] custom-call(a), custom_call_target="log", custom_call_has_side_effect=true',
            f"f32[8,4] parameter(0), sharding={ROWS}",
        ),
        3,
        "@log has sharded operands and cannot be replicated",
    ),
    "hlo shape": (hlo("f32[8,5] negate(a)"), 3, "cannot import HLO"),
    "hlo operand": (hlo("f32[8,4] negate(b)"), 3, "does not exist: b"),
    "hlo dimension": (hlo("f32[8,4] transpose(a), dimensions={0,7}"), 3, "HLO"),
    "hlo element of no tuple": (hlo("f32[8,4] get-tuple-element(a), index=3"), 3, "HLO"),
    "recursion": (mlir(f"func.call @main(%a) : ({T}) -> {T}"), 3, "recursive"),
    "sdy recursion": (mlir(f"func.call @main(%a) : ({T}) -> {T}", X, first=MESH), 3, "recursive"),
    "not text": (mlir(argument=old("\\FF")), 1, "not UTF-8"),
    "manual on one device": (
        mlir(
            f"""sdy.manual_computation(%a) in_shardings=[<@m, [{{"x"}}, {{}}]>] out_shardings=[<@one, []>]
              manual_axes={{"x"}} (%b: tensor<4x4xf32>) {{ sdy.return %b : tensor<4x4xf32> }} : ({T}) -> {T}""",
            first=f"{MESH} sdy.mesh @one = <[], device_ids=[1]>",
        ),
        3,
        "mesh",
    ),
    "shard that is not manual": (
        mlir(
            f"""stablehlo.negate %a : {T} %s = stablehlo.custom_call @SPMDFullToShardShape(%a) {old(ROWS)}
              : ({T}) -> tensor<2x4xf32>"""
        ),
        3,
        "must be manual",
    ),
    "no body": (
        mlir(f"func.call @f(%a) : ({T}) -> {T}", X, first=f"{MESH} func.func private @f({T}) -> {T}"),
        3,
        "@f, which has no body",
    ),
    "no function": ("\nmodule {}", 2, "no public function"),
    "empty": ("", 1, "no public function"),
}


@pytest.mark.parametrize("name", CASES)
def test_bad_programs(name):
    check(*CASES[name])


def test_too_few_partitions_as_an_option():
    check(mlir(argument=old(ROWS)), 2, "4 devices, but there are 2 partitions", "num-partitions=2")


def test_hlo_that_is_cut_off_anywhere():
    text = hlo(parameter=f"f32[8,4] parameter(0), sharding={ROWS}")
    for end in range(text.index("{") + 1, len(text), 5):
        assert "the HLO text ends early" in refusal(text[:end])[1], text[:end]
