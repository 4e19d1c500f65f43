"""Runs one rank's passes on tensors that only claim to be on a GPU: `python on_fake_cuda.py LIBRARY [OPTION...]`.

LIBRARY is built from `fake_cuda.cpp`. No values are computed. The tests check what CUDA's kernels and NCCL would.
"""

import ctypes
import os
import sys

import pytest

if __name__ == "__main__":
    ctypes.CDLL(sys.argv[1])
    sys.exit(pytest.main([__file__, "-q", "-p", "no:cacheprovider", *sys.argv[2:]]))

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode

from dtensor_lower.torch._planning.examples import _Alone
from dtensor_lower.torch._planning.kept_plans import StepPlanner
from dtensor_lower.torch._recording.calls import by_name
from dtensor_lower.torch._rules.factors import KernelRing, KernelRule
from dtensor_lower.torch._running import host
from dtensor_lower.torch._running.executable import Executable, Variant
from dtensor_lower.torch._running.transfers import Mover
from dtensor_passes.machine.topology import Topology
from torch_job.budgets import WITH_A_HOST, Deep
from torch_ranks import Function, group_of, planned

aten, GPU = torch.ops.aten, torch.device("cuda", 0)
pytestmark = pytest.mark.filterwarnings("error:.*has no sharding rule")
torch.cuda._lazy_init = lambda: None
# Where a build has no kernel for a device, this op is taken apart before anything sees it.
torch.library.impl("aten::_fused_rms_norm", "CUDA", lambda *_: pytest.fail("nothing is computed"))


class Calls(TorchDispatchMode):
    """Has the arguments of each op's latest call, by the op's name."""

    def __init__(self):
        super().__init__()
        self.latest = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = self.latest[op._opname] = by_name(op, args, kwargs or {})
        if op.namespace == "_c10d_functional":
            assert args[0].is_cuda and args[0].dtype != torch.int16, f"NCCL cannot carry this in {op}"
        if op is aten._local_scalar_dense.default:
            assert not args[0].is_cuda, "the host waits for the device"
        if (bias := given.get("attn_bias")) is not None and "efficient" in op._opname:
            assert all(stride * bias.itemsize % 16 == 0 for stride in bias.stride()[:-1]), bias.stride()
        return op(*args, **kwargs or {})


class OnTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **{name: "cpu" if name == "device" else x for name, x in (kwargs or {}).items()})


@pytest.fixture(autouse=True)
def values_that_a_model_reads_are_real(monkeypatch):
    def computed(*given, stock=_Alone.computed):
        with OnTheHost():
            return stock(*given)

    monkeypatch.setattr(_Alone, "computed", computed)


def calls_of(model, *inputs, budget=None, topology=None, **options):
    """Of the second of four ranks, which share the rows of the inputs."""
    specs = [(("x",), *[()] * (x.ndim - 1)) for x in inputs]
    planner = StepPlanner((("x", 4),), budget, topology=Topology.load(topology), whole_outputs=False)
    example, step = planned(model, inputs, planner=planner, device=GPU, input_specs=specs, **options)
    mover, forms = Mover(1, GPU, group_of), [output.form for output in example.captured.outputs]
    executable, cotangents = Executable(example.program, step.schedule, forms, mover), step.schedule.cotangents

    def shard(held):
        form = example.program.forms[held.value]
        local = form.dense(mover.shape(form.shape, held.sharding), form.order)
        return torch.empty_strided(local.shape, local.strides, dtype=form.dtype, device=form.device)

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad(), Calls() as calls:
        saved = executable.forward.run([*map(shard, step.schedule.arguments)])[len(forms) :]
        executable.backward(Variant(tuple(cotangents))).run([*saved, *map(shard, cotangents.values())])
    return calls.latest


def test_numbers_and_tables_from_the_host():
    def function(x, layer):
        y = layer(x + torch.arange(30.0)[:, None].mm(torch.ones(1, 16)).sin().to(x.device))
        y[:, 0] = 2
        return y[:, torch.randperm(30)] * torch.tensor([2.0], device=x.device)

    assert "all_reduce" in calls_of(Function(function, nn.Linear(16, 16)), torch.ones(8, 30, 16))


def test_dropout_reads_its_seed_on_the_host():
    draw = calls_of(nn.Sequential(nn.Linear(8, 8), nn.Dropout()), torch.ones(8, 8))["draw"]
    assert draw["seed"].is_cpu and draw["device"] == GPU


def test_a_gathered_attention_bias_is_aligned():
    def attend(x, bias):
        padded = F.pad(bias, (0, 7))[..., :49].expand(len(x), -1, -1, -1)
        return aten._scaled_dot_product_efficient_attention(x, x, x, padded, True)[0]

    model, x = Function(attend, torch.ones(1, 4, 49, 49)).bfloat16(), torch.ones(8, 4, 49, 8).bfloat16()
    assert "_scaled_dot_product_efficient_attention_backward" in calls_of(model, x, placements={"*": [Shard(1)]})


@pytest.mark.parametrize("is_ring", [False, True])
def test_flash_attention_is_split_along_its_positions(is_ring, monkeypatch):
    refusing = (KernelRule, "allows") if is_ring else (KernelRing, "traffic")
    monkeypatch.setattr(*refusing, lambda *_: None)
    model = Function(lambda x: aten._scaled_dot_product_flash_attention(x, x, x, 0.0, True)[0], torch.ones(1, 1, 64, 8))
    calls = calls_of(model.bfloat16(), placements={"*": [Shard(2)]})
    forward, backward = (calls[f"_scaled_dot_product_flash_attention{way}"] for way in ("", "_backward"))
    last_block = 15 if is_ring else 16
    assert forward["query"].shape[2] == backward["query"].shape[2] == backward["max_q"] == last_block


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_every_kernel_of_attention_splits_its_batch_in_both_passes(kind):
    name, settings = f"_scaled_dot_product_{kind}_attention", () if kind == "flash" else (None, True)
    model = Function(lambda x, w: getattr(aten, name)(*[x * w] * 3, *settings)[0], torch.ones(8))
    calls = calls_of(model.bfloat16(), torch.ones(8, 1, 64, 8).bfloat16())
    assert len(calls[name]["query"]) == len(calls[f"{name}_backward"]["query"]) == 2


def test_norms_keep_their_kernels_and_images_their_layout():
    model = Function(lambda x, weight: aten._fused_rms_norm(x, [16], weight, 1e-6)[0], torch.ones(16))
    assert {"_fused_rms_norm", "_fused_rms_norm_backward"} <= calls_of(model, torch.ones(64, 16)).keys()
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3))
    calls = calls_of(*(x.to(memory_format=torch.channels_last) for x in (model, torch.ones(64, 8, 9, 9))))
    for name in ("convolution", "convolution_backward", "native_batch_norm", "native_batch_norm_backward"):
        assert calls[name]["input"].is_contiguous(memory_format=torch.channels_last), name


def test_recurrent_cells_split_their_batch():
    calls = calls_of(Function(lambda x, cell: cell(x)[0], nn.LSTM(8, 8, batch_first=True)), torch.ones(256, 2, 8))
    assert len(calls["_thnn_fused_lstm_cell"]["input_gates"]) == 64


def test_autocast_multiplies_in_bf16_and_sums_gradients_in_f32():
    torch.set_autocast_enabled("cuda", True), torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        calls = calls_of(nn.Linear(8, 8, bias=False), torch.ones(512, 8), placements={"*": [Shard(0)]})
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (
        calls["mm"]["self"].dtype == torch.bfloat16 and calls["reduce_scatter_tensor"]["input"].dtype == torch.float32
    )


def test_a_loss_in_parts():
    model = Function(lambda x, y, head: F.cross_entropy(head(x), y), nn.Linear(4, 256))
    calls = calls_of(model, torch.ones(1024, 4), torch.ones(1024).long(), budget=300_000)
    assert calls["_log_softmax_backward_data"]["output"].numel() <= 256 * 256 // 8 and calls["add_"]["self"].is_cuda


def test_kept_values_come_back_from_pinned_memory(monkeypatch):
    monkeypatch.setattr(host, "_side_stream", lambda device: torch.cpu.Stream())
    monkeypatch.setattr(torch, "get_device_module", lambda device: torch.cpu)
    places, empty_like = [], torch.empty_like
    monkeypatch.setattr(torch, "empty_like", lambda x, **place: places.append(place) or empty_like(x, **place))
    copy = calls_of(Deep(), torch.ones(2048, 64), budget=1_500_000, topology=WITH_A_HOST)["copy_"]
    assert copy["self"].is_cuda and copy["src"].is_cpu and copy["non_blocking"]
    assert {"device": "cpu", "pin_memory": True} in places


@pytest.mark.skipif(not os.environ.get("DTENSOR_TEST_LONG"), reason="set DTENSOR_TEST_LONG=1")
@pytest.mark.parametrize("kind", ["T5", "Bart"])
def test_models_that_shift_their_labels(kind):
    import transformers

    sizes = {"d_model": 32, "num_layers": 1, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 0}
    model = getattr(transformers, f"{kind}ForConditionalGeneration")
    model = model(model.config_class(vocab_size=64, use_cache=False, **sizes))
    assert calls_of(Function(lambda ids, model: model(ids, labels=ids).loss, model), torch.ones(8, 6).long())
