"""The processes of a device mesh: their groups, and how they come to agree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from dtensor_dialect.errors import Error
from dtensor_lower.torch._placements import MeshAxes

_Result = TypeVar("_Result")
_CREATED: dict[tuple[dist.ProcessGroup, frozenset[int]], dist.ProcessGroup] = {}
"""By the default group that they belong to, and their ranks."""


class Group(NamedTuple):
    """A process group. It has an order of its own: `ranks` has its rank for each member of a collective's group."""

    name: str
    ranks: tuple[int, ...]


def axes_of(mesh: DeviceMesh) -> MeshAxes:
    return tuple(zip(mesh.mesh_dim_names or [f"dim{index}" for index in range(mesh.ndim)], mesh.shape))


class Ranks:
    """A position counts the mesh's devices in row-major order. All ranks must call the methods in the same order."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self._ranks = mesh, mesh.mesh.flatten().tolist()
        if dist.get_rank() not in self._ranks:
            raise Error(f"rank {dist.get_rank()} is not in the mesh, which has the ranks {self._ranks}")
        self.position: int = self._ranks.index(dist.get_rank())
        self.device = torch.empty(0, device=mesh.device_type).device
        self._groups = {
            frozenset(dist.get_process_group_ranks(g)): g for g in (dist.group.WORLD, *mesh.get_all_groups())
        }
        self._everyone = self._process_group(self._ranks)

    def group(self, positions: Sequence[int]) -> Group:
        members = [self._ranks[position] for position in positions]
        group = self._process_group(members)
        return Group(group.group_name, tuple(dist.get_group_rank(group, rank) for rank in members))

    def _process_group(self, members: Sequence[int]) -> dist.ProcessGroup:
        if (known := self._groups.get(frozenset(members))) is not None:
            return known
        if (key := (dist.group.WORLD, frozenset(members))) not in _CREATED:
            _CREATED[key] = dist.new_group(sorted(members), use_local_synchronization=True)
        return _CREATED[key]

    def of_first(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor that the first rank passes."""
        tensor = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(tensor, self._ranks[0], self._everyone)
        return tensor

    def on_first(self, action: Callable[[], _Result]) -> _Result:
        """What `action` returns on the first rank, which alone runs it. If it fails, all ranks raise."""
        result, failure = _attempt(action) if self.position == 0 else (None, None)
        message = [(result, _describe(failure))]
        dist.broadcast_object_list(message, self._ranks[0], self._everyone)
        self._raise(failure, [message[0][1]])
        return message[0][0]  # type: ignore[return-value]

    def on_all(self, action: Callable[[], _Result]) -> list[_Result]:
        """What `action` returns on each rank. If it fails on any, all ranks raise."""
        result, failure = _attempt(action)
        messages: list[Any] = [None] * len(self._ranks)
        dist.all_gather_object(messages, (result, _describe(failure)), self._everyone)
        self._raise(failure, [described for _, described in messages])
        return [result for result, _ in messages]

    def _raise(self, own: Exception | None, described: Sequence[str | None]) -> None:
        if own is not None:
            raise own
        for rank, text in zip(self._ranks, described):
            if text is not None:
                raise Error(f"rank {rank} failed: {text}")


def _attempt(action: Callable[[], _Result]) -> tuple[_Result | None, Exception | None]:
    try:
        return action(), None
    except Exception as error:
        return None, error


def _describe(failure: Exception | None) -> str | None:
    return None if failure is None else str(failure) if isinstance(failure, Error) else repr(failure)
