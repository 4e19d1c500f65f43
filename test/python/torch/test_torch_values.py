"""Sharded PyTorch steps against one process. All ranks run in this process; see `torch_ranks`."""

import os
import random

import pytest

torch = pytest.importorskip("torch")
import torch.nn.functional as F  # noqa: E402
from torch import nn  # noqa: E402
from torch.distributed.tensor import Replicate, Shard  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from dtensor_lower import Error  # noqa: E402
from dtensor_lower.torch import auto_shard, register_rule  # noqa: E402
from dtensor_lower.torch._planning.parts import in_parts  # noqa: E402
from dtensor_lower.torch._planning.steps import made_by  # noqa: E402
from dtensor_lower.torch._planning.stretches import RowGraph  # noqa: E402
from dtensor_lower.torch._rules.factors import KernelRing, KernelRule  # noqa: E402
from dtensor_lower.torch._rules.registry import rules_of  # noqa: E402
from dtensor_passes.spmd.restructure.batch import Rows, cut_of  # noqa: E402
from torch_ranks import Function, check, run_sharded  # noqa: E402

LINE, GRID = {"x": 4}, {"x": 2, "y": 2}
BY_ROWS = [(("x",), ())]
long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("error:.*has no sharding rule")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(width=16, layers=1, ratio=4):
    sizes = [(width, ratio * width), (ratio * width, width)] * layers
    return nn.Sequential(*(layer for pair in sizes for layer in (nn.Linear(*pair), nn.GELU())))


def written_through_views(x):
    y = x * 2
    y[:, 1:3] += x[:, :2]
    y[::2] = 1
    y[0].mul_(x[1])
    return y.relu_()


def through_experts(x):
    """Each token goes to two of four experts, and the third gets none."""
    experts, order = torch.tensor([3, 0, 0, 1, 0, 3, 0, 1] * 4).sort(stable=True)
    ends, tokens = (experts[:, None] <= torch.arange(4)).sum(0).int(), x[:4].reshape(16, 8)
    rows = F.grouped_mm(tokens[order // 2], x.transpose(0, 1), offs=ends)
    return torch.zeros_like(tokens).index_add(0, order // 2, rows), torch.zeros_like(rows).index_put([order], rows)


INDEX = torch.tensor([[2, 0, 1, 1], [3, 3, 0, 2]])
OPS = {
    "layout": lambda x: (
        x.permute(2, 0, 1).reshape(8, -1),
        x[1:, ::2].flip(0),
        x.select(1, -1).unsqueeze(0).expand(3, -1, -1),
        torch.cat([*x.split([3, 5])[::-1], x[:0], x[:1].double()]),
        torch.stack(x.unbind(1)[1:3]),
        x[:2].repeat(2, 1, 1, 2),
        F.pad(x, (1, -1, 0, 2), value=3.0),
        x.roll(1, 2).tril(),
    ),
    "writes": written_through_views,
    "reductions": lambda x: (x.sum(0), x.mean((1, 2), True), x.amax(1), *x.max(2), x.var(0), x.norm(), x.logsumexp(1)),
    "along": lambda x: (x.softmax(0), x.log_softmax(2), x.cumsum(1), *x.topk(2), *x.sort(1), F.glu(x), x.argmin(0)),
    "indexing": lambda x: (
        x[INDEX],
        x[:, INDEX],
        x[INDEX, :, INDEX[0]],
        x.index_select(1, INDEX[0]),
        x.gather(1, INDEX.view(8, 1, 1).expand(8, 2, 8)),
        x.gather(2, INDEX[None]),
        x.index_put((INDEX[0],), x[1], accumulate=True),
        F.embedding((x.detach() > 0).long() + 1, x[0], padding_idx=1),
    ),
    "losses": lambda x: (
        F.cross_entropy(x[:, 0], INDEX.flatten(), x[0, 0].detach().abs(), ignore_index=3, label_smoothing=0.1),
        F.cross_entropy(x, INDEX.flatten().repeat(8, 1), reduction="none"),
        F.mse_loss(x, x.flip(0)) + F.binary_cross_entropy_with_logits(x, x.detach().sigmoid()),
    ),
    "norms": lambda x: (
        F.layer_norm(x, [8], x[0, 0], x[0, 1]),
        F.group_norm(x, 2, x[0, :, 0], x[0, :, 1]),
        torch._weight_norm(x, x[:, :1, :1].contiguous()),
        F.rms_norm(x, [8], x[0, 0]),
        F.batch_norm(x, None, None, x[0, :, 0], training=True),
    ),
    "images": lambda x: (
        F.conv1d(x, x[:4, :, :3], x[0, :, 0], stride=2),
        F.conv1d(x, x[:4, :2, :3], groups=2),
        F.conv_transpose1d(x, x[:4, :, :2], stride=2),
        F.max_pool2d(x[:, None], 2) + F.avg_pool2d(x[:, None], 2),
        F.interpolate(x[:, None], scale_factor=2) + F.interpolate(x[:, None], scale_factor=2, mode="bilinear"),
        F.pad(x, (1, 1), "reflect"),
    ),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(8, 4, 4, 2))[:, 1:] * (1 + 2j)),
    "spectra": lambda x: (torch.fft.irfft(torch.fft.rfft(x) ** 2), torch.fft.fft2(x).abs()),
    "bags": lambda x: (
        F.embedding_bag(INDEX, x[:, 0], mode="mean"),
        F.embedding_bag(INDEX.flatten(), x[:, 1], torch.tensor([0, 3, 3]), mode="sum", padding_idx=1),
    ),
    "space": lambda x: (
        F.conv2d(image := x.view(1, 1, 16, 16), x[:1, None, :3, :3], padding=1),
        F.conv2d(image, x[:1, None, :2, :3], stride=(3, 2), padding=(0, 3), dilation=(1, 2)),
    ),
    "attention": lambda x: [
        F.scaled_dot_product_attention(*x.view(4, 1, 1, 16, 4)[:3], mask, is_causal=is_causal)
        for mask, is_causal in ((None, True), (None, False), (torch.eye(16), False))
    ],
    "experts": through_experts,
}
MESHES = {"line": LINE, "uneven": {"x": 3}, "grid": GRID}


@pytest.mark.parametrize("seed", range(10 * int(os.environ.get("DTENSOR_TEST_LONG") or 0) or 1))
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", OPS)
def test_ops_under_random_plans(name, mesh, seed):
    check(Function(OPS[name], torch.randn(8, 4, 8)), mesh=MESHES[mesh], chance=random.Random(f"{name}{mesh}{seed}"))


@pytest.mark.parametrize("name", [name if name == "bags" else pytest.param(name, marks=long) for name in OPS])
def test_each_op_in_parts_along_any_dimension_that_its_rule_allows(name):
    def each_in_parts(old):
        program = old
        for index, node in reversed(RowGraph(old, range(len(old.ops))).nodes.items()):
            sizes = [(t, *pair) for t, x in enumerate(node.operands + node.results) for pair in enumerate(x.shape)]
            cuts = [(cut, size) for t, dim, size in sizes if size > 1 and (cut := cut_of(node, t, Rows(dim), size))]
            if cuts and not rules_of(old.ops[index])[0].has_effects and old.ops[index].kernel.root is None:
                cut, size = chance.choice(cuts)
                program = in_parts(program, {index: cut}, size, 3).program
        assert len(program.ops) > 2 * len(old.ops)
        return program

    chance = random.Random(name)
    check(Function(OPS[name], torch.randn(8, 4, 8)), mesh={"x": 2}, chance=chance, rewrite=each_in_parts)


def test_padding_is_never_an_index_or_a_divisor():
    def function(x, table):
        return F.embedding(x[:, 0] - 1, table).sum(), 12 // x, F.cross_entropy(table[x[:, 1]], x[:, 1] - 1)

    check(Function(function, torch.randn(5, 4)), [torch.randint(1, 5, (11, 2))], mesh=LINE, input_specs=BY_ROWS)


def test_a_shared_bias_is_summed_in_its_table_and_not_where_it_is_spread():
    def function(x, table):
        buckets = (torch.arange(32)[:, None] - torch.arange(32)).abs() % 4
        return (x + table[buckets] + F.embedding(buckets, table)).tanh()

    table, x = torch.randn(4, 2), torch.randn(8, 32, 32, 2)
    assert (
        check(Function(function, table), [x], mesh=LINE, input_specs=[(("x",), (), (), ())]).received
        <= 1.5 * table.nbytes
    )


def test_a_convolutional_network_normalises_over_the_whole_batch():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    outcome = check(model, [torch.randn(8, 3, 8, 8)], mesh=LINE)
    assert outcome.flops == 1 and outcome.tensors["1.running_mean"].abs().min() > 0


def test_an_encoder_and_a_decoder_on_two_axes():
    model = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True)
    assert check(model, [torch.randn(2, 6, 16), torch.randn(2, 4, 16)], mesh=GRID).flops < 1.1


@long
def test_a_recurrent_network():
    check(nn.LSTM(8, 8, batch_first=True), [torch.randn(8, 3, 8)], mesh=LINE)


def test_attention_stays_fused_and_splits_grouped_heads():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(8, 8).tril().log(), enable_gqa=True)

    model = Function(attend, torch.randn(1, 8, 8, 8), torch.randn(1, 4, 8, 8), torch.randn(1, 4, 8, 8))
    outcome = check(model, mesh=LINE, placements={"*": [Shard(1)]})
    assert outcome.received == 0 and "_scaled_dot_product_flash_attention_for_cpu_backward" in outcome.names[1]


@pytest.mark.parametrize("is_causal", [True, False])
@pytest.mark.parametrize("mesh", [LINE, GRID], ids=["line", "grid"])
def test_attention_in_a_ring(is_causal, mesh, monkeypatch):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    monkeypatch.setattr(KernelRule, "allows", lambda rule, axes: isinstance(rule, KernelRing))
    model = Function(attend, torch.randn(1, 2, 32, 8), *torch.randn(2, 1, 1, 32, 8))
    outcome = check(model, mesh=mesh, placements={"*": [Shard(2)] * len(mesh)})
    assert outcome.names[0].count("_scaled_dot_product_flash_attention_for_cpu") == 4
    assert outcome.names[1].count("_scaled_dot_product_flash_attention_for_cpu_backward") == 4


def test_a_long_causal_row_is_planned_as_a_balanced_ring():
    with torch.device("meta"):
        layer = Function(
            lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), torch.ones(1, 1, 1 << 19, 128)
        )
    plan = auto_shard(layer.bfloat16(), mesh={"x": 8}, topology="dgx-h100")
    assert "collective_permute" in str(plan.explain())


def test_experts_as_grouped_products():
    def experts(x, up, down):
        ends = torch.tensor([3, 8], dtype=torch.int32)
        return F.grouped_mm(F.grouped_mm(x, up, offs=ends).relu(), down, offs=ends)

    x = torch.randn(8, 16)
    assert check(Function(experts, torch.randn(2, 16, 256), torch.randn(2, 256, 16)), [x], mesh=LINE).received < 1024


def test_a_loss_splits_its_classes_even_unevenly():
    model = Function(lambda x, target, head: F.cross_entropy(head(x), target), nn.Linear(8, 1001, bias=False))
    inputs = torch.randn(16, 8), torch.randint(1001, (16,))
    assert check(model, inputs, mesh=LINE, placements={"*": [Shard(0)]}).received < 4 * 16 * 8


def test_a_small_batch_splits_the_weights_and_a_large_one_the_batch():
    weights = sum(p.nbytes for p in mlp().parameters())
    small, large = (check(mlp(), [torch.randn(rows, 16)], mesh=LINE) for rows in (4, 1024))
    assert small.flops == large.flops == 1
    assert small.received < weights / 8 and large.received <= 1.5 * weights


def test_bf16():
    check(mlp().bfloat16(), [torch.randn(8, 16).bfloat16()], mesh=LINE, tolerance=0.03)


def test_weights_are_gathered_and_gradients_reduced_in_buckets():
    pins = {"*": [Shard(0)]}
    outcome = check(mlp(8, layers=3, ratio=1), [torch.randn(512, 8)], mesh=LINE, placements=pins)
    assert outcome.collectives == {"all_gather_into_tensor": 1, "reduce_scatter_tensor": 1}


def test_the_budget_counts_gradients_and_optimiser_state():
    model, x = mlp(32, layers=4, ratio=1), torch.randn(256, 32)
    weights, pins = sum(p.nbytes for p in model.parameters()), {"*": [Replicate()]}
    free = auto_shard(model, [x], mesh=LINE, placements=pins, optimizer_states=0).peak_bytes
    assert auto_shard(model, [x], mesh=LINE, placements=pins).peak_bytes == free + 2 * weights
    with pytest.raises(Error, match="no plan fits"):
        auto_shard(model, [x], mesh=LINE, placements=pins, memory_budget=3 * weights)
    outcome = check(model, [x], mesh=LINE, budget=free)
    assert outcome.step.figures.peak_bytes <= free and any(any(spec) for spec in outcome.step.specs)


def test_a_budget_recomputes_and_tells_like_ops_apart():
    def function(x, *layers):
        for layer in layers:
            x = ((y := layer(x)) * 2).sin() + (y * 3).sin()
        return x.square().mean()

    model, x = Function(function, *(nn.Linear(8, 8) for _ in range(6))), torch.randn(1024, 8)
    free = run_sharded(model, [x], mesh=LINE).step.figures.peak_bytes
    outcome = check(model, [x], mesh=LINE, budget=int(0.7 * free), tolerance=1e-3)
    assert outcome.step.figures.peak_bytes <= 0.7 * free and "mul" in outcome.names[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes(reentrant):
    def function(x, first, rest):
        return checkpoint(rest, first(x), use_reentrant=reentrant)

    model, x = Function(function, nn.Linear(16, 16), mlp(layers=2)), torch.randn(256, 16)
    outcome = check(model, [x], mesh=LINE)
    forward, slots, _ = outcome.step.schedule.passes
    saved = {held.value for step in forward for held in made_by(step) if held.slot in slots}
    assert outcome.flops >= 1 and "gelu" in outcome.names[1]
    assert sum(outcome.forms[value].nbytes for value in saved) <= 2 * x.nbytes + sum(
        p.nbytes for p in model.parameters()
    )


def test_dropout_agrees_between_replicas_and_differs_between_shards():
    model, pins = Function(lambda x: F.dropout(x, 0.25), torch.ones(16, 64)), {"*": [Shard(0), Replicate()]}
    first, second = (
        torch.manual_seed(seed) and run_sharded(model, mesh=GRID, placements=pins).tensors for seed in (1, 2)
    )
    kept = first["output 0"] != 0
    assert not kept[:8].equal(kept[8:]) and not kept.equal(second["output 0"] != 0)
    assert 0.7 < kept.float().mean() < 0.8 and first["output 0"].max() == pytest.approx(4 / 3)
    assert kept.equal(first["parts.0.grad"] != 0)


def test_a_checkpoint_repeats_its_mask_and_two_dropouts_do_not():
    def twice(x):
        return F.dropout(x, 0.5).square(), torch.native_dropout(x, 0.5, True)[0].square()

    model = Function(lambda x, y: (checkpoint(twice, x, use_reentrant=False)[0], *twice(y)), *torch.ones(2, 8, 32))
    found = run_sharded(model, mesh=LINE, placements={"*": [Shard(0)]}).tensors
    masks = [found[f"output {index}"] != 0 for index in range(3)]
    assert masks[0].equal(found["parts.0.grad"] != 0)
    assert not masks[0].equal(masks[1]) and not masks[1].equal(masks[2])


def test_other_random_ops_have_their_distributions():
    def function(x):
        return torch.randn_like(x), torch.empty_like(x).uniform_(2, 4), torch.randint(3, 6, (4096,)), torch.randperm(9)

    found = run_sharded(Function(function), [torch.ones(4096)], mesh=LINE).tensors
    assert abs(found["output 0"].mean()) < 0.1 and abs(found["output 0"].std() - 1) < 0.1
    assert abs(found["output 1"].mean() - 3) < 0.1 and found["output 2"].unique().tolist() == [3, 4, 5]
    assert sorted(found["output 3"].tolist()) == list(range(9))


def test_large_integers_and_gumbel_noise_use_all_their_bits():
    model = Function(lambda x: (torch.randint(1 << 26, (4096,)), F.gumbel_softmax(x)))
    found = run_sharded(model, [torch.zeros(1024, 64).bfloat16()], mesh=LINE).tensors
    assert 0.7 < (found["output 0"] % 4 != 0).float().mean() < 0.8 and found["output 1"].isfinite().all()


def test_layers_that_are_never_dropped():
    check(Function(lambda x: x if torch.rand([]) < 0.0 else x * 2, torch.randn(8)), mesh=LINE)


def test_an_op_without_a_rule_is_replicated_until_it_gets_one():
    @torch.library.custom_op("test_torch::scan", mutates_args=())
    def scan(x: torch.Tensor, dim: int, scale: float) -> torch.Tensor:
        return x.cumsum(dim) * scale

    scan.register_fake(lambda x, dim, scale: torch.empty_like(x))
    model, x = Function(lambda x: scan(x, 1, 0.5)), torch.randn(8, 8)
    with pytest.warns(UserWarning, match=r"test_torch_values.py:\d+: test_torch.scan.default has no sharding rule"):
        assert check(model, [x], mesh=LINE, input_specs=BY_ROWS).received == 0.75 * x.nbytes
    register_rule(scan, lambda _, __, attributes: f"([i, j])->([i, j]) need_replication={{{'ij'[attributes['dim']]}}}")
    assert check(model, [x], mesh=LINE, input_specs=BY_ROWS).received == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: w.as_strided((2, 2), (1, 1)), r"test_torch_values.py:\d+: error: .*reads a tensor's storage"),
        (lambda x, w: (x * w).untyped_storage().data_ptr(), r"values.py:\d+: error: .*a tensor's storage"),
        (lambda x, w: w.to_sparse(), "cannot be sharded"),
        (lambda x, w: w.sum().backward(), r"values.py:\d+: error: the model calls backward itself"),
        (lambda x, w: (x.numpy().fill(2), x * w), r"values.py:\d+: error: the model writes to an array"),
    ],
)
def test_what_no_plan_can_do_is_refused(function, message):
    with pytest.raises(Error, match=message):
        auto_shard(Function(function, torch.ones(8)), [torch.ones(8)], mesh=LINE)


def test_addresses_tell_tensors_apart():
    def function(x, w):
        a, b = x * w, x + w
        pairs = [(a, b), (a, a.detach()), (a, a[0]), (a, a[1]), (a[1], a.T[0, 1]), (x, w), (w, w.view(-1)), (x, x[0])]
        return sum(a * 2**bit for bit, (one, other) in enumerate(pairs) if one.data_ptr() == other.data_ptr())

    check(Function(function, torch.ones(8, 8)), [torch.ones(8, 8)], mesh=LINE)


def library_model(kind, config, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = getattr(transformers, kind)
    return model._from_config(model.config_class(**sizes, **config), **options).train()


GROUPED = {"intermediate_size": 128, "num_key_value_heads": 2}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "dropout": 0}


def test_a_language_model_gives_each_hidden_state_once():
    batch = {"input_ids": torch.randint(64, (2, 8)), "output_hidden_states": True, "use_cache": False}
    with torch.no_grad():
        found = check(library_model("LlamaForCausalLM", GROUPED), (), batch, mesh={"x": 2}).tensors
    assert sum(name.startswith("output") for name in found) == 3  # the logits, and the states around the one layer


def test_causal_attention_builds_no_mask():
    with torch.device("meta"), torch.no_grad():
        model, tokens = library_model("LlamaForCausalLM", GROUPED), torch.zeros(1, 1 << 17, dtype=torch.long)
        assert auto_shard(model, [tokens], mesh={"x": 2}).peak_bytes < tokens.numel() ** 2 / 16


@long
def test_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, "cpu")
    model = Function(lambda x: flex_attention(x, x, x, lambda score, b, h, i, j: score + (i - j), mask))
    x = torch.randn(4, 2, 8, 16)
    torch.testing.assert_close(run_sharded(model, [x], mesh=LINE).tensors["output 0"], model(x))


@long
@pytest.mark.parametrize("mesh", [LINE, GRID], ids=["line", "grid"])
@pytest.mark.parametrize(
    ("kind", "config", "options"),
    [
        ("LlamaForCausalLM", GROUPED, {}),
        ("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}, {}),
        ("MixtralForCausalLM", GROUPED | {"num_local_experts": 4}, {"experts_implementation": "batched_mm"}),
        ("T5ForConditionalGeneration", {"d_ff": 64, "d_kv": 8, "dropout_rate": 0, "decoder_start_token_id": 0}, {}),
        ("BartForConditionalGeneration", BART, {}),
    ],
)
def test_models_of_transformers(kind, config, options, mesh):
    tokens = torch.randint(3, 64, (8, 16))
    assert (
        check(library_model(kind, config, **options), (), {"input_ids": tokens, "labels": tokens}, mesh=mesh).flops
        < 1.1
    )


@long
def test_more_devices_for_experts_need_less_memory_each():
    transformers, peaks = pytest.importorskip("transformers"), []
    for devices in (8, 64):
        with torch.device("meta"):
            model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=2, use_cache=False))
            batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(devices, 4096, dtype=torch.long))
        peaks.append(auto_shard(model.bfloat16(), (), batch, mesh={"x": devices}, topology="dgx-h100").peak_bytes)
    assert peaks[1] < peaks[0]
