"""What a budget does to a PyTorch step beside computing values again: parts of the batch, and the host's memory."""

import contextlib
import dataclasses
import pickle
import types
import weakref
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import Replicate, Shard  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from dtensor_lower import Error  # noqa: E402
from dtensor_lower.torch import auto_shard  # noqa: E402
from dtensor_lower.torch._running import host  # noqa: E402
from torch_job.budgets import WITH_A_HOST, Deep, LanguageModel, tokens  # noqa: E402
from torch_ranks import Function, check, mix_for, run_sharded  # noqa: E402

PAIR = {"x": 2}
WHOLE = {"placements": {"*": [Replicate()]}}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def peak_of(model, inputs, **options):
    return auto_shard(model, inputs, mesh=PAIR, **options).peak_bytes


def least_for(model, inputs, means="the least that fits"):
    with pytest.raises(Error, match=means) as refusal:
        peak_of(model, inputs, memory_budget=1)
    return int(refusal.value.message.split("fits is ")[1].split()[0])


def test_a_loss_runs_in_parts_and_its_gradient_is_reduced_once():
    model, inputs = LanguageModel(), [tokens(4, 64)]
    budget = peak_of(model, inputs, **WHOLE) // 4
    outcome = check(model, inputs, mesh=PAIR, budget=budget, input_specs=[(("x",), ())], **WHOLE)
    report, (parts,) = outcome.step.figures.report, outcome.step.figures.report.batch_parts
    assert outcome.step.figures.peak_bytes <= budget
    assert [names.count("_log_softmax") for names in outcome.names] == [parts, parts]
    assert sum(entry.runs for entry in report.recomputed if entry.op == "_log_softmax") == parts
    assert outcome.received < 1.1 * sum(x.nbytes for x in model.parameters())


def test_a_split_weights_gradient_is_reduced_once_and_in_f32_under_autocast():
    with torch.device("meta"), torch.autocast("cpu", torch.bfloat16):
        model = Function(lambda x, y, head: F.cross_entropy(head(x), y), nn.Linear(256, 1 << 16, bias=False))
        inputs = torch.ones(1 << 17, 256), torch.ones(1 << 17, dtype=torch.long)
        report = auto_shard(model, inputs, mesh={"x": 8}, topology="dgx-h100", memory_budget="8GiB").explain()
    large = [one.shape for one in report.collectives if "reduce" in one.kind and one.bytes_per_device > 1 << 20]
    assert report.batch_parts and len(large) == 1 and large[0].startswith("f32")


def test_the_parts_of_a_bf16_gradient_are_added_in_f32():
    model = Function(lambda x, w: (x @ w).relu().sum(), torch.ones(1, 2048)).bfloat16()
    x = torch.ones(9 * 32, 1).bfloat16()
    outcome = run_sharded(model, [x], mesh={"x": 1}, budget=x.numel() * 2048 // 2)
    term = 9 * mix_for(x[0, 0])
    assert outcome.step.stretch.parts == 32
    assert outcome.tensors["parts.0.grad"].unique() == 32 * term != sum([term] * 32)


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)


def by_hand(logits, labels):
    logs = logits.logsumexp(-1)
    return (logs - logits.gather(2, labels[..., None])[..., 0]).mean() + 1e-2 * logs.square().mean()


LOSSES = {
    "shifted": lambda head, x, labels: shifted(head(x), labels),
    "by hand": lambda head, x, labels: by_hand(head(x), labels),
    "each row": lambda head, x, labels: F.cross_entropy(head(x).transpose(1, 2), labels, reduction="none"),
    "checkpoint": lambda head, x, labels: checkpoint(lambda x: by_hand(head(x), labels), x, use_reentrant=False),
    "with logits": lambda head, x, labels: (by_hand(logits := head(x).tanh(), labels), logits),
}


@pytest.mark.parametrize("name", LOSSES)
def test_other_losses_in_parts(name):
    model = Function(lambda x, labels, head: LOSSES[name](head, x, labels), nn.Linear(4, 256))
    inputs = torch.randn(8, 21, 4), torch.randint(256, (8, 21))
    budget = int(0.7 * peak_of(model, inputs))
    step = check(model, inputs, mesh=PAIR, budget=budget).step
    assert step.stretch and step.figures.peak_bytes <= budget


def test_a_split_vocabulary_runs_in_parts_too():
    model, inputs, pins = LanguageModel(), [tokens(1, 37)], {"placements": {"head.weight": [Shard(0)]}}
    assert check(model, inputs, mesh=PAIR, budget=int(0.8 * peak_of(model, inputs, **pins)), **pins).step.stretch


def test_a_contrastive_loss_stays_whole():
    def function(x, w):
        scores = (y := x @ w) @ y.T
        return (scores.log_softmax(0) * scores.log_softmax(1)).mean()

    model, x = Function(function, torch.randn(4, 4)), torch.randn(128, 4)
    least = least_for(model, [x])
    assert least > 128 * 128 * 4 and check(model, [x], mesh=PAIR, budget=least).step.figures.peak_bytes <= least


def test_a_mask_is_drawn_once_for_all_parts():
    model = Function(lambda x, w: F.dropout(x @ w, 0.5).square().sum(), torch.ones(1, 512))
    x = torch.ones(64, 1)
    outcome = run_sharded(model, [x], mesh=PAIR, budget=peak_of(model, [x]) * 3 // 5)
    assert outcome.step.stretch and [names.count("draw") for names in outcome.names] == [1, 0]
    loss = outcome.tensors["output 0"]
    torch.testing.assert_close(outcome.tensors["parts.0.grad"].sum(), 2 * loss * mix_for(loss))


def test_the_least_budget_that_is_named_is_met():
    model, inputs = LanguageModel(), [tokens(1, 8)]
    least = least_for(model, inputs, "parts of the batch")
    assert pickle.loads(pickle.dumps(auto_shard(model, inputs, mesh=PAIR, memory_budget=least))).peak_bytes <= least


def test_kept_values_wait_on_the_host_only_if_the_machine_has_a_link():
    model, x = Deep(), torch.randn(1024, 64)
    budget = int(0.7 * peak_of(model, [x], topology=WITH_A_HOST))
    reports = [
        check(model, [x], mesh=PAIR, budget=budget, topology=topology).step.figures.report
        for topology in (WITH_A_HOST, dataclasses.replace(WITH_A_HOST, host_bandwidth=0))
    ]
    assert reports[0].host_bytes > 0 == reports[1].host_bytes
    assert reports[0].step_seconds < 0.98 * reports[1].step_seconds


class Recording:
    """Stands for a stream, and notes what is asked of it."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def record_event(self):
        self.log.append(f"{self.name} records")
        return types.SimpleNamespace(synchronize=lambda: self.log.append("the host waits"))

    def wait_event(self, event):
        self.log.append(f"{self.name} waits for the event")


@pytest.fixture
def log(monkeypatch):
    log, copy = [], torch.Tensor.copy_
    current = [Recording("main", log)]

    @contextlib.contextmanager
    def stream(side):
        current.append(side)
        yield
        current.pop()

    monkeypatch.setattr(host, "_side_stream", lambda device: Recording("side", log))
    monkeypatch.setattr(torch.cpu, "current_stream", lambda device: current[-1])
    monkeypatch.setattr(torch.cpu, "stream", stream)
    noting = lambda *given, **options: log.append(f"{current[-1].name} copies") or copy(*given, **options)  # noqa: E731
    with mock.patch.object(torch.Tensor, "copy_", noting):
        yield log


STARTED = ["side waits for main", "side copies", "side records"]


@pytest.mark.parametrize("to_host", [True, False])
@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_copy_is_ordered_with_the_computing_stream(log, to_host, is_dropped):
    source = torch.arange(4.0)
    weakref.finalize(source, log.append, "the source is freed")
    copy = host.HostCopy(source.device, to_host, source)
    del source
    assert log == STARTED
    assert is_dropped or copy.wait()[0].tolist() == [0, 1, 2, 3]
    del copy
    assert log == [*STARTED, "main waits for the event", "the source is freed"]


def test_a_hook_for_saved_tensors_gets_a_finished_copy(log):
    with torch.autograd.graph.save_on_cpu():
        host.HostCopy(torch.device("cpu"), True, torch.ones(4))
    assert log[:4] == [*STARTED, "the host waits"]


def test_a_step_waits_for_each_copy_once_and_later(log):
    model, x = Deep(), torch.randn(512, 64)
    budget = int(0.7 * auto_shard(model, [x], mesh={"x": 1}, topology=WITH_A_HOST).peak_bytes)
    product = torch.ops.aten.mm.default
    with mock.patch.object(torch.ops.aten.mm, "default", lambda *given: log.append("product") or product(*given)):
        run_sharded(model, [x], mesh={"x": 1}, budget=budget, topology=WITH_A_HOST)
    starts, waits = (
        [at for at, one in enumerate(log) if one == x] for x in ("side copies", "main waits for the event")
    )
    assert len(starts) == len(waits) > 0
    assert all("product" in log[start:wait] for start, wait in zip(starts, waits))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_offloading_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, x = Deep().cuda(), torch.randn(1 << 18, 64, device="cuda")
        want, mesh = torch.autograd.grad(model(x), [*model.parameters()]), init_device_mesh("cuda", (1,))
        budget = int(0.7 * auto_shard(model, [x], mesh=mesh, topology=WITH_A_HOST).peak_bytes)
        plan = auto_shard(model, [x], mesh=mesh, topology=WITH_A_HOST, memory_budget=budget)
        assert plan.explain().host_bytes
        plan.apply(model)
        for _ in range(5):
            got = torch.autograd.grad(model(x), [*model.parameters()])
            torch.testing.assert_close([one.full_tensor() for one in got], list(want), rtol=1e-3, atol=1e-5)
    finally:
        torch.distributed.destroy_process_group()
