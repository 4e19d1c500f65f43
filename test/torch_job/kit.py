"""The list of checks, and what they have in common."""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

from dtensor_lower.torch import auto_shard, parallelize

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def long_check(function):
    return check(function) if os.environ.get("DTENSOR_TEST_LONG") else function


class Net(nn.Module):
    """Two layers, the given attributes, and `function(self, *inputs)` as its forward."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(8, 8), nn.Linear(8, 8)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *inputs):
        return self.function(self, *inputs)


BY_ROWS = {"placements": {"*.weight": [Shard(0)]}}


def line():
    return init_device_mesh("cpu", (4,), mesh_dim_names=("x",))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def pair(model, args, mesh=None, **options):
    """The model as it is, and a sharded copy."""
    sharded = copy.deepcopy(model)
    return model, auto_shard(sharded, args, mesh=mesh or line(), **options).apply(sharded)


def assert_same(got, want):
    assert_close(torch.utils._pytree.tree_map(whole, got), want, rtol=1e-4, atol=1e-5)


def assert_same_state(sharded, plain):
    assert_close({k: whole(x) for k, x in sharded.state_dict().items()}, plain.state_dict(), rtol=1e-3, atol=1e-4)


def assert_same_gradients(sharded, plain):
    got, want = ({k: whole(p.grad) for k, p in model.named_parameters()} for model in (sharded, plain))
    assert_close(got, want, rtol=1e-4, atol=1e-5)


def own_batch():
    return torch.randn(4, 4, 8, generator=torch.Generator().manual_seed(1))[dist.get_rank()]


def on_both_doors(make, run):
    """`run(model, call)` compares `auto_shard` with one process, and `parallelize` with DDP."""
    x = torch.randn(16, 8)
    plain, sharded = pair(make(), [x], **BY_ROWS)
    assert_same(run(sharded, lambda: sharded(x)), run(plain, lambda: plain(x)))
    assert_same_gradients(sharded, plain)
    plain, trained = make(), False
    ours = parallelize(copy.deepcopy(plain), **BY_ROWS)

    def as_under_ddp():
        """DDP itself refuses to reduce a gradient twice, as with some reentrant checkpoints."""
        nonlocal trained
        for buffer in plain.buffers() if trained else ():
            dist.broadcast(buffer.data, 0)
        trained = torch.is_grad_enabled()
        return plain(own_batch())

    assert_same(run(ours.module, lambda: ours(own_batch())), run(plain, as_under_ddp))
    for x in (x for x in plain.parameters() if x.grad is not None):
        dist.all_reduce(x.grad.div_(4))
    assert_same_gradients(ours.module, plain)
