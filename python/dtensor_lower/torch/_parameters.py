"""Replaces a model's parameters by DTensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from dtensor_lower.torch._ranks import Ranks


def distribute(
    model: torch.nn.Module,
    placements: Mapping[str, Sequence[Placement]],
    ranks: Ranks,
    init: Callable[[torch.nn.Module], object] | None,
) -> None:
    """The first rank's values count. Buffers stay plain tensors, and what is tied stays tied.

    With `init`, each module in turn gets its own tensors whole, is initialised, and keeps only its shards.
    """
    wanted = {parameter: placements[name] for name, parameter in model.named_parameters()}
    done: dict[torch.Tensor, torch.Tensor] = {}

    def placed(original: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if original not in wanted:
            return x if x.is_meta else ranks.of_first(x)
        if isinstance(x, DTensor):
            x = x.redistribute(ranks.mesh, wanted[original])
        else:
            x = distribute_tensor(x.detach(), ranks.mesh, wanted[original], src_data_rank=None if x.is_meta else 0)
        return torch.nn.Parameter(x, original.requires_grad)

    def visit(module: torch.nn.Module) -> None:
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        own |= module.named_buffers(recurse=False, remove_duplicate=False)
        if init is not None:
            for name, x in own.items():
                if x.is_meta:
                    whole = torch.zeros_like(x, device=ranks.device)
                    setattr(module, name, torch.nn.Parameter(whole, x.requires_grad) if x in wanted else whole)
            init(module)
        for name, x in own.items():
            if x not in done:
                done[x] = placed(x, getattr(module, name))
            setattr(module, name, done[x])

    with torch.no_grad():
        for module in _children_first(model, set()):
            visit(module)


def _children_first(module: torch.nn.Module, seen: set[torch.nn.Module]) -> list[torch.nn.Module]:
    """The order of `Module.apply`, but with a shared module only once."""
    seen.add(module)
    return [*(one for child in module.children() if child not in seen for one in _children_first(child, seen)), module]
