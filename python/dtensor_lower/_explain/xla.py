"""What XLA's own partitioner moves for the same program."""

from __future__ import annotations

import math
import tempfile
from pathlib import Path

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import Error
from dtensor_dialect.limits import MAX_RUN_DEVICES
from dtensor_lower._parse import parse
from dtensor_lower.runtime.isolation import call_isolated
from dtensor_passes.analysis.sizes import bytes_of
from dtensor_passes.analysis.traffic import Kernel, kernels_of
from dtensor_passes.optimize.program import sole_user
from dtensor_passes.planners.cost import received_bytes

from .fields import Xla, number, totals

_TIMEOUT = 600


def against_xla(module: ir.Module, devices: int, by_shardy: bool) -> Xla:
    if not 1 < devices <= MAX_RUN_DEVICES:
        raise Error(f"comparing with XLA needs 2 to {MAX_RUN_DEVICES} devices, but the program has {devices}")
    return traffic_of(parse(partitioned_by_xla(module, devices, by_shardy), "<XLA's program>"))


def traffic_of(per_device: ir.Module) -> Xla:
    kernels = kernels_of(per_device)
    by_kind = totals(pair for kernel in kernels for pair in _fused(kernel))
    return Xla(number(sum(by_kind.values())), number(sum(kernel.received for kernel in kernels)), by_kind)


def partitioned_by_xla(module: ir.Module, devices: int, by_shardy: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return call_isolated(_partition, str(module), devices, by_shardy, folder, timeout=_TIMEOUT)


def _partition(program: str, devices: int, by_shardy: bool, folder: str) -> str:
    from dtensor_lower.runtime.xla import partitioned_hlo

    return partitioned_hlo(program, devices, by_shardy, Path(folder))


def _fused(kernel: Kernel) -> list[tuple[str, float]]:
    """XLA's TPU and GPU back ends turn an all-reduce of which each device keeps a slice into a reduce-scatter."""
    op, group = kernel.op, kernel.group_size
    user = sole_user(op.results[0], op.block) if kernel.kind == "all_reduce" and len(op.results) == 1 else None
    if user is None or user.name != "stablehlo.dynamic_slice" or not bytes_of(user.result):
        return [(kernel.kind, kernel.received)]
    slices, size = math.gcd(group, round(kernel.operand_bytes / bytes_of(user.result))), kernel.operand_bytes
    steps = (("reduce_scatter", slices, size), ("all_reduce", group // slices, size / slices))
    return [(kind, kernel.trips * received_bytes(kind, peers, moved)) for kind, peers, moved in steps if peers > 1]
