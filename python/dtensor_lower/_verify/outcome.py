"""What a verification found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dtensor_dialect.errors import Error


@dataclass(frozen=True)
class Difference:
    """The first wrong value. `op` is None if only a result of the program is known to be wrong."""

    op: str | None
    location: str | None
    shardings: str
    device: int
    index: tuple[int, ...]
    got: Any
    want: Any

    def __str__(self) -> str:
        what = f"'{self.op}' op is the first that is wrong" if self.op else "a result is wrong, though no single op is"
        where = f"device {self.device} has {self.got} at index {list(self.index)}; expected {self.want}"
        return str(Error(f"{what} ({self.shardings}): {where}", self.location))


@dataclass(frozen=True)
class Verification:
    """`reference` says what the partitioned run was compared with. `skipped` lists what was not checked, and why."""

    devices: int
    reference: str
    checked: int
    skipped: tuple[str, ...] = ()
    difference: Difference | None = None

    @property
    def ok(self) -> bool:
        """Whether something was compared, and nothing differed."""
        return self.difference is None and self.checked > 0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.difference:
            verdict = str(self.difference)
        elif self.checked:
            verdict = f"ok: on {self.devices} devices, {self.checked} {self.reference}"
        else:
            verdict = "not verified: there was nothing to compare"
        return "\n".join([verdict, *(f"skipped: {line}" for line in self.skipped)])
