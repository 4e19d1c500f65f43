"""Code of the backward pass whose ops are in the plan: checkpoints, formulas of custom ops and unpack hooks."""

import copy
import functools
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from dtensor_lower import Error
from dtensor_lower.torch import parallelize, register_rule
from torch_job.kit import BY_ROWS, Net, assert_same, check, on_both_doors, own_batch, pair, whole

again = functools.partial(checkpoint, use_reentrant=False)
reentrant = functools.partial(checkpoint, use_reentrant=True)


class Counter(nn.Module):
    """It saves nothing, so a checkpoint that stops early may not get to it."""

    def __init__(self):
        super().__init__()
        self.calls, self.total = 0, nn.Buffer(torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += torch.tensor(1.0)
        self.mean = x.detach().mean(0)
        return x + 1


def state_of(model):
    counters = [(x.calls, x.mean.clone()) for x in model.modules() if isinstance(x, Counter)]
    return counters, [x.clone() for x in model.buffers()]


@check
def a_checkpoint_has_its_side_effects_again(folder):
    def function(self, x):
        y = again(self.blocks[0], self.a(x))
        y = again(lambda y: self.blocks[1](again(self.blocks[0], y)), y, early_stop=False)
        return reentrant(lambda y: again(self.blocks[2], y), y).square().mean(), again(self.blocks[3], self.b(x)).mean()

    def make():
        parts = (nn.Linear(8, 8), nn.BatchNorm1d(8), Counter(), nn.Tanh(), Counter())
        return Net(function, blocks=nn.ModuleList(nn.Sequential(*copy.deepcopy(parts)) for _ in range(4)))

    def run(model, call):
        first, second = call(), call()
        states = [state_of(model)]
        (first[0] + second[1]).backward(retain_graph=True)
        states.append(state_of(model))
        sum(first).backward()
        return states, state_of(model)

    on_both_doors(make, run)


@check
def batch_norm_updates_again_without_a_third_forward_pass(folder):
    def function(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return reentrant(self.block, again(self.block, x.view(-1, 2, 2, 2))).float().mean() * 0

    def run(model, call):
        (call() + call()).backward()
        return [x.round(decimals=1) if x.is_floating_point() else x for x in model.buffers()]

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*every rank first computes")
        on_both_doors(lambda: Net(function, block=nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU())), run)


@check
def a_pass_for_some_gradients_runs_only_the_code_on_its_way(folder):
    def function(self, x):
        (y := again(self.first, x)).register_hook(lambda _: self.log.append(self.last[1].calls))
        return again(self.last, self.a(y)).sum()

    def make():
        first, last = (nn.Sequential(nn.Linear(8, 8), Counter(), nn.Tanh()) for _ in range(2))
        return Net(function, first=first, last=last, b=None, log=[])

    def run(model, call):
        torch.autograd.grad(call(), model.last[0].weight)
        before = state_of(model), list(model.log)
        call().backward()
        return before, state_of(model), model.log

    on_both_doors(make, run)


@check
def a_checkpoint_sees_its_own_writes_when_it_runs_again(folder):
    def make():
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        nn.init.normal_(layer.parametrizations.weight.original)
        return Net(lambda self, x: way(self.b, self.a(x).tanh()).square().mean(), b=layer)

    def run(model, call):
        call().backward(), call().backward()
        return state_of(model)

    for way in (again, reentrant):  # noqa: B007
        on_both_doors(make, run)


@check
def what_a_checkpoint_keeps_is_real(folder):
    def block(self, y, offset):
        z = (self.b(y) * offset).tanh()
        self.log.append(z)
        if z.requires_grad:
            self.gradients = []
            z.register_hook(self.gradients.append)
        return z.sin() if (self.ones > 0).all() else z

    def function(self, x):
        offset, y = x.cos(), self.a(x)
        z = again(lambda: block(self, y, offset), context_fn=selective)
        return reentrant(functools.partial(block, self, offset=offset), z).square().mean()

    def run(model, call):
        call().backward()
        return [whole(x).detach() for x in model.log], [x.requires_grad for x in model.log], model.gradients

    selective = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    on_both_doors(lambda: Net(function, log=[], ones=torch.ones(2)), run)
    model = parallelize(Net(function, log=[], ones=torch.ones(2)))
    model(own_batch()).backward()
    with pytest.raises(Error, match="no gradient passes through it"):
        model.module.log[-1].sum().backward()


@check
def a_step_with_checkpoints_dies_with_its_loss(folder):
    def function(self, x):
        kept.append(y := self.a(x))
        z = reentrant(torch.sin, y) + again(torch.cos, y)
        return again(lambda: self.b(z).tanh()).sum(), z

    kept = []
    model = parallelize(Net(function))
    model(own_batch())
    gc.disable()
    model(own_batch())
    step = weakref.ref(kept[-1].grad_fn.run)
    kept.clear()
    gc.enable()
    assert step() is None


@check
def a_checkpoint_may_hold_a_gradient_or_the_whole_model(folder):
    def block(self, x):
        return torch.autograd.grad(self.block(x).sum(), x, create_graph=True)[0]

    def make(function):
        return Net(function, b=None, block=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Counter(), nn.Tanh()))

    def run(model, call):
        call().backward()
        return state_of(model)

    on_both_doors(lambda: make(lambda self, x: again(block, self, self.a(x)).square().mean()), run)
    plain = functools.partial(make, lambda self, x: self.block(self.a(x)).square().mean())
    on_both_doors(plain, lambda model, call: run(model, lambda: again(call, early_stop=False)))
    on_both_doors(plain, lambda model, call: run(model, lambda: again(call)))
    late = Net(lambda self, x: self.b(self.a(x)), b=Counter())
    with pytest.raises(Error, match=r"checkpoints\.py:\d+: .*pass early_stop=False"):
        again(parallelize(late), own_batch())


@check
def a_hook_on_a_parameter_never_gets_the_sum_of_reentrant_checkpoints(folder):
    def make(function):
        return Net(lambda self, x: function(self.b, self.a(x)).square().mean())

    def run(model, call):
        model.b.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        call().backward()
        return whole(model.b.weight.grad)

    plain, sharded = pair(make(reentrant), [x := torch.randn(16, 8)], **BY_ROWS)
    assert_same(run(sharded, lambda: sharded(x)), run(plain, lambda: plain(x)))
    twice, beside = (parallelize(make(lambda b, y, way=way: way(b, reentrant(b, y)))) for way in (reentrant, again))
    for model, call in (
        (twice.module, lambda: twice(x)),
        (beside.module, lambda: beside(x)),
        (sharded, lambda: sharded(x) + sharded(x)),
        (sharded, lambda: sharded(x) + whole(sharded.b.weight).sum()),
    ):
        with pytest.raises(Error, match=r"checkpoints\.py:\d+: .*use_reentrant=False"):
            run(model, call)


@check
def the_hooks_of_a_parameter_are_called_only_with_its_gradient(folder):
    def run(model, call):
        seen = []
        for x in (model.a.weight, model.b.weight):
            x.register_hook(lambda gradient: seen.append(1) or 2 * gradient)
            x.register_post_accumulate_grad_hook(lambda x: seen.append(1))
        for used in (0, 0, 1):
            call()[used].square().mean().backward()
        return len(seen)

    on_both_doors(lambda: Net(lambda self, x: (self.a(x), reentrant(self.b, x.clone().requires_grad_()))), run)
    model = parallelize(Net(lambda self, x: self.a(x)))
    (node := torch.autograd.graph.get_gradient_edge(model.module.a.bias).node).register_hook(lambda *_: None)
    with pytest.raises(Error, match=r"checkpoints\.py:\d+: .*register it on the tensor"):
        model(own_batch())
    del node


@check
def kernels_run_under_the_flags_that_the_model_sets(folder):
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.name() in ("aten::mm", "aten::addmm") and args[0].device.type == "cpu":
                seen.append((matmul.fp32_precision, torch.backends.cudnn.enabled))
            return op(*args, **kwargs or {})

    def block(self, y):
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        y = y @ self.b.weight
        matmul.fp32_precision = before
        with torch.backends.cudnn.flags(enabled=False):
            return y @ self.b.weight

    def run(model, call):
        seen.clear()
        with Noting():
            call().backward()
        return [seen.count(("tf32", True)), sum(not enabled for _, enabled in seen), torch.backends.cudnn.enabled]

    seen, matmul = [], torch.backends.cuda.matmul
    for way in (lambda *given: block(*given), lambda *given: again(lambda: block(*given).sin())):
        on_both_doors(lambda: Net(lambda self, x: way(self, self.a(x)).square().mean()), run)  # noqa: B023


@check
def a_checkpoint_of_ones_own_repeats_its_mask(folder):
    class Again(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.state = layer, torch.get_rng_state()
            ctx.save_for_backward(x)
            return layer(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad(), torch.random.fork_rng(devices=[]):
                torch.set_rng_state(ctx.state)
                ctx.layer(x := ctx.saved_tensors[0].detach().requires_grad_()).backward(gradient)
            return None, x.grad * 2

    model = parallelize(Net(lambda self, x: Again.apply(self.drop, again(self.drop, x)), drop=nn.Dropout()))
    (y := model(x := torch.ones(8, 8, requires_grad=True))).sum().backward()
    assert x.grad.equal(2 * y)


FACTOR = {"of_the_formula": 2.0, "calls": 0}


@check
def a_change_before_the_backward_pass_is_never_missed(folder):
    @torch.library.custom_op("job::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def formula(ctx, gradient):
        FACTOR["calls"] += 1
        return gradient.mul_(FACTOR["of_the_formula"])

    twice.register_fake(torch.empty_like)
    twice.register_autograd(formula)
    register_rule(twice, "([i, j])->([i, j])")
    unpacked = 1.0

    def function(self, x):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved * unpacked):
            y = again(lambda x: self.a(x).tanh() * vars(self)["sca" + "le"], x).sin()
        return twice(sum(reentrant(lambda y: (self.block(y), y), y))).square().mean()

    def make():
        return Net(function, b=None, scale=torch.ones(8), block=nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.5)))

    def two_calls(model, call):
        FACTOR["calls"], first = 0, call()
        model.block.note = "which no code uses"
        with torch.no_grad():
            call()
        before = FACTOR["calls"]
        first.backward()
        return before, FACTOR["calls"]

    on_both_doors(make, two_calls)
    model, x = parallelize(make(), **BY_ROWS), own_batch()
    for name in ("slope", "formula", "unpacked", "swapped", "written"):
        loss = model(x)
        model.module.block[1].negative_slope += name == "slope"
        FACTOR["of_the_formula"] += name == "formula"
        unpacked += name == "unpacked"
        model.module.scale = torch.zeros(8) if name == "swapped" else model.module.scale
        model.module.scale.add_(1) if name == "written" else None
        with pytest.raises((Error, RuntimeError), match=r"checkpoints\.py:\d+: error: this code runs again|inplace"):
            loss.backward()
    assert_same(model(x).backward(), None)
