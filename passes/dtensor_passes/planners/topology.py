"""How fast the devices compute and how fast they are joined, and the cost model that prices by time.

{"version": 1, "flops": 197e12, "latency": 1e-6, "bandwidth": 100e9, "axes": {"data": {"bandwidth": 3e9}}}
"""

from __future__ import annotations

import functools
import json
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.errors import Error
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.quoting import excerpt

from .cost import Cost, CostModel, Transfer, received_bytes

VERSION = 1
MAX_FILE_BYTES = 1 << 20


class Link(NamedTuple):
    latency: float
    """Seconds for one step of a collective."""
    bandwidth: float
    """Bytes that a device can receive in a second."""


@dataclass(frozen=True)
class Topology:
    """`flops` is what one device computes in a second. `link` serves the mesh axes that `axes` does not name.

    `memory_bandwidth` is how many bytes of its own memory a device reads or writes in a second.
    """

    name: str
    flops: float
    link: Link
    memory_bandwidth: float = math.inf
    axes: tuple[tuple[str, Link], ...] = ()

    @staticmethod
    def load(source: Topology | str | os.PathLike[str] | None = None) -> Topology:
        """A preset, a JSON file, or the default. Raises `Error`."""
        if isinstance(source, Topology):
            return source
        name = "default" if source is None else os.fspath(source)
        if name.lower() in PRESETS:
            return PRESETS[name.lower()]
        try:
            with open(name, "rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES} bytes")
            return _from_json(name, json.loads(data, parse_int=float))
        except OSError as error:
            presets = ", ".join(PRESETS)
            raise Error(f"topology {name!r} is no preset ({presets}) and no file: {error.strerror}") from None
        except json.JSONDecodeError as error:
            raise Error(f"the topology is not JSON: {error.msg}", f"{name}:{error.lineno}:{error.colno}") from None
        except (ValueError, RecursionError) as error:
            raise Error(f"cannot use the topology: {error}", name) from None

    def link_across(self, axes: Iterable[str]) -> Link:
        """A collective over several mesh axes goes at the pace of the slowest."""
        named = dict(self.axes)
        links = [named.get(name, self.link) for name in axes] or [self.link]
        return Link(max(link.latency for link in links), min(link.bandwidth for link in links))

    def seconds(self, kind: str, axes: Iterable[str], group_size: int, operand_bytes: float) -> float:
        """The time of a collective such as "all_reduce" along these mesh axes."""
        if group_size < 2:
            return 0.0
        link = self.link_across(axes)
        steps = 1 if kind == "collective_permute" else math.ceil(math.log2(group_size)) * (1 + (kind == "all_reduce"))
        return steps * link.latency + received_bytes(kind, group_size, operand_bytes) / link.bandwidth


PRESETS = {
    topology.name: topology
    for topology in (
        Topology("default", 1e12, Link(0, 100e9), 20e12),
        Topology("tpu-v5e", 197e12, Link(1e-6, 100e9), 819e9),
        Topology("tpu-v5p", 459e12, Link(1e-6, 200e9), 2765e9),
        Topology("a100", 312e12, Link(3e-6, 300e9), 2039e9),
        Topology("h100", 989e12, Link(3e-6, 450e9), 3350e9),
    )
}
"""The manual gives the source of each figure."""


def _from_json(name: str, data: Any) -> Topology:
    if isinstance(data, dict) and (type(data.get("version")) is not float or data["version"] != VERSION):
        raise ValueError(f'expected "version": {VERSION}')
    fields = _object(data, "the file", ("version", "description", "flops", "memory_bandwidth", *Link._fields, "axes"))
    axes = _object(fields.get("axes", {}), '"axes"', None)
    links = ((axis, _link(fields | _object(own, f"axis {excerpt(axis)}", Link._fields))) for axis, own in axes.items())
    memory = _number(fields, "memory_bandwidth", 1) if "memory_bandwidth" in fields else math.inf
    return Topology(name, _number(fields, "flops", 1), _link(fields), memory, tuple(links))


def _object(data: Any, what: str, keys: tuple[str, ...] | None) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise ValueError(f"{what} must be a JSON object")
    if keys and (unknown := [key for key in data if key not in keys]):
        raise ValueError(f"{what} has the unknown key {excerpt(unknown[0])}; expected {', '.join(keys)}")
    return data


def _link(fields: dict[str, Any]) -> Link:
    return Link(_number(fields, "latency", 0), _number(fields, "bandwidth", 1))


def _number(fields: dict[str, Any], key: str, least: float) -> float:
    value = fields.get(key)
    if not isinstance(value, float) or not least <= value <= 1e30:
        found = excerpt(json.dumps(value)) if key in fields else "missing"
        raise ValueError(f'"{key}" is {found}; expected a number from {least} to 1e30')
    return value


@dataclass(frozen=True, kw_only=True)
class TimeModel(CostModel):
    """Prices by time, in units of what one byte takes on the topology's main link. Bytes break ties."""

    topology: Topology
    mesh: Mesh

    def seconds(self, transfer: Transfer) -> float:
        names, group = _names(self.mesh, transfer.axes) if self.topology.axes else (), ax.count(transfer.axes)
        return sum([self.topology.seconds(t.kind, names, group, t.operand_bytes) for t in self.emitted(transfer)])

    def local_seconds(self, flops: float, touched: float) -> float:
        return flops / self.topology.flops + touched / self.topology.memory_bandwidth

    def price(self, cost: Cost) -> float:
        return cost.seconds * self.topology.link.bandwidth + cost.received * 2**-14 + self._ties(cost)


def timed(model: CostModel, topology: Topology, mesh: Mesh) -> TimeModel:
    """Prices the kernels of `model` by time."""
    return TimeModel(model.has_permute, model.has_reduce_scatter, model.has_gather, topology=topology, mesh=mesh)


@functools.lru_cache(4096)
def _names(mesh: Mesh, axes: ax.Axes) -> tuple[str, ...]:
    """The mesh axes that `axes` are part of. One in another device order may cross all of them."""
    found, above = [], mesh.size
    for name, size in zip(mesh.names, mesh.sizes):
        if size > 1 and any(not axis.stride or above // size <= axis.stride < above for axis in axes):
            found.append(name)
        above //= size
    return tuple(found)
