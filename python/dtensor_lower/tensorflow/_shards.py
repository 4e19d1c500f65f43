"""Between whole tensors or DTensors and each device's shard. Device `d` of a sharding is `devices[d]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from dtensor_dialect.errors import Error
from dtensor_dialect.layout import Layout
from dtensor_dialect.layout_sharding import from_layout
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.sharding import Shape, Sharding
from dtensor_lower.runtime.tensorflow import tf


class Distribution(NamedTuple):
    """How the tensor of an argument or a result lies on the devices.

    Without a sharding the devices' tensors are unrelated, and the whole tensor is their stack along dimension 0.
    """

    whole: Any  # a tf.TensorSpec
    sharding: Sharding | None


def devices_of(mesh: Mesh) -> list[str]:
    """The full name of the device at each position of the mesh."""
    device_type = mesh.device_type or "CPU"
    if device_type not in ("CPU", "GPU"):
        raise Error(f"a tf.function with collectives runs on CPU or GPU, but the mesh is on {device_type}")
    named = dict(zip(mesh.ids, mesh.global_devices) if mesh.global_devices else zip(mesh.local_ids, mesh.local_devices))
    if not mesh.size or 0 < len(named) < mesh.size:
        raise Error(f"one process drives all {mesh.size} devices of the mesh, but the mesh names {len(named)}")
    devices = [_full_name(named.get(id_, f"{device_type}:{id_}")) for id_ in mesh.ids]
    if len(set(devices)) < len(devices):
        raise Error("the mesh names a device twice")
    # TensorFlow would place a missing device's ops on another one, and their collectives would then wait for ever.
    present = {_full_name(device.name) for device in tf.config.list_logical_devices()}
    for device in (device for device in devices if device not in present):
        advice = "tf.config.set_logical_device_configuration makes virtual devices, before TensorFlow first runs"
        raise Error(f"the mesh has the device {device}, which TensorFlow lacks; {advice}")
    return devices


def _full_name(device: str) -> str:
    local = tf.DeviceSpec(job="localhost", replica=0, task=0)
    return local.make_merged_spec(tf.DeviceSpec.from_string(device)).to_string()


def is_dtensor(value: Any) -> bool:
    """Looks at the device first, since asking DTensor starts its runtime."""
    on_custom_device = isinstance(value, tf.Tensor | tf.Variable) and "CUSTOM" in value.device
    return on_custom_device and tf.experimental.dtensor.is_dtensor(value)


def split(value: Any, distribution: Distribution, devices: Sequence[str]) -> list[Any]:
    """Each device's shard of a whole tensor or a DTensor."""
    whole, sharding = distribution
    if is_dtensor(value):
        layout = tf.experimental.dtensor.fetch_layout(value)
        own = _sharding_of(layout, devices)
        components = dict(zip(map(_full_name, layout.mesh.local_devices()), tf.experimental.dtensor.unpack(value)))
        shards = [components[device] for device in devices]
        if own == sharding:
            return shards
        value = assemble(shards, Distribution(whole, own))
    if sharding is None:
        return tf.unstack(value, len(devices))
    shape = tuple(whole.shape)
    boxes = dict(zip(sharding.tiles(), sharding.boxes(shape)))
    tiles = {tile: _padded(value[box] if box else value, sharding.shard_shape(shape)) for tile, box in boxes.items()}
    return [tiles[tile] for tile in sharding.tiles()]


def _padded(x: Any, shape: Shape) -> Any:
    if tuple(x.shape) == shape:
        return x
    return tf.pad(x, [(0, size - present) for size, present in zip(shape, x.shape)])


def assemble(shards: Sequence[Any], distribution: Distribution) -> Any:
    """The whole tensor."""
    whole, sharding = distribution
    if sharding is None:
        return tf.stack(shards)
    if sharding.owner is not None:
        return shards[sharding.owner]
    tiles, counts = dict(zip(sharding.tiles(), shards)), sharding.counts

    def joined(leading: Shape) -> Any:
        """All the tiles whose index starts so."""
        dim = len(leading)
        if dim == len(counts):
            return tiles[leading]
        return tf.concat([joined((*leading, index)) for index in range(counts[dim])], dim)

    if sharding.is_even(whole.shape):
        return joined(())
    return joined(())[tuple(slice(size) for size in whole.shape)]


def to_dtensor(shards: Sequence[Any], distribution: Distribution, devices: Sequence[str], layout: Any) -> Any:
    """A DTensor in this layout, which is one of TensorFlow's."""
    wanted = _sharding_of(layout, devices)
    if wanted != distribution.sharding:
        shards = split(assemble(shards, distribution), distribution._replace(sharding=wanted), devices)
    components = [shards[devices.index(_full_name(device))] for device in layout.mesh.local_devices()]
    return tf.experimental.dtensor.pack(components, layout)


def nearest_layout(distribution: Distribution, devices: Sequence[str], mesh: Any) -> Any:
    """TensorFlow's layout on `mesh`. A dimension stays whole unless one axis of the mesh divides it evenly."""
    dtensor, (whole, sharding) = tf.experimental.dtensor, distribution
    names = {_sharding_of(dtensor.Layout([name], mesh), devices).dims[0]: name for name in mesh.dim_names}
    specs = [dtensor.UNSHARDED] * whole.shape.rank
    for dim, axes in enumerate(sharding.dims if sharding else ()):
        if axes and axes in names and whole.shape[dim] % mesh.dim_size(names[axes]) == 0:
            specs[dim] = names[axes]
    return dtensor.Layout(specs, mesh)


def _sharding_of(layout: Any, devices: Sequence[str]) -> Sharding:
    """Of one of TensorFlow's layouts."""
    parsed = Layout.parse(layout.to_string())
    named = dict(zip(parsed.mesh.local_ids, map(_full_name, parsed.mesh.local_devices)))
    if sorted(named.values()) != sorted(devices) or parsed.mesh.size != len(devices):
        raise Error(f"a DTensor is on the mesh {parsed.mesh}, but the function runs on {', '.join(devices)}")
    ids = [devices.index(named[id_]) for id_ in parsed.mesh.ids]
    mesh = Mesh.of(dict(zip(parsed.mesh.names, parsed.mesh.sizes)), ids)
    try:
        return from_layout(Layout(parsed.specs, mesh, parsed.kind), Mesh.of({"all": len(devices)}), len(parsed.specs))
    except ValueError as error:
        raise Error(f"cannot take a DTensor in the layout {parsed}: {error}") from None
