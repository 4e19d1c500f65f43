"""How fast the devices compute and how fast they are joined, and the cost model that prices by time.

{"version": 1, "flops": 197e12, "latency": 1e-6, "bandwidth": 100e9, "levels": [{"devices": 8, "bandwidth": 3e9}]}
"""

from __future__ import annotations

import functools
import json
import math
import os
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.errors import Error
from dtensor_dialect.limits import MAX_DEVICES
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.quoting import excerpt

from ..planners.cost import Cost, CostModel, Matmul, Transfer
from .links import Level, Link, Span, Torus, collective_seconds, together_along, torus_link
from .presets import PRESET_FIELDS

VERSION = 1
MAX_FILE_BYTES = 1 << 20
_MAX_LEVELS = _MAX_DIMENSIONS = 8
_HOST_SHARE = 1 / 4
"""Of a host's memory, for kept values. An allocator of pinned memory may round each of them up to twice its size."""


class Achieved(NamedTuple):
    """The shares of the stated rates that large operations reach."""

    matmul: float = 1
    memory: float = 1
    link: float = 1
    overlap: float = 1
    """The share of a collective's time in which the device is free to compute."""
    kernel: float = 1
    """The share of a matmul's rate that a kernel such as flash attention reaches, which does other work in between."""


@dataclass(frozen=True)
class Topology:
    """A machine. docs/forecast.md describes the fields, which are the keys of a topology file."""

    name: str
    flops: float
    link: Link
    """Between the devices of the smallest block, along the mesh axes that `axes` does not name."""
    memory_bandwidth: float = math.inf
    axes: tuple[tuple[str, Link], ...] = ()
    levels: tuple[Level, ...] = ()
    flops_by_bits: tuple[tuple[int, float], ...] = ()
    matmul_tile: int = 1
    launch: float = 0
    achieved: Achieved = Achieved()  # noqa: RUF009
    flops_by_type: tuple[tuple[str, float], ...] = ()
    torus: Torus | None = None
    peer_bandwidth: float = math.inf
    memory_bytes: float = math.inf
    host_bandwidth: float = 0
    """To or from the host's memory. 0 if the machine states none."""
    copies_slices: bool = False
    """Whether a slice is copied before a matmul reads it, as it is for a GPU's library."""
    host_memory_bytes: float = math.inf
    """The host's memory, over the number of its devices."""
    host_budget: int | None = field(default=None, compare=False)
    """The option of that name. It is no part of the machine, so no file has it."""

    @staticmethod
    def load(source: Topology | str | os.PathLike[str] | None = None) -> Topology:
        """A preset, a JSON file, or the default. Raises `Error`."""
        if isinstance(source, Topology):
            return source
        name = "default" if source is None else os.fspath(source)
        if preset := _preset(name.lower()):
            return preset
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

    @staticmethod
    def from_text(text: str) -> Topology:
        """The inverse of `to_text`. Raises ValueError."""
        return _preset(text) or _from_json("the recorded topology", json.loads(text, parse_int=float))

    def to_text(self) -> str:
        """The name of a preset, or else what a file would say."""
        if _preset(self.name) == self:
            return self.name
        fields = {"version": VERSION, "flops": self.flops, **self.link._asdict()}
        fields |= {key: value for key in _UNLIMITED if (value := getattr(self, key)) < math.inf}
        optional = {
            "axes": {name: link._asdict() for name, link in self.axes},
            "levels": [{"devices": n, **link._asdict(), "hierarchical": shared} for n, link, shared in self.levels],
            "flops_by_bits": dict(self.flops_by_bits),
            "flops_by_type": dict(self.flops_by_type),
            "torus": self.torus and self.torus._asdict(),
            "host_bandwidth": self.host_bandwidth,
            "matmul_tile": self.matmul_tile,
            "launch": self.launch,
            "copies_slices": self.copies_slices,
            "achieved": self.achieved._asdict(),
        }
        return json.dumps(fields | {key: value for key, value in optional.items() if value})

    @property
    def is_machine(self) -> bool:
        """The default topology only ranks plans, so its seconds are not shown to people."""
        return self != PRESETS["default"]

    @property
    def host_room(self) -> float:
        """The most bytes of kept values that a device may put on its host."""
        if self.host_budget is not None:
            return self.host_budget
        return _HOST_SHARE * self.host_memory_bytes if self.host_memory_bytes < math.inf else self.memory_bytes

    def within(self, host_budget: int | None) -> Topology:
        return self if host_budget is None else replace(self, host_budget=host_budget)

    def host_room_with(self, memory_bytes: float) -> int:
        """The same on a host that really has so much memory for each device."""
        return int(min(self.host_room, _HOST_SHARE * memory_bytes))

    def seconds(self, kind: str, span: Span, operand_bytes: float) -> float:
        """The time of a collective such as "all_reduce". Over several named axes it goes at the pace of the slowest."""
        if span.group_size < 2:
            return 0.0
        link, share = self.link, self.achieved.link
        if self.axes and span.names:
            links = [dict(self.axes).get(name, link) for name in span.names]
            link = Link(max(one.latency for one in links), min(one.bandwidth for one in links))
        near = min((span.group_size, *span.together))  # the devices that the innermost links join
        if self.torus:
            devices = min((span.devices, *(level.devices for level in self.levels)))
            link = torus_link(kind, link, self.torus, devices, near)
        peers = 1 if kind == "collective_permute" else max(1, near - 1)
        link = Link(link.latency, min(link.bandwidth, peers * self.peer_bandwidth))
        return self.launch + collective_seconds(kind, span, operand_bytes / share, (Level(1, link), *self.levels))

    def memory_seconds(self, touched: float) -> float:
        return touched / (self.memory_bandwidth * self.achieved.memory)

    def host_seconds(self, copied: float) -> float:
        return copied / (self.host_bandwidth * self.achieved.link) if self.host_bandwidth else 0

    def matmul_seconds(self, matmul: Matmul) -> float:
        """Arithmetic and memory traffic overlap, but not fully, so small and thin products reach less of the peak.

        The arithmetic units work on whole tiles, but they multiply the padding while they wait for memory. A side of
        length 1 is not padded, since a compiler makes a plain sum or product of it.
        """
        rate = dict(self.flops_by_type).get(matmul.arithmetic) or dict(self.flops_by_bits).get(matmul.bits, self.flops)
        share = self.achieved.matmul * (self.achieved.kernel if matmul.is_kernel else 1)
        arithmetic, tile = matmul.passes * matmul.flops / (rate * share), self.matmul_tile
        padding = math.prod(math.ceil(extent / tile) * tile / extent for extent in matmul.extents if extent > 1)
        traffic = self.memory_seconds(matmul.touched)
        # The default's arithmetic is so slow that it would hide the reading of any weight.
        busy = math.hypot(arithmetic, traffic) if self.is_machine else arithmetic + traffic
        return self.launch + max(busy, arithmetic * padding if tile > 1 else 0)


def _preset(name: str) -> Topology | None:
    """A name such as "tpu-v5e:64" is that of a preset with so many devices in each host or slice."""
    if not (found := re.fullmatch(r"(.*):([1-9][0-9]{0,8})", name)):
        return PRESETS.get(name)
    if (preset := PRESETS.get(found[1])) is None or not preset.levels:
        return None
    return replace(preset, name=name, levels=(preset.levels[0]._replace(devices=int(found[2])),))


_UNLIMITED = ("memory_bandwidth", "peer_bandwidth", "memory_bytes", "host_memory_bytes")
"""The keys that are infinite unless they are given."""
_KEYS = ("version", "description", "flops", *_UNLIMITED, *Link._fields, "axes", "levels", "torus", "host_bandwidth")
_RATE_KEYS = ("flops_by_bits", "flops_by_type", "matmul_tile", "launch", "copies_slices", "achieved")
_DEFAULTS = {"matmul_tile": 1, "launch": 0, "host_bandwidth": 0}


def _from_json(name: str, data: Any) -> Topology:
    if isinstance(data, dict) and (data.get("version") is True or data.get("version") != VERSION):
        raise ValueError(f'expected "version": {VERSION}')
    fields = _DEFAULTS | _object(data, "the file", _KEYS + _RATE_KEYS)
    axes = _object(fields.get("axes", {}), '"axes"', None)
    links = ((axis, _link(fields | _object(own, f"axis {excerpt(axis)}", Link._fields))) for axis, own in axes.items())
    by_bits = _object(fields.get("flops_by_bits", {}), '"flops_by_bits"', ("8", "16", "32", "64", "128"))
    shares = _object(fields.get("achieved", {}), '"achieved"', Achieved._fields)
    by_type = _object(fields.get("flops_by_type", {}), '"flops_by_type"', ("i8", "f8", "high", "highest"))
    torus = _object(fields["torus"], '"torus"', Torus._fields) if "torus" in fields else None
    limits: dict[str, Any] = {key: _number(fields, key, 1) for key in _UNLIMITED if key in fields}
    return Topology(
        name,
        _number(fields, "flops", 1),
        _link(fields),
        axes=tuple(links),
        levels=_levels(fields),
        flops_by_bits=tuple((int(bits), _number(by_bits, bits, 1)) for bits in by_bits),
        flops_by_type=tuple((key, _number(by_type, key, 1)) for key in by_type),
        matmul_tile=_count(fields, "matmul_tile"),
        launch=_number(fields, "launch", 0),
        achieved=Achieved(**{key: _number(shares, key, 0 if key == "overlap" else 0.001, 1) for key in shares}),
        torus=None if torus is None else Torus(_count(torus, "dimensions", _MAX_DIMENSIONS), _count(torus, "wraps_at")),
        host_bandwidth=_number(fields, "host_bandwidth", 0),
        copies_slices=_switch(fields, "copies_slices", False),
        **limits,
    )


def _levels(fields: dict[str, Any]) -> tuple[Level, ...]:
    listed, levels = fields.get("levels", []), list[Level]()
    if not isinstance(listed, list) or len(listed) > _MAX_LEVELS:
        raise ValueError(f'"levels" must be a JSON array of at most {_MAX_LEVELS} objects')
    for entry in listed:
        own = _object(entry, "a level", ("devices", *Link._fields, "hierarchical"))
        devices, hierarchical = _count(own, "devices"), _switch(own, "hierarchical", True)
        if levels and (devices % levels[-1].devices or devices == levels[-1].devices):
            raise ValueError(f"a level of {devices} devices follows one of {levels[-1].devices}; expected a multiple")
        fields = fields | own  # What a level leaves out is as on the one before.
        levels.append(Level(devices, _link(fields), hierarchical))
    return tuple(levels)


def _object(data: Any, what: str, keys: tuple[str, ...] | None) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise ValueError(f"{what} must be a JSON object")
    if keys and (unknown := [key for key in data if key not in keys]):
        raise ValueError(f"{what} has the unknown key {excerpt(unknown[0])}; expected {', '.join(keys)}")
    return data


def _link(fields: dict[str, Any]) -> Link:
    return Link(_number(fields, "latency", 0), _number(fields, "bandwidth", 1))


def _number(fields: dict[str, Any], key: str, least: float, most: float = 1e30) -> float:
    value = fields.get(key)
    if not isinstance(value, int | float) or isinstance(value, bool) or not least <= value <= most:
        found = excerpt(json.dumps(value)) if key in fields else "missing"
        raise ValueError(f'"{key}" is {found}; expected a number from {least} to {most}'.replace("e+", "e"))
    return float(value)


def _switch(fields: dict[str, Any], key: str, default: bool) -> bool:
    if not isinstance(value := fields.get(key, default), bool):
        raise ValueError(f'"{key}" is {excerpt(json.dumps(value))}; expected true or false')
    return value


def _count(fields: dict[str, Any], key: str, most: int = MAX_DEVICES) -> int:
    if not (value := _number(fields, key, 1, most)).is_integer():
        raise ValueError(f'"{key}" is {value}; expected a whole number')
    return int(value)


PRESETS = {name: _from_json(name, {"version": VERSION, **fields}) for name, fields in PRESET_FIELDS.items()}


@dataclass(frozen=True, kw_only=True)
class TimeModel(CostModel):
    """Prices by time, in units of what one byte takes on the topology's main link. Bytes break ties."""

    topology: Topology
    mesh: Mesh
    _seconds: dict[Transfer, float] = field(default_factory=dict, init=False, repr=False, compare=False)

    def span(self, axes: ax.Axes) -> Span:
        """Where the groups along these axes lie on the machine."""
        if not axes:
            return Span(1, 1)
        names, levels = _names(self.mesh, axes), self.topology.levels
        together = together_along(ax.ordered(axes), levels) if levels else ()
        return Span(ax.count(axes), axes[0].devices, together, names)

    def seconds(self, transfer: Transfer) -> float:
        if (found := self._seconds.get(transfer)) is None:
            span = self.span(transfer.axes)
            found = sum([self.topology.seconds(t.kind, span, t.operand_bytes) for t in self.emitted(transfer)])
            self._seconds[transfer] = found
        return found

    def local_seconds(self, flops: float, touched: float) -> float:
        return flops / (self.topology.flops * self.topology.achieved.matmul) + self.topology.memory_seconds(touched)

    def matmul_seconds(self, matmul: Matmul) -> float:
        return self.topology.matmul_seconds(matmul)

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
