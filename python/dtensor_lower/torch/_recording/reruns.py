"""The model's Python code whose ops belong to the backward pass, and so must be in the plan before that pass runs.

The record foresees those ops. The real backward pass then runs the code, on lazy tensors, for its side effects and to
see that it was foreseen rightly. There are two kinds:

- A checkpoint that is not reentrant is foreseen to repeat the calls of the forward pass.
- Reentrant checkpoints, functions that work like them, formulas of custom ops and hooks that unpack saved tensors show
  their ops only when they run. So they get a trial run, whose effects are undone.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _StopRecomputationError

from dtensor_dialect.errors import Error
from dtensor_lower.torch._recording.calls import Form, SourceLine
from dtensor_lower.torch._recording.dispatch import Recorder, innermost_line
from dtensor_lower.torch._recording.lazy import Alias, Lazy, twin
from dtensor_lower.torch._recording.reach import Reach, graph_from
from dtensor_lower.torch._recording.undo import Undo
from dtensor_lower.torch._structure import tensors_in

_stack = torch._C._autograd
Hook = Callable[[Tensor], Tensor | None]


class Due(NamedTuple):
    """The code with this `number` runs after so many `callbacks`. It is foreseen to give these `values`."""

    number: int
    callbacks: int
    reach: Reach
    values: Sequence[int | None]


class Checkpoint:
    """One that is not reentrant. It has `saved` some values for the backward pass, and made the calls in its `span`."""

    def __init__(self, frame: Any, start: int) -> None:
        self._function, self.inputs, self.stops_early = frame.recompute_fn, frame.saved_args, frame.early_stop
        self.line, self.span, self.saved = innermost_line(), range(start, start), list[int]()
        self.given: dict[int, Sequence[int]] = {}
        """What each of autograd's passes gets for the saved values."""

    def unpacked(self) -> list[Any]:
        return [x.unpack() if isinstance(x, _stack.SavedTensor) else x for x in self.inputs]

    def run(self, recorder: Recorder) -> list[int]:
        """Gives what it saves this time."""
        saved, inputs = list[int](), self.unpacked()

        def pack(x: Tensor) -> tuple[int, Form]:
            saved.append(recorder.value(x))
            if self.stops_early and len(saved) == len(self.saved):
                raise _StopRecomputationError
            return saved[-1], recorder.alias_of(x).form

        unpack = _Unpack(lambda packed: recorder.tensor(*packed))
        with contextlib.suppress(_StopRecomputationError), torch.enable_grad(), saved_tensors_hooks(pack, unpack):
            self._function(*inputs)
        return saved

    def foresee(self, recorder: Recorder, inputs: dict[int, int]) -> list[int]:
        """Gives what it will save. Hooks may have changed its `inputs`, and a buffer may have been written to."""
        arguments = set(recorder.aliases.values())
        writes = [write for write in recorder.writes if write.calls >= self.span.start and write.alias in arguments]
        new = {old: alias.value for alias, old in {write.alias: write.old for write in reversed(writes)}.items()}
        new |= {old: value for old, value in inputs.items() if value != old}
        for call in recorder.calls[self.span.start : self.span.stop] if new else ():
            if not new.keys().isdisjoint(call.operands):
                first = recorder.add(call.kernel, tuple([new.get(x, x) for x in call.operands]))
                new.update(zip(call.results, itertools.count(first)))
        for write in (write for write in writes if write.calls <= self.span.stop):
            recorder.assign(write.alias, new.get(write.new, write.new))
        return [new.get(x, x) for x in self.saved]


class Inner(NamedTuple):
    """A backward pass that a trial run has made. `graph` describes its nodes, and `values` are its arguments."""

    graph: list[Any]
    values: list[int]
    returned: Any
    gradients: list[Tensor | None]


class Tried:
    """Code that gets a trial run. The real run takes the results of its `inner` passes, and supplies its `hooks`."""

    def __init__(self, function: Callable[[], Any], line: SourceLine) -> None:
        self.function, self.line, self.inner, self.hooks = function, line, list[Inner](), list[Hook | None]()
        self.first_node = self.first_value = 0
        self._given: dict[Alias, int] = {}

    def given(self, tensors: Any) -> Any:
        """Each run finds these gradients as they are now, though autograd or the code itself may write to them."""
        self._given |= {x.alias.origin: x.alias.origin.value for x in tree_leaves(tensors) if type(x) is Lazy}
        return tensors

    def run(self, recorder: Recorder) -> list[int | None]:
        return _values(recorder, self.call(recorder))

    def call(self, recorder: Recorder) -> Any:
        self.first_node, self.first_value = torch.autograd._get_sequence_nr(), len(recorder.forms)
        for alias, value in self._given.items():
            alias.value = value
        torch.clear_autocast_cache()
        return self.function()

    def described(self, recorder: Recorder, arguments: Any) -> tuple[list[Any], list[int], list[Tensor]]:
        """For an inner pass: its graph, the values of its arguments, and the leaves that this run has made."""
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
        nodes = [node for node in graph_from(tensors, self.first_node) if node._sequence_nr() >= self.first_node]
        graph = [
            (node.name(), [x for x in getattr(node, "__dict__", {}).values() if isinstance(x, int | float | str)])
            for node in nodes
            if not hasattr(node, "variable") and node.name() != "CloneBackward0"  # as of a stand-in
        ]
        leaves = [x for node in nodes if type(x := getattr(node, "variable", None)) is Lazy]
        own = [x for x in leaves if x.alias.value >= self.first_value and x.alias.value not in recorder.arguments]
        return graph, [*map(recorder.value, tensors)], own


class _Unpack(functools.partial[Any]):
    """A hook of the door's own. `number` is that of its checkpoint."""

    number: int | None = None


class Reruns:
    """The `code` of one step, and when each is `due`, in the order of the backward pass."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.has_hooks = recorder, False
        self.code: dict[int, Checkpoint | Tried] = {}
        self.due: list[Due] = []
        self.callbacks = 0
        """How many the backward pass has recorded so far."""
        self.arrivals: dict[int, list[bool]] = {}
        """For each argument and each of autograd's passes that gives it a gradient: whether that is an inner one."""
        self._trials: list[Tried] = []
        self._reaches, self._reach = dict[Any, Reach](), Reach()
        self._unpacked: dict[int, int] = {}
        """What hooks have lately given for saved values."""
        self._undo: Undo | None = None
        self._mode: Any = None
        self._stop: int | None = None
        """After how many calls the model has last saved a tensor, if a checkpoint around it stops early."""

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Hooks for saved tensors that are set around the model stay as they are. A checkpoint there is not ours."""
        pack, unpack = _current_hooks()
        stops_early = getattr(_frame_of(pack), "early_stop", False)

        def keep(x: Tensor) -> Tensor:
            if stops_early and not self.recorder.is_backward:
                self._stop = len(self.recorder.calls)
            return x.detach()

        if _is_of_a_checkpoint(pack):
            pack, unpack = keep, _Unpack(lambda x: x)
        with saved_tensors_hooks(pack, unpack) if pack else contextlib.nullcontext():
            yield

    def check_stop(self, effects: Sequence[int], returned: Any) -> None:
        """PyTorch may leave out the end of the model's second run, and a step cannot. So no state may change there."""
        if self._stop is None:
            return
        changed = set(effects).difference(x.alias.value for x in tensors_in(returned).values() if type(x) is Lazy)
        for call, line in zip(self.recorder.calls[self._stop :], self.recorder.sources[self._stop :]):
            if not changed.isdisjoint(call.results):
                what = "a checkpoint around the model may stop before this change of state, and a sharded model cannot"
                raise Error(f"{what}; pass early_stop=False", str(line))

    @contextlib.contextmanager
    def foreseeing(self, reaches: dict[Any, Reach], mode: Any) -> Iterator[None]:
        """Around the recording of the backward pass, by this `mode` for torch functions. No write outlasts it."""
        self._reaches, self._mode, writes = reaches, mode, len(self.recorder.writes)
        try:
            yield
        finally:
            for write in reversed(self.recorder.writes[writes:]):
                write.alias.value = write.old
            if self._undo:
                self._undo.close()
            self._reaches, self._mode, self._undo = {}, None, None

    def note_hooks(self) -> None:
        """Before each call. Hooks for saved tensors that the model has just set give way to the door's own."""
        pack, unpack = _current_hooks()
        if pack is not None and type(unpack) is not _Unpack:
            _stack._pop_saved_tensors_default_hooks()
            if frame := _frame_of(pack):
                self.code[number := len(self.code)] = Checkpoint(frame, len(self.recorder.calls))
                pack, unpack = functools.partial(self._pack, number), _Unpack(self._unpack, number)
                unpack.number = number
            else:
                pack, self.has_hooks = functools.partial(self._pack_by, pack), True
                unpack = _Unpack(self._unpack_by, unpack, innermost_line())
            _stack._push_saved_tensors_default_hooks(pack, unpack)
        at = getattr(unpack, "number", None)
        self.recorder.region = 0 if at is None or self.recorder.is_backward else at + 1

    def note_gradient(self, argument: int) -> None:
        self.arrivals.setdefault(argument, []).append(bool(self._trials))

    def reach(self) -> Reach:
        """Of the node that is running. One of an inner pass has that of the node which makes the pass."""
        self._reach = self._reaches.get(torch._C._current_autograd_node(), self._reach)
        return self._reach

    def tried(self, function: Callable[[], Any], line: SourceLine, reached: Any, gradients: Any = ()) -> Any:
        """Makes the trial run of a function, which uses what is `reached`."""
        self._undo = self._undo or Undo()
        self._undo.watch(reached)
        code = self.code[number := len(self.code)] = Tried(function, line)
        self.due.append(Due(number, self.callbacks, self.reach(), values := list[int | None]()))
        self._trials.append(code)
        code.given(gradients)
        is_on = self._mode in torch.overrides._get_current_function_mode_stack()  # It is off in an inner pass.
        with contextlib.nullcontext() if is_on else self._mode:
            returned = code.call(self.recorder)
        values += _values(self.recorder, returned)
        self._trials.pop()
        return returned

    def hook(self, hook: Hook) -> Hook:
        """What is called for a hook that the model puts on a tensor. One of a trial run is left to the real run."""
        if not self._trials:
            return hook
        (hooks := self._trials[-1].hooks).append(None)
        return functools.partial(lambda at, gradient: hooks[at](gradient), len(hooks) - 1)  # type: ignore[misc]

    def inner_pass(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._trials:
            return function(*args, **kwargs)
        graph, values, leaves = (code := self._trials[-1]).described(self.recorder, (args, kwargs))
        returned = function(*args, **kwargs)
        found = tree_map_only(Tensor, self._as_it_is, (returned, [x.grad for x in leaves]))
        code.inner.append(Inner(graph, values, *code.given(found)))
        return returned

    def keep_what_is_due(self, due: list[Due]) -> None:
        """Checkpoints take their inputs out of autograd's graph."""
        for one in due:
            if isinstance(code := self.code[one.number], Checkpoint):
                with self.recorder:
                    code.inputs = [*map(twin, code.unpacked())]
        self.due, self.code = due, {one.number: self.code[one.number] for one in due}

    def _as_it_is(self, x: Tensor) -> Tensor:
        return self.recorder.tensor(self.recorder.value(x), self.recorder.alias_of(x).form)

    def _pack(self, number: int, x: Tensor) -> tuple[int, Form]:
        checkpoint: Any = self.code[number]
        checkpoint.saved.append(self.recorder.value(x))
        checkpoint.span = range(checkpoint.span.start, len(self.recorder.calls))
        return len(checkpoint.saved) - 1, self.recorder.alias_of(x).form

    def _unpack(self, number: int, packed: tuple[int, Form]) -> Tensor:
        checkpoint: Any = self.code[number]
        if (task := torch._C._current_graph_task_id()) not in checkpoint.given:
            if self._mode is not None:
                self._unpacked = {}
                checkpoint.inputs = checkpoint.unpacked()  # A checkpoint around this one is due first.
                checkpoint.given[task] = checkpoint.foresee(self.recorder, self._unpacked)
                self.due.append(Due(number, self.callbacks, self.reach(), checkpoint.given[task]))
            elif self.recorder.is_backward:  # The record of the backward pass was known.
                checkpoint.given[task] = checkpoint.saved
            else:  # The model takes a gradient itself.
                checkpoint.given[task] = checkpoint.run(self.recorder)
        elif self._mode is not None:
            self._widen(number)
        self._unpacked[checkpoint.saved[packed[0]]] = value = checkpoint.given[task][packed[0]]
        return self.recorder.tensor(value, packed[1])

    def _widen(self, number: int) -> None:
        """Any of a checkpoint's nodes makes it run."""
        at = next(at for at in reversed(range(len(self.due))) if self.due[at].number == number)
        self.due[at] = self.due[at]._replace(reach=Reach(*map(int.__or__, self.due[at].reach, self.reach())))

    def _pack_by(self, pack: Callable[[Tensor], Any], x: Tensor) -> tuple[int, Any]:
        return self.recorder.value(x), pack(x)

    def _unpack_by(self, unpack: Callable[[Any], Tensor], line: SourceLine, packed: tuple[int, Any]) -> Tensor:
        function = functools.partial(unpack, packed[1])
        x = function() if self._mode is None else self.tried(function, line, function)
        self._unpacked[packed[0]] = self.recorder.value(x)
        return x


@contextlib.contextmanager
def stopping_afterwards() -> Iterator[None]:
    """A checkpoint around the model stops its second run once the step has saved its tensors. The step ends first."""
    (pack, unpack), stops = _current_hooks(), []

    def keep(x: Tensor) -> Any:
        try:
            return pack(x)
        except _StopRecomputationError as stop:
            return stops.append(stop)

    with saved_tensors_hooks(keep, unpack) if _is_of_a_checkpoint(pack) else contextlib.nullcontext():
        yield
    if stops:
        raise stops.pop()


def _current_hooks() -> tuple[Any, Any]:
    """Those that pack and unpack saved tensors, or two times None."""
    return _stack._top_saved_tensors_default_hooks(False) or (None, None)


def _is_of_a_checkpoint(pack: Any) -> bool:
    """In its first run or its second."""
    return getattr(pack, "__module__", "") == torch.utils.checkpoint.__name__


def _frame_of(pack: Any) -> Any:
    """PyTorch's state of the checkpoint whose hook this is, if it is one."""
    is_first_run = getattr(pack, "__qualname__", "").startswith("_checkpoint_hook.")
    return inspect.getclosurevars(pack).nonlocals["frame"] if is_first_run else None


def _values(recorder: Recorder, returned: Any) -> list[int | None]:
    return [recorder.value(x) if isinstance(x, Tensor) else None for x in tree_leaves(returned)]
