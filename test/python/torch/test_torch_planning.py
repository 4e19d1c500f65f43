"""Planning for PyTorch, which needs no ranks and no weights."""

import copy
import math
import pickle
import threading

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import Partial, Replicate, Shard  # noqa: E402

from dtensor_lower import Error  # noqa: E402
from dtensor_lower.torch import auto_shard, register_rule  # noqa: E402
from dtensor_lower.torch._placements import placements_of, spec_of  # noqa: E402


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return self.down(self.up(x).relu()).sum()


def test_a_model_of_terabytes_is_planned_on_the_meta_device():
    with torch.device("meta"):
        model, x = Block(1 << 18), torch.empty(8, 1 << 18)
    plan = pickle.loads(pickle.dumps(auto_shard(model, [x], mesh={'a "b"': 8})))
    assert plan.placements["up.weight"] == (Shard(0),) and plan.placements["down.weight"] == (Shard(1),)
    assert plan.peak_bytes >= 4 * sum(p.nbytes for p in model.parameters()) / 8
    assert "down.weight  [262144, 1048576]  [Shard(dim=1)]" in str(plan)


def test_planning_on_the_meta_device_follows_the_autocast_of_cuda():
    with torch.device("meta"):
        model, x = Block(), torch.empty(4096, 8)
    full = auto_shard(model, [x], mesh={"x": 2}).peak_bytes
    torch.set_autocast_enabled("cuda", True)
    try:
        assert auto_shard(model, [x], mesh={"x": 2}).peak_bytes < 0.7 * full
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_a_mesh_is_chosen_for_the_machine():
    with torch.device("meta"):
        plan = auto_shard(Block(4096), [torch.empty(8192, 4096)], mesh="auto:16", topology="dgx-h100")
    assert math.prod(plan.mesh.values()) == 16 and len(plan.placements["up.weight"]) == len(plan.mesh)


def test_the_report_names_the_models_lines():
    plan = auto_shard(Block(), [torch.ones(512, 8)], mesh={"x": 4}, placements={"*": [Replicate()]})
    report = plan.explain()
    assert f"test_torch_planning.py:{Block.forward.__code__.co_firstlineno + 1}" in str(report)
    assert report.bytes_per_device == plan.bytes_per_device > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"placements": {"*.wieght": [Shard(0)]}}, r"'\*.wieght', which matches no parameter"),
        ({"placements": {"*": Shard(0)}}, "expected a list with one placement for each"),
        ({"placements": {"*": [Shard(0), Shard(1)]}}, "expected a list with one placement for each"),
        ({"placements": {"*": [Shard(1)]}}, r"up.bias has shape \[32\], and cannot be placed"),
        ({"placements": {"*": [Partial()]}}, "cannot be placed"),
        ({"placements": {"*": [Shard(0)], "up.*": [Replicate()]}}, "two different placements"),
        ({"mesh": {"x": 4, "y": 4}, "placements": {"down.bias": [Shard(0), Shard(0)]}}, "divide evenly"),
        ({"mesh": 4}, "expected a DeviceMesh"),
        ({"mesh": {"x": 0}}, "expected a DeviceMesh"),
        ({"memory_budget": "much"}, "memory_budget"),
        ({"optimizer_states": -1}, "expected 0 or more"),
        ({"args": torch.ones(4, 8)}, "expected a tuple"),
        ({"reduce_dtype": torch.int8}, "expected torch.bfloat16"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(Error, match=message):
        auto_shard(Block(), **{"args": [torch.ones(4, 8)], "mesh": {"x": 4}} | options)


def test_a_rule_is_for_an_operator():
    with pytest.raises(ValueError, match="is not an operator"):
        register_rule(torch.relu, "([i])->([i])")


def test_planning_changes_neither_the_model_nor_its_inputs():
    class Remembering(Block):
        def forward(self, x, cache, lock):
            self.last = super().forward(x.add_(1))
            cache.append(x)
            return self.last

    model, seen = Remembering(), []
    next(model.children()).register_forward_hook(lambda _, __, y: seen.append(y))
    auto_shard(model, [x := torch.ones(4, 8), cache := [], threading.Lock()], mesh={"x": 2})
    assert not hasattr(model, "last") and not cache and not seen and x.max() == 1


@pytest.mark.parametrize("axes", ["a", "ab", "ba", "cab", "bca", "cba"])
def test_any_order_of_axes_has_placements(axes):
    mesh, spec = (("a", 2), ("b", 3), ("c", 4)), ((), tuple(axes))
    assert spec_of(placements_of(spec, mesh), (5, 24), mesh) == spec


def test_compiling_and_copying_on_one_rank(tmp_path, monkeypatch):
    class Paired(Block):
        def forward(self, x, y):
            return super().forward(x * y)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        graphs, model, x = [], Paired(), torch.randn(4, 8)
        want = torch.autograd.grad(model(x, x), model.up.weight)[0]
        plan = auto_shard(model, [x, x], mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(Error, match=r"the plan is for another model: up.weight is \(16, 4\) here"):
            plan.apply(Block(4))
        compiled = torch.compile(plan.apply(model), backend=lambda graph, _: graphs.append(graph) or graph)
        compiled(x, x).backward(), compiled(x, x).backward()
        torch.testing.assert_close(model.up.weight.grad.full_tensor(), 2 * want)
        twin = copy.deepcopy(model).requires_grad_(False)
        twin.down.bias += 1
        torch.testing.assert_close(twin(x, x), model(x, x) + 32)
        assert len(graphs) == 2 and "threshold_backward" in graphs[1].print_readable(print_output=False)
    finally:
        torch.distributed.destroy_process_group()


def test_tf32_is_planned_for_if_it_is_set_for_one_backend():
    with torch.device("meta"):
        model, x = Block(4096), torch.empty(4096, 4096)
    exact = auto_shard(model, [x], mesh={"x": 1}, topology="h100").seconds
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert auto_shard(model, [x], mesh={"x": 1}, topology="h100").seconds < exact / 2
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
