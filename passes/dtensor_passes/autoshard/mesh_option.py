"""Reads the `mesh` option."""

from __future__ import annotations

import re

from dtensor_dialect.mesh import Mesh
from dtensor_dialect.quoting import STRING, excerpt, quote, split, unquote, without_spaces
from dtensor_dialect.sdy_sharding import SdyMesh

from ..machine.topology import Topology
from ..spmd.read.annotations import Annotations
from .layouts import AnyMesh, GivenMesh

_FORMS = "mesh=data:2,model:4 or mesh=auto:8"


def allowed_meshes(
    option: str | None, stated: Annotations | None, topology: Topology, any_order: bool
) -> GivenMesh | AnyMesh:
    """`any_order` says that a 2×4 mesh is not as good as a 4×2. Raises ValueError."""
    named = (mesh for mesh in stated.meshes.values() if mesh.mesh.size == stated.devices) if stated else ()
    own = next((mesh for mesh in named if mesh.mesh.names), None)
    if option is None:
        if stated is None or (own is None and stated.devices == 1):
            raise ValueError(f"the module has no mesh; give one, such as {_FORMS}")
        return GivenMesh(own or SdyMesh(stated.mesh))
    mesh = Mesh.of(_sizes(option))
    if [name.lower() for name in mesh.names] == ["auto"]:
        return AnyMesh(mesh.size, topology, any_order, own)
    return GivenMesh(own if own and stated and mesh == stated.mesh else SdyMesh(mesh))


def _sizes(option: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in split(without_spaces(option), ","):
        if not (match := re.fullmatch(rf'({STRING}|[^":=]+)[:=]([0-9]{{1,18}})', item)):
            raise ValueError(f"cannot read the mesh {excerpt(option)}; expected {_FORMS}")
        if (name := unquote(match[1])) in sizes:
            raise ValueError(f"the mesh has two axes named {quote(name)}")
        sizes[name] = int(match[2])
    return sizes
