"""Launches the checks of `torch_job.py` once, on four gloo ranks. They meet through files and talk on loopback."""

import json
import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("torch")
import torch_job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder}/rendezvous"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--local-addr=127.0.0.1", *meeting]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # That store would listen on every interface.
    done = subprocess.run([*torchrun, torch_job.__file__, folder], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(4)]


@pytest.mark.parametrize("name", torch_job.CHECKS)
def test_on_four_ranks(job, name):
    failures = [own[name] for own in job[1] if own[name]]
    assert not failures, failures[0]


def test_the_example_is_verified_and_learns(job):
    losses = json.loads(re.search(r"losses: (.*)", job[0])[1])
    assert "ok: compared" in job[0] and losses[-1] < 0.7 * losses[0]
