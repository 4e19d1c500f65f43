"""Sees to it that the ranks mean the same by their inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.weak import WeakIdKeyDictionary

from dtensor_lower.torch._placements import MeshAxes, spec_of
from dtensor_lower.torch._recording.program import digest_of
from dtensor_lower.torch._running.ranks import Disagreement, Ranks

_CHUNK = 1 << 22
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def with_a_spec(x: Tensor, mesh: MeshAxes) -> Tensor:
    is_odd = isinstance(x, DTensor) and spec_of(x.placements, tuple(x.shape), mesh) is None
    return x.redistribute(placements=[Replicate()] * len(mesh)) if is_odd else x


def with_true_shapes(ranks: Ranks, inputs: Sequence[DTensor]) -> dict[int, DTensor]:
    """`DTensor.from_local` takes every rank's part to be as large as its own. Gives those for which that was wrong, by
    their `id`, made anew."""
    stated = [(tuple(x.shape), x.placements) for x in inputs]
    found = ranks.differences("its inputs", digest_of(stated), lambda: [tuple(x._local_tensor.shape) for x in inputs])
    if found and len(set(map(len, found))) > 1:
        raise Disagreement("the ranks pass different numbers of DTensors")
    return {id(x): _joined(x, shapes) for x, shapes in zip(inputs, zip(*found or ())) if len(set(shapes)) > 1}


def _joined(x: DTensor, shapes: Sequence[Sequence[int]]) -> DTensor:
    mesh, dims = x.device_mesh, {placement.dim for placement in x.placements if type(placement) is Shard}
    dim, longest = min(dims, default=0), [max(sizes) for sizes in zip(*shapes)]
    if len(dims) != 1 or any(len(set(sizes)) > 1 for at, sizes in enumerate(zip(*shapes)) if at != dim):
        advice = "pad them to one shape, or use dtensor_lower.torch.parallelize"
        raise Disagreement(
            f"the ranks' parts of an input have the shapes {shapes}, which do not fit together; {advice}"
        )
    # One rank of each tile, in the order of the tiles.
    tiles = torch.arange(mesh.size()).view(mesh.shape)[tuple(slice(None) if p.is_shard() else 0 for p in x.placements)]
    local = x.to_local()
    padded = torch.constant_pad_nd(local, [0, 0] * (~dim % x.ndim) + [0, longest[dim] - local.shape[dim]])
    parts = DTensor.from_local(padded, mesh, x.placements).full_tensor().split(longest[dim], dim)
    whole = torch.cat([part.narrow(dim, 0, shapes[at][dim]) for part, at in zip(parts, tiles.flatten().tolist())], dim)
    return DTensor.from_local(whole, mesh).redistribute(placements=x.placements)


class Checksums:
    """Of the plain tensors that a step uses, which must be the same on all ranks."""

    def __init__(self) -> None:
        self._known = WeakIdKeyDictionary()

    def trust(self, tensors: Iterable[Tensor]) -> None:
        """A step has made them. They need no check until they are changed."""
        self._known.update((x, (version_of(x), 0)) for x in tensors if not isinstance(x, DTensor))

    def of(self, tensors: Sequence[Tensor], inputs: Collection[int]) -> list[int]:
        """An input, given by its `id`, may have been filled again behind PyTorch's back, so it is read each time."""
        found = [self._known.get(x, (None, 0)) for x in tensors]
        stale = [x for x, (seen, sum_) in zip(tensors, found) if seen != version_of(x) or (sum_ and id(x) in inputs)]
        for _, some in itertools.groupby(sorted(stale, key=lambda x: x.is_cpu), lambda x: x.device):
            group = list(some)  # Reading the sums waits for the device, so that is done once.
            self._known.update(zip(group, zip(map(version_of, group), torch.stack([*map(_checksum, group)]).tolist())))
        return [self._known[x][1] for x in tensors]


def sketch(x: Tensor) -> Tensor:
    """Its norm, and a sum of about that size with random signs. Unlike a checksum, rounding hardly changes them."""
    flat, parts = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1), []
    for chunk in map(Tensor.float, flat.split(_CHUNK)):
        signs = _weights(1 << (len(chunk) - 1).bit_length(), x.device)[: len(chunk)] & 2
        parts.append(torch.stack([chunk.dot(chunk), (chunk * (signs - 1)).sum()]))
    squares, total = torch.stack(parts).sum(0)
    return torch.stack([squares.sqrt(), total])


def version_of(x: Tensor) -> int:
    return -1 if x.is_inference() else x._version


def _checksum(x: Tensor) -> Tensor:
    """It changes when an element changes, or when two swap places."""
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).detach().reshape(-1).contiguous()
    total = flat.new_ones((), dtype=torch.int64)
    for chunk in flat.view(_BITS[flat.itemsize]).split(_CHUNK) if flat.numel() else ():
        total = total * 3 + (chunk * _weights(1 << (len(chunk) - 1).bit_length(), x.device)[: len(chunk)]).sum()
    return total


@functools.lru_cache(32)
def _weights(count: int, device: torch.device) -> Tensor:
    return torch.randint(1 << 62, (count,), generator=torch.Generator().manual_seed(0), device="cpu").to(device) | 1
