"""Compares a sharded model's outputs and gradients with those of one process."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dtensor_lower.torch._forward import ShardedForward
from dtensor_lower.torch._structure import flatten

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-3}
_HALF_TOLERANCE = 5e-2
_NOISE = 1e-3
"""A gradient that is this much smaller than the largest is taken to be zero but for rounding."""


@dataclass(frozen=True)
class Comparison:
    """`errors` has the largest difference of each output and gradient, over its largest element."""

    errors: dict[str, float]
    tolerance: float
    in_eval_mode: bool

    @property
    def ok(self) -> bool:
        return bool(self.errors) and all(error <= self.tolerance for error in self.errors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if not self.errors:
            return "not verified: there was nothing to compare"
        worst = max(self.errors, key=self.errors.__getitem__)
        mode = ", in eval mode since the model draws random numbers" if self.in_eval_mode else ""
        found = (
            f"the largest relative error is {self.errors[worst]:.2g}, in {worst}; the tolerance is {self.tolerance:g}"
        )
        return f"{'ok' if self.ok else 'wrong'}: compared {len(self.errors)} tensors with one process{mode}; {found}"


def compare(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], tolerance: float | None
) -> Comparison:
    """The model is a sharded one, and is left as it was. Every rank runs the whole step beside its part."""
    forward: ShardedForward = model.forward
    modes, buffers = {m: m.training for m in model.modules()}, {x: x.clone() for x in model.buffers()}
    try:
        if is_random := forward.is_random(args, kwargs):
            model.eval()
        inputs, structure = flatten((args, kwargs), "the inputs")
        whole_args, whole_kwargs = structure.filled([_whole(x).detach().clone() for x in inputs])
        reference = _unsharded(model)
        want, got = _step(reference, whole_args, whole_kwargs), _step(model, args, kwargs)
    finally:
        for module, training in modes.items():
            module.training = training
        for buffer, before in buffers.items():
            buffer.copy_(before)
    if tolerance is None:
        dtypes = {x.dtype for x in want.values() if x.is_floating_point()}
        tolerance = max((_TOLERANCES.get(dtype, _HALF_TOLERANCE) for dtype in dtypes), default=0)
        tolerance = _HALF_TOLERANCE if torch.is_autocast_enabled(forward.ranks.device.type) else tolerance
    floor = _NOISE * max((_largest(x) for name, x in want.items() if name.endswith(".grad")), default=0)
    errors = {name: _error(got.get(name), x, floor if name.endswith(".grad") else 0) for name, x in want.items()}
    return Comparison(errors, tolerance, is_random)


def _whole(x: torch.Tensor) -> torch.Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def _unsharded(model: torch.nn.Module) -> torch.nn.Module:
    wholes = {id(x): torch.nn.Parameter(_whole(x.detach()), x.requires_grad) for x in model.parameters()}
    reference = copy.deepcopy(model, wholes)
    reference.forward = reference.forward.unsharded
    return reference


def _step(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The gradients are those of the scalar outputs, or else of a random mix of all outputs."""
    outputs = [_whole(x) for x in flatten(model(*args, **kwargs), "the model's output")[0]]
    found = {f"output {index}": x.detach() for index, x in enumerate(outputs)}
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
    differentiable = [x for x in outputs if x.requires_grad]
    if (roots := [x for x in differentiable if not x.ndim] or differentiable) and trained:
        generator = torch.Generator().manual_seed(0)
        mixes = [(torch.rand(x.shape, generator=generator, device="cpu") + 0.5).to(x) for x in roots]
        gradients = torch.autograd.grad(roots, list(trained.values()), mixes, allow_unused=True)
        found |= {f"{name}.grad": _whole(x) for name, x in zip(trained, gradients) if x is not None}
    return found


def _largest(x: torch.Tensor) -> float:
    return float(x.abs().nan_to_num(0, 0, 0).max()) if x.numel() and x.dtype != torch.bool else 0


def _error(got: torch.Tensor | None, want: torch.Tensor, floor: float) -> float:
    if got is None or got.shape != want.shape:
        return float("inf")
    differs = (got != want) & ~(got.isnan() & want.isnan())
    if not differs.any():
        return 0
    scale = max(_largest(want), floor)
    if not scale or not (got[differs].isfinite() & want[differs].isfinite()).all():
        return float("inf")
    return _largest(got[differs] - want[differs]) / scale
