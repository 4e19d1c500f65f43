"""The meshes to plan for."""

from __future__ import annotations

import math
import re

from dtensor_dialect.limits import MAX_DEVICES
from dtensor_dialect.mesh import Mesh
from dtensor_dialect.quoting import STRING, excerpt, quote, split, unquote, without_spaces
from dtensor_dialect.sdy_sharding import SdyMesh

from ..spmd.read.annotations import Annotations

_FORMS = "mesh=data:2,model:4 or mesh=auto:8"


def candidate_meshes(option: str | None, stated: Annotations, any_order: bool) -> list[SdyMesh]:
    """What the `mesh` option allows. `any_order` says that a 2×4 mesh is not as good as a 4×2. Raises ValueError."""
    named = (mesh for mesh in stated.meshes.values() if mesh.mesh.size == stated.devices and mesh.mesh.names)
    own = next(named, None)
    if option is None:
        if own is None and stated.devices == 1:
            raise ValueError(f"the module has no mesh; give one, such as {_FORMS}")
        return [own or SdyMesh(stated.mesh)]
    sizes: dict[str, int] = {}
    for item in split(without_spaces(option), ","):
        if not (match := re.fullmatch(rf'({STRING}|[^":=]+)[:=]([0-9]{{1,18}})', item)):
            raise ValueError(f"cannot read the mesh {excerpt(option)}; expected {_FORMS}")
        if (name := unquote(match[1])) in sizes:
            raise ValueError(f"the mesh has two axes named {quote(name)}")
        sizes[name] = int(match[2])
    shapes = [sizes]
    if [name.lower() for name in sizes] == ["auto"]:
        (n,) = sizes.values()
        firsts = range(2, n if any_order else math.isqrt(n) + 1) if n <= MAX_DEVICES else ()
        shapes = [{"x": n}, *({"x": x, "y": n // x} for x in firsts if n % x == 0)]
    meshes = [Mesh.of(shape) for shape in shapes]
    return [own if own and mesh == stated.mesh else SdyMesh(mesh) for mesh in meshes]
