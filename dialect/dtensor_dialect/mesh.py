"""A mesh of devices, in TensorFlow's text form."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dtensor_dialect.limits import MAX_DEVICES, MAX_MESH_AXES
from dtensor_dialect.quoting import STRING, excerpt, quote, quote_if_needed, split, unquote, without_spaces

_FORMS = "name|x=2,y=4|, name|x=2,y=4|*TYPE or name|x=2,y=4|global ids|local ids|local devices"
_AXIS = re.compile(rf'({STRING}|[^"=<>]+)=([0-9]{{1,30}})')
_DEVICE = re.compile(r"(?:[\w./:-]*[/:])?([A-Za-z_]+):[0-9]{1,9}", re.ASCII)


@dataclass(frozen=True)
class Mesh:
    """Named axes over devices, which fill the mesh in row-major order.

    `|x=2,y=2|6,4,2,0|…` has device 2 at position 2, whose coordinates are x=1, y=0.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    ids: tuple[int, ...]
    """The global device id at each position."""
    device_type: str | None = None
    """In upper case, such as "GPU"."""
    name: str = ""
    local_ids: tuple[int, ...] = ()
    """The devices of this client. `local_devices` has their names."""
    local_devices: tuple[str, ...] = ()
    global_devices: tuple[str, ...] = ()
    use_xla_spmd: bool = False

    @staticmethod
    def of(axes: Mapping[str, int], ids: Iterable[int] | None = None, device_type: str | None = None) -> Mesh:
        """`Mesh.of({"x": 2, "y": 4})`. The ids default to 0, 1, 2, …"""
        if len(axes) > MAX_MESH_AXES:
            raise ValueError(f"mesh has {len(axes)} axes; the limit is {MAX_MESH_AXES}")
        for name, size in axes.items():
            if size < 1:
                raise ValueError(f"mesh axis {quote(name)} has size {size}; expected at least 1")
        count = math.prod(axes.values())
        if count > MAX_DEVICES:
            raise ValueError(f"mesh has {count} devices; the limit is {MAX_DEVICES}")
        listed = tuple(range(count) if ids is None else map(int, ids))
        if len(listed) != count:
            raise ValueError(f"mesh lists {len(listed)} device ids, but its axes hold {count} devices")
        if len(set(listed)) != count:
            raise ValueError("mesh lists a device id twice")
        if min(listed) < 0 or max(listed) >= MAX_DEVICES:
            raise ValueError(f"mesh has a device id outside 0 to {MAX_DEVICES - 1}, which is the limit")
        return Mesh(tuple(axes), tuple(map(int, axes.values())), listed, device_type.upper() if device_type else None)

    @staticmethod
    def parse(text: str) -> Mesh:
        """Reads any of TensorFlow's forms. Raises ValueError."""
        return _parse(text)

    @property
    def size(self) -> int:
        """The number of devices."""
        return len(self.ids)

    def axis_size(self, name: str) -> int:
        """The number of devices along an axis. Raises ValueError if the mesh has no such axis."""
        if name not in self.names:
            known = ", ".join(map(quote, self.names))
            raise ValueError(f"axis {quote(name)} is not in the mesh, whose axes are [{known}]")
        return self.sizes[self.names.index(name)]

    def with_devices(self) -> Mesh:
        """Spells out `*TYPE` as TensorFlow does: all devices in one local task."""
        if self.local_devices or not self.device_type:
            return self
        devices = tuple(f"/job:localhost/task:0/device:{self.device_type}:{id_}" for id_ in self.ids)
        return replace(self, local_ids=self.ids, local_devices=devices)

    def __hash__(self) -> int:
        return hash((self.names, self.sizes, self.ids[:8], self.device_type))

    def __repr__(self) -> str:
        return f"Mesh.parse({str(self)!r})"

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        if not self.ids:
            return "empty_mesh"
        axes = ",".join(f"{quote_if_needed(name)}={size}" for name, size in zip(self.names, self.sizes))
        fields = [self.name and quote_if_needed(self.name), axes]
        any_device = f"*{self.device_type}" if self.device_type else ""
        if self.local_devices or self.global_devices or self.ids != tuple(range(self.size)):
            fields += [",".join(map(str, ids)) for ids in (self.ids, self.local_ids)]
            fields.append(",".join(self.local_devices) or ("" if self.global_devices else any_device))
        else:
            fields.append(any_device)
        if self.global_devices:
            fields.append(",".join(self.global_devices))
        if self.use_xla_spmd:
            fields.append("use_xla_spmd")
        return "|".join(fields)


EMPTY_MESH = Mesh((), (), ())


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Mesh:
    fields = split(without_spaces(text), "|")
    if len(fields) == 1 and fields[0].lower() == "empty_mesh":
        return EMPTY_MESH
    if len(fields) == 1 and _DEVICE.fullmatch(fields[0]):
        fields = ["", "", "0", "0", fields[0]]
    use_xla_spmd = len(fields) > 3 and fields[-1].lower() == "use_xla_spmd"
    if use_xla_spmd:
        fields.pop()
    if len(fields) not in (3, 5, 6) or not re.fullmatch(rf'{STRING}|[^"]*', fields[0]):
        raise ValueError(f"cannot read mesh {excerpt(text)}; expected {_FORMS}")
    name, axes, *rest = fields
    ids, local_ids, local_devices, global_devices = ["", "", *rest, ""] if len(rest) == 1 else [*rest, ""][:4]

    types = set()
    if re.fullmatch(r"\*[A-Za-z_]+", local_devices):
        types.add(local_devices[1:].upper())
        local_devices = ""
    elif len(rest) == 1 and local_devices:
        raise ValueError(f"cannot read the devices {excerpt(local_devices)} of a mesh; expected {_FORMS}")
    types |= {_device_type(device) for device in _items(local_devices) + _items(global_devices)}
    if len(types) > 1:
        raise ValueError(f"mesh mixes the device types {' and '.join(sorted(types))}")

    mesh = replace(
        Mesh.of(_axes(axes), _ids(ids) if len(rest) > 1 else None, min(types, default=None)),
        name=unquote(name),
        local_ids=_ids(local_ids),
        local_devices=_items(local_devices),
        global_devices=_items(global_devices),
        use_xla_spmd=use_xla_spmd,
    )
    if len(mesh.local_ids) != len(mesh.local_devices):
        raise ValueError(f"mesh lists {len(mesh.local_ids)} local ids but {len(mesh.local_devices)} local devices")
    if len(set(mesh.local_ids) & set(mesh.ids)) != len(mesh.local_ids):
        raise ValueError("mesh has a local id that is repeated, or is not among its global ids")
    if len(mesh.global_devices) not in (0, mesh.size):
        raise ValueError(f"mesh lists {len(mesh.global_devices)} global devices, but its axes hold {mesh.size}")
    return mesh


def _items(field: str) -> tuple[str, ...]:
    return tuple(split(field, ",")) if field else ()


def _axes(field: str) -> dict[str, int]:
    axes: dict[str, int] = {}
    for item in _items(field):
        if not (match := _AXIS.fullmatch(item)):
            raise ValueError(f"cannot read mesh axis {excerpt(item)}; expected name=size")
        if (name := unquote(match[1])) in axes:
            raise ValueError(f"mesh has two axes named {quote(name)}")
        axes[name] = int(match[2])
    return axes


def _ids(field: str) -> tuple[int, ...]:
    for item in _items(field):
        if not (item.isascii() and item.isdigit() and len(item) < 20):
            raise ValueError(f"cannot read device id {excerpt(item)}; expected a whole number")
    return tuple(map(int, _items(field)))


def _device_type(device: str) -> str:
    if not (match := _DEVICE.fullmatch(device)):
        raise ValueError(f"cannot read device {excerpt(device)}; expected a name like /job:worker/task:0/device:GPU:0")
    return match[1].upper()
