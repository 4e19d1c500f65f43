"""Rules, passes and targets from plug-ins. Commands run in processes of their own, since registering is global."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dtensor_lower
from dtensor_lower.cli.opt import main as opt

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
MODEL = EXAMPLES / "relu_matmul.mlir"


def command(name, *arguments, path=None):
    code = f"import sys, dtensor_lower.cli.{name} as cli; status = cli.main();"
    code += "print('searched' * sys.modules['dtensor_passes.plugins']._searched, end='', file=sys.stderr); exit(status)"
    paths = os.pathsep.join(filter(None, [path and str(path), os.environ.get("PYTHONPATH")]))
    line = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": paths}, timeout=120)


def plugins(*names):
    return [f"--load-plugin={EXAMPLES}/plugin_{name}.py" for name in names]


def test_the_three_examples_together_compute_the_unsharded_result():
    passes = ["--spmd-partition=strict", "--expand-relu-matmul", "--lower-collectives=target=ring"]
    done = command("opt", MODEL, *passes, *plugins("rule", "pass", "target"))
    assert done.stdout.count("collective_permute") == 3 and "all_" not in done.stdout, done.stderr
    rng = np.random.default_rng(0)
    x, up, down = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((8, 16), (16, 32), (32, 16)))
    inputs = [[np.split(x, 2)[d // 4], np.split(up, 4, 1)[d % 4], np.split(down, 4)[d % 4]] for d in range(8)]
    want = np.maximum(np.maximum(x, 0) @ up, 0) @ down
    for device, (got,) in dtensor_lower.run(dtensor_lower.parse(done.stdout), inputs).items():
        np.testing.assert_array_equal(got, np.split(want, 2)[device // 4])


def test_a_rule_guides_propagation_and_removes_the_gathers():
    without, given = (json.loads(command("explain", MODEL, "--json", *flags).stdout) for flags in ([], plugins("rule")))
    assert "has no sharding rule" in without["notes"][0] and "all_gather" in without["by_kind"]
    assert given["by_kind"] == {"all_reduce": 384}
    assert given["shardings"][given["boundary"][-1]["sharding"]]["text"] == '[{"data"}, {}]'


def test_dtensor_run_loads_a_plugin_where_the_program_runs(tmp_path):
    (tmp_path / "p.py").write_text(f"import os\nopen({str(tmp_path)!r} + f'/{{os.getpid()}}.seen', 'w').close()")
    assert command("run", EXAMPLES / "collectives.mlir", "--load-plugin", tmp_path / "p.py").returncode == 0
    assert len(list(tmp_path.glob("*.seen"))) == 2


def test_installed_plugins_are_found_only_when_a_name_is_unknown(tmp_path):
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    entries = ["rule = plugin_rule", "pass = plugin_pass", "target = acme:register", "broken = missing_module"]
    (info / "entry_points.txt").write_text("\n".join(["[dtensor_lower.plugins]", *entries]))
    (tmp_path / "acme.py").write_text("def register():\n    import plugin_target\n")
    path = f"{tmp_path}{os.pathsep}{EXAMPLES}"
    built_in = ["--mlir-print-op-generic", "--cse", "--lower-collectives=target=stablehlo", "-o", "-"]
    assert command("opt", EXAMPLES / "collectives.mlir", *built_in, path=path).stderr == ""
    done = command(
        "opt", MODEL, "--spmd-partition=strict", "--expand-relu-matmul", "--lower-collectives=target=ring", path=path
    )
    assert done.returncode == 0 and "collective_permute" in done.stdout
    assert "warning: the installed plug-in broken (missing_module) failed" in done.stderr
    assert done.stderr.endswith("searched")


CALL = """sdy.mesh @mesh = <["x"=2]>
func.func @main(%a: tensor<8x6xf32> {{sdy.sharding = #sdy.sharding<@mesh, [{dims}]>}}) -> {result} {{
  %0 = stablehlo.custom_call @{target}(%a) : (tensor<8x6xf32>) -> {result}
  return %0 : {result}
}}"""


def partitioned(target, rule, dims='{"x"}, {}', result="tensor<8x6xf32>"):
    dtensor_lower.register_rule(target, rule)
    module = dtensor_lower.parse(CALL.format(target=target, dims=dims, result=result), "in.mlir")
    dtensor_lower.PassManager.parse("spmd-partition{strict}").run(module)
    return str(module)


@pytest.mark.parametrize(
    ("rule", "dims", "result", "local"),
    [
        ("([b, f])->([b, f]) need_replication={f}", '{"x"}, {}', "8x6", "(tensor<4x6xf32>) -> tensor<4x6xf32>"),
        ("([b, f])->([b, f]) need_replication={b, f}", '{}, {"x"}', "8x6", "(tensor<8x6xf32>) -> tensor<8x6xf32>"),
        ("([b, f])->([b, f]) permutation={f}", '{"x"}, {}', "8x3", "(tensor<4x6xf32>) -> tensor<4x3xf32>"),
        ("([i, j])->([ij])", '{"x"}, {}', "48", "(tensor<4x6xf32>) -> tensor<24xf32>"),
        ("([i, j])->([j, o, i])", '{"x"}, {}', "6x1x8", "(tensor<4x6xf32>) -> tensor<6x1x4xf32>"),
        (
            lambda a, r: f"([i, j])->([{'ij'[a[0].index(r[0][0])]}])",
            '{}, {"x"}',
            "6",
            "(tensor<8x3xf32>) -> tensor<3xf32>",
        ),
    ],
)
def test_kinds_of_rule(rule, dims, result, local):
    text = partitioned("kinds_of_rule", rule, dims, f"tensor<{result}xf32>")
    assert f" : {local}" in next(line for line in text.splitlines() if "custom_call" in line)
    assert "sharding_rule" not in text


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("ij->ij", "cannot read the rule"),
        ("([I, J])->([I, J])", "cannot read the rule"),
        (None, "cannot read the rule"),
        ("([i, i])->([i, i])", "a factor twice"),
        ("([i, k])->([i]) reduce={k}", "has the set reduce"),
        ("([i, k])->([i]) reduction={j}", "no tensor has that factor"),
    ],
)
def test_a_malformed_rule_is_refused_at_once(rule, message):
    with pytest.raises(ValueError, match=message):
        dtensor_lower.register_rule("malformed", rule)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("([i])->([i])", r"does not fit the shapes \[\[8, 6\]\] -> \[\[8, 6\]\]"),
        ("([i, j])->([j, i])", "gives a dimension of size 8 the factors j"),
        (lambda operands, results: operands[3], "IndexError"),
    ],
)
def test_a_rule_that_does_not_fit_is_an_error_at_the_call(rule, message):
    with pytest.raises(
        dtensor_lower.Error, match=f"in.mlir:3:8: error: .*@unfit cannot use its registered rule.*{message}"
    ):
        partitioned("unfit", rule)


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("x = 1\nraise KeyError('k')", [], "p.py:2:1: error: the plug-in failed: KeyError: 'k'"),
        ("\n\ndef f(:", [], "p.py:3:1: error: the plug-in failed: SyntaxError"),
        ("import dtensor_lower as d\nd.register_pass('p', int)", [], "must be a dataclass"),
        ("import dtensor_lower as d\nd.register_target('tf', print)", [], "the target tf is built in"),
        (None, [], "p.py: error: No such file"),
        ("", ["--lower-collectives=target=nope"], "option target is 'nope'; expected tf|stablehlo"),
        (
            "import dtensor_lower as d\nd.register_target('lossy', lambda collective, operands: [])",
            ["--lower-collectives=target=lossy"],
            "but the target lossy made ()",
        ),
    ],
)
def test_a_bad_plugin(tmp_path, capfd, monkeypatch, source, flags, message):
    from dtensor_passes import plugins, registry

    monkeypatch.setattr(plugins, "loaded_files", [])
    if source is not None:
        (tmp_path / "p.py").write_text(source)
    status = opt([str(EXAMPLES / "collectives.mlir"), "-load-plugin", str(tmp_path / "p.py"), *flags])
    registry.TARGETS.pop("lossy", None)
    assert status == 1 and message in capfd.readouterr().err
