"""What collectives and local work cost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes

RARE = "dtensor.rare"
"""Marks a loop that is not expected to run at all. It counts as no trip."""
FILLED = "dtensor.filled"
"""Of a ragged dot: how many of its rows are expected to be in some group."""

PRICED_AS = {
    **{kind: kind for kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "collective_permute")},
    "collective_broadcast": "collective_permute",
    "ragged_all_to_all": "all_to_all",
}
"""XLA's collectives. In StableHLO the last is the target of a custom call."""


def ragged_bytes(operand_bytes: Sequence[float]) -> float:
    """What a ragged all-to-all sends is known only when it runs. It counts as the smaller of its two buffers."""
    return min(operand_bytes[:2])


def received_bytes(kind: str, group_size: int, operand_bytes: float) -> float:
    """Bytes that each device receives in a ring algorithm."""
    if kind == "collective_permute":
        return operand_bytes
    if kind == "all_gather":
        return operand_bytes * (group_size - 1)
    share = operand_bytes * (group_size - 1) / group_size
    return {"all_reduce": 2 * share, "reduce_scatter": share, "all_to_all": share}[kind]


class Transfer(NamedTuple):
    """One collective, as far as its cost goes. `axes` are those along which data travels."""

    kind: str
    axes: Axes
    operand_bytes: int
    mutual: bool = False
    """Whether a permute only pairs devices up: each sends to nobody but the one that it receives from."""


class Matmul(NamedTuple):
    """A dot, a convolution or a kernel that states its FLOPs, as far as its time goes."""

    flops: float
    touched: float
    """The bytes of its operands and results."""
    bits: int
    """Of the numbers that it multiplies."""
    elements: tuple[int, ...] = ()
    """Of each operand and result."""
    arithmetic: str = ""
    """Where `bits` do not tell the rate: "i8", "f8", or for 32-bit floats the precision "high" or "highest"."""
    passes: int = 1
    """How many products of that kind make up each of its own."""
    is_kernel: bool = False

    @property
    def extents(self) -> tuple[float, ...]:
        """N, M and K, if it has two operands and a result. Each of those lacks one of the three."""
        if len(self.elements) != 3 or not self.flops or not all(self.elements):
            return ()
        return tuple(max(1, self.flops / 2 / count) for count in self.elements)


class Cost(NamedTuple):
    """What some part of a program costs one device."""

    received: float = 0
    """Bytes that come from other devices."""
    collectives: float = 0
    flops: float = 0
    """Of dots, convolutions and kernels that state theirs."""
    touched: float = 0
    """Bytes of its own memory that the device reads or writes."""
    seconds: float = 0
    """0 unless a topology is given."""

    def plus(self, other: Cost, times: float = 1) -> Cost:
        return Cost(*[mine + times * theirs for mine, theirs in zip(self, other)])


@dataclass(frozen=True)
class CostModel:
    """Says what collectives and local work cost, and weighs a cost as one number, its price.

    This model prices by bytes received. Less matmul work, fewer collectives and smaller shards break ties.

    A target that lacks a kernel is priced by what it emits instead: one or two rounds of swaps for a
    permute, an all-reduce for a reduce-scatter, and an all-reduce of the whole result for a gather.
    """

    has_permute: bool = True
    has_reduce_scatter: bool = True
    has_gather: bool = True

    def emitted(self, transfer: Transfer) -> list[Transfer]:
        """The collectives that the target runs for this one."""
        kind, group = transfer.kind, ax.count(transfer.axes)
        if kind == "collective_permute" and not self.has_permute:
            return [transfer] * (1 if transfer.mutual or group < 3 else 2)
        if kind == "all_gather" and not self.has_gather:
            return [Transfer("all_reduce", transfer.axes, transfer.operand_bytes * group)]
        if kind == "reduce_scatter" and not self.has_reduce_scatter:
            return [transfer._replace(kind="all_reduce")]
        return [transfer]

    def received(self, transfer: Transfer) -> float:
        return sum([received_bytes(t.kind, ax.count(t.axes), t.operand_bytes) for t in self.emitted(transfer)])

    def seconds(self, transfer: Transfer) -> float:
        return 0

    def local_seconds(self, flops: float, touched: float) -> float:
        return 0

    def matmul_seconds(self, matmul: Matmul) -> float:
        return 0

    def matmul_cost(self, transfers: Sequence[Transfer], matmul: Matmul) -> Cost:
        seconds = sum(map(self.seconds, transfers), self.matmul_seconds(matmul))
        return Cost(sum(map(self.received, transfers)), len(transfers), matmul.flops, matmul.touched, seconds)

    def cost(self, transfers: Sequence[Transfer], flops: float = 0, touched: float = 0) -> Cost:
        seconds = sum(map(self.seconds, transfers), self.local_seconds(flops, touched))
        return Cost(sum(map(self.received, transfers)), len(transfers), flops, touched, seconds)

    def price(self, cost: Cost) -> float:
        """It is linear, so the fields may also be arrays."""
        return cost.received + self._ties(cost)

    def total(self, transfers: Sequence[Transfer]) -> float:
        return self.price(self.cost(transfers))

    @staticmethod
    def _ties(cost: Cost) -> float:
        return cost.collectives * 2**-7 + cost.flops * 2**-20 + cost.touched * 2**-36


BYTES = CostModel()
BACKENDS = ("stablehlo", "cpu", "gpu", "tpu")


def model_for(backend: str, nccl: bool = False, gather: str | None = None) -> CostModel:
    """For XLA, or for TensorFlow on a type of device with these options of `--lower-collectives`."""
    if backend == "stablehlo":
        return BYTES
    if backend == "tpu":
        return CostModel(has_gather=gather != "fill")
    return CostModel(has_permute=False, has_reduce_scatter=nccl and backend == "gpu", has_gather=gather != "fill")
