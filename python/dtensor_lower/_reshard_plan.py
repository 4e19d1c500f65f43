"""Plans a reshard without a program, to see what it would cost."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ml_dtypes  # noqa: F401  gives NumPy the names bfloat16, float8_e5m2, …
import numpy as np
from numpy.typing import DTypeLike

from dtensor_dialect import axes as ax
from dtensor_dialect import hlo_sharding, sdy_sharding
from dtensor_dialect._jaxlib import named_sharding_text
from dtensor_dialect.errors import Error
from dtensor_dialect.layout import Layout
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.reshard import Reshard, sharding_of
from dtensor_dialect.sdy_sharding import SdyMesh
from dtensor_dialect.sharding import Sharding
from dtensor_passes.planners import reshard as planner
from dtensor_passes.planners.cost import BACKENDS, model_for


class ReshardStep(NamedTuple):
    action: str
    sharding: str
    """The HloSharding that the tensor has afterwards."""
    shard_shape: tuple[int, ...]
    bytes_per_device: float


@dataclass(frozen=True)
class ReshardPlan:
    """Printing it shows the steps and the bytes that each device receives in them."""

    shape: tuple[int, ...]
    source: str
    target: str
    steps: tuple[ReshardStep, ...]
    collectives: int

    @property
    def bytes_per_device(self) -> float:
        return sum(step.bytes_per_device for step in self.steps)

    def __str__(self) -> str:
        lines = [f"reshard {list(self.shape)} from {self.source} to {self.target}"]
        for number, step in enumerate(self.steps, 1):
            lines.append(f"  {number}. {step.action}: {step.bytes_per_device:,.0f} bytes")
            lines.append(f"     -> shards of {list(step.shard_shape)}, {step.sharding}")
        count = f"{self.collectives} collective{'' if self.collectives == 1 else 's'}"
        return "\n".join([*lines, f"{self.bytes_per_device:,.0f} bytes received per device, in {count}"])


def plan_reshard(
    shape: Sequence[int],
    source: Any,
    target: Any,
    *,
    mesh: Mesh | Mapping[str, int] | str | None = None,
    dtype: DTypeLike = "float32",
    backend: Literal["stablehlo", "cpu", "gpu", "tpu"] = "stablehlo",
) -> ReshardPlan:
    """The plan that `dtensor.reshard` follows for a tensor of this global `shape`. Raises `Error`.

    A sharding is HloSharding text, a DTensor layout or its text, `sdy.sharding` text, or a jaxlib `HloSharding` or
    JAX `NamedSharding`. `mesh` is needed for `sdy.sharding`, and where neither sharding tells the device count.
    `backend` prices the plan: XLA's collectives, or TensorFlow's kernels on a type of device.
    """
    try:
        sizes, itemsize = tuple(map(operator.index, shape)), np.dtype(dtype).itemsize
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; expected one of {', '.join(BACKENDS)}")
        placements = [_placement(sharding, len(sizes)) for sharding in (source, target)]
        reference = _reference(mesh, placements)
        move = Reshard(reference, sizes, *(_sharding(p, reference, len(sizes)) for p in placements))
    except (TypeError, ValueError) as error:
        raise Error(f"plan_reshard: {error}") from None
    model = model_for(backend)
    plan = planner.plan_reshard(sizes, move.source, move.target, itemsize, model)
    steps = (
        ReshardStep(
            step.describe(),
            hlo_sharding.to_text(step.after),
            step.after.shard_shape(step.shape),
            sum(map(model.received, step.transfers(itemsize))),
        )
        for step in plan.steps
    )
    ends = map(hlo_sharding.to_text, (move.source, move.target))
    return ReshardPlan(sizes, next(ends), next(ends), tuple(steps), len(plan.transfers))


class _OnDevices(NamedTuple):
    """HloSharding text whose device `d` is `ids[d]`."""

    text: str
    ids: tuple[int, ...]


def _placement(sharding: Any, rank: int) -> Layout | _OnDevices | str:
    if type(sharding).__name__ == "NamedSharding":
        ids = sharding.mesh.device_ids if type(sharding.mesh).__name__ == "Mesh" else None
        listed = range(sharding.mesh.size) if ids is None else ids.ravel().tolist()
        return _OnDevices(named_sharding_text(sharding, rank), tuple(listed))
    if not isinstance(sharding, str | Layout) and type(sharding).__name__ != "HloSharding":
        raise ValueError(f"got a {type(sharding).__name__} for a sharding; expected text, a Layout or a JAX sharding")
    text = str(sharding).lstrip("\ufeff").strip()
    if isinstance(sharding, Layout) or re.match(r"\{|<|#sdy", text):
        return sharding if isinstance(sharding, Layout) else text
    return Layout.parse(re.sub(r"(?s)^#dtensor\.layout<(.*)>$", r"\1", text))


def _reference(mesh: Mesh | Mapping[str, int] | str | None, placements: list[Layout | _OnDevices | str]) -> Mesh:
    """The mesh whose positions HloSharding text counts."""
    if isinstance(mesh, str):
        return Mesh.parse(mesh.lstrip("\ufeff")) if "|" in mesh and "[" not in mesh else SdyMesh.parse(mesh).mesh
    if mesh is not None:
        return mesh if isinstance(mesh, Mesh) else Mesh.of(getattr(mesh, "shape", mesh))
    count = 1
    for placement in placements:
        if isinstance(placement, _OnDevices):
            return Mesh.of({"devices": len(placement.ids)}, sorted(placement.ids))
        if isinstance(placement, Layout) and placement.kind == "static":
            return placement.mesh
        if isinstance(placement, str) and placement.startswith("{"):
            count = max(count, *(hlo_sharding.device_count(leaf)[0] for leaf in hlo_sharding.leaves(placement)), 1)
        elif isinstance(placement, str):
            raise ValueError("`sdy.sharding` text needs mesh=, such as {'x': 2, 'y': 4}")
    return Mesh.of({"devices": count})


def _sharding(placement: Layout | _OnDevices | str, reference: Mesh, rank: int) -> Sharding:
    if isinstance(placement, _OnDevices):
        if sorted(placement.ids) != sorted(reference.ids):
            raise ValueError("the shardings must be over the same devices")
        position = {id_: index for index, id_ in enumerate(placement.ids)}
        return _renumbered(
            hlo_sharding.parse(placement.text, rank, reference.size), [position[i] for i in reference.ids]
        )
    if isinstance(placement, Layout) or placement.startswith("{"):
        return sharding_of(placement, reference, rank)
    in_order = SdyMesh(Mesh.of(dict(zip(reference.names, reference.sizes))))
    sharding = sdy_sharding.parse(
        re.sub(r"<\s*@[^,]*", "<@mesh", placement), {"mesh": in_order}, reference.size
    ).sharding
    if len(sharding.dims) != rank:
        raise ValueError(f"sharding has {len(sharding.dims)} dimensions, but the tensor has {rank}")
    return sharding


def _renumbered(sharding: Sharding, old: list[int]) -> Sharding:
    """The sharding in which device `d` holds what device `old[d]` does now."""

    def moved(axes: ax.Axes) -> ax.Axes:
        return ax.from_table(ax.coordinates(axes, sharding.devices)[old], ax.count(axes))

    partial, manual = (ax.ordered(moved(axes)) for axes in (sharding.partial, sharding.manual))
    return sharding._replace(dims=tuple(map(moved, sharding.dims)), partial=partial, manual=manual)
