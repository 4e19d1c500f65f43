"""Parts of the batch and the host's memory, on real ranks, with the memory that they really take."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate

from dtensor_lower.torch import auto_shard, parallelize
from dtensor_lower.torch._running import host
from dtensor_passes.machine.topology import Topology
from torch_job.kit import assert_same, assert_same_gradients, check, line, whole

WITH_A_HOST = Topology.from_text(
    '{"version": 1, "flops": 1e11, "bandwidth": 1e11, "latency": 0, "host_bandwidth": 1e10}'
)


class LanguageModel(nn.Module):
    def __init__(self, gives_logits=False):
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(512, 4), nn.Linear(4, 4), nn.Linear(4, 512)
        self.gives_logits = gives_logits

    def forward(self, ids):
        logits = self.head(self.body(self.table(ids)).tanh())
        loss = F.cross_entropy(logits.float().flatten(0, 1), ids.roll(1, 1).flatten(), ignore_index=0)
        return (loss, logits) if self.gives_logits else loss


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(one for _ in range(8) for one in (nn.Linear(64, 64, bias=False), nn.Tanh())))

    def forward(self, x):
        return super().forward(x).square().mean()


def tokens(rows, length):
    return torch.randint(512, (rows, length))


def real_peak(step):
    """The most that PyTorch's allocator has handed out at one time, beyond what is left at the end.

    The profiler misses what gloo's threads free, and how much that is depends on the machine's load.
    """
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"]
    held = torch.tensor([one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())]).cumsum(0)
    return (held.max() - held[-1]).item()


@check
def one_plan_in_parts_serves_other_sizes_within_its_budget(folder):
    plain, ids, pins = LanguageModel(), tokens(8, 128), {"*": [Replicate()]}
    model, options = copy.deepcopy(plain), {"mesh": line(), "placements": pins, "optimizer_states": 0}
    budget = auto_shard(model, [ids], **options).peak_bytes // 5
    plan = auto_shard(model, [ids], memory_budget=budget, **options)
    plan.apply(model)
    for batch in (ids, tokens(8, 101), tokens(7, 77)):
        model.zero_grad(), plain.zero_grad()
        peak = real_peak(lambda: model(batch).backward())  # noqa: B023
        plain(batch).backward()
        assert_same_gradients(model, plain)
        assert peak <= plan.peak_bytes <= budget
    assert len(model.forward.sharded.planner.plans) == 1


@check
def the_gradient_at_logits_in_parts_can_be_asked_for(folder):
    def gradients(model):
        loss, logits = model(ids)
        return torch.autograd.grad(loss + whole(logits).square().mean(), [logits, *model.parameters()])

    plain, ids = LanguageModel(gives_logits=True), tokens(4, 50)
    model = copy.deepcopy(plain)
    plan = auto_shard(
        model, [ids], mesh=line(), memory_budget=auto_shard(model, [ids], mesh=line()).peak_bytes * 2 // 3
    )
    assert plan.explain().batch_parts
    assert_same(gradients(plan.apply(model)), gradients(plain))


@check
def a_hook_on_logits_in_parts_runs_once(folder):
    plain, ids, seen = LanguageModel(), tokens(1, 256), []
    plain.head.register_full_backward_pre_hook(lambda _, gradients: seen.append(1) or (2 * gradients[0],))
    model = parallelize(copy.deepcopy(plain), memory_budget="1500KiB")
    model(ids).backward(), plain(ids).backward()
    assert model.plan.explain().batch_parts and len(seen) == 2
    assert_same_gradients(model.module, plain)


@check
def ranks_with_their_own_lengths_run_their_losses_in_parts(folder):
    plain, batches = LanguageModel(gives_logits=True), [tokens(1, length) for length in (256, 255, 3, 1)]
    model, own = parallelize(copy.deepcopy(plain), memory_budget="900KiB"), batches[dist.get_rank()]
    model(own)
    peak = real_peak(lambda: model(own)[0].backward())
    (sum(plain(ids)[0] for ids in batches) / 4).backward()
    assert model.plan.explain().batch_parts and max(peak, model.plan.peak_bytes) <= 900 << 10
    assert_same_gradients(model.module, plain)


@check
def returned_logits_that_the_loss_reads_only_flat_run_in_parts(folder):
    model = parallelize(LanguageModel(gives_logits=True), memory_budget="700KiB")  # The logits have 512 KiB.
    model(tokens(2, 128))[0].backward()
    assert model.plan.explain().batch_parts


@check
def a_plan_from_elsewhere_pins_a_quarter_of_this_host_at_most(folder):
    plain, x = Deep(), torch.randn(2048, 64)
    options = {"mesh": {"x": 4}, "topology": WITH_A_HOST}
    plan = auto_shard(plain, [x], memory_budget=auto_shard(plain, [x], **options).peak_bytes * 7 // 10, **options)
    with mock.patch("dtensor_lower.torch._auto_shard.memory_of_this_host", lambda: 4 * 4 * (128 << 10)):
        model = plan.apply(copy.deepcopy(plain))
    model(x).backward(), plain(x).backward()
    ((_, step),) = model.forward.sharded.planner.plans
    assert step.figures.report.host_bytes <= 128 << 10 < plan.explain().host_bytes
    assert_same_gradients(model, plain)


@check
def ranks_with_their_own_batches_offload(folder):
    plain, batches = Deep(), [torch.randn(rows, 64) for rows in (1024, 1000, 512, 3)]
    model = parallelize(copy.deepcopy(plain), memory_budget="2560KiB", topology=WITH_A_HOST)
    with mock.patch.object(host, "_side_stream", wraps=host._side_stream) as streams:
        model(batches[dist.get_rank()]).backward()
    (sum(map(plain, batches)) / 4).backward()
    assert streams.call_count == 2 * model.plan.explain().host_bytes / batches[0].nbytes > 0
    assert_same_gradients(model.module, plain)
