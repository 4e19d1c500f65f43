"""Planning for PyTorch, which needs no ranks and no weights."""

import copy
import dataclasses
import pickle
import threading

import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.tensor import Partial, Replicate, Shard  # noqa: E402

from dtensor_lower import Error  # noqa: E402
from dtensor_lower.torch import auto_shard, register_rule  # noqa: E402
from dtensor_lower.torch._executable import Executable  # noqa: E402
from dtensor_lower.torch._placements import placements_of, spec_of  # noqa: E402
from dtensor_lower.torch._planner import StepPlanner  # noqa: E402
from dtensor_lower.torch._signature import signature_of  # noqa: E402
from dtensor_lower.torch._structure import flatten  # noqa: E402

aten = torch.ops.aten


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
        ({"args": [threading.Lock()]}, "cannot find the tensors in the inputs"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(Error, match=message):
        auto_shard(Block(), **{"args": [torch.ones(4, 8)], "mesh": {"x": 4}} | options)


def test_a_rule_is_for_an_operator():
    with pytest.raises(ValueError, match="is not an operator"):
        register_rule(torch.relu, "([i])->([i])")


def test_a_tensor_left_in_an_attribute_is_taken_back():
    class Remembering(Block):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last

    with pytest.warns(UserWarning, match=r"does not set Remembering\.last"):
        auto_shard(model := Remembering(), [torch.ones(4, 8)], mesh={"x": 2})
    assert not hasattr(model, "last")


def test_an_input_that_is_changed_is_refused():
    class Caching(Block):
        def forward(self, x, cache):
            cache.append(x)
            return super().forward(x)

    with pytest.raises(Error, match="changes an object that it is given"):
        auto_shard(Caching(), [torch.ones(4, 8), []], mesh={"x": 2})


def test_tensors_are_found_in_any_object():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Local:
        parts: object

    def made(a, b):
        return Local({"a": [a, None], "b": torch.return_types.max((b, 1)), "f": made})

    tensors, structure = flatten(made(torch.zeros(1), torch.ones(1)), "it")
    assert [x.item() for x in tensors] == [0, 1] and structure.filled(["x", "y"]) == made("x", "y")
    assert structure == flatten(made(*tensors[::-1]), "it")[1] != flatten(made(tensors[0], 2), "it")[1]


@pytest.mark.parametrize("axes", ["a", "ab", "ba", "cab", "bca", "cba"])
def test_any_order_of_axes_has_placements(axes):
    mesh, spec = (("a", 2), ("b", 3), ("c", 4)), ((), tuple(axes))
    assert spec_of(placements_of(spec, mesh), (5, 24), mesh) == spec


def flash(q, k, v):
    out, sums, *sizes, seed, offset, _ = aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)
    return out, *aten._scaled_dot_product_flash_attention_backward(
        q, q, k, v, out, sums, *sizes, 0.0, True, seed, offset
    )


def efficient(q, k, v):
    bias = q.new_zeros(16, 16).expand(2, 4, 16, 16)
    out, *rest = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True)
    wanted = [True, True, True, False]
    return out, *aten._scaled_dot_product_efficient_attention_backward(q, q, k, v, bias, out, *rest, 0.0, wanted)[:3]


def cudnn(q, k, v):
    out, sums, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)
    backward = aten._scaled_dot_product_cudnn_attention_backward
    return out, *backward(q, q, k, v, out, sums, seed, offset, None, *sizes, 0.0, False)


@pytest.mark.filterwarnings("error:.*has no sharding rule")
@pytest.mark.parametrize("kernels", [flash, efficient, cudnn])
@pytest.mark.parametrize("device", [torch.device("cuda", 0), torch.device("meta")], ids=str)
def test_cudas_attention_is_split_by_batch_and_heads(kernels, device):
    """Traced on fake tensors. A build without CUDA can run the graph only on the meta device."""
    model, planner = nn.Module(), StepPlanner((("x", 2), ("y", 2)), None, 2, None, False)
    inputs, split = [torch.empty(2, 4, 16, 8, dtype=torch.bfloat16)] * 3, (("x",), ("y",), (), ())
    signature, _ = signature_of(model, inputs, {}, planner.mesh, torch.device("cpu"))
    arguments = tuple(argument._replace(device=device) for argument in signature.arguments)
    step = planner.trace(model, kernels, signature._replace(arguments=arguments, specs=(split,) * 3))
    program = planner.program(step)
    assert program.bytes_per_device == 0 and program.output_specs == (split,) * 4
    graph = Executable(planner, step, program, 3, device, None).forward
    assert f"{kernels.__name__}_attention_backward" in graph.code
    if device.type == "meta":
        shards = [x[:1, :2].to(device) for x in inputs]
        assert [x.shape for x in graph([*shards, None])] == [(1, 2, 16, 8)] * 4


def test_a_fused_kernel_never_draws_its_own_mask():
    def attend(q):
        if torch.backends.cuda.flash_sdp_enabled():
            return aten._scaled_dot_product_flash_attention(q, q, q, 0.5)[0]
        return nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.5)

    planner = StepPlanner((("x", 2),), None, 2, None, False)
    signature, _ = signature_of(model := nn.Module(), [torch.empty(2, 4, 16, 8)], {}, planner.mesh, torch.device("cpu"))
    step = planner.trace(model, attend, signature)
    assert step.is_random and "attention" not in step.exported.text.replace(__file__, "")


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
        assert len(graphs) == 1 and "threshold_backward" in graphs[0].print_readable(print_output=False)
    finally:
        torch.distributed.destroy_process_group()
