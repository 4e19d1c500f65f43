"""A DTensor layout, in TensorFlow's text form."""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass
from typing import Literal

from dtensor_dialect.limits import MAX_RANK
from dtensor_dialect.mesh import EMPTY_MESH, Mesh
from dtensor_dialect.quoting import STRING, excerpt, quote, quote_if_needed, split, unquote, without_spaces

_LAYOUT = re.compile(rf'(sharding_specs|parted|maximal):((?:{STRING}|[^":])*?)mesh:(.*)', re.IGNORECASE)


class Wildcard(enum.Enum):
    """A dimension whose sharding is still to be chosen."""

    ANY = "any"
    MATCH = "match"


Spec = str | Wildcard | None  # a mesh axis, a wildcard, or unsharded
_KEYWORDS: dict[str, Spec] = {"unsharded": None, "any": Wildcard.ANY, "match": Wildcard.MATCH}


@dataclass(frozen=True)
class Layout:
    """The mesh axis that each dimension is sharded on.

    `sharding_specs:x,unsharded, mesh:|x=2,y=4|*CPU` has the specs ("x", None).
    """

    specs: tuple[Spec, ...]
    mesh: Mesh
    kind: Literal["static", "parted", "maximal", "empty"] = "static"

    def __post_init__(self) -> None:
        if len(self.specs) > MAX_RANK:
            raise ValueError(f"layout has rank {len(self.specs)}; the limit is {MAX_RANK}")
        for dim, spec in enumerate(self.specs):
            if self.shards(dim) and isinstance(spec, str) and spec in self.specs[:dim]:
                raise ValueError(f"layout shards two dimensions on axis {quote(spec)}")

    @staticmethod
    def parse(text: str) -> Layout:
        """Reads any of TensorFlow's forms. Raises ValueError."""
        return _parse(text)

    def shards(self, dim: int) -> int:
        """Into how many shards that dimension is split."""
        spec = self.specs[dim]
        return self.mesh.axis_size(spec) if isinstance(spec, str) else 1

    def __str__(self) -> str:
        if self.kind == "empty":
            return "empty_layout"
        if self.kind == "maximal":
            return f"maximal:true, mesh:{self.mesh.local_devices[0]}"
        specs = "".join(f"{spec_text(spec)}," for spec in self.specs)
        return f"{'parted' if self.kind == 'parted' else 'sharding_specs'}:{specs} mesh:{self.mesh}"


def spec_text(spec: Spec) -> str:
    if not isinstance(spec, str):
        return spec.value if spec else "unsharded"
    return quote(spec) if spec.lower() in (*_KEYWORDS, "scalar") else quote_if_needed(spec)


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Layout:
    compact = without_spaces(text)
    if compact.lower() == "empty_layout":
        return Layout((), EMPTY_MESH, "empty")
    if not (match := _LAYOUT.fullmatch(compact)):
        raise ValueError(f"cannot read layout {excerpt(text)}; expected sharding_specs:SPEC,SPEC, mesh:MESH")
    prefix, listed, mesh = match[1].lower(), match[2].removesuffix(","), Mesh.parse(match[3])
    if prefix == "maximal":
        if listed.lower() != "true" or mesh.size != 1 or not mesh.local_devices:
            raise ValueError(f"cannot read layout {excerpt(text)}; expected maximal:true, mesh:DEVICE")
        return Layout((), Mesh.parse(mesh.local_devices[0]), "maximal")
    words = split(listed, ",") if listed else []
    if [word.lower() for word in words] == ["scalar"] and words[0] not in mesh.names:
        words = []
    return Layout(tuple(_spec(word, mesh) for word in words), mesh, "parted" if prefix == "parted" else "static")


def _spec(word: str, mesh: Mesh) -> Spec:
    """Keywords are read in any letter case, unless the mesh has an axis spelled exactly so."""
    if word in _KEYWORDS or (word.lower() in _KEYWORDS and word not in mesh.names):
        return _KEYWORDS[word.lower()]
    if not re.fullmatch(rf'{STRING}|[^"]+', word):
        raise ValueError(f"cannot read sharding spec {excerpt(word)}; expected a mesh axis or unsharded")
    return unquote(word)
