"""Joins a rank's two passes to PyTorch's autograd.

One function gives all outputs, and its backward pass is the planned one. An output that was computed from others then
passes through a `_Link`, which tells autograd so. That matters only to a caller who asks for the gradient at one of
those others, such as a hidden state. The backward pass then runs in pieces, from each output to the next.
"""

from __future__ import annotations

import functools
import graphlib
import itertools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from dtensor_dialect.errors import Error
from dtensor_dialect.sharding import Sharding
from dtensor_lower.torch._outside import as_excerpt, is_whole
from dtensor_lower.torch._placements import MeshAxes, nearest_spec, placements_of, sharding_of, spec_of_tensor, whole_of
from dtensor_lower.torch._planning.gathering import shards_of
from dtensor_lower.torch._recording.callbacks import Callback
from dtensor_lower.torch._recording.calls import Form, Kernel
from dtensor_lower.torch._recording.lazy import Alias
from dtensor_lower.torch._recording.reach import Reach, bits
from dtensor_lower.torch._running.again import Again
from dtensor_lower.torch._running.argument_hooks import expect_only, hide_absence
from dtensor_lower.torch._running.executable import Executable, Variant
from dtensor_lower.torch._running.local import CALL_BACK

if TYPE_CHECKING:
    from dtensor_lower.torch._running.forward import ShardedForward


@dataclass(eq=False)
class Run:
    """One call of a step. `placements` has those of each output that is a DTensor, and `roots` each root's output."""

    executable: Executable
    mesh: DeviceMesh
    axes: MeshAxes
    forms: Sequence[Form]
    placements: Sequence[Sequence[Placement] | None]
    roots: Mapping[int, int]
    written: frozenset[int]
    peers: ShardedForward
    compiler: Any = None
    gathered: dict[int, Tensor] | None = None
    """If the ranks use different parameters: the split arguments, whole."""
    callbacks: Sequence[Callback] = ()
    again: Again | None = None
    arrivals: Mapping[int, Sequence[bool]] = field(default_factory=dict)
    """As in `Reruns`."""
    reach: Reach = field(default_factory=Reach)
    """Of the backward pass that is running."""
    nested: Callable[..., Any] | None = None
    """Calls a function of the model's with these tensors, as a step of its own."""
    _called: dict[int, tuple[list[Tensor], Any]] = field(default_factory=dict)
    """While the backward pass runs in pieces: the operands and results of each callback."""
    _dropped: set[tuple[int, int]] = field(default_factory=set)
    _sharing: list[tuple[dict[int, tuple[Tensor, int]], Callable[[], str]]] = field(default_factory=list)
    """Groups of outputs that have gradients and share memory, with their versions, and the line that takes a view."""
    _watched: dict[int, tuple[weakref.ref[Tensor], dict[int, Any]]] = field(default_factory=dict)
    """The roots that others were computed from: each one's tensor and its hooks."""

    def outputs(self, arguments: Sequence[Tensor]) -> list[Tensor]:
        if not all(x.is_leaf for x in arguments):  # Autograd must not enter a history that no gradient reaches.
            reached = self.executable.reached_from(Variant(tuple(self.roots)))
            arguments = [x if x.is_leaf or at in reached else x.detach() for at, x in enumerate(arguments)]
        outputs = list(_Step.apply(self, *arguments))
        step = next((x.grad_fn for x in outputs if x.grad_fn), None)
        waiting = {root: self.sources(root) for root in self.roots if step}
        for root in graphlib.TopologicalSorter(waiting).static_order():
            if sources := waiting[root]:
                at, earlier = self.roots[root], (outputs[self.roots[source]] for source in sources)
                outputs[at] = _Link.apply(step, root, sources, outputs[at], *earlier)
        return outputs

    def share(
        self, outputs: list[Tensor], base: Tensor | int, views: Mapping[int, Alias], line: Callable[[], str]
    ) -> None:
        """Makes these outputs views of an argument or of an output. Each keeps its own history."""
        if isinstance(base, int):  # A copy, since the backward pass may need the output as it is.
            form = self.forms[base]
            base = outputs[base].new_empty_strided(form.shape, form.strides).copy_(outputs[base].detach())
        elif isinstance(base, DTensor):
            for at, alias in views.items():
                if not is_whole(base) or isinstance(outputs[at], DTensor):
                    outputs[at] = as_excerpt(outputs[at], base, alias.view_of)
            if not is_whole(base):
                return
            base = base._local_tensor
        group = {}
        for at, alias in views.items():
            if isinstance(x := outputs[at], DTensor):
                continue
            if x.requires_grad:
                x.data = alias.view_of(base.detach())
                group[at] = x.detach(), x._version
            else:
                outputs[at] = alias.view_of(base.detach())
        self._sharing += [(group, line)] * (len(group) > 1)

    def _check_unchanged(self, used: Sequence[int]) -> None:
        """A write to one output does not change the history of another that shares its memory."""
        for group, line in self._sharing:
            written = {at for at, (x, version) in group.items() if x._version != version}
            if any(written - {at} for at in used if at in group):
                raise Error(
                    "this output shares its memory with another, and one was changed in place; clone it", line()
                )

    def sources(self, root: int) -> tuple[int, ...]:
        """The roots that this one was computed from, with none in between that the caller has."""
        direct = self.executable.program.sources_of_gradients.get(root, set())
        return tuple(
            sorted({one for other in direct for one in ([other] if other in self.roots else self.sources(other))})
        )

    def watch(self, outputs: Sequence[Tensor]) -> None:
        """`outputs` are the objects that the caller gets."""
        for root in {source for other in self.roots for source in self.sources(other)}:
            if (x := outputs[self.roots[root]]).requires_grad:
                x.register_hook(id).remove()  # so that it has its dictionary of hooks
                self._watched[root] = weakref.ref(x), x._backward_hooks

    @property
    def cut(self) -> frozenset[int]:
        """The roots at which the running backward pass must stop. `autograd.grad` does not say where it looks."""
        is_watched = not torch.autograd._is_checkpoint_valid() or any(
            hooks or getattr(tensor(), "retains_grad", False) for tensor, hooks in self._watched.values()
        )
        return frozenset(self._watched if is_watched else ())

    def public(self, at: int, shard: Tensor) -> Tensor:
        placements = self.placements[at]
        return shard if placements is None else _as_dtensor(shard, self.forms[at], self.mesh, placements)

    def backward(
        self, wanted: Variant, inputs: list[Tensor], cotangents: Mapping[int, Tensor], arguments: Mapping[int, Tensor]
    ) -> tuple[Variant, list[Any]]:
        """Gives the variant that has run, and its results. `inputs` are the saved tensors."""
        if torch.is_grad_enabled():
            raise RuntimeError("a sharded model has no second derivative, so create_graph=True is not supported")
        try:
            self._check_unchanged([self.roots[root] for root in cotangents])
            self.run_again(0)
        except Exception as failure:
            self.peers.tell_of(failure)
            raise
        for root, x in cotangents.items():
            if (placements := self.placements[self.roots[root]]) is None:
                inputs.append(whole_of(x))
            else:
                x = x if isinstance(x, DTensor) else DTensor.from_local(x, self.mesh)
                inputs.append(x.redistribute(placements=placements).to_local())
        variant, carried = self.peers.variant(self, wanted, arguments)
        inputs += carried
        before = CALL_BACK.set(functools.partial(self._call_back, bool(variant.cut)))
        try:
            results = self.executable.backward(variant).run(inputs, None if self.callbacks else self.compiler)
        finally:
            CALL_BACK.reset(before)
        # Last, since it waits for the device.
        self.peers.compare_losses([x for x in cotangents.values() if not isinstance(x, DTensor)])
        return variant, results

    def finish(self, variant: Variant, shards: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """The gradients that are there, by argument. A hook may refer to an output, and so to this very run."""
        reached = self.executable.reached_from(variant._replace(dropped=frozenset(self._dropped)))
        self._called, self._dropped = {}, set()
        self.run_again(math.inf)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self.callbacks, self.again = (), None
        return {at: x for at, x in zip(self.executable.program.gradients, shards) if at in reached}

    def run_again(self, callbacks: float) -> None:
        if self.again:
            self.again.run(self.reach, callbacks)

    def _call_back(
        self, is_cut: bool, kernel: Kernel, used: Sequence[bool], shardings: Sequence[Sharding], shards: Any
    ) -> Any:
        """The code gets copies, since it may keep them or write to them."""
        number, now, operands = kernel.given["number"], self.executable.mover.now, []
        for form, sharding, x in zip(kernel.operands, shardings, shards):
            spec = nearest_spec(sharding, form.shape, self.axes)
            x = now(form, sharding, sharding_of(spec, self.axes))(x).clone(memory_format=torch.contiguous_format)
            operands.append(_as_dtensor(x, form, self.mesh, placements_of(spec, self.axes)) if any(spec) else x)
        found = [torch.zeros((), dtype=torch.float32, device="cpu"), *self._once(number, operands, is_cut)]
        found += [None] * (len(kernel.results) - len(found))
        self._dropped.update((number, at) for at, x in enumerate(found) if x is None)
        results = []
        for (form, x), sharding in zip(itertools.compress(zip(kernel.results, found), used), shardings[len(shards) :]):
            x = torch.zeros((), dtype=form.dtype, device=form.device).expand(form.shape) if x is None else x
            has = sharding_of(spec_of_tensor(x, self.axes), self.axes)
            results.append(now(form, has, sharding)(*shards_of([x])))
        return results if results[1:] else results[0]

    def _once(self, number: int, operands: list[Tensor], is_cut: bool) -> Sequence[Tensor | None]:
        """A backward pass that runs in pieces repeats some of them."""
        assert self.nested
        callback = self.callbacks[number]
        if not self.reach.covers(callback.reach):
            return []
        self.run_again(number)
        if number not in self._called:
            seen = [x.clone() for x in operands if is_cut]
            self._called[number] = seen, self.nested(callback.function, *operands)
        elif not all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in zip(self._called[number][0], operands)):
            what = "this function would get its gradient in parts, since one is asked for at an output before it"
            raise Error(f"{what}; return its input from the model too", callback.line)
        return (self._called[number] if is_cut else self._called.pop(number))[1]


def _as_dtensor(shard: Tensor, form: Form, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    return DTensor.from_local(shard, mesh, placements, shape=torch.Size(form.shape), stride=form.dense().strides)


def _asked_for(step: Any, values: Sequence[int]) -> int:
    """The `bits` of the arguments whose gradients the running pass wants, as with `autograd.grad`."""

    def is_wanted(node: Any) -> bool:
        try:
            return node is not None and torch._C._will_engine_execute_node(node)
        except RuntimeError:  # which it raises for a leaf whose gradient is returned
            return True

    if torch.autograd._is_checkpoint_valid():
        return -1
    return bits((), (value for value, (node, _) in zip(values, step.next_functions) if is_wanted(node)))


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Run, *arguments: Tensor) -> Any:
        executable, count = run.executable, len(run.forms)
        shards = [x._local_tensor if isinstance(x, DTensor) else x for x in arguments]
        while run.gathered:
            at, shards[at] = run.gathered.popitem()
        for at in run.written if run.roots else ():  # The backward pass may need the old value.
            shards[at] = shards[at].clone()
        values = executable.forward.run(shards, run.compiler)
        # Autograd forbids writing to a view that is made here, and `detach` gives none.
        outputs = [run.public(at, x.detach()) for at, x in enumerate(values[:count])]
        ctx.run, ctx.trained = run, {at: arguments[at] for at in executable.program.gradients}
        ctx.versions = {at: x._version for at, x in ctx.trained.items() if x.ndim > 1 and at not in run.written}
        ctx.save_for_backward(*(x.clone() if x.is_inference() else x for x in values[count:]))
        ctx.mark_non_differentiable(*[x for at, x in enumerate(outputs) if at not in run.roots.values()])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor | None) -> Any:
        run, saved = ctx.run, list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()
        with torch._C.DisableTorchFunctionSubclass():
            if any(ctx.trained[at]._version != version for at, version in ctx.versions.items()):
                raise RuntimeError("a tensor that the backward pass needs has been modified by an inplace operation")
        cotangents = {root: x for root, at in run.roots.items() if (x := of_outputs[at]) is not None}
        run.reach = Reach(bits(cotangents), _asked_for(ctx, run.executable.program.recorded))
        variant, shards = run.backward(Variant(tuple(cotangents), run.cut), saved, cotangents, ctx.trained)
        gradients = run.peers.gradients(variant, ctx.trained, run.finish(variant, shards))
        for at, x in ctx.trained.items():
            if at not in gradients:
                hide_absence(x)
            elif any(arrivals := run.arrivals.get(run.executable.program.recorded[at], ())):
                expect_only(x, None if arrivals[1:] else gradients[at])
        return None, *map(gradients.get, range(len(run.executable.schedule.arguments)))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Any, root: int, sources: tuple[int, ...], x: Tensor, *_: Tensor) -> Tensor:
        ctx.step, ctx.root, ctx.sources = step, root, sources
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        run, arrived = ctx.step.run, [None] * len(ctx.sources)
        if gradient is not None and (cut := run.cut):
            variant, run.reach = Variant((ctx.root,), cut, ctx.sources), Reach(bits([ctx.root]), bits(ctx.sources))
            _, shards = run.backward(variant, list(ctx.step.saved_tensors), {ctx.root: gradient}, {})
            run.run_again(math.inf)
            arrived = [x if x is None else run.public(run.roots[root], x) for root, x in zip(ctx.sources, shards)]
        return None, None, None, gradient, *arrived
