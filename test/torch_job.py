"""The checks of the PyTorch door that need real ranks: `torchrun --nproc-per-node 4 torch_job.py FOLDER [NAME...]`.

Every rank writes FOLDER/RANK.json, with each check's failure, or None.
"""

import copy
import dataclasses
import datetime
import json
import os
import pickle
import runpy
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing import assert_close

from dtensor_lower import Error
from dtensor_lower.torch import auto_shard, register_rule
from dtensor_lower.torch._ranks import Ranks

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def long_check(function):
    return check(function) if os.environ.get("DTENSOR_TEST_LONG") else function


@dataclasses.dataclass
class Output:
    loss: torch.Tensor | None
    scores: dict
    note: str = "kept"


class Classifier(nn.Module):
    """It has tied and frozen parameters, and running statistics."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32, bias=False)
        self.body = nn.Sequential(nn.Linear(16, 64, False), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 16))
        self.dropout, self.head.weight = nn.Dropout(dropout), self.embedding.weight
        self.body[3].bias.requires_grad_(False)

    def forward(self, tokens, labels=None):
        logits = self.head(self.dropout(self.body(self.embedding(tokens))))
        return Output(None if labels is None else nn.functional.cross_entropy(logits, labels), {"logits": [logits]})


def batch(rows=16, seed=0):
    return tuple(torch.randint(32, (2, rows), generator=torch.Generator().manual_seed(seed)))


def line():
    return init_device_mesh("cpu", (4,), mesh_dim_names=("x",))


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def pair(model, args, mesh=None, **options):
    """The model as it is, and a sharded copy."""
    sharded = copy.deepcopy(model)
    return model, auto_shard(sharded, args, mesh=mesh or line(), **options).apply(sharded)


def assert_same_state(sharded, plain):
    assert_close({k: whole(x) for k, x in sharded.state_dict().items()}, plain.state_dict(), rtol=1e-3, atol=1e-4)


def assert_same_gradients(sharded, plain):
    got, want = ({k: whole(p.grad) for k, p in model.named_parameters()} for model in (sharded, plain))
    assert_close(got, want, rtol=1e-4, atol=1e-5)


def train(model, optimizer):
    norms = []
    for step in range(2):
        for part in range(2):
            loss = model(*batch(seed=2 * step + part)).loss
            loss /= 2
            loss.backward()
        norms.append(whole(nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        optimizer.step()
        optimizer.zero_grad()
    return norms


@check
def the_example_runs(folder):
    runpy.run_path(str(Path(__file__).parents[1] / "docs/examples/torch_training.py"))["main"]()


@check
def training_equals_one_process(folder):
    plain, sharded = pair(Classifier(), batch(), placements={"body.0.weight": [Shard(0)], "head.*": [Shard(-1)]})
    assert sharded.head.weight is sharded.embedding.weight and sharded.head.weight.placements == (Shard(1),)
    assert all(isinstance(p, DTensor) for p in sharded.parameters())
    assert_close(*(train(model, torch.optim.AdamW(model.parameters(), 1e-2)) for model in (sharded, plain)))
    assert_same_state(sharded, plain)

    sharded.eval(), plain.eval()
    for mode, rows in ((torch.no_grad, 16), (torch.inference_mode, 3)):
        with mode():
            got, want = sharded(batch(rows)[0]), plain(batch(rows)[0])
        assert type(got) is Output and got.loss is None and got.note == "kept"
        assert_close(got.scores, want.scores, rtol=1e-3, atol=1e-3)


@check
def checkpoints_load_into_plain_and_meta_models(folder):
    """On two axes whose ranks are out of order, and with one dimension split against the order of the axes."""
    mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("a", "b"))
    pins = {"body.0.weight": [_StridedShard(0, split_factor=2), Shard(0)], "body.3.weight": [Shard(0), Shard(1)]}
    plain, sharded = pair(Classifier(), batch(), mesh, placements=pins)
    optimizer = torch.optim.Adam(sharded.parameters(), 1e-2, foreach=True)
    assert_close(train(sharded, optimizer), train(plain, torch.optim.Adam(plain.parameters(), 1e-2)))
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(sharded, optimizer))), checkpoint_id=folder / "saved")

    loaded = Classifier()
    dcp.load({"model": loaded.state_dict()}, checkpoint_id=folder / "saved")
    assert_same_state(loaded, plain)

    with torch.device("meta"):
        empty = Classifier()
    plan = pickle.loads(pickle.dumps(auto_shard(empty, batch(), mesh={"x": 4}, placements={"body.0.*": [Shard(1)]})))
    plan.apply(empty, mesh=line())
    with pytest.raises(Error, match=r"embedding\.weight is on the meta device"):
        empty(*batch())
    resumed = torch.optim.Adam(empty.to_empty(device="cpu").parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(empty, resumed)))
    dcp.load(state, checkpoint_id=folder / "saved")
    set_state_dict(empty, resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert empty.head.weight is empty.embedding.weight
    assert_close(empty(*batch()).loss, plain(*batch()).loss)
    moments = resumed.state[empty.body[0].weight], optimizer.state[sharded.body[0].weight]
    assert_close(*(whole(own["exp_avg"]) for own in moments))


@check
def a_meta_model_is_initialised_module_by_module(folder):
    def build():
        return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8))

    def init(module):
        assert sum(not p.is_meta and not isinstance(p, DTensor) for p in model.parameters()) <= 2
        getattr(module, "reset_parameters", lambda: None)()

    with torch.device("meta"):
        model = build()
    plan = auto_shard(model, [torch.ones(8, 8)], mesh=line(), placements={"?.weight": [Shard(0)]})
    torch.manual_seed(dist.get_rank())
    plan.apply(model, init=init)
    torch.manual_seed(0)
    assert_same_state(model, build())


@check
def inputs_may_be_dtensors_and_shards_uneven(folder):
    x, y = torch.randn(16, 8, requires_grad=True), torch.randn(16, 10)
    part = distribute_tensor(x.detach().clone(), line(), [Shard(0)]).requires_grad_()
    model = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 10))
    plain, sharded = pair(model, [part], placements={"*.weight": [Shard(0)]})
    output = sharded(part)
    assert isinstance(output, DTensor)
    nn.functional.mse_loss(output.full_tensor(), y).backward(), nn.functional.mse_loss(plain(x), y).backward()
    assert_same_gradients(sharded, plain)
    assert_close(part.grad.full_tensor(), x.grad)
    nn.functional.mse_loss(sharded(x), y).backward(), nn.functional.mse_loss(plain(x), y).backward()
    assert_same_gradients(sharded, plain)


@check
def neighbours_exchange_rows_and_any_ranks_form_a_group(folder):
    class Differences(nn.Module):
        def forward(self, x, flags):
            return torch.cat([x[:1], x[1:] - x[:-1]]), flags.any(), flags[3:5]

    mesh = DeviceMesh("cpu", [0, 1, 2, 3])
    inputs = torch.randn(32, 3).bfloat16(), torch.arange(32) == 4
    parts = [distribute_tensor(x, mesh, [Shard(0)]) for x in inputs]
    plain, sharded = pair(Differences(), parts, mesh)
    assert_close([whole(x) for x in sharded(*parts)], list(plain(*inputs)))

    rank = dist.get_rank()
    group = Ranks(mesh).group([max(rank, 3 - rank), min(rank, 3 - rank)])
    gathered = torch.ops._c10d_functional.all_gather_into_tensor(torch.tensor([rank]), 2, group.name)
    gathered = torch.ops._c10d_functional.wait_tensor(gathered)[list(group.ranks)]
    assert gathered.tolist() == [max(rank, 3 - rank), min(rank, 3 - rank)]


@check
def an_unused_output_gives_no_gradient(folder):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.idle = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.a(x).sum(), self.b(x)

    plain, sharded = pair(Heads(), [x := torch.randn(8, 8)])
    for index in (1, 0):
        for model in (sharded, plain):
            model.zero_grad()
            whole(model(x)[index]).square().sum().backward()
        assert_same_gradients(sharded, plain)


@check
def dropout_follows_the_first_ranks_seed(folder):
    _, model = pair(nn.Sequential(nn.Linear(8, 64), nn.Dropout(0.5)), [x := torch.ones(8, 8)])
    masks = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed + dist.get_rank())
        masks.append(model(x) == 0)
    assert masks[0].equal(masks[2]) and not masks[0].equal(masks[1])
    model[1].p = 0.0
    assert model(x).all()


@check
def attributes_count_and_are_counted_on(folder):
    class Warming(nn.Linear):
        steps = 0

        def forward(self, x):
            self.steps += 1
            return super().forward(x) * min(self.steps, 2)

    plain, sharded = pair(Warming(8, 8), [x := torch.ones(8, 8)])
    for _ in range(3):
        assert_close(sharded(x), plain(x))
    del sharded.steps
    for _ in range(2):
        if dist.get_rank() == 1:
            sharded.remark = "changed on one rank"
        sharded(x)
    assert sharded.steps == 2


@check
def autocast_and_verify(folder):
    model = Classifier(dropout=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        plan = auto_shard(model, batch(), mesh=line(), memory_budget="1MiB")
        comparison = plan.verify(model, batch())
        assert plan.apply(model)(*batch()).scores["logits"][0].dtype == torch.bfloat16
    assert comparison.ok and comparison.in_eval_mode and "body.0.weight.grad" in comparison.errors, comparison
    assert model.training and model.body[1].num_batches_tracked == 1


@check
def verify_finds_a_wrong_rule(folder):
    @torch.library.custom_op("job::centre", mutates_args=())
    def centre(x: torch.Tensor) -> torch.Tensor:
        return x - x.mean(0)

    class Centred(nn.Linear):
        def forward(self, x):
            return super().forward(centre(x))

    centre.register_fake(torch.empty_like)
    register_rule(centre, "([i, j])->([i, j]) need_replication={j}")
    x = distribute_tensor(torch.randn(16, 8), line(), [Shard(0)])
    comparison = auto_shard(model := Centred(8, 8), [x], mesh=line()).verify(model, [x])
    assert not comparison and str(comparison).startswith("wrong")


@long_check
def compiling_changes_no_value(folder):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("inductor")(graph, inputs)

    class Small(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    x, pins = torch.randn(8, 8), {"0.weight": [Shard(0)], "2.weight": [Replicate()]}
    _, eager = pair(plain := Small(nn.Linear(8, 16), nn.Dropout(0.25), nn.Linear(16, 8)), [x], placements=pins)
    _, model = pair(plain, [x], placements=pins)
    compiled = torch.compile(model, backend=backend)
    for seed in range(2):
        for one in (eager, compiled):
            torch.manual_seed(seed)
            one(x).backward()
    assert_same_gradients(model, eager)
    assert len(graphs) == 1 and "aten.mm" in graphs[0].print_readable(print_output=False)


@check
def errors_reach_every_rank(folder):
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x) if self.training or x.sum() > 0 else x

    x = torch.ones(8, 8)
    with pytest.raises(Error, match=r"torch_job\.py:\d+: error: the model reads a tensor's value"):
        auto_shard(Branching(8, 8).eval(), [x], mesh=line())
    with pytest.raises(Error, match="no plan fits"):
        auto_shard(Branching(8, 8), [x], mesh=line(), memory_budget=64)
    _, model = pair(Branching(8, 8), [x])
    with pytest.raises(Error, match="reads a tensor's value"):
        model.train(dist.get_rank() != 2)(x)
    with pytest.raises(Error, match="differs between the ranks"):
        model.train()(x + dist.get_rank())
    with pytest.raises(Error, match="computes another step"):
        model(x[: 8 if dist.get_rank() else 4])
    assert model(x).shape == (8, 8)
    _, scaled = pair(nn.Sequential(nn.Linear(8, 8)), [x])
    scaled[0].register_forward_hook(lambda _, __, y: y * torch.tensor([dist.get_rank()] * 8))
    with pytest.raises(Error, match=r"constant 0 of the model, of shape \[8\], differs"):
        scaled(x)


def main(folder, *names):
    rank, failures = int(os.environ["RANK"]), {}
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 4, rank)
    for name in names or CHECKS:
        torch.manual_seed(0)
        try:
            failures[name] = CHECKS[name](Path(folder))
        except BaseException:
            failures[name] = traceback.format_exc()
        (Path(folder) / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
