"""What takes the place of a sharded model's `forward`."""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.distributed.tensor import DTensor, Placement

from dtensor_dialect.errors import Error
from dtensor_lower.torch._parameters import accept_whole_tensors
from dtensor_lower.torch._placements import Spec, placements_of, spec_of_tensor, whole_of
from dtensor_lower.torch._planning.gathering import reading, shards_of
from dtensor_lower.torch._planning.kept_plans import StepPlanner
from dtensor_lower.torch._planning.steps import Schedule
from dtensor_lower.torch._recording.boundary import Boundary, step_of, whole_outputs
from dtensor_lower.torch._recording.calls import replaced
from dtensor_lower.torch._recording.capture import Captured, Capturer, Known, line_of
from dtensor_lower.torch._recording.dispatch import Recorder
from dtensor_lower.torch._recording.lazy import IS_RECORDING, become, in_reach
from dtensor_lower.torch._recording.program import Program, digest_of
from dtensor_lower.torch._recording.reruns import stopping_afterwards
from dtensor_lower.torch._running.again import Again
from dtensor_lower.torch._running.autograd import Run
from dtensor_lower.torch._running.executable import Executable, Variant
from dtensor_lower.torch._running.inputs import Checksums, sketch, with_a_spec, with_true_shapes
from dtensor_lower.torch._running.ranks import Disagreement, Ranks
from dtensor_lower.torch._structure import replaced_in, tensors_in, with_inputs
from dtensor_lower.torch._superseded import Superseded

_ROUNDING = 1e-2
"""By how much of its norm the gradient of an output may differ between ranks."""


class Ready:
    """A step of one shape. It has an executable once the ranks have agreed on it."""

    def __init__(self, program: Program, boundary: Boundary) -> None:
        self.program, self.boundary = program, boundary
        self.executable: Executable | None = None
        self.made_for: object = None
        """The plan that the executable follows, where that may change."""
        self.placements: list[Sequence[Placement] | None] = []
        self.digest = digest_of((program.digest, [argument.spec for argument in boundary.arguments], boundary[1:]))


class Recorded(NamedTuple):
    """`tensors` are the step's arguments, and `inputs` the objects that the model was called with."""

    captured: Captured
    ready: Ready
    tensors: list[Tensor]
    seed: Tensor | None
    inputs: Any
    drawn: set[bytes]


class Entry:
    """A module's `forward`. Called from another module's, it is the one that it was."""

    def __init__(self, sharded: ShardedForward, unsharded: Callable[..., Any]) -> None:
        self.sharded, self.unsharded = sharded, unsharded
        functools.update_wrapper(self, unsharded, updated=())  # Libraries inspect its signature.

    @torch.compiler.disable(recursive=False)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if IS_RECORDING.get():
            return self.unsharded(*args, **kwargs)
        return self.sharded.step(self.unsharded, args, kwargs, get_eval_frame_callback())


class ShardedForward:
    """Each call runs the model's code to record the step, and then runs this rank's part of it.

    All ranks compute one batch together, so they must record the same step from the same plain tensors.
    """

    splits_draws = True

    def __init__(self, model: torch.nn.Module, planner: StepPlanner, ranks: Ranks) -> None:
        self.model, self.unsharded, self.planner, self.ranks = model, model.forward, planner, ranks
        self.has_drawn = False
        """Whether a step has drawn random numbers."""
        self.outer_draws: set[bytes] | None = None
        """Set while a backward pass calls the model's code, to the states at which its step has drawn."""
        self._known, self._checksums = Known(), Checksums()

    def install(self) -> None:
        """A submodule may be called by itself too, as `generate` calls an encoder."""
        accept_whole_tensors(self.model)
        for module in self.model.modules():
            if module is self.model or next(module.parameters(), None) is not None:
                module.forward = Entry(self, self.unsharded if module is self.model else module.forward)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedForward:
        """A copy of the model shares the plans and the process groups."""
        twin = memo[id(self)] = copy.copy(self)
        twin.model, twin.unsharded = copy.deepcopy((self.model, self.unsharded), memo)
        twin.has_drawn = False
        return twin

    @torch.compiler.disable
    def step(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], compiler: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # which is for the code around the model
            return self._step(forward, args, kwargs, compiler)

    def _nested(self, drawn: set[bytes], function: Callable[..., Any], *tensors: Tensor) -> Any:
        self._checksums.trust(tensors)
        self.outer_draws = drawn
        try:
            return self.step(function, tensors, {}, None)
        finally:
            self.outer_draws = None

    def _hook(self, drawn: set[bytes], hook: Callable[..., Any], gradient: Tensor | None) -> Tensor | None:
        """Of the model's own, on one of its outputs. Like the others it gets a whole tensor."""
        if gradient is None:
            return None
        new = self._nested(drawn, hook, whole := whole_of(gradient).clone())
        new = whole if new is None else new
        return DTensor.from_local(new, self.ranks.mesh) if isinstance(gradient, DTensor) else new

    def _step(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], compiler: Any) -> Any:
        buffers = [(module._buffers, dict(module._buffers)) for module in self.model.modules() if module._buffers]
        try:
            try:
                recorded = self._record(forward, args, kwargs)
            except Exception as failure:
                self.tell_of(failure)
                raise
            executable, gathered = self.agree(recorded)
        except Exception:
            for own, before in buffers:  # The model may have put lazy tensors in their place.
                own.update(before)
            raise
        ready, forms = recorded.ready, [output.form for output in recorded.captured.outputs]
        roots, written = ready.boundary.roots, frozenset(ready.boundary.updates.values())
        run = Run(
            executable, self.ranks.mesh, self.planner.mesh, forms, ready.placements, roots, written, self, compiler
        )
        run.gathered, run.callbacks = gathered, recorded.captured.callbacks
        run.again = Again(recorded.captured, self.splits_draws) if recorded.captured.reruns.due else None
        run.nested = functools.partial(self._nested, recorded.drawn)
        run.arrivals = recorded.captured.reruns.arrivals
        with stopping_afterwards():
            returned = self._finish(recorded, run, run.outputs(recorded.tensors))
        for op, given in recorded.captured.assertions:
            op(**replaced(given, DTensor, DTensor.full_tensor))
        return returned

    def _record(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Recorded:
        mesh, device = self.planner.mesh, self.ranks.device
        split = [x for x in tensors_in((args, kwargs)).values() if isinstance(x, DTensor)]
        true = with_true_shapes(self.ranks, split) if split else {}
        inputs = with_inputs(args, kwargs, lambda x: with_a_spec(true.get(id(x), x), mesh).to(device))
        for name, x in itertools.islice(self.model.named_parameters(), 1):
            self.check(name, x)
        recorder = Recorder(self, self.outer_draws or ())
        captured = Capturer(recorder).capture(forward, *inputs, self._known)
        self.has_drawn |= recorder.draws.has_drawn
        kinds = whole_outputs(captured, self.model, inputs, bool(split), self.planner.whole_outputs)
        placed = [x._spec if isinstance(x, DTensor) else None for x in recorder.arguments.values()]
        key = captured.outputs, kinds, *[spec and spec.placements for spec in placed]
        if (ready := captured.passes.made.get(key)) is None:
            spec_of = functools.partial(spec_of_tensor, mesh=mesh)
            step = step_of(captured, recorder, self.model, self.planner.optimizer_states, kinds, spec_of)
            ready = captured.passes.made[key] = Ready(*step)
        tensors = [recorder.arguments[value] for value in ready.program.recorded]
        for argument, x in zip(ready.boundary.arguments, tensors):
            self.check(argument.name, x)
        draws = recorder.draws
        return Recorded(captured, ready, [with_a_spec(x, mesh) for x in tensors], draws.seed, inputs, draws.states)

    def check(self, name: str, x: Tensor) -> None:
        if x.is_meta:
            raise Error(f"{name} is on the meta device; call to_empty and load the weights, or pass init to apply")
        if type(x) is Superseded:
            raise Error(f"{name} is a parameter from before it was split, or its view; reach it through its module")
        if isinstance(x, DTensor) and x.device_mesh is not self.ranks.mesh and x.device_mesh != self.ranks.mesh:
            raise Error(f"{name} is on {x.device_mesh}, but the model is on {self.ranks.mesh}")

    def tell_of(self, failure: Exception) -> None:
        """Makes the other ranks raise too."""
        self.ranks.tell_of(failure)

    def agree(self, recorded: Recorded) -> tuple[Executable, dict[int, Tensor] | None]:
        """Raises on all ranks unless they have recorded the same. Gives the step's executable, and `Run.gathered`."""
        ready, inputs = recorded.ready, set(map(id, tensors_in(recorded.inputs).values()))
        names = [argument.name for argument in ready.boundary.arguments]
        self._compare("a step", ready.digest, names, recorded.tensors, recorded.seed, inputs)
        if ready.executable is None:
            program, boundary, planner = ready.program, ready.boundary, self.planner
            step = planner.known(program, boundary)
            step = step or planner.keep(program, boundary, self.ranks.on_one(lambda: planner.plan(program, boundary)))
            assert step.schedule
            ready.executable = self.bind(recorded, step.in_parts(program), step.schedule, step.output_specs)
        return ready.executable, None

    def bind(self, recorded: Recorded, program: Program, schedule: Schedule, specs: Sequence[Spec]) -> Executable:
        ready, planner, forms = recorded.ready, self.planner, [output.form for output in recorded.captured.outputs]
        updates, whole = ready.boundary.updates, ready.boundary.whole
        are_plain = [
            not isinstance(recorded.tensors[updates[at]], DTensor) if at in updates else whole[at]
            for at in range(len(forms))
        ]
        ready.placements = [None if plain else placements_of(x, planner.mesh) for plain, x in zip(are_plain, specs)]
        return Executable(program, schedule, forms, self.ranks.mover, planner.reduce_dtype)

    def _compare(
        self,
        topic: str,
        digest: int,
        names: Sequence[str],
        tensors: Sequence[Tensor],
        seed: Tensor | None,
        inputs: Collection[int] = (),
    ) -> None:
        plain = [(name, x) for name, x in zip(names, tensors) if not isinstance(x, DTensor) and x is not seed]
        sums = self._checksums.of([x for _, x in plain], inputs)
        if found := self.ranks.differences(topic, hash((digest, *sums)), lambda: (digest, sums), seed):
            position, (other, theirs) = next(pair for pair in enumerate(found) if pair[1] != found[0])
            if other != found[0][0]:
                causes = "its model, its inputs' shapes or its modes differ"
                raise Disagreement(f"the mesh's rank {position} computes another step than the first: {causes}")
            name = next(name for (name, _), a, b in zip(plain, found[0][1], theirs) if a != b)
            advice = "pass each rank's own batch through DTensor.from_local, or use dtensor_lower.torch.parallelize"
            raise Disagreement(
                f"{name} differs between the ranks, and a plain tensor must be the same on all; {advice}"
            )

    def computed(self, recorder: Recorder, values: Sequence[int]) -> list[Tensor]:
        executable, tensors = reading(recorder, values, self.planner.mesh, self.ranks.mover, recorder.arguments)
        for x in tensors:
            self.check(f"a tensor of shape {list(x.shape)}", x)
        if any(isinstance(x, torch.nn.Parameter) for x in tensors):
            what = "the model reads a value that depends on its parameters"
            warnings.warn(f"{recorder.source}: {what}, so every rank first computes all that leads to it", stacklevel=1)
        self.agree_on_reading(executable, tensors, recorder.draws.seed)
        return executable.forward.run(shards_of([with_a_spec(x, self.planner.mesh) for x in tensors]))

    def agree_on_reading(self, executable: Executable, tensors: Sequence[Tensor], seed: Tensor | None) -> None:
        if executable.forward.collectives or any(x is seed for x in tensors):
            names = [f"a tensor of shape {list(x.shape)}" for x in tensors]
            self._compare("a value that the model reads", executable.program.digest, names, tensors, seed)

    def of_first(self, drawn: Tensor) -> Tensor:
        self._compare("a random op", digest_of((drawn.shape, drawn.dtype)), (), (), None)
        return self.ranks.of_first(drawn)

    def variant(self, run: Run, wanted: Variant, arguments: Mapping[int, Tensor]) -> tuple[Variant, list[Tensor]]:
        """The one that all ranks can run, for the arguments that get gradients. Also gives the carried gradients."""
        if len(run.roots) > 1 and self.ranks.differences("a backward pass", digest_of(wanted), lambda: None):
            raise Disagreement("the ranks' losses use different outputs of the model, or have different hooks on them")
        return wanted, []

    def compare_losses(self, cotangents: Sequence[Tensor]) -> None:
        """By the gradients of the plain outputs."""
        own = [sketch(x).tolist() for x in cotangents]
        first, *others = self.ranks.differences("the end of a backward pass", digest_of(own), lambda: own) or [own]
        for (norm, total), theirs in (pair for other in others for pair in zip(first, other)):
            if abs(norm - theirs[0]) + abs(total - theirs[1]) > _ROUNDING * norm:
                advice = "if each has labels of its own, use dtensor_lower.torch.parallelize"
                raise Disagreement(f"the ranks compute different losses from the same outputs; {advice}")

    def gradients(
        self, variant: Variant, arguments: Mapping[int, Tensor], shards: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """What autograd gets for these arguments."""
        found = dict(shards)
        for at in (at for at in shards if isinstance(arguments[at], DTensor) and at not in variant.pending):
            found[at] = DTensor(shards[at], arguments[at]._spec, requires_grad=False)
            found[at].is_from_a_step = True
        return found

    def _finish(self, recorded: Recorded, run: Run, results: list[Tensor]) -> Any:
        """Whatever refers to a lazy tensor gets the real one."""
        captured, updates = recorded.captured, recorded.ready.boundary.updates
        escaped, returned = captured.escaped, captured.returned
        for at, argument in updates.items():
            with torch.set_grad_enabled(results[at].requires_grad):
                results[at] = recorded.tensors[argument].copy_(results[at])
        for base, members in captured.shared if self.outer_draws is None else ():
            line = functools.partial(line_of, captured.passes.record, captured.outputs[members[-1]].value)
            run.share(results, base, {at: escaped[at].alias for at in members}, line)
        swapped = {id(x): real for x, real in zip(escaped, results) if run.again or not isinstance(real, DTensor)}
        if swapped:
            returned[:] = replaced_in((*returned, recorded.inputs), lambda _, x: swapped.get(id(x), x))[:1]
        rest = in_reach(escaped, captured.reruns.code.values())
        if any(id(escaped[at]) in swapped for at in rest):
            self._into_attributes(swapped)
            rest = in_reach(escaped, captured.reruns.code.values())
            back = {id(results[at]): escaped[at] for at in rest if id(escaped[at]) in swapped}
            returned[:] = replaced_in((*returned, recorded.inputs), lambda _, x: back.get(id(x), x))[:1]
            self._into_attributes(back)
        for at in rest:
            become(escaped[at], results[at])
            results[at] = escaped[at]
        for at in (at for at in captured.retaining if results[at].requires_grad):
            results[at].retain_grad()
        for at, hook in (pair for pair in captured.hooks if results[pair[0]].requires_grad):
            results[at].register_hook(functools.partial(self._hook, recorded.drawn, hook))
        run.watch(results)
        if run.again:
            values = [output.value for output in captured.outputs[: len(escaped)]]
            run.again.left(values, results, set(map(id, tensors_in(returned).values())))
        self._checksums.trust(results)
        return returned.pop()

    def _into_attributes(self, new: Mapping[int, Tensor]) -> None:
        if new:
            replaced_in([vars(module) for module in self.model.modules()], lambda _, x: new.get(id(x), x))
