"""What auto-sharding is asked, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error

from ..options import ByteSize

if TYPE_CHECKING:
    from ..spmd.record import PlanRecord

Spec = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class ShardingPlan:
    """The annotated module, and what one step costs one device.

    The figures are the simulator's, and partitioning the module gives the very program that it simulated. `seconds`
    is the whole step. `topology` is None for the default, which is no machine: its seconds only rank plans.
    A sharding lists the axes of each dimension, as a `PartitionSpec` does. It is None for a kept
    annotation that whole axes of `mesh` cannot spell. `gap` is None if the search finished, and
    otherwise the fraction of the time that a better plan might save. `parallelism` says what the axes do, such as
    "data 4 × stage 8 × model 8, 64 micro-batches", and `runners_up` why the next best layouts lost.
    `kernels` names those that have no rule, or whose work is not known.
    """

    module: ir.Module = field(repr=False)
    mesh: dict[str, int]
    in_shardings: tuple[Spec | None, ...]
    out_shardings: tuple[Spec | None, ...]
    seconds: float
    bytes_per_device: int
    peak_bytes: int
    gap: float | None
    topology: str | None = None
    parallelism: str = ""
    microbatches: int | None = None
    runners_up: tuple[str, ...] = ()
    record: PlanRecord | None = field(default=None, repr=False)
    kernels: tuple[str, ...] = ()

    def __str__(self) -> str:
        mesh = ",".join(f"{name}:{size}" for name, size in self.mesh.items())
        time = "" if self.topology is None else f"{self.seconds:.3g} s on {self.topology}, "
        figures = f"{time}{self.bytes_per_device} bytes received and a peak of {self.peak_bytes} bytes"
        lines = [f"mesh {mesh}: a step is predicted to take {figures} per device", f"  plan: {self.parallelism}"]
        lines += [f"  runner-up: {words}" for words in self.runners_up]
        return "\n".join(lines + [f"  kernel: {words}" for words in self.kernels])


@dataclass(frozen=True)
class ShardingOptions:
    """`AutoShard` describes them."""

    mesh: str | None = None
    memory_budget: ByteSize | None = None
    keep: Literal["none", "boundary", "all"] = "all"
    topology: str | None = None
    time_limit: float | None = None
    mixed_mesh: bool = True
    split_batch: bool = False
    batch_axis: str | None = None
    pipeline: bool = True
    microbatches: int | None = None
    schedule: Literal["gpipe", "1f1b", "zero-bubble"] | None = None
    random_bits: Literal["exact", "philox", "per-shard"] = "exact"
    host_budget: ByteSize | None = None

    def __post_init__(self) -> None:
        if self.time_limit is not None and not self.time_limit > 0:
            raise Error(f"time-limit is {self.time_limit}; expected a positive number of seconds")
        if self.microbatches is not None and self.microbatches < 1:
            raise Error(f"microbatches is {self.microbatches}; expected 1 or more")
