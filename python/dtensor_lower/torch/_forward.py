"""What takes the place of a sharded model's `forward`."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dtensor_dialect.errors import Error
from dtensor_lower.torch._executable import Executable
from dtensor_lower.torch._placements import Spec, placements_of, shard_shape
from dtensor_lower.torch._planner import PlannedStep, StepPlanner, TracedStep
from dtensor_lower.torch._ranks import Ranks
from dtensor_lower.torch._signature import CallSignature, local_of, signature_of
from dtensor_lower.torch._trace import Argument

_KEPT_STEPS = 64


class _Ready(NamedTuple):
    step: TracedStep
    program: PlannedStep
    executable: Executable


class ShardedForward:
    """Runs the program for each call's signature. The first call with a signature traces the model, and may plan."""

    def __init__(
        self, model: torch.nn.Module, unsharded: Callable[..., Any], planner: StepPlanner, ranks: Ranks
    ) -> None:
        self.unsharded, self.ranks = unsharded, ranks
        functools.update_wrapper(self, unsharded, updated=())  # Libraries inspect its signature.
        self._model, self._planner = model, planner
        self._ready: dict[CallSignature, _Ready] = {}
        self._agreed: dict[str, tuple[PlannedStep, Executable]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # `torch.compile` sees only the middle line, which is all of the model's work.
        executable, shards, finish = self._prepare(args, kwargs)
        results = executable.run(shards)
        return finish(results)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedForward:
        """A copy of the model shares the plans and the process groups."""
        return ShardedForward(*copy.deepcopy((self._model, self.unsharded), memo), self._planner, self.ranks)

    def is_random(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return self._lookup(args, kwargs)[0].step.is_random

    def _lookup(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[_Ready, list[torch.Tensor]]:
        signature, tensors = signature_of(self._model, args, kwargs, self._planner.mesh, self.ranks.device)
        if (ready := self._ready.get(signature)) is None:
            _remember(self._ready, signature, ready := self._made(signature, tensors))
        return ready, tensors

    @torch.compiler.disable
    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Executable, list[torch.Tensor], Any]:
        ready, tensors = self._lookup(args, kwargs)
        shards = list(map(self._shard, ready.step.signature.arguments, ready.program.argument_specs, tensors))
        for index in ready.step.traced.updates:  # The backward pass may need the old value.
            shards[index] = shards[index].clone()
        seed = torch.zeros((), dtype=torch.int64, device="cpu")
        if ready.step.is_random:
            seed = self.ranks.of_first(seed.random_()).cpu()
        shards += [*ready.step.traced.constants.values(), seed]
        return ready.executable, shards, functools.partial(self._finish, ready, tensors)

    def _shard(self, argument: Argument, spec: Spec, x: torch.Tensor) -> torch.Tensor:
        self._check(argument, x)
        shard = local_of(x, self._planner.mesh).to(self.ranks.device)
        if shard.shape != (padded := shard_shape(argument.shape, spec, self._planner.mesh)):
            widths = [width for have, want in zip(shard.shape[::-1], padded[::-1]) for width in (0, want - have)]
            return torch.constant_pad_nd(shard, widths)
        # `torch.compile` gives up on a tensor that is passed twice, as labels often are.
        return shard.view_as(shard) if argument.role == "input" else shard

    @torch.compiler.disable
    def _finish(self, ready: _Ready, tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> Any:
        traced, outputs = ready.step.traced, []
        for attributes, name, value in traced.assignments:
            attributes[name] = value
        for index, new in zip(traced.updates, results[len(traced.outputs) :]):
            target = local_of(tensors[index].detach(), self._planner.mesh)
            target.copy_(new[tuple(map(slice, target.shape))])
        for spec, x in zip(ready.program.output_specs, results):
            if not spec:  # `loss /= 2` must not count as a write to the bucket that it came in
                x = x.clone()
            elif not ready.step.whole_outputs:
                x = DTensor.from_local(x, self.ranks.mesh, placements_of(spec, self._planner.mesh))
            outputs.append(x)
        return traced.structure.filled(outputs)

    def _check(self, argument: Argument, x: torch.Tensor) -> None:
        if x.is_meta:
            raise Error(
                f"{argument.name} is on the meta device; call to_empty and load the weights, or pass init to apply"
            )
        if isinstance(x, DTensor) and x.device_mesh != self.ranks.mesh:
            raise Error(f"{argument.name} is on {x.device_mesh}, but the model is on {self.ranks.mesh}")

    def _made(self, signature: CallSignature, tensors: Sequence[torch.Tensor]) -> _Ready:
        """Every rank traces, since each needs the model's own objects. The first one plans.

        An attribute that does not matter may change on one rank alone, so a step that is known needs no other rank.
        """

        @functools.cache
        def traced() -> TracedStep:
            for argument, x in zip(signature.arguments, tensors):
                self._check(argument, x)
            return self._planner.trace(self._model, self.unsharded, signature)

        with contextlib.suppress(Exception):  # It is raised again below, where all ranks learn of it.
            if known := self._agreed.get(traced().digest):
                return _Ready(traced(), *known)

        def summary() -> tuple[str, dict[str, float]]:
            pairs = zip(signature.arguments, tensors)
            whole = {argument.name: x for argument, x in pairs if argument.role == "input" and type(x) is torch.Tensor}
            for index, x in enumerate(traced().traced.constants.values()):
                whole[f"constant {index} of the model, of shape {list(x.shape)},"] = x
            return traced().digest, {name: _checksum(x) for name, x in whole.items()}

        _check_agreement(self.ranks.on_all(summary))
        step, ranks = traced(), self.ranks
        program = ranks.on_first(lambda: self._planner.program(step))
        with torch.inference_mode(False):
            executable = Executable(self._planner, step, program, ranks.position, ranks.device, ranks.group)
        _remember(self._agreed, step.digest, (program, executable))
        return _Ready(step, program, executable)


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    cache[key] = value
    if len(cache) > _KEPT_STEPS:
        del cache[next(iter(cache))]


def _check_agreement(summaries: Sequence[tuple[str, dict[str, float]]]) -> None:
    """Each rank gives the digest of its step, and the checksums of the tensors that it takes to be whole."""
    first_digest, first_checksums = summaries[0]
    for position, (digest, checksums) in enumerate(summaries):
        if digest != first_digest:
            causes = "its model, its inputs' shapes or its modes differ"
            raise Error(f"the rank at position {position} of the mesh computes another step than the first: {causes}")
        for name, checksum in checksums.items():
            if not math.isclose(checksum, first_checksums.get(name, checksum), rel_tol=1e-6):
                advice = "a plain tensor must be the same on all; pass each rank's own part through DTensor.from_local"
                raise Error(f"{name} differs between the ranks; {advice}")


def _checksum(x: torch.Tensor) -> float:
    """It changes when elements change or swap places, but hardly when they are rounded in another way."""
    magnitudes = (x.detach().flatten() + 1).abs().double().nan_to_num(0, 0, 0)
    return float(magnitudes @ torch.linspace(1, 2, len(magnitudes), dtype=torch.float64, device=x.device))
