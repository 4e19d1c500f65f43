"""Runs a model's Python code on lazy tensors, and finds what the step must compute.

That is every tensor which Python can still reach afterwards, be it returned, cached or stored by a hook; the new value
of every real tensor that was written to; and the gradients.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._higher_order_ops.flex_attention import flex_attention, math_attention
from torch.distributed.tensor import DTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from dtensor_dialect.errors import Error
from dtensor_lower.torch._recording.callbacks import Callback, Callbacks
from dtensor_lower.torch._recording.calls import Form, own_kernel
from dtensor_lower.torch._recording.dispatch import Recorder, is_users
from dtensor_lower.torch._recording.flags import current_flags, without_libraries
from dtensor_lower.torch._recording.lazy import IS_RECORDING, Lazy, Whole, forget_history, lazy, referenced
from dtensor_lower.torch._recording.program import ARRIVED, COTANGENT, Record
from dtensor_lower.torch._recording.reach import graph_from, reaches
from dtensor_lower.torch._recording.reruns import Due, Reruns
from dtensor_lower.torch._structure import with_inputs
from dtensor_passes.spmd.graph import collector_paused

_KEPT_RECORDS = 64
_LARGEST_STATISTIC = 1 << 16
_Tensor = torch.Tensor
_READS = (_Tensor.tolist, _Tensor.numpy, _Tensor.__array__, _Tensor.__format__)
_HOOKS = (_Tensor.register_hook, _Tensor.grad_fn.__get__)
_CUTS = (_Tensor.requires_grad_, _Tensor.requires_grad.__set__, _Tensor.detach_, _Tensor.data.__set__)
_MEMORY = (_Tensor.data_ptr, _Tensor.untyped_storage)
_BACKWARDS = (_Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_DROPOUTS = {torch.nn.functional.scaled_dot_product_attention: 4, torch.nn.functional.multi_head_attention_forward: 10}
"""The position of `dropout_p`."""
_SPECIAL = frozenset((*_READS, *_HOOKS, *_CUTS, *_BACKWARDS, *_DROPOUTS, *_MEMORY, flex_attention))


class Output(NamedTuple):
    """`root` numbers those that have a gradient. One that `updates` an argument is that tensor's new value."""

    value: int
    form: Form
    root: int | None
    updates: int | None = None


@dataclass(eq=False)
class Passes:
    """The record of both passes, without its outputs. Equal steps get the same object, which keeps what was `made`."""

    record: Record
    due: list[Due]
    made: dict[Hashable, Any] = field(default_factory=dict)

    @functools.cached_property
    def live(self) -> set[int]:
        """The values that the backward pass uses for the gradients."""
        live = set(self.record.gradients.values())
        for call in reversed(self.record.calls[self.record.backward :]):
            live.update(() if live.isdisjoint(call.results) else call.operands)
        return live


Known = dict[Hashable, Passes]
"""The latest steps, whose backward passes need not be recorded again."""


class Captured(NamedTuple):
    """`escaped` are the tensors of the first outputs. Those at the indices in `retaining` retain their gradients."""

    passes: Passes
    outputs: tuple[Output, ...]
    escaped: list[Lazy]
    retaining: list[int]
    returned: list[Any]
    """Has what the model returned, so that it can be given up."""
    assertions: list[tuple[Callable[..., None], dict[str, Any]]]
    shared: list[tuple[torch.Tensor | int, list[int]]]
    """The indices of outputs that share memory, with whose it is: an argument's, or an output's."""
    callbacks: list[Callback]
    hooks: list[tuple[int, Callable[..., Any]]]
    """Those that the model has put on its outputs, with each one's index."""
    reruns: Reruns


class Capturer(TorchFunctionMode):
    """Records one step. With other `reruns`, it goes on with the record of one whose backward pass is running."""

    def __init__(self, recorder: Recorder, reruns: Any = None) -> None:
        super().__init__()
        self._recorder, self.reruns = recorder, reruns or Reruns(recorder)
        self._leaves: dict[int, torch.Tensor] = {}
        """For the arguments that are not their own leaves of autograd's graph, by value."""
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._cuts, self._has_hooks = list[int](), False
        self._callbacks, self._has_seen_nodes = Callbacks(recorder, self.reruns), False
        self._first_node = torch.autograd._get_sequence_nr()

    def leaf_for(self, x: torch.Tensor, device: torch.device | None = None) -> Lazy:
        """A lazy tensor in place of a real one, which may be on another device."""
        leaf = lazy(alias := self._recorder.alias_of(x, device))
        self._leaves[alias.value] = leaf.requires_grad_(x.requires_grad)
        leaf._is_param = isinstance(x, torch.nn.Parameter)
        return leaf

    def stand_in(self, x: Any) -> Any:
        """The recorded backward pass must stop at a tensor that has a real history."""
        if type(x) is list or type(x) is tuple:
            parts = [*map(self.stand_in, x)]
            return x if all(map(operator.is_, parts, x)) else type(x)(parts)
        if type(x) is Lazy or not isinstance(x, _Tensor) or x.is_leaf or is_functorch_wrapped_tensor(x):
            return x
        if id(x) not in self._recorder.aliases:
            leaf = self.leaf_for(x)
            with torch.enable_grad():
                self._stand_ins[id(x)] = leaf.clone()
            self._stand_ins[id(x)].alias = leaf.alias
        return self._stand_ins.get(id(x), x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reruns.note_hooks()
        args = self.stand_in(args)
        kwargs = {name: self.stand_in(x) for name, x in kwargs.items()} if kwargs else {}
        return self._special(func, args, kwargs) if func in _SPECIAL else func(*args, **kwargs)

    def _special(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        if func in _READS:
            (real,) = recorder.computed(args[:1])
            with _disable_current_modes():
                return func(recorder.watched(real), *args[1:], **kwargs)
        if func in _BACKWARDS:
            if not recorder.is_backward and func is not torch.autograd.grad:
                raise recorder.error("the model calls backward itself; return the loss, or use torch.autograd.grad")
            return func(*args, **kwargs) if kwargs.get("create_graph") else self.reruns.inner_pass(func, args, kwargs)
        if func is _Tensor.data_ptr and type(args[0]) in (Lazy, DTensor):
            return recorder.address(*args)
        if func in _MEMORY:
            if type(args[0]) in (Lazy, DTensor) and is_users(sys._getframe(2)):
                raise recorder.error("the model asks for a tensor's storage, which a sharded tensor does not have")
            return func(*args, **kwargs)
        if func is flex_attention:
            return math_attention(*args, **kwargs)
        if func in _DROPOUTS:  # A fused kernel's backward would find the same mask only if it were split alike.
            has_dropout = args[_DROPOUTS[func]] if len(args) > _DROPOUTS[func] else kwargs.get("dropout_p")
            with sdpa_kernel(SDPBackend.MATH) if has_dropout else contextlib.nullcontext():
                return func(*args, **kwargs)
        if func is _Tensor.register_hook and type(args[0]) is Lazy:
            self._has_hooks = True
            return self._callbacks.register_hook(*args, **kwargs)
        if func in _HOOKS:
            self._has_hooks = True
            self._has_seen_nodes |= is_users(sys._getframe(2))
        else:
            self._cuts += len(recorder.calls), recorder.value(args[0])
        if func != _Tensor.data.__set__:
            return func(*args, **kwargs)
        target, new = map(recorder.alias_of, args)
        if (new.form.shape, new.form.dtype) != (target.form.shape, target.form.dtype):
            raise recorder.error("the model gives a tensor `data` of another shape or type; assign to the attribute")
        if type(args[0]) is Lazy and id(target) not in map(id, recorder.aliases.values()):
            args[0].alias = new
        else:
            recorder.assign(target, recorder.value_of(new))
        return None

    def capture(
        self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], known: Known
    ) -> Captured:
        with recording(), self._callbacks.deferring(), self.reruns.apart():
            with self._recorder:
                args, kwargs = with_inputs(args, kwargs, self.stand_in)
            with self._recorder, self:
                returned = [forward(*args, **kwargs)]
            del args, kwargs
            torch.clear_autocast_cache()
            return self._captured(returned, known)

    def _captured(self, returned: list[Any], known: Known) -> Captured:
        recorder, reached = self._recorder, self._referenced()
        recorder.region, recorder.is_backward, recorder.flags_of_backward = 0, True, current_flags()
        written = [(value, x) for value, x in recorder.arguments.items() if recorder.aliases[id(x)].value != value]
        written.sort(key=lambda pair: recorder.aliases[id(pair[1])].value)
        tensors, roots = [*reached, *(self._stand_ins.get(id(x), x) for _, x in written)], list[torch.Tensor]()
        outputs = []
        for index, x in enumerate(tensors):
            alias, is_update = recorder.alias_of(x), index >= len(reached)
            is_root = x.grad_fn is not None if is_update else x.requires_grad
            updates = written[index - len(reached)][0] if is_update else None
            outputs.append(Output(recorder.value_of(alias), alias.form, len(roots) if is_root else None, updates))
            roots += [x] * is_root
        self._check(reached, written)
        retains = [x.retains_grad or (x.requires_grad and x.is_leaf) for x in reached]
        hooked = [(x, hook) for x in reached for hook in self._callbacks.take_hooks(x)]
        passes = self._passes(roots, [output for output in outputs if output.root is not None], known)
        self.reruns.keep_what_is_due(passes.due)

        for _, x in written:
            if x.grad_fn is not None and id(x) not in self._stand_ins:
                x.detach_()
        for x in filter(lambda x: x is not None, map(operator.call, recorder.made)) if passes.due else reached:
            forget_history(x)  # type: ignore[arg-type]
        places, x = {id(x): index for index, x in enumerate(reached)}, None
        del reached, tensors, roots, self._stand_ins
        gc.collect(0)
        escaped = self._referenced()
        if any(id(x) not in places for x in escaped):
            raise Error("code of the backward pass keeps a tensor in a library's globals; keep it in the model")
        kept = [places[id(x)] for x in escaped]
        retaining = [index for index, place in enumerate(kept) if retains[place]]
        shared = self._shared(escaped)
        effects = [
            x.value for x in (*outputs[len(places) :], *(outputs[at] for at in kept if outputs[at].root is None))
        ]
        self.reruns.check_stop(effects, returned)
        escaped += map(recorder.tensor, _statistics(passes.record, effects) if passes.due else ())
        bases = (Output(x.alias.value, x.alias.form, None) for x in escaped[len(kept) :])
        needed = *(outputs[i] for i in kept), *bases, *outputs[len(places) :]
        hooks = [(kept.index(places[id(x)]), hook) for x, hook in hooked]
        code = self._callbacks.listed, hooks, self.reruns
        return Captured(passes, needed, escaped, retaining, returned, recorder.assertions, shared, *code)

    def _shared(self, escaped: list[Lazy]) -> list[tuple[torch.Tensor | int, list[int]]]:
        """`escaped` gets the tensors of which several others are views."""
        groups, shared = defaultdict(list), list[tuple[torch.Tensor | int, list[int]]]()
        arguments = {self._recorder.aliases[id(x)]: x for x in self._recorder.arguments.values()}
        for at, x in enumerate(escaped):
            groups[x.alias.origin].append(at)
        for origin, members in groups.items():
            if origin in arguments:
                shared.append((arguments[origin], members))
            elif members[1:]:
                base = next((at for at in members if escaped[at].alias is origin), len(escaped))
                escaped += [lazy(origin)] * (base == len(escaped))
                shared.append((base, members))
        return shared

    def _referenced(self) -> list[Lazy]:
        return referenced(self._recorder.made, self.reruns.code.values())

    def _check(self, reached: Sequence[Lazy], written: Sequence[tuple[int, torch.Tensor]]) -> None:
        if any(isinstance(x, torch.nn.Parameter) for x in reached):
            raise Error("the model makes a parameter as it runs; call it once before it is sharded")
        for x, before, source in self._recorder.shared_with_arrays:
            if not torch.allclose(x, before, 0, 0, equal_nan=True):
                raise Error("the model writes to an array that shares its memory with a tensor; copy it", str(source))
        plain = (
            x for x in self._recorder.arguments.values() if written and type(x) in (_Tensor, Whole) and not x.is_meta
        )
        places = {id(x): x.untyped_storage().data_ptr() for x in plain if x.numel()}
        for x in (x for _, x in written if [*places.values()].count(places.get(id(x))) > 1):
            line = line_of(self._recorder, self._recorder.aliases[id(x)].value)
            raise Error("the model writes to a tensor that shares its memory with another one that it uses", line)

    def _passes(self, roots: list[torch.Tensor], outputs: list[Output], known: Known) -> Passes:
        """Without Python code of the model's, the backward pass follows from the forward one."""
        recorder = self._recorder
        self._keep_draws_whole()
        leaves = {value: self._leaves.get(value, x) for value, x in recorder.arguments.items()}
        leaves = {value: x for value, x in leaves.items() if x.requires_grad and x.is_leaf and roots}
        key: Hashable = (*recorder.calls,), (*self._cuts,), (*leaves,), (*outputs,), (*recorder.arguments,)
        graph = graph_from(roots, self._first_node)
        if any(node._sequence_nr() < self._first_node for node in graph):
            raise Error("an autograd function is given a tensor from outside the step; pass that to the model")
        has_functions = any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in graph)
        is_plain = not (has_functions or self._has_hooks or self.reruns.has_hooks)
        if not is_plain or key not in known:
            start, counts = len(recorder.calls), (len(recorder.arguments), len(recorder.read))
            gradients = self._backward(roots, outputs, leaves, {} if is_plain and not self.reruns.code else graph)
            if not is_plain or counts != (len(recorder.arguments), len(recorder.read)):
                key = key, tuple(recorder.calls[start:]), *gradients.items()
            record = Record(recorder.forms, recorder.calls, recorder.sources, start, (), gradients)
            known.setdefault(key, Passes(record, [])).due = self.reruns.due
        known[key] = passes = known.pop(key)
        if len(known) > _KEPT_RECORDS:
            del known[next(iter(known))]
        return passes

    def _keep_draws_whole(self) -> None:
        """What the model has read was computed from whole draws, and the step must give the same."""
        calls, needed = self._recorder.calls, {value for value, _ in self._recorder.read}
        for index in reversed(range(len(calls))) if needed and self._recorder.draws.seed is not None else ():
            if not needed.isdisjoint((call := calls[index]).results):
                needed.update(call.operands)
                if call.kernel.name == "draw":
                    given: Any = call.kernel.given | {"seed": self._recorder.forms[call.operands[0]], "is_whole": True}
                    given["parameters"] = tuple(given["parameters"])
                    calls[index] = call._replace(kernel=own_kernel("draw", *call.kernel.results, **given))

    def _backward(
        self, roots: list[torch.Tensor], outputs: list[Output], leaves: dict[int, torch.Tensor], graph: dict[Any, Any]
    ) -> dict[int, int]:
        """Gives the gradient of each argument. Real leaves, and their hooks, must not see the lazy ones."""
        recorder, gradients = self._recorder, dict[int, torch.Tensor]()
        if not roots:
            return {}

        def take(value: int, arrived: tuple[torch.Tensor | None]) -> tuple[None]:
            if (gradient := arrived[0]) is not None:
                gradients[value] = gradients[value] + gradient if value in gradients else gradient
                self._callbacks.finished.append(id(recorder.arguments[value]))
                self.reruns.note_gradient(value)
            _watch_hooks(True)  # for those on the leaf's own node
            return (None,)

        def mark(root: int | None, cotangent: int, gradient: torch.Tensor) -> torch.Tensor:
            kernel = own_kernel(ARRIVED, recorder.alias_of(gradient).form.dense(), root=root)
            return recorder.tensor(recorder.add(kernel, (recorder.value(gradient), cotangent)))

        with contextlib.ExitStack() as stack, torch._C._DisableAutocast(), recorder:
            nodes = [torch.autograd.graph.get_gradient_edge(x).node for x in leaves.values()]
            of_nodes = reaches(graph, [x.grad_fn for x in roots], dict(zip(nodes, leaves))) if graph else {}
            stack.enter_context(self.reruns.foreseeing(of_nodes, self))
            for (value, x), node in zip(leaves.items(), nodes):
                stack.enter_context(node.register_prehook(functools.partial(take, value)))
                stack.enter_context(node.register_hook(lambda *_: _watch_hooks(self._has_seen_nodes)))
                for hooks in filter(None, (x._backward_hooks, x._post_accumulate_grad_hooks)):
                    stack.callback(hooks.update, dict(hooks))
                    hooks.clear()
            cotangents = [recorder.add(own_kernel(COTANGENT, one.form.dense(), root=one.root)) for one in outputs]
            for x, output, cotangent in zip(roots, outputs, cotangents):
                if output.updates is None:
                    stack.enter_context(x.register_hook(functools.partial(mark, output.root, cotangent)))
            given = tuple(map(recorder.tensor, cotangents))
            stack.callback(_watch_hooks, False)
            _watch_hooks(self._has_seen_nodes)
            with self:
                torch.autograd.graph._engine_run_backward(
                    tuple(roots), given, False, False, (), allow_unreachable=True, accumulate_grad=True
                )
            return {value: recorder.value(x) for value, x in gradients.items()} | self._callbacks.as_gradient()


def _statistics(record: Record, effects: Sequence[int]) -> list[int]:
    """The small results of large tensors from which these values follow, such as the sums of a batch norm.

    The step keeps them, since a checkpoint that runs again may have the same effects, and then needs them.
    """
    sizes = [math.prod(form.shape) for form in record.forms] if effects else []
    limits, found = {value: sizes[value] for value in effects if sizes[value] <= _LARGEST_STATISTIC}, list[int]()
    for call in reversed(record.calls[: record.backward]) if limits else ():
        for value in limits.keys() & call.results:
            if any(sizes[x] > limits[value] for x in call.operands):
                found.append(value)
            else:
                limits |= dict.fromkeys(call.operands, limits[value])
    return found


def _watch_hooks(is_on: bool) -> None:
    """Unless the user is profiling."""
    if sys.getprofile() in (None, _refuse_hooks_of_nodes):
        sys.setprofile(_refuse_hooks_of_nodes if is_on else None)


def _refuse_hooks_of_nodes(frame: Any, event: str, _: Any) -> None:
    """A profiler. Nothing else sees such a hook before autograd's engine calls it."""
    is_from_the_engine = event == "call" and frame.f_back.f_code.co_name == "_engine_run_backward"
    if is_from_the_engine and is_users(frame) and frame.f_globals.get("__name__") != "logging":
        line = f"{frame.f_code.co_filename}:{frame.f_code.co_firstlineno}"
        raise Error("this hook is on a grad_fn inside the model; register it on the tensor or the module", line)


def line_of(record: Record | Recorder, value: int) -> str:
    """The model's line that gives this value."""
    return next((str(line) for call, line in zip(record.calls, record.sources) if value in call.results), "<model>")


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """The collector is paused, since which tensors are still alive must be the same on all ranks."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.callback(IS_RECORDING.reset, IS_RECORDING.set(True))
        stack.enter_context(without_libraries())
        stack.enter_context(collector_paused())
        stack.enter_context(torch._C._EnableTorchFunction())
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        wants_gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(wants_gradients))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Otherwise the backward of a write to a view uses `as_strided`, which means nothing on a shard.
        stack.enter_context(torch.autograd._force_original_view_tracking(True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
