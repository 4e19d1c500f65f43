"""Compiles for GPUs that are not there, with the compiler in JAX's CUDA plug-in. Nothing is run.

It changes XLA's flags and may abort, so call it through `runtime.isolation`.
"""

from __future__ import annotations

import importlib.util
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from dtensor_dialect._jaxlib import xla_client
from dtensor_dialect.errors import Error
from dtensor_lower._parse import parse
from dtensor_passes.machine.topology import Topology


class Chip(NamedTuple):
    name: str
    compute_capability: int
    cores: int
    lanes_per_core: int
    gigahertz: float
    shared_kib_per_core: int
    cache_mib: int


_CHIPS = {
    "a100": Chip("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164, 40),
    "h100": Chip("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228, 50),
    "h200": Chip("NVIDIA H200", 9, 132, 128, 1.98, 228, 50),
    "b200": Chip("NVIDIA B200", 10, 148, 128, 1.965, 228, 126),
    "gb200-nvl72": Chip("NVIDIA GB200", 10, 152, 128, 2.062, 228, 126),
}
_WITHOUT_A_GPU = {
    # Both of these choose among kernels by running them.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # Library calls are not linked, and code that never runs need not be fast.
    "xla_gpu_mock_custom_calls": True,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_llvm_disable_expensive_passes": True,
}


class GpuProgram(NamedTuple):
    scheduled_hlo: str
    peak_bytes: int


def check_can_compile(topology: Topology) -> None:
    """Raises `Error` unless the topology has known GPUs, and the plug-in is installed."""
    chip_of(topology)
    _toolkit()


def compile_for_gpus(
    program: str, devices: int, by_shardy: bool, topology: Topology, flags: Mapping[str, Any] | None = None
) -> GpuProgram:
    """Of a module with global shapes, with the latency-hiding scheduler on. `flags` are XLA's."""
    if topology.levels:  # The scheduler's own default is 25 GB/s.
        rate = topology.levels[0].link.bandwidth * topology.achieved.link / 1e9
        estimator = f"--xla_gpu_analytical_latency_estimator_options=nic_speed_gbps={rate:.0f}"
        os.environ["XLA_FLAGS"] = f"{estimator} {os.environ.get('XLA_FLAGS', '')}"
    import jax
    from jax.experimental import topologies

    from dtensor_lower.runtime.xla import compile_options, reporting

    jax.devices()  # loads the plug-in
    together = math.gcd(devices, topology.levels[0].devices) if topology.levels else devices
    described = {"target_config": _target_config(topology), "topology": f"{devices // together}x1x{together}"}
    settings = {"xla_gpu_cuda_data_dir": _toolkit(), "xla_gpu_enable_latency_hiding_scheduler": True}
    overrides = {**_WITHOUT_A_GPU, **settings, **(flags or {})}
    options = compile_options(1, devices, "shardy" if by_shardy else "gspmd", overrides)
    with reporting():
        gpus = topologies.get_topology_desc("", "cuda", **described).devices
        executable = gpus[0].client.compile(parse(program), xla_client().DeviceList(tuple(gpus)), options)
    memory = executable.get_compiled_memory_stats()
    boundary = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return GpuProgram(executable.hlo_modules()[0].to_string(), boundary + memory.temp_size_in_bytes)


def chip_of(topology: Topology) -> Chip:
    if (chip := _CHIPS.get(topology.name.partition(":")[0].removeprefix("dgx-"))) is None:
        raise Error(f"cannot compile for the topology {topology.name!r}; expected one of NVIDIA's, such as dgx-h100")
    return chip


def _toolkit() -> str:
    """The folder of CUDA's assembler and of its library of device functions."""
    wanted = ("jax_plugins", "jax_plugins.xla_cuda12", "nvidia", "nvidia.cuda_nvcc")
    for name in wanted:
        if (spec := importlib.util.find_spec(name)) is None:
            raise Error("compiling for GPUs needs JAX's CUDA plug-in: pip install 'dtensor-lower[gpu-compiler]'")
    return next(iter(spec.submodule_search_locations or ())) if spec else ""


def _target_config(topology: Topology) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    chip = chip_of(topology)
    device = {
        "core_count": chip.cores,
        "fpus_per_core": chip.lanes_per_core,
        "clock_rate_ghz": chip.gigahertz,
        "device_memory_size": int(topology.memory_bytes),
        "memory_bandwidth": int(topology.memory_bandwidth),
        "l2_cache_size": chip.cache_mib << 20,
        "shared_memory_per_core": chip.shared_kib_per_core << 10,
        "shared_memory_per_block_optin": (chip.shared_kib_per_core - 1) << 10,
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{major: {chip.compute_capability}}}",
    }
    fields = " ".join(f"{key}: {value}" for key, value in device.items())
    versions = "runtime_version {major: 12 minor: 9} dnn_version_info {major: 9 minor: 10}"
    return f'platform_name: "CUDA" device_description_str: "{chip.name}" {versions} gpu_device_info {{{fields}}}'
