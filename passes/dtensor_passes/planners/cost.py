"""What a collective costs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dtensor_dialect import axes as ax
from dtensor_dialect.axes import Axes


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


@dataclass(frozen=True)
class CostModel:
    """Prices plans by bytes received per device, then by the number of collectives.

    A target that lacks a kernel is priced by what it emits instead: one or two rounds of swaps for a
    permute, an all-reduce for a reduce-scatter, and an all-reduce of the whole result for a gather.
    """

    has_permute: bool = True
    has_reduce_scatter: bool = True
    has_gather: bool = True

    def received(self, transfer: Transfer) -> float:
        kind, group, size = transfer.kind, ax.count(transfer.axes), transfer.operand_bytes
        if kind == "collective_permute" and not self.has_permute:
            return size * (1 if transfer.mutual or group < 3 else 2)
        if kind == "all_gather" and not self.has_gather:
            kind, size = "all_reduce", size * group
        elif kind == "reduce_scatter" and not self.has_reduce_scatter:
            kind = "all_reduce"
        return received_bytes(kind, group, size)

    def price(self, transfer: Transfer) -> float:
        return self.received(transfer) + 2**-7

    def total(self, transfers: Iterable[Transfer]) -> float:
        return sum(map(self.price, transfers))


BYTES = CostModel()
BACKENDS = ("stablehlo", "cpu", "gpu", "tpu")


def model_for(backend: str, nccl: bool = False, gather: str | None = None) -> CostModel:
    """For XLA, or for TensorFlow on a type of device with these options of `--lower-collectives`."""
    if backend == "stablehlo":
        return BYTES
    if backend == "tpu":
        return CostModel(has_gather=gather == "native")
    return CostModel(has_permute=False, has_reduce_scatter=nccl and backend == "gpu", has_gather=gather != "fill")
