"""The steps of ranks that each have a batch of their own, as under `parallelize`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement

from dtensor_dialect.errors import Error
from dtensor_lower.torch._auto_shard import ModelPlan
from dtensor_lower.torch._outside import hook_parameters, is_whole
from dtensor_lower.torch._placements import Spec, sharding_of, spec_of_tensor, whole_spec
from dtensor_lower.torch._planning.examples import record_example
from dtensor_lower.torch._planning.gathering import gathering_schedule
from dtensor_lower.torch._planning.itinerary import Itinerary
from dtensor_lower.torch._recording.boundary import Boundary
from dtensor_lower.torch._recording.program import Program
from dtensor_lower.torch._running.autograd import Run
from dtensor_lower.torch._running.executable import Executable, Routine, Variant
from dtensor_lower.torch._running.forward import Ready, Recorded, ShardedForward
from dtensor_lower.torch._running.ranks import Disagreement
from dtensor_lower.torch._superseded import redirect_views


class OwnForward(ShardedForward):
    """The ranks may record different steps. They meet only to see that they will make the same collectives."""

    pinned: Mapping[str, Spec]
    plan: ModelPlan | None = None
    syncs = syncs_buffers = True
    is_split = splits_draws = False

    @property
    def needs_all_ranks(self) -> bool:
        """Even to evaluate: its parameters are split, or the budget asks for that."""
        budget = self.planner.memory_budget or math.inf
        return self.is_split or sum(x.nbytes for x in self.model.parameters()) > budget

    def _record(self, forward: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Recorded:
        """The first plan is for training. If the call does not train, a copy of the model does."""
        if torch.is_grad_enabled() and self.outer_draws is None:
            hook_parameters(self.model)
        is_first = self.plan is None and forward is self.unsharded
        if is_first and not torch.is_grad_enabled() and self.needs_all_ranks:
            with torch.inference_mode(False), torch.enable_grad():
                given = self.model, (args, kwargs), self.planner, self.ranks.device, self._spec_of
                self._plan_for(lambda: record_example(*given)[:2])
        recorded = super()._record(forward, args, kwargs)
        if not is_first or not torch.is_grad_enabled():
            return recorded
        program, boundary = recorded.ready.program, recorded.ready.boundary
        self._plan_for(lambda: (program, boundary))
        placed = self._with_specs(boundary, lambda _, x: self._spec_of(x))
        return recorded._replace(ready=Ready(program, placed))

    def _spec_of(self, x: Tensor) -> Spec:
        return spec_of_tensor(x, self.planner.mesh)

    def _with_specs(self, boundary: Boundary, spec_of: Callable[[str, Tensor], Spec | None]) -> Boundary:
        """With others for the parameters."""
        specs = {name: spec_of(name, x) for name, x in self.model.named_parameters()}
        return boundary._replace(arguments=[x._replace(spec=specs.get(x.name, x.spec)) for x in boundary.arguments])

    def _plan_for(self, step: Callable[[], tuple[Program, Boundary]]) -> None:
        """An optimiser may have the parameters already, so they stay the same objects."""
        parameters = dict(self.model.named_parameters())

        def plan() -> ModelPlan:
            program, boundary = step()
            own = {at for at, x in enumerate(boundary.arguments[: len(program.recorded)]) if x.name in parameters}
            planned = self.planner.plan(program, self._with_specs(boundary, lambda name, _: self.pinned.get(name)), own)
            return ModelPlan(self.planner, planned, boundary.arguments, parameters)

        self.plan = self.ranks.on_one(plan)
        with torch.inference_mode(False), torch.no_grad():
            pairs = zip(parameters.values(), self.plan.placements.values())
            redirect_views([_moved(x, new) for x, new in pairs if isinstance(x, DTensor) and x.placements != new])
        self.is_split = not all(map(is_whole, parameters.values()))

    def check(self, name: str, x: Tensor) -> None:
        super().check(name, x)
        if isinstance(x, torch.nn.Parameter) and x.requires_grad and not isinstance(x, DTensor):
            raise Error(f"{name} was added after parallelize, so its gradient would not be averaged")

    def tell_of(self, failure: Exception) -> None:
        if self.is_split and self.outer_draws is None:  # In the middle of a backward pass, the others do not listen.
            super().tell_of(failure)

    def agree(self, recorded: Recorded) -> tuple[Executable, dict[int, Tensor] | None]:
        ready, is_training = recorded.ready, bool(recorded.ready.boundary.roots)
        averaged = {
            at: ready.boundary.arguments[at].name for at, x in enumerate(recorded.tensors) if isinstance(x, DTensor)
        }
        if self.plan and is_training and self.planner.memory_budget is not None:
            self._make_room(self.plan, ready, averaged)
        if ready.executable is None or ready.made_for is not self.plan:
            ready.executable, ready.made_for = self._executable(recorded, averaged, ()), self.plan
        if self._are_alike("a step", ready.executable.forward, self.is_split and self.outer_draws is None):
            return ready.executable, None
        gathered = self._gather_for_all(recorded, averaged)
        return self._executable(recorded, averaged, gathered), gathered

    def _gather_for_all(self, recorded: Recorded, names: Mapping[int, str]) -> dict[int, Tensor]:
        """The ranks use different parameters, so all gather each one that any of them uses, before the step."""

        def used() -> dict[str, int]:
            if any(at in names for at in recorded.ready.boundary.updates.values()):
                raise Error("the model writes to a parameter, in a step in which the ranks use different ones")
            return {name: at for at, name in names.items() if not is_whole(recorded.tensors[at])}

        of_each, gathered = self.ranks.on_all(used), {}
        for name, x in self.model.named_parameters():
            if any(name in theirs for theirs in of_each):
                whole = x.detach().full_tensor()
                gathered.update({own[name]: whole} if name in (own := of_each[self.ranks.position]) else {})
        return gathered

    def _make_room(self, plan: ModelPlan, ready: Ready, parameters: Collection[int]) -> None:
        """The rank with the largest batch plans again if that needs too much memory. The parameters stay put."""
        size = ready.program.activation_bytes
        sizes = self.ranks.differences("a step", size, lambda: size) or [size]
        if max(sizes) > plan._step.room:
            largest = sizes.index(max(sizes))
            step = self.ranks.on_one(lambda: self.planner.plan(ready.program, ready.boundary, parameters), largest)
            self.plan = plan._with(step)

    def _executable(self, recorded: Recorded, averaged: Mapping[int, str], gathered: Collection[int]) -> Executable:
        ready, itinerary = recorded.ready, (self.plan and self.plan._step.itinerary) or Itinerary()
        program, updates = ready.program, ready.boundary.updates
        if self.outer_draws is not None:  # A function of the backward pass has no place in the plan.
            itinerary = Itinerary()
        elif self.plan:
            program = self.plan._step.in_parts(program)
        if itinerary.again:
            program = program.recomputing(
                [op for op, name in zip(program.ops, program.names) if name in itinerary.again]
            )
        specs = [argument.spec or () for argument in ready.boundary.arguments[: len(program.recorded)]]
        specs = [whole_spec(len(spec)) if at in gathered else spec for at, spec in enumerate(specs)]
        shardings = [sharding_of(spec, self.planner.mesh) for spec in specs]
        schedule = gathering_schedule(program, shardings, self.ranks.mesh.size(), averaged, itinerary, updates)
        of_outputs = [specs[updates[at]] if at in updates else () for at in range(len(program.outputs))]
        return self.bind(recorded, program, schedule, of_outputs)

    def agree_on_reading(self, executable: Executable, tensors: Sequence[Tensor], seed: Tensor | None) -> None:
        self._meet("a value that the model reads", executable.forward)

    def compare_losses(self, cotangents: Sequence[Tensor]) -> None:
        """Each rank has its own."""

    def of_first(self, drawn: Tensor) -> Tensor:
        return drawn

    def variant(self, run: Run, wanted: Variant, arguments: Mapping[int, Tensor]) -> tuple[Variant, list[Tensor]]:
        """What earlier passes have kept back joins this one's gradients before they travel."""
        variant, kept, reached = wanted, {}, run.executable.reached_from(wanted)
        if not wanted.asked and _accumulates() and self.syncs:
            kept = {at: x.grad._local_tensor for at, x in arguments.items() if at in reached and _is_kept_back(x)}
            variant = wanted._replace(carried=tuple(kept))
        elif not wanted.asked and _accumulates():
            variant = wanted._replace(pending=frozenset(at for at, x in arguments.items() if is_whole(x)))
        routine = run.executable.backward(variant)
        if wanted.asked:
            self._meet("a backward pass", routine)
            return variant, []
        is_odd = self.syncs and _accumulates() and sum(map(_is_kept_back, self.model.parameters())) > len(kept)
        if run.gathered is None and self._are_alike("a backward pass", routine, self.syncs or self.is_split, is_odd):
            return variant, list(kept.values())
        pending = frozenset(at for at, x in arguments.items() if isinstance(x, DTensor))
        variant = wanted._replace(pending=pending, is_uneven=True)
        self._meet("a backward pass", run.executable.backward(variant), self.is_split)
        return variant, []

    def gradients(
        self, variant: Variant, arguments: Mapping[int, Tensor], shards: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        found = super().gradients(variant, arguments, shards)
        for at in variant.carried:
            arguments[at].grad = None
        if variant.is_uneven:
            means = self._means({arguments[at]: found.pop(at) for at in variant.pending.intersection(found)})
            if not _accumulates():
                return found | {at: means[x] for at, x in arguments.items() if x in means}
            torch.autograd.backward(list(means), list(means.values())) if means else None
        return found | {at: self._pending(found[at]) for at in variant.pending.intersection(found)}

    def _means(self, terms: dict[Tensor, Tensor]) -> dict[Tensor, DTensor]:
        """Of the parameters for which any rank has a term. As under DDP, the others add zeros."""
        parameters, means = list(self.model.parameters()), {}
        for x in filter(_is_kept_back, parameters if _accumulates() else ()):
            terms[x], x.grad = terms.get(x, 0) + x.grad._local_tensor, None
        of_each = self.ranks.on_all(lambda: [x in terms for x in parameters])
        for x, *has in zip(parameters, *of_each):
            if any(has):
                term = terms.pop(x) if x in terms else torch.zeros(x.shape, dtype=x.dtype, device=x.device)
                means[x] = self._pending(term).redistribute(placements=x.placements)
                means[x].is_from_a_step = True
        return means

    def _pending(self, term: Tensor) -> DTensor:
        return DTensor.from_local(term, self.ranks.mesh, [Partial()] * self.ranks.mesh.ndim)

    def _are_alike(self, topic: str, routine: Routine, is_expected: bool, is_odd: bool = False) -> bool:
        """Whether all ranks make the same collectives. One that makes none comes only if it is expected."""
        digest = -1 - self.ranks.position if is_odd else routine.collectives or 0
        if not routine.collectives and not is_expected:
            return True
        return not self.ranks.differences(topic, digest, lambda: None) and not is_odd

    def _meet(self, topic: str, routine: Routine, is_expected: bool = False) -> None:
        if not self._are_alike(topic, routine, is_expected):
            raise Disagreement(f"in {topic}, the ranks gather different parameters, or gather them in different orders")


def _moved(x: DTensor, placements: Sequence[Placement]) -> tuple[Tensor, DTensor]:
    """Gives its old memory too."""
    old, placed = x._local_tensor, x.detach().redistribute(placements=placements)
    x._local_tensor, x._spec = placed._local_tensor.clone(), placed._spec
    return old, x


def _accumulates() -> bool:
    """Whether the running backward pass sets `grad`, which `autograd.grad` leaves alone."""
    return torch.autograd._is_checkpoint_valid()


def _is_kept_back(x: Tensor) -> bool:
    gradient = x.grad if is_whole(x) else None
    return gradient is not None and gradient.placements[0].is_partial()
