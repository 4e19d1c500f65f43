"""What XLA's GPU compiler makes of our program, and of the input by itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dtensor_dialect._jaxlib import ir
from dtensor_lower._parse import parse
from dtensor_lower.runtime.gpu_compiler import GpuProgram, compile_for_gpus
from dtensor_lower.runtime.isolation import call_isolated
from dtensor_passes.analysis.scheduled_hlo import show_pipelines_to_xla, simulate_scheduled
from dtensor_passes.machine.timeline import is_priced, walk
from dtensor_passes.machine.topology import Topology

from .fields import Compiled, number

_TIMEOUT = 1800


def compiled_by_us(lowered: ir.Module, devices: int, topology: Topology) -> Compiled:
    """Of the per-device program, in the form in which the switch hands it to XLA."""
    program = call_isolated(_compile_wrapped, str(lowered), devices, topology, timeout=_TIMEOUT)
    return _figures(program, devices, topology)


def compiled_by_xla(
    module: ir.Module, devices: int, by_shardy: bool, topology: Topology, flags: Mapping[str, Any] | None = None
) -> Compiled:
    program = call_isolated(compile_for_gpus, str(module), devices, by_shardy, topology, flags, timeout=_TIMEOUT)
    return _figures(program, devices, topology)


def _compile_wrapped(lowered: str, devices: int, topology: Topology) -> GpuProgram:
    from dtensor_lower.jax._wrap import wrap

    module = parse(lowered)
    with module.context, ir.Location.unknown():
        show_pipelines_to_xla(module)
        wrap(module, [])
    return compile_for_gpus(str(module), devices, True, topology)


def _figures(program: GpuProgram, devices: int, topology: Topology) -> Compiled:
    simulation = simulate_scheduled(program.scheduled_hlo, topology, devices)
    totals, is_whole = simulation.totals, all(is_priced(event) for event, _ in walk(simulation.timeline))
    counts = number(totals.received), round(totals.collectives)
    return Compiled(program.peak_bytes, totals.seconds, totals.exposed, *counts, is_whole)
