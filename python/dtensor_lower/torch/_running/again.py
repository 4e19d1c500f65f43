"""Runs the code of checkpoints and their like in the real backward pass, where PyTorch would run it.

It runs on lazy tensors, and its calls are added to the step's record. If it gives other values than were foreseen, the
planned pass would be wrong, and that is an error. Only its side effects are computed, as far as possible from tensors
that the forward pass has left. So a batch norm updates its statistics again, and no convolution is repeated for that.
"""

from __future__ import annotations

import copy
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dtensor_dialect.errors import Error
from dtensor_lower.torch._placements import own_part
from dtensor_lower.torch._recording.capture import Captured, Capturer, recording
from dtensor_lower.torch._recording.dispatch import Recorder
from dtensor_lower.torch._recording.lazy import Lazy, become, referenced
from dtensor_lower.torch._recording.program import RESHAPES, SAME_ELEMENTS
from dtensor_lower.torch._recording.reach import Reach
from dtensor_lower.torch._recording.reruns import Due, Hook, Inner, Tried
from dtensor_lower.torch._running.inputs import version_of


class Again:
    """Of one step. It is made before the step runs, and then told what that has `left`."""

    def __init__(self, captured: Captured, splits_draws: bool) -> None:
        reruns, record = captured.reruns, captured.passes.record
        self._code, self._due, self._live = reruns.code, reruns.due, captured.passes.live
        self._splits_draws = splits_draws
        self.recorder = recorder = reruns.recorder
        recorder.calls, recorder.forms, recorder.sources = [*record.calls], [*record.forms], [*record.sources]
        self._ranks, self._arguments = recorder.surroundings, recorder.arguments
        self._done, self._task = set[int](), -1
        self._same: dict[int, int] = {}
        """For each value, the first that is computed in the same way."""
        self._firsts, self._makers, self._numbered = dict[Hashable, int](), dict[int, int](), 0
        self._held: list[tuple[int, Callable[[], Tensor | None], int]] = []
        """Real tensors, each with the value that it has while it keeps its version."""
        self._real, self._values = dict[int, Tensor](), dict[int, int]()
        """While code runs: the tensors that are still good by their values, and the values by the tensors' `id`."""
        for value, x in self._arguments.items():
            if recorder.aliases[id(x)].value != value:
                self._hold(value, x.detach().clone())
        for value, x in recorder.read:
            self._hold(value, x)

    def left(self, values: Sequence[int], outputs: Sequence[Tensor], returned: set[int]) -> None:
        """The caller may drop what the model has `returned`, such as logits. A history would keep this very object."""
        for x in self._arguments.values():
            self._hold(self.recorder.aliases[id(x)].value, x)
        for value, x in zip(values, outputs):
            self._held.append((value, weakref.ref(x), version_of(x)))
            if id(x) not in returned:
                self._hold(value, x.detach())

    def run(self, reach: Reach, callbacks: float) -> None:
        """What is due in a pass of this `reach`, once so many callbacks have been called."""
        if self._task != (task := torch._C._current_graph_task_id()):
            self._done, self._task = set(), task
        now = {at: x for at, x in enumerate(self._due) if x.callbacks <= callbacks and reach.covers(x.reach)}
        if due := [x for at, x in now.items() if at not in self._done]:
            self._done.update(now)
            recorder, aliases = self.recorder, self.recorder.aliases
            recorder.surroundings, recorder.aliases, recorder.made, recorder.writes = self, dict(aliases), [], []
            try:
                with torch._C.DisableTorchFunctionSubclass():
                    self._run(due)
            finally:
                recorder.surroundings, recorder.aliases, recorder.arguments = self._ranks, aliases, self._arguments
                self._real, self._values = {}, {}

    def computed(self, recorder: Recorder, values: Sequence[int]) -> list[Tensor]:
        """From the nearest tensors that are at hand."""
        self._number()
        values = [self._same.get(x, x) for x in values]
        todo, needed = list(values), dict[int, Any]()
        while todo:
            if (x := todo.pop()) not in self._real and (at := self._makers.get(x, -1)) not in needed:
                kernel = recorder.calls[at].kernel
                if at < 0 or (self._splits_draws and kernel.name == "draw" and not kernel.get("is_whole")):
                    cause = "a tensor that has been changed" if at < 0 else "random numbers that were drawn in shards"
                    raise recorder.error(f"this code runs again in the backward pass, and keeps what needs {cause}")
                operands = tuple([self._same.get(x, x) for x in recorder.calls[at].operands])
                needed[at] = recorder.calls[at]._replace(operands=operands)
                todo += operands
        part = copy.copy(recorder)
        part.calls, part.sources = [needed[at] for at in sorted(needed)], [part.sources[at] for at in sorted(needed)]
        part.arguments = self._real
        return self._ranks.computed(part, values)

    def of_first(self, drawn: Tensor) -> Tensor:
        return self._ranks.of_first(drawn)

    def _hold(self, value: int, x: Tensor) -> None:
        self._held.append((value, lambda: x, version_of(x)))

    def _run(self, due: Sequence[Due]) -> None:
        recorder = self.recorder
        good = [(value, x) for value, get, seen in self._held if (x := get()) is not None and version_of(x) == seen]
        recorder.arguments = {value: x for value, x in good if value in self._arguments}
        self._number()
        self._real = {self._same.get(value, value): x for value, x in good}
        self._values = {id(x): self._same.get(value, value) for value, x in good}
        for x in self._arguments.values():  # It may have been changed since.
            recorder.aliases[id(x)].value = len(recorder.forms)
            recorder.arguments[len(recorder.forms)] = x
            recorder.forms.append(recorder.aliases[id(x)].form)
        for one in due:
            recorder.source = (code := self._code[one.number]).line
            with recording(), torch._C._DisableAutocast(), recorder, Capturer(recorder, _Real(self, code)) as mode:
                found = code.run(recorder)
            self.check(len(found) == len(one.values) and mode.reruns.is_complete)
            pairs = [pair for pair in zip(one.values, found) if isinstance(code, Tried) or pair[0] in self._live]
            self.check(*map(self.are_same, *zip(*pairs)) if pairs else ())
            del mode
        gc.collect(0)
        self._take_effect(referenced(recorder.made, self._code.values()))

    def _take_effect(self, escaped: list[Lazy]) -> None:
        recorder, changed = self.recorder, {write.alias for write in self.recorder.writes}
        written = {id(x): x for x in recorder.arguments.values() if recorder.aliases.get(id(x)) in changed}
        if not (tensors := [*written.values(), *escaped]):
            return
        values = [*map(recorder.value, tensors)]
        for x, value, real in zip(tensors, values, self.computed(recorder, values)):
            if type(x) is not Lazy:
                x.detach().copy_(own_part(real, x.device_mesh, x.placements) if isinstance(x, DTensor) else real)
            elif x.requires_grad:
                with torch.enable_grad():
                    become(x, _WithoutHistory.apply(str(recorder.source), real.detach().requires_grad_()))
            else:
                become(x, real.detach())
            self._held.append((value, weakref.ref(x), version_of(x)))

    def check(self, *conditions: bool) -> None:
        if not all(conditions):
            what = "this code runs again in the backward pass, and then computes something else than was planned"
            advice = "keep what it uses unchanged until then, with the random state, or pass that as an argument"
            raise Error(f"{what}; {advice}", str(self.recorder.source))

    def are_same(self, a: Any, b: Any) -> bool:
        self._number()
        return self._same.get(a, a) == self._same.get(b, b)

    def _number(self) -> None:
        """Takes in the arguments and calls that are new. Constants, as of `torch.tensor`, go by their elements."""
        recorder, same = self.recorder, self._same
        for value in recorder.arguments.keys() - same.keys():
            x, key = recorder.arguments[value], None
            if value in recorder.constants:
                with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
                    key = x.shape, x.dtype, x.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            same[value] = self._firsts.setdefault(key, value) if key else self._values.setdefault(id(x), value)
            self._real.setdefault(same[value], x)
        for at, call in enumerate(recorder.calls[self._numbered :], self._numbered):
            kernel, operands = call.kernel, [same.get(x, x) for x in call.operands]
            text = repr(kernel.results) if kernel.name in RESHAPES else kernel.text
            is_copy = kernel.name in SAME_ELEMENTS
            first = operands[0] if is_copy else self._firsts.setdefault((text, *operands), call.first)
            same.update(zip(call.results, itertools.count(first)))
            self._makers.update(dict.fromkeys(call.results, at))
        self._numbered = len(recorder.calls)


class _Real:
    """Stands for `Reruns` in the real run of some code."""

    def __init__(self, again: Again, code: Any) -> None:
        self._again, self._code, self._is_tried = again, code, isinstance(code, Tried)
        self._inner: Iterator[Inner] = iter(code.inner if self._is_tried else ())
        self._places = iter(range(len(code.hooks) if self._is_tried else 0))

    @property
    def is_complete(self) -> bool:
        return next(self._inner, None) is None and next(self._places, None) is None

    def note_hooks(self) -> None:
        """Checkpoints inside are left to PyTorch, since no backward pass gets to them."""

    def hook(self, hook: Hook) -> Hook:
        if self._is_tried:
            self._again.check((at := next(self._places, -1)) >= 0)
            self._code.hooks[at] = hook
        return hook

    def inner_pass(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Its ops are in the plan, and its Python code is due by itself."""
        if not self._is_tried:
            return function(*args, **kwargs)
        graph, values, leaves = self._code.described(self._again.recorder, (args, kwargs))
        tried: Any = next(self._inner, None)
        self._again.check(tried and (graph, len(values)) == (tried.graph, len(tried.values)))
        self._again.check(*map(self._again.are_same, values, tried.values))
        for x, gradient in zip(leaves, tried.gradients):
            x.grad = gradient
        return tried.returned


class _WithoutHistory(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, line: str, x: Tensor) -> Tensor:
        ctx.line = line
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        raise Error("a checkpoint made this tensor when it ran again, so no gradient passes through it", ctx.line)
