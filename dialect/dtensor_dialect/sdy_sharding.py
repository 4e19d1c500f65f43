"""Reads and writes Shardy's meshes and shardings.

<["x"=2, "y"=4], device_ids=[...]>        <@mesh, [{"x", "y":(1)2}, {?}p1], unreduced={"y":(2)2}>
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from . import axes as ax
from .axes import Axes, Axis
from .mesh import Mesh
from .quoting import STRING, excerpt, quote, unquote
from .sharding import Sharding

_BRACES = rf'\{{((?:{STRING}|[^"{{}}])*+)\}}'
_MESH = rf'<\s*\[(?P<axes>(?:{STRING}|[^"<\]])*+)\]\s*(?:,\s*device_ids\s*=\s*\[(?P<ids>[\d\s,]*)\]\s*)?>'
_SHARDING = re.compile(
    rf"<\s*+(?:@(?P<symbol>{STRING}|[\w.$-]+)|mesh\s*+(?P<mesh>{_MESH}))\s*+,"
    rf'\s*+\[(?P<dims>(?:{STRING}|[^"<\]])*+)\](?P<rest>(?:{STRING}|[^"<>])*+)>'
)
_AXIS = re.compile(rf"({STRING})\s*+(?::\s*+\(\s*+(\d{{1,9}})\s*+\)\s*+(\d{{1,9}}))?\s*+(?:,|$)")
_UNREDUCED = re.compile(rf"(replicated|unreduced)\s*+=\s*+(\w*+)\s*+{_BRACES}")


@dataclass(frozen=True)
class SdyMesh:
    """A mesh over all the devices. With no axes it stands for all of them, or for the one in `owner`."""

    mesh: Mesh
    owner: int | None = None

    @staticmethod
    def parse(text: str) -> SdyMesh:
        if not (match := re.search(_MESH, text)):
            raise ValueError(f'cannot read mesh {excerpt(text)}; expected a form such as <["x"=2, "y"=4]>')
        sizes = {unquote(name): int(size) for name, size in re.findall(rf"({STRING})\s*=\s*(\d+)", match["axes"])}
        ids = [int(number) for number in re.findall(r"\d+", match["ids"] or "")]
        if not sizes:
            return SdyMesh(Mesh.of({}), ids[0] if ids else None)
        return SdyMesh(Mesh.of(sizes, ids or None))

    @functools.cached_property
    def _positions(self) -> ax.Table | None:
        """Each device's position in the mesh; None if that is its id."""
        if max(self.mesh.ids) >= self.mesh.size:
            raise ValueError(f"mesh names device {max(self.mesh.ids)}, but the devices are 0 to {self.mesh.size - 1}")
        return None if self.mesh.ids == tuple(range(self.mesh.size)) else np.argsort(self.mesh.ids)

    def axes(self, name: str, before: int = 1, size: int | None = None) -> Axes:
        """The mesh axis `name`, or its sub-axis `name:(before)size`."""
        whole = self.mesh.axis_size(name)
        size = whole if size is None else size
        if not before * size or whole % (before * size):
            raise ValueError(f"sub-axis {quote(name)}:({before}){size} does not divide its axis of size {whole}")
        stride = math.prod(self.mesh.sizes[self.mesh.names.index(name) :]) // (before * size)
        if self._positions is None:
            return ax.strided(self.mesh.size, size, stride)
        return ax.from_table(self._positions // stride % size, size)

    @functools.cached_property
    def _places(self) -> dict[Axis, tuple[str, int]]:
        """The name and pre-size of every axis that is part of a mesh axis."""
        places: dict[Axis, tuple[str, int]] = {}
        for name, size in zip(self.mesh.names, self.mesh.sizes):
            for prime in set(ax.primes(size)):
                divisors = (d for d in range(1, size // prime + 1) if size // prime % d == 0)
                places |= {self.axes(name, before, prime)[0]: (name, before) for before in divisors}
        return places

    def are_whole(self, axes: Axes) -> bool:
        """Whether these are whole mesh axes, one after the other, as a `PartitionSpec` can say."""
        names = dict.fromkeys(self._places[axis][0] for axis in axes if axis in self._places)
        return axes == sum(map(self.axes, names), ())

    def spell(self, axes: Iterable[Axis]) -> str:
        """Axes as Shardy lists them: `"x", "y":(1)2`. Raises KeyError for one that is not in this mesh."""
        merged: list[tuple[str, int, int]] = []
        for axis in axes:
            name, before = self._places[axis]
            if merged and merged[-1][0] == name and merged[-1][1] * merged[-1][2] == before:
                merged[-1] = (name, merged[-1][1], merged[-1][2] * axis.size)
            else:
                merged.append((name, before, axis.size))
        return ", ".join(quote(n) + f":({b}){s}" * (s < self.mesh.axis_size(n)) for n, b, s in merged)


@dataclass(frozen=True)
class SdySharding:
    sharding: Sharding
    mesh: SdyMesh
    open_dims: frozenset[int]
    """The dimensions that propagation may split further."""


def split_per_value(text: str) -> list[str]:
    """The shardings in an `sdy.sharding` or `sdy.sharding_per_value` attribute."""
    return [match[0] for match in _SHARDING.finditer(text)]


def axis_names(text: str) -> list[str]:
    return [unquote(name) for name in re.findall(STRING, text)]


def parse(text: str, meshes: Mapping[str, SdyMesh], devices: int | None = None) -> SdySharding:
    """Reads one sharding. A single-device one has no dimensions, whatever the tensor's rank."""
    if not (match := _SHARDING.search(text)):
        raise ValueError(f'cannot read sharding {excerpt(text)}; expected a form such as <@mesh, [{{"x"}}, {{}}]>')
    if match["symbol"] and unquote(match["symbol"]) not in meshes:
        raise ValueError(f"sharding names the unknown mesh @{match['symbol']}")
    mesh = meshes[unquote(match["symbol"])] if match["symbol"] else SdyMesh.parse(match["mesh"])
    devices = devices or mesh.mesh.size
    if mesh.mesh.size not in (1, devices):
        raise ValueError(f"mesh has {mesh.mesh.size} devices, but there are {devices} partitions")
    if mesh.owner is not None and mesh.owner >= devices:
        raise ValueError(f"mesh names device {mesh.owner}, but the devices are 0 to {devices - 1}")
    dims = [dim.strip() for dim in re.findall(_BRACES, match["dims"])]
    sharding = Sharding(devices, tuple(_axes(dim.removesuffix("?"), mesh.axes) for dim in dims))
    for kind, reduction, listed in _UNREDUCED.findall(match["rest"]):
        if kind == "unreduced":
            sharding = sharding.with_partial(
                _axes(listed, mesh.axes), {"max": "Max", "min": "Min"}.get(reduction, "Add")
            )
    if not ax.independent(sharding.axes):
        raise ValueError(f"sharding {excerpt(text)} uses an axis twice")
    opened = frozenset(d for d, dim in enumerate(dims) if dim.endswith("?"))
    return SdySharding(sharding._replace(owner=mesh.owner if devices > 1 else None), mesh, opened)


def _axes(listed: str, resolve: Callable[..., Axes]) -> Axes:
    if _AXIS.sub("", listed).strip():
        raise ValueError(f'cannot read the axes {excerpt(listed)}; expected a form such as "x", "y":(1)2')
    found = (resolve(unquote(name), *map(int, filter(None, sub))) for name, *sub in _AXIS.findall(listed))
    return sum(found, ())


def to_text(sharding: Sharding, mesh: SdyMesh, symbol: str = "mesh") -> str:
    """`<@symbol, [...]>`. Raises ValueError if the sharding is not made of the mesh's axes."""
    try:
        dims = ", ".join(f"{{{mesh.spell(axes)}}}" for axes in sharding.dims)
        partial = mesh.spell(sorted(sharding.partial, key=list(mesh._places).index))
    except (KeyError, ValueError):
        raise ValueError("the sharding is not made of this mesh's axes") from None
    name = symbol if re.fullmatch(r"[A-Za-z_][\w.$]*", symbol, re.ASCII) else quote(symbol)
    kind = "" if sharding.reduction == "Add" else sharding.reduction.lower()
    return f"<@{name}, [{dims}]{f', unreduced={kind}{{{partial}}}' if partial else ''}>"
