"""All that a trace of a model depends on. Another signature needs another trace."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate

from dtensor_lower.torch._attributes import settings_of
from dtensor_lower.torch._placements import MeshAxes, Spec, spec_of, whole_spec
from dtensor_lower.torch._structure import Structure, flatten
from dtensor_lower.torch._trace import Argument


class CallSignature(NamedTuple):
    arguments: tuple[Argument, ...]
    specs: tuple[Spec | None, ...]
    inputs: Structure
    has_dtensor_inputs: bool
    settings: tuple[Hashable, ...]


def signature_of(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], mesh: MeshAxes, device: torch.device
) -> tuple[CallSignature, list[torch.Tensor]]:
    """Also gives the arguments' tensors. A plain one counts as replicated, and any one as being on `device`."""
    inputs, structure = flatten((tuple(args), dict(kwargs)), "the inputs")
    named = [("parameter", name, x) for name, x in model.named_parameters()]
    named += [("buffer", name, x) for name, x in model.named_buffers()]
    named += [("input", f"input {index}", x) for index, x in enumerate(inputs)]
    is_training = torch.is_grad_enabled()
    arguments = tuple(
        Argument(role, name, tuple(x.shape), x.dtype, device, x.requires_grad and is_training)
        for role, name, x in named
    )
    tensors = [x for _, _, x in named]
    specs = tuple(_spec(x, mesh) or whole_spec(x.ndim) for x in tensors)
    autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    settings = (is_training, autocast, torch.get_default_dtype(), *settings_of(model))
    return CallSignature(arguments, specs, structure, any(isinstance(x, DTensor) for x in inputs), settings), tensors


def local_of(x: torch.Tensor, mesh: MeshAxes) -> torch.Tensor:
    """This rank's part, in the spec that the signature states."""
    if not isinstance(x, DTensor):
        return x
    return (x.redistribute(placements=[Replicate()] * len(mesh)) if _spec(x, mesh) is None else x).to_local()


def _spec(x: torch.Tensor, mesh: MeshAxes) -> Spec | None:
    return spec_of(x.placements, tuple(x.shape), mesh) if isinstance(x, DTensor) else None
