"""Gradients of single outputs, and the hooks and functions of the backward pass."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from dtensor_lower import Error
from dtensor_lower.torch import parallelize
from torch_job.kit import BY_ROWS, Net, assert_same, assert_same_gradients, check, on_both_doors, pair, whole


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
def hidden_states_have_their_gradients(folder):
    def function(self, x):
        hidden = self.a(x).tanh()
        scores = self.b(hidden) + hidden
        return scores.square().mean(), hidden, scores, hidden.sum() / 0

    for whole_outputs in (True, False):
        plain, sharded = pair(Net(function), [x := torch.randn(8, 8)], whole_outputs=whole_outputs, **BY_ROWS)
        found = []
        for model in (sharded, plain):
            seen = []
            handle = model.a.register_forward_hook(lambda _, __, y, seen=seen: seen.append(y))
            loss, hidden, scores, _ = model(x)
            handle.remove()
            asked = torch.autograd.grad(loss + whole(hidden).sum(), [hidden, seen[0]], retain_graph=True)
            scores.register_hook(lambda gradient: gradient * 3)
            hidden.retain_grad()
            loss.backward()
            found.append([*asked, hidden.grad, seen[0]])
        assert_same(*found)
        assert_same_gradients(sharded, plain)


@check
def hooks_run_in_the_backward_pass(folder):
    def function(self, x):
        mask = x > 0
        (y := self.a(x)).register_hook(lambda gradient: gradient * mask * vars(self)["scale"])
        self.handle = y.register_hook(lambda gradient: gradient * 0)
        self.hidden = self.b(y).tanh()
        self.hidden.register_hook(lambda gradient: self.log.append(gradient) or gradient.clamp(max=0.01))
        return self.hidden.square().mean()

    def run(model, call):
        def log_norm(module, of_inputs, of_outputs):
            model.log.append(of_outputs[0].norm().item())
            model.total.add_(of_inputs[0].sum())

        model.b.register_full_backward_hook(log_norm)
        model.a.register_full_backward_pre_hook(lambda module, of_outputs: (of_outputs[0] * len(model.log),))
        for scale in (2.0, 3.0):
            model.log.clear()
            loss = call()
            assert not model.log
            model.scale = scale
            model.handle.remove()
            (loss + whole(model.hidden).sum() / 64).backward()
        return model.log, model.total

    on_both_doors(lambda: Net(function, log=[], total=torch.zeros(()), scale=1.0), run)


@check
def autograd_functions_run_in_the_backward_pass(folder):
    class Reversed(torch.autograd.Function):
        factor, calls = 1.0, 0

        @staticmethod
        def forward(ctx, x, note, weight, unused):
            ctx.save_for_backward(x, weight)
            ctx.sign = x.sign()
            return x @ weight + unused

        @staticmethod
        def backward(ctx, gradient):
            Reversed.calls += 1
            x, weight = ctx.saved_tensors
            return gradient @ weight.T * ctx.sign * Reversed.factor, None, x.T @ gradient, None

    def run(model, call):
        Reversed.factor, Reversed.calls = 1.0, 0
        loss = call()
        Reversed.factor, before = -2.0, Reversed.calls
        loss.backward()
        return before, Reversed.calls

    def function(self, x):
        return Reversed.apply(self.a(x), "note", self.b.weight, self.frozen).square().mean() + self.b.bias.sum()

    on_both_doors(lambda: Net(function, frozen=torch.ones(8)), run)
    stopped = Net(lambda self, x: Reversed.apply(self.a(x), "", self.b.weight, self.b.bias).sum())
    plain, sharded = pair(stopped, [x := torch.ones(8, 8)])
    sharded(x).backward(), plain(x).backward()
    assert_same_gradients(sharded, plain)  # None for the bias


@check
def a_gradient_inside_the_model_calls_its_hooks_at_once(folder):
    def function(self, x):
        (y := self.a(x := x.clone().requires_grad_())).register_hook(lambda gradient: gradient * 3)
        return torch.autograd.grad(self.b(y).tanh().sum(), x, create_graph=True)[0].square().mean()

    on_both_doors(lambda: Net(function), lambda model, call: call().backward())


@check
def a_hook_on_a_node_is_refused(folder):
    def function(self, x):
        (y := self.a(x)).grad_fn.register_prehook(lambda gradients: None)
        return y.sum()

    with pytest.raises(Error, match=r"backward_code\.py:\d+: error: this hook is on a grad_fn"):
        pair(Net(function), [torch.ones(8, 8)])


@check
def a_hook_never_reads_a_stale_grad(folder):
    model = parallelize(Net(lambda self, x: self.b(self.a(x)).sum()))
    model.module.b.register_full_backward_pre_hook(lambda module, _: module.weight.grad)
    model(x := torch.ones(4, 8, requires_grad=True)).backward()
    model.zero_grad()
    model.module.a.register_full_backward_hook(lambda *_: print(model.module.b.weight.grad))
    with pytest.raises(Error, match=r"backward_code\.py:\d+: error: this code reads a `grad`"):
        model(x).backward()


@check
def losses_that_differ_between_the_ranks_are_refused(folder):
    _, model = pair(nn.Linear(8, 8), [x := torch.ones(8, 8)])
    with pytest.raises(Error, match="different losses"):
        model(x)[dist.get_rank()].sum().backward()
    assert model.weight.grad is None
    (model(x).sum() * (1 + 1e-6 * dist.get_rank())).backward()
