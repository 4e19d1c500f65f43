"""Traces a model's forward and backward passes together, into one list of calls that change nothing in place."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from dtensor_dialect.errors import Error
from dtensor_lower.torch._attributes import Assignment, assignments_undone
from dtensor_lower.torch._calls import AtenCall, AtenValue
from dtensor_lower.torch._random import FusedDropout
from dtensor_lower.torch._recorder import Recorder
from dtensor_lower.torch._structure import Structure, flatten


class Argument(NamedTuple):
    """A tensor that a step is given. Its `role` is parameter, buffer or input."""

    role: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


@dataclass(frozen=True)
class Trace:
    """`cotangents` are the outputs' gradients, by the index of the output. The other dictionaries go by argument."""

    calls: list[AtenCall]
    arguments: list[AtenValue]
    constants: dict[AtenValue, torch.Tensor]
    seed: AtenValue
    cotangents: dict[int, AtenValue]
    outputs: list[AtenValue]
    structure: Structure
    updates: dict[int, AtenValue]
    gradients: dict[int, AtenValue]
    assignments: Sequence[Assignment] = ()


def trace(
    model: torch.nn.Module, forward: Callable[..., Any], arguments: Sequence[Argument], inputs: Structure
) -> Trace:
    """`arguments` are the parameters and buffers, and then the tensors of `inputs`, a pair of args and kwargs."""

    def attempt() -> Trace:
        state = _host_random_state()
        with _tracing(), _portable_kernels(), assignments_undone(model) as assignments:
            traced = _BothPasses(model, forward, arguments, inputs).trace()
        if _host_random_state() != state:
            raise Error("the model draws from Python's or NumPy's generator, which a plan would freeze; use torch.rand")
        return replace(traced, assignments=assignments)

    try:
        return attempt()
    except FusedDropout:
        with sdpa_kernel(SDPBackend.MATH):
            return attempt()


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        wants_gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(wants_gradients))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Otherwise the backward of a write to a view uses `as_strided`, which means nothing on a shard.
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        yield


@contextlib.contextmanager
def _portable_kernels() -> Iterator[None]:
    """Whole layers as one kernel have no rules, so these switches choose their plain forms."""
    backends = torch.backends
    before = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled

    def switch(mha: bool, mkldnn: bool, cudnn: bool) -> None:
        backends.mha.set_fastpath_enabled(mha)
        backends.mkldnn.enabled, backends.cudnn.enabled = mkldnn, cudnn

    switch(False, False, False)
    try:
        yield
    finally:
        switch(*before)


def _host_random_state() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _BothPasses(torch.nn.Module):
    """Both passes as one module, so that a checkpoint's second forward still finds the fake parameters."""

    def __init__(
        self, model: Any, forward: Callable[..., Any], arguments: Sequence[Argument], inputs: Structure
    ) -> None:
        super().__init__()
        self.model, self._forward, self._arguments, self._inputs = model, forward, arguments, inputs
        self._recorder = Recorder()
        self._tensors = [
            self._recorder.argument(argument.shape, argument.dtype, argument.device).requires_grad_(
                argument.requires_grad
            )
            for argument in arguments
        ]

    def trace(self) -> Trace:
        pairs = zip(self._arguments, self._tensors)
        state = {f"model.{argument.name}": tensor for argument, tensor in pairs if argument.role != "input"}
        with self._recorder:
            traced = torch.func.functional_call(self, state, ())
        return traced if self._recorder.is_functional else _functionalized(traced)

    def forward(self) -> Trace:
        recorder = self._recorder
        arguments = [recorder.value_of(tensor) for tensor in self._tensors]
        inputs = [tensor for argument, tensor in zip(self._arguments, self._tensors) if argument.role == "input"]
        args, kwargs = self._inputs.filled(inputs)
        returned = self._forward(*args, **kwargs)
        if flatten((args, kwargs), "the inputs")[1] != self._inputs:
            raise Error("the model changes an object that it is given, such as a cache; a sharded model cannot do that")
        tensors, structure = flatten(returned, "the model's output")
        outputs, updates = [recorder.value_of(tensor.detach()) for tensor in tensors], self._updates()
        cotangents = {
            i: recorder.argument(x.shape, x.dtype, x.device) for i, x in enumerate(tensors) if x.requires_grad
        }
        given = {i: recorder.value_of(cotangent) for i, cotangent in cotangents.items()}
        if cotangents:
            recorder.is_backward = True
            with torch._C._DisableAutocast():
                torch.autograd.backward([tensors[i] for i in cotangents], list(cotangents.values()))
        gradients = {
            i: recorder.value_of(x.grad) for i, x in enumerate(self._tensors) if x.is_leaf and x.grad is not None
        }
        seed = recorder.value_of(recorder.seed)
        return Trace(recorder.calls, arguments, recorder.constants, seed, given, outputs, structure, updates, gradients)

    def _updates(self) -> dict[int, AtenValue]:
        """The new values of the arguments that the forward pass has written to, or has replaced."""
        found, buffers = {}, dict(self.model.named_buffers(remove_duplicate=False))
        for index, (argument, before) in enumerate(zip(self._arguments, self._tensors)):
            now = buffers.get(argument.name) if argument.role == "buffer" else before
            if now is before and not self._recorder.was_written(before):
                continue
            if argument.role == "parameter" or argument.requires_grad:
                raise Error(
                    f"the model writes to {argument.name}, which a sharded model cannot do to a {argument.role}"
                )
            if now is None or now.shape != before.shape or now.dtype != before.dtype:
                raise Error(f"the model changes the shape or the type of its buffer {argument.name}")
            found[index] = self._recorder.value_of(now.detach().clone())
        return found


def _functionalized(traced: Trace) -> Trace:
    """The same program, without ops that write in place."""
    recorder = Recorder()
    given = [*traced.arguments, *traced.constants, traced.seed, *traced.cotangents.values()]
    wanted = [*traced.outputs, *traced.updates.values(), *traced.gradients.values()]
    fakes = [recorder.argument(value.shape, value.dtype, value.device) for value in given]
    new = {value: recorder.value_of(fake) for value, fake in zip(given, fakes)}

    def run(*arguments: torch.Tensor) -> list[torch.Tensor]:
        tensors = {value: tensor.clone() for value, tensor in zip(given, arguments)}
        recorder.replay(traced.calls, tensors)
        return [tensors[value] for value in wanted]

    with recorder, torch.no_grad(), torch._C._DisableAutocast():
        results = dict(zip(wanted, map(recorder.value_of, torch.func.functionalize(run)(*fakes))))
    if written := next((call for call in recorder.calls if call.op._schema.is_mutable), None):
        raise Error(f"{written.op} writes in place, and has no form that does not", str(written.source))
    return replace(
        traced,
        calls=recorder.calls,
        arguments=[new[value] for value in traced.arguments],
        constants={new[value]: tensor for value, tensor in traced.constants.items()} | recorder.constants,
        seed=new[traced.seed],
        cotangents={index: new[value] for index, value in traced.cotangents.items()},
        outputs=[results[value] for value in traced.outputs],
        updates={index: results[value] for index, value in traced.updates.items()},
        gradients={index: results[value] for index, value in traced.gradients.items()},
    )
