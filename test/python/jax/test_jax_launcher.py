"""`python -m dtensor_lower.jax`."""

import os
import re
import subprocess
import sys


def test_the_launcher_runs_a_module_with_options(tmp_path):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/show.py").write_text(
        """import sys, jax
from dtensor_lower.jax import _hook
print(__name__, sys.argv[1:], _hook.switches[-1]._compiler.partition_options)"""
    )

    def launch(*flags, module="jobs.show"):
        command = [sys.executable, "-m", "dtensor_lower.jax", *flags, "-m", module, "--topology", "-m"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    done = launch("--topology", "h100", "--option", "share-limit=1KiB", "--option", "strict")
    options = {"topology": "h100", "share_limit": 1024, "strict": True}
    assert done.stdout == f"__main__ ['--topology', '-m'] {options}\n", done.stderr
    done = launch("--option", "effort=high")
    assert (done.returncode, done.stdout) == (2, "") and "option effort is 'high'; expected INTEGER" in done.stderr
    done = launch(module="jobs.typo")
    assert done.returncode == 2 and done.stderr.endswith("there is no module named jobs.typo to run\n")


def test_the_launcher_runs_a_script_and_ranks_its_programs(tmp_path):
    (tmp_path / "sizes.py").write_text("ROWS = 48")
    (tmp_path / "train.py").write_text(
        """import os, sys, sizes
os.environ["JAX_NUM_CPU_DEVICES"] = "24"
import jax, numpy as np
jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices(), (3, 8)), ("data", "fsdp")))
x = jax.device_put(np.ones((sizes.ROWS, 24), "f4"), jax.P(("data", "fsdp")))
w = jax.device_put(np.ones((24, 24), "f4"), jax.P("fsdp"))
print(__name__, sys.argv, np.asarray(jax.numpy.negative(x) @ w)[-1, -1])
sys.exit(3)"""
    )
    command = [sys.executable, "-m", "dtensor_lower.jax", "--no-fallback", "--report", "out", "train.py", "--report"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "__main__ ['train.py', '--report'] -24.0\n"), done.stderr
    links = re.findall(r'href="(.*?)">(\w+)', (tmp_path / "out/index.html").read_text())
    assert [name for _, name in links] == ["jit_matmul", "jit_negative"]
    assert "train.py" in (tmp_path / "out" / links[0][0]).read_text()
