"""Input past a limit is refused, in a fork that has 8 GiB and a few seconds of processor time."""

import contextlib
import itertools
import os
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import dtensor_lower
from dtensor_dialect import hlo_sharding, limits, sdy_sharding
from dtensor_dialect._jaxlib import ir, make_context
from dtensor_dialect.containment import Crash, Overrun, contained
from dtensor_dialect.syntax import bytecode_of, print_mlir
from dtensor_passes.machine.topology import Topology
from dtensor_passes.planners.factors import check_rule

DEEP, MANY = 200_000, 10_000_000_000
T = "tensor<8xf32>"
SHARDED = "{sdy.sharding = #sdy.sharding<@mesh, [{}]>}"


def capped(function):
    def run():
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (8 << 30),) * 2)
        return function()

    return contained(run, 15)


def compile_(source, pipeline="spmd-partition,lower-collectives"):
    module = dtensor_lower.parse(source, "in")
    dtensor_lower.PassManager.parse(pipeline).run(module)
    return print_mlir(module)


def identity(attributes="", type_=T, before=""):
    return f"{before}\nfunc.func @main(%a: {type_} {attributes}) -> {type_} {{ return %a : {type_} }}"


def hlo(body, header=""):
    return f"HloModule m{header}\nENTRY e {{\n{body}\n}}"


def aliases(link, count, sigil="#"):
    chain = "".join(f"{sigil}a{i + 1} = {link.replace('@', f'{sigil}a{i}')}\n" for i in range(count))
    first = {"#": 'loc("f")' if "loc" in link else "1", "!": "i1"}[sigil]
    return f'{sigil}a0 = {first}\n{chain}"x.y"() {{x = {sigil}a{count}}} : () -> ()'


def calls(levels, fan_out, attributes="", op="stablehlo.negate %a : " + T):
    def function(name, body, attributes=""):
        return f"func.func {name}(%a: {T} {attributes}) -> {T} {{\n{body}\nreturn %r : {T} }}\n"

    def calling(level):
        names = ["%a", *(f"%{i}" for i in range(fan_out - 1)), "%r"]
        return "\n".join(f"{b} = func.call @f{level}({a}) : ({T}) -> {T}" for a, b in itertools.pairwise(names))

    middle = "".join(function(f"private @f{i}", calling(i + 1)) for i in range(levels))
    mesh = 'sdy.mesh @mesh = <["x"=2]>\n' * bool(attributes)
    return mesh + function("@main", calling(0), attributes) + middle + function(f"private @f{levels}", f"%r = {op}")


def all_reduce(mesh, type_=T):
    attributes = f'{{mesh = #dtensor.mesh<{mesh}>, axes = ["x"], reduce_op = "Add"}}'
    return f'"dtensor.all_reduce"(%a) {attributes} : ({type_}) -> {type_}'


def per_device(mesh, type_=T):
    return f"func.func @main(%a: {type_}) {{\n%r = {all_reduce(mesh, type_)}\nreturn }}"


def nested_bytecode(depth):
    with make_context(), ir.Location.unknown():
        module, attribute = ir.Module.create(), ir.UnitAttr.get()
        for _ in range(depth):
            attribute = ir.ArrayAttr.get([attribute])
        module.operation.attributes["x.y"] = attribute
        return bytecode_of(module)


def hlo_calls(levels):
    def computation(name, callee):
        body = f"b = f32[] call(a), to_apply={callee}\nROOT c = f32[] call(b), to_apply={callee}"
        return f"{name} {{\na = f32[] parameter(0)\n{body}\n}}\n"

    inner = "".join(computation(f"g{i + 1}", f"g{i}") for i in range(levels))
    return f"HloModule m\ng0 {{\nROOT a = f32[] parameter(0)\n}}\n{inner}{computation('ENTRY e', f'g{levels}')}"


RANK_33 = "tensor<" + "1x" * 33 + "f32>"
LOWER, PARTITION = "lower-collectives", "spmd-partition"
NESTS, DEVICES = "nests? deeper than the limit of 512", "1048576"
CASES = {
    "attribute": (lambda: "#a = " + "[" * DEEP + "]" * DEEP, LOWER, NESTS),
    "regions": (lambda: "module {\n" * DEEP + "}" * DEEP, LOWER, NESTS),
    "tuple type": (lambda: identity(type_="tuple<" * DEEP + ">" * DEEP), PARTITION, NESTS),
    "long brackets": (lambda: "[]" * 1_000_000 + "[" * 600, LOWER, NESTS),
    "alias chain": (lambda: aliases("[@]", DEEP), LOWER, NESTS),
    "type alias chain": (lambda: aliases("tuple<@>", DEEP, "!"), LOWER, NESTS),
    "location chain": (lambda: aliases('loc(callsite(@ at "g"))', DEEP), LOWER, NESTS),
    "deep links": (lambda: aliases("[" * 400 + "@" + "]" * 400, 400), LOWER, NESTS),
    "doubling aliases": (lambda: aliases("[@, @]", 100), LOWER, "expands past the limit"),
    "bytecode": (lambda: nested_bytecode(1000), LOWER, NESTS),
    "hlo tuple": (lambda: hlo("a = " + "(" * DEEP + ")" * DEEP + " parameter(0)"), PARTITION, NESTS),
    "hlo tuple among comments": (lambda: hlo("a = " + "(/*)*/" * DEEP), PARTITION, "cannot import HLO"),
    "sharding": (lambda: identity(f'{{mhlo.sharding = "{"{" * DEEP}{"}" * DEEP}"}}'), PARTITION, "sharding"),
    "mesh": (lambda: per_device(f"|x={MANY}|"), LOWER, DEVICES),
    "mesh of many axes": (lambda: per_device("|x=2," + ",".join(f"a{i}=2" for i in range(DEEP)) + "|"), LOWER, "64"),
    "device id": (lambda: per_device(f"|x=2|0,{MANY}||"), LOWER, "limit"),
    "sdy.mesh": (lambda: identity(SHARDED, before='sdy.mesh @mesh = <["x"=100000, "y"=100000]>'), PARTITION, DEVICES),
    "sdy.mesh of one": (lambda: identity(before=f"sdy.mesh @m = <[], device_ids=[{MANY}]>"), PARTITION, DEVICES),
    "mhlo.sharding": (lambda: identity(f'{{mhlo.sharding = "{{devices=[{MANY}]<=[{MANY}]}}"}}'), PARTITION, DEVICES),
    "hlo sharding": (
        lambda: hlo(f"a = f32[8] parameter(0), sharding={{devices=[{MANY}]<=[{MANY}]}}"),
        PARTITION,
        DEVICES,
    ),
    "hlo header": (lambda: hlo("a = f32[8] parameter(0)", f", num_partitions={MANY}"), PARTITION, DEVICES),
    "attribute of partitions": (
        lambda: f"module attributes {{mhlo.num_partitions = {MANY}}} {{ {identity()} }}",
        PARTITION,
        DEVICES,
    ),
    "num-partitions": (identity, f"spmd-partition{{num-partitions={MANY}}}", DEVICES),
    "auto-shard": (identity, f"auto-shard{{mesh=x:{MANY}}}", DEVICES),
    "rank of a collective": (lambda: per_device("|x=2|", RANK_33), LOWER, "rank 33; the limit is 32"),
    "rank": (lambda: identity(type_=RANK_33), PARTITION, "rank 33; the limit is 32"),
    "elements": (lambda: identity(type_=f"tensor<{MANY}x{MANY}xf32>"), PARTITION, "the limit is"),
    "inlining": (lambda: calls(60, 2), PARTITION, "inlined"),
    "inlining by shardy": (lambda: calls(60, 2, SHARDED), PARTITION, "inlined"),
    "inlining to auto-shard": (lambda: calls(60, 2), "auto-shard{mesh=x:2}", "inlined|repeated calls"),
    "inlining hlo": (lambda: hlo_calls(60), PARTITION, "inlined"),
    "chain of calls": (lambda: calls(5000, 1, SHARDED), PARTITION, "nested 100 deep"),
    "copies for keys": (lambda: calls(60, 2, op=all_reduce("|x=2|*CPU")), LOWER, "the limit is 10000"),
    "options": (identity, "spmd-partition" + "{" * DEEP, "cannot read the pass pipeline"),
}


@pytest.mark.parametrize("name", CASES)
def test_input_past_a_limit_is_refused(name):
    source, pipeline, message = CASES[name]
    with pytest.raises(dtensor_lower.Error, match=message) as refusal:
        capped(lambda: compile_(source(), pipeline))
    assert len(str(refusal.value)) < 500


def test_input_at_the_limits_compiles():
    assert "[" * 500 in compile_(aliases("[@]", 500), LOWER)
    assert "stablehlo.all_reduce" in compile_(per_device("|x=4096|", "tensor<" + "1x" * 32 + "f32>"), LOWER)
    assert compile_(calls(90, 1)).count("negate") == 1
    assert "[" * 500 in compile_(nested_bytecode(500), LOWER)


def test_a_file_that_is_too_large(tmp_path):
    with open(path := tmp_path / "large.mlir", "wb") as file:
        file.truncate(8 * limits.MAX_INPUT_BYTES)
    done = subprocess.run([Path(sys.executable).with_name("dtensor-opt"), path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        f"{path}: error: the input is larger than the limit of {1 << 30} bytes\n",
    )


def test_nested_json(tmp_path):
    (path := tmp_path / "deep.json").write_text("[" * DEEP)
    with pytest.raises(dtensor_lower.Error, match="cannot use the topology"):
        Topology.load(path)
    with pytest.raises(dtensor_lower.Error):
        dtensor_lower.explain(identity()).compared_with(b'{"a":' * DEEP, "deep.json")


def test_a_command_survives_a_crash_that_no_check_foresees():
    text = "#a = affine_map<(d) -> (" + "- " * 2_000_000 + "d)>"
    done = subprocess.run([Path(sys.executable).with_name("dtensor-opt")], input=text, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"dtensor-opt: error: jaxlib's native code failed on this input: .*\n", done.stderr)


def test_containment_tells_a_crash_from_an_overrun():
    with pytest.raises(Crash, match="Abort"):
        contained(os.abort)
    with pytest.raises(Overrun):
        contained(lambda: sum(range(1 << 60)), 0.05)


READERS = {
    "mesh": ("|x=2", dtensor_lower.Mesh.parse),
    "device": ("|x=1|0|0|", dtensor_lower.Mesh.parse),
    "layout": ("sharding_specs:", dtensor_lower.Layout.parse),
    "hlo sharding": ("{devices=[", lambda text: hlo_sharding.parse(text, 1)),
    "sdy mesh": ("<[", sdy_sharding.SdyMesh.parse),
    "sdy axes": ("<@m, [{", lambda text: sdy_sharding.parse(text + "}]>", {"m": sdy_sharding.SdyMesh.parse("<[]>")})),
    "sdy rest": ("<@m, []", lambda text: sdy_sharding.parse(text + ">", {"m": sdy_sharding.SdyMesh.parse("<[]>")})),
    "sdy sharding": ("", lambda text: sdy_sharding.parse(text, {})),
    "rule": ("()->()", check_rule),
    "pipeline": ("spmd-partition{topology", lambda text: dtensor_lower.PassManager.parse(text + "}")),
    "mlir": ("tf_device.return ", dtensor_lower.parse),
    "device type": ("", lambda text: compile_(DUMP.replace('"CPU"', f'"{text}!"'), LOWER)),
}
DUMP = (Path(__file__).parents[2] / "docs/examples/matmul_dump.mlir").read_text()
REPEATED = ['"', '\\"', " ", "a", "1", "1,", "/*", "/* ", "a:", "<[", "<@a,[", "{a", "metadata={", "#a", "= ", "mesh:"]


@pytest.mark.parametrize("name", READERS)
def test_no_reader_backtracks(name):
    """Each of these takes milliseconds, or else minutes."""
    start, read = READERS[name]

    def read_all():
        for piece in REPEATED:
            for text in (piece * (DEEP // len(piece)), f'{start}{piece * (DEEP // len(piece))}"x'):
                with contextlib.suppress(ValueError, dtensor_lower.Error):
                    read(text)

    capped(read_all)


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert re.search(rf"\| {value:,}\b.*`{name}`", manual), name
