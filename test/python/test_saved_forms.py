"""How a file was saved, what an axis is called, and what else the process is doing change no result."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import dtensor_lower
from dtensor_dialect.quoting import quote
from dtensor_dialect.reader import find_collectives
from dtensor_dialect.syntax import print_mlir
from dtensor_passes.machine.topology import Topology

SEEDS = Path(__file__).parents[1] / "fuzz/seeds"
OPT = Path(sys.executable).with_name("dtensor-opt")
ALL = "spmd-partition,optimize-collectives,lower-collectives"
SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t"),
    "no last newline": str.rstrip,
    "comments": lambda text: '// größer ( " { HloModule\n' + text.replace("\n", ' // 格子 } "\n'),
}


def compiled(source, pipeline=ALL):
    module = dtensor_lower.parse(source)
    dtensor_lower.PassManager.parse(pipeline).run(module)
    return print_mlir(module)


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.parametrize("name", ["shardy.mlir", "mhlo.mlir", "step.hlo"])
def test_programs_as_people_save_them(name, form):
    text = (SEEDS / name).read_text()
    assert compiled(SAVED[form](text).encode()) == compiled(text)


@pytest.mark.parametrize("form", [form for form in SAVED if form != "comments"])
def test_json_as_people_save_it(tmp_path, form):
    topology = {"version": 1, "description": "größer", "flops": 1e12, "latency": 0, "bandwidth": 5e9}
    (path := tmp_path / "topology.json").write_bytes(
        SAVED[form](json.dumps(topology, indent=2, ensure_ascii=False)).encode()
    )
    assert Topology.load(path).link.bandwidth == 5e9
    report = dtensor_lower.explain((SEEDS / "mhlo.mlir").read_text(), suggestions=0)
    saved = SAVED[form](report.to_json()).encode()
    assert str(report.compared_with(saved, "old")) == str(report.compared_with(report.to_json().encode(), "old"))


NAMES = ['a"b', "a b", "{a}", "größe 格", "a,b=2|", "<script>]>", "a\\", "a\nb", "?", "// a", "unsharded", "#dtensor"]


@pytest.mark.parametrize("name", NAMES)
def test_an_axis_name_stays_text(name):
    plain = (SEEDS / "shardy.mlir").read_text()
    text = plain.replace('"y"', quote(name))
    partitioned = dtensor_lower.parse(compiled(text, "spmd-partition"))
    assert {collective.mesh.names for _, collective in find_collectives(partitioned)} == {("x", name)}

    def code(source, target):
        lines = compiled(source, f"{ALL}{{target={target}}}").splitlines()
        return [line.partition("dtensor.reason")[0] for line in lines]

    assert code(text, "stablehlo") == code(plain, "stablehlo")
    assert len(code(text, "tf")) == len(code(plain, "tf"))
    report = dtensor_lower.explain(text, suggestions=0)
    assert json.dumps(name) in json.dumps(json.loads(report.to_json()))
    assert "<script>]" not in report.to_html()
    assert name in str(report) or not name.isprintable()


def test_an_axis_name_stays_text_in_auto_sharding():
    text = "func.func @main(%a: tensor<512x512xf32>) -> tensor<512x512xf32> {\n%0 = stablehlo.dot %a, %a : "
    text += "(tensor<512x512xf32>, tensor<512x512xf32>) -> tensor<512x512xf32>\nreturn %0 : tensor<512x512xf32> }"
    mesh = {'a" {ß}': 2, "b:c,d": 2}
    plan = dtensor_lower.auto_shard(text, mesh=mesh)
    assert plan.mesh == mesh
    assert "num_partitions = 4" in compiled(str(plan.module))


def test_threads_share_planners_and_axes():
    """In a new process, so that the threads meet on cold caches and first imports."""
    script = f"""
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import dtensor_lower
sys.setswitchinterval(1e-5)
def compiled(name):
    module = dtensor_lower.parse(Path({str(SEEDS)!r}, name).read_text())
    dtensor_lower.PassManager.parse({ALL!r}).run(module)
    return str(module)
names = ["shardy.mlir", "mhlo.mlir", "step.hlo", "meshes.mlir"] * 4
together = list(ThreadPoolExecutor(8).map(compiled, names))
assert together == list(map(compiled, names[:4])) * 4
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_full_disk_leaves_the_old_output(tmp_path):
    (output := tmp_path / "out.mlir").write_text("old")
    command = [OPT, SEEDS / "mhlo.mlir", "-o", output]
    limited = ["bash", "-c", 'ulimit -f 1; exec "$@"', "-", *command]
    done = subprocess.run(limited, capture_output=True, text=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"})
    assert (done.returncode, done.stderr) == (1, f"{output}: error: cannot write the output: File too large\n")
    assert (os.listdir(tmp_path), output.read_text()) == (["out.mlir"], "old")
    with open("/dev/full", "wb") as full:
        done = subprocess.run(command[:2], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "dtensor-opt: error: No space left on device\n")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_ends_all_work_quietly(tmp_path, number, status):
    (plugin := tmp_path / "wait.py").write_text("import time; print('waiting', flush=True); time.sleep(600)")
    command = [OPT, SEEDS / "mhlo.mlir", "--load-plugin", plugin, "-o", tmp_path / "out.mlir"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(number)
        assert process.communicate(timeout=60) == ("", "")  # The pipes close only when the fork has ended too.
    assert (process.returncode, os.listdir(tmp_path)) == (status, ["wait.py"])


def test_an_unsupported_jaxlib_gets_one_line(tmp_path):
    (tmp_path / "jaxlib").mkdir()
    (tmp_path / "jaxlib/__init__.py").touch()
    (tmp_path / "jaxlib/version.py").write_text("__version__ = '0.4.38'")
    done = subprocess.run(
        [OPT, "--help"], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    advice = "dtensor-lower needs another jaxlib (found 0.4.38): pip install 'jax>=0.10.2,<0.13'"
    assert (done.returncode, done.stderr) == (1, f"dtensor-opt: error: {advice}\n")


def test_a_thread_may_pause_in_a_warning_that_shardy_gives_once():
    script = f"""
import threading, time
from pathlib import Path
import dtensor_lower
from dtensor_passes.spmd.read.prepare import prepare
is_warned = threading.Event()
def pause(diagnostic):
    is_warned.set()
    time.sleep(0.3)
    return True
def propagate(module):
    with module.context, module.operation.location, module.context.attach_diagnostic_handler(pause):
        prepare(module, None)
first, second = (dtensor_lower.parse(Path({str(SEEDS)!r}, "meshes.mlir").read_text()) for _ in range(2))
threading.Thread(target=propagate, args=[first]).start()
if is_warned.wait(10):
    propagate(second)
    print("warned")
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout == b"warned\n"
