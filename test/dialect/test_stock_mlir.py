"""Through stock mlir-opt and back. Optional: the CMake target check-dtensor-plugin runs it."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from collective_cases import build_module, every_kind
from dtensor_lower import Mesh, PassManager, parse, to_text

ROOT = Path(__file__).parents[2]
EXAMPLES = ["docs/examples/collectives.mlir", "docs/examples/gradient_sum.mlir", "test/lit/dialect/custom_form.mlir"]

pytestmark = pytest.mark.skipif("DTENSOR_TEST_PLUGIN" not in os.environ, reason="DTENSOR_TEST_PLUGIN names no plug-in")


def mlir_opt(text, *flags):
    command = [
        os.environ["DTENSOR_TEST_MLIR_OPT"],
        f"--load-dialect-plugin={os.environ['DTENSOR_TEST_PLUGIN']}",
        *flags,
    ]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def custom(text):
    PassManager().run(module := parse(text))
    return to_text(module, custom_form=True)


@pytest.mark.parametrize("name", [*EXAMPLES, "random"])
def test_both_forms_go_through_the_plug_in(name):
    drawn = build_module(list(every_kind(np.random.default_rng(0), Mesh.of({"x": 2, "y": 3}), 6)))
    text = to_text(drawn, custom_form=True) if name == "random" else (ROOT / name).read_text()
    for source in (text, str(parse(text))):
        for flags in ([], ["--mlir-print-op-generic"]):
            done = mlir_opt(source, *flags)
            assert done.returncode == 0, done.stderr
            assert custom(done.stdout) == custom(text)
    assert mlir_opt(text).stdout.split() == custom(text).split()


def test_other_dialects_pass_through_in_generic_form():
    module = parse((ROOT / "docs/examples/sharded_layer.mlir").read_text())
    PassManager.parse("spmd-partition").run(module)
    done = mlir_opt(to_text(module, print_generic_op_form=True), "--allow-unregistered-dialect")
    assert "dtensor.all_reduce %" in done.stdout and custom(done.stdout) == custom(str(module)), done.stderr


def test_the_plug_in_checks_attributes():
    done = mlir_opt('%0 = "dtensor.device_id"() {mesh = 1} : () -> tensor<i32>')
    assert "attribute 'mesh' failed to satisfy constraint" in done.stderr


def test_the_shard_target_verifies():
    module = parse((ROOT / "test/lit/lowering/shard.mlir").read_text().partition("// -----")[0])
    PassManager.parse("lower-collectives{target=shard}").run(module)
    done = mlir_opt(str(module))
    assert "shard.all_gather %" in done.stdout and "shard.shift %" in done.stdout, done.stderr
