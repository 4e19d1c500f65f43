"""Known machines, each as its topology file would describe it. The manual gives the source of each figure."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

_Fields = dict[str, Any]
_TERA, _GIGA, _GIB = 1e12, 1e9, 2**30
_HOST_SIZE = 8

_ON_GPUS = {"matmul": 0.7, "kernel": 0.7, "memory": 0.85, "link": 0.8, "overlap": 0.85}
"""The shares of the stated rates that were reached in published runs on H100s."""
_ON_A100S = {"achieved": _ON_GPUS | {"matmul": 0.68, "memory": 0.8, "overlap": 0.7}, "copies_slices": False}
"""The published runs on A100s used PyTorch, in which a slice is a view."""
_ON_TPUS = _ON_GPUS | {"matmul": 0.8}


def _device(bf16: float, memory: float, memory_rate: float, link: float, host: float, **rates: float) -> _Fields:
    """The rates are in TFLOP/s and GB/s. `tf32` is that of 32-bit floats at the default precision."""
    by_bits = {"32": rates.pop("tf32"), "64": rates.pop("f64")}
    return {
        "flops": bf16 * _TERA,
        "flops_by_bits": {bits: rate * _TERA for bits, rate in by_bits.items()},
        "flops_by_type": {name: rate * _TERA for name, rate in rates.items()},
        "memory_bytes": memory,
        "memory_bandwidth": memory_rate * _GIGA,
        "bandwidth": link * _GIGA,
        "host_bandwidth": host * _GIGA,
    }


def _gpu(bf16: float, memory: float, memory_rate: float, link: float, host: float, **rates: float) -> _Fields:
    shared = {"latency": 3e-6, "launch": 3e-6, "matmul_tile": 64, "copies_slices": True, "achieved": _ON_GPUS}
    return _device(bf16, memory, memory_rate, link, host, **rates) | shared


def _tpu(bf16: float, memory: float, memory_rate: float, link: float, host: float, **rates: float) -> _Fields:
    """It multiplies 32-bit floats in one, three or six passes of bf16, by their precision, and emulates 64-bit ones."""
    passes = {"tf32": bf16, "high": bf16 / 3, "highest": bf16 / 6, "f64": bf16 / 64}
    shared = {"latency": 1e-6, "matmul_tile": 128, "achieved": _ON_TPUS}
    return _device(bf16, memory, memory_rate, link, host, **passes, **rates) | shared


def _network(devices: int, rate: float) -> _Fields:
    return {"levels": [{"devices": devices, "latency": 10e-6, "bandwidth": rate * _GIGA}]}


def _host(memory: float, devices: int) -> _Fields:
    """Its memory is in GB."""
    return {"host_memory_bytes": memory * _GIGA / devices}


_FLAT = {"torus": {"dimensions": 2, "wraps_at": 16}}
_CUBES = {"torus": {"dimensions": 3, "wraps_at": 4}}
_WIDE = {"matmul_tile": 256}
_DGX = _host(2048, _HOST_SIZE)
_A100 = _gpu(312, 80 * _GIB, 2039, 300, 16, i8=624, tf32=156, highest=19.5, f64=19.5) | _ON_A100S | _DGX
_H100 = _gpu(989, 80 * _GIB, 3350, 450, 64, i8=1979, f8=1979, tf32=495, highest=67, f64=67) | _DGX
_H200 = _H100 | {"memory_bytes": 141 * _GIB, "memory_bandwidth": 4800 * _GIGA}
_B200 = _gpu(2250, 180 * _GIB, 8000, 900, 64, i8=4500, f8=4500, tf32=1100, highest=80, f64=40) | _DGX
_GB200 = _gpu(2500, 186 * _GIB, 8000, 900, 225, i8=5000, f8=5000, tf32=1250, highest=90, f64=45) | _host(480, 2)
_MI300X = _gpu(1307, 192 * _GIB, 5300, 448, 64, i8=2615, f8=2615, tf32=654, highest=163, f64=163) | _host(
    1536, _HOST_SIZE
)

PRESET_FIELDS: dict[str, _Fields] = {
    "default": {"flops": 1e12, "latency": 0, "bandwidth": 100e9, "memory_bandwidth": 20e12, "achieved": {"overlap": 0}},
    "a100": _A100,
    "h100": _H100,
    "h200": _H200,
    "b200": _B200,
    "dgx-a100": _A100 | _network(_HOST_SIZE, 25),
    "dgx-h100": _H100 | _network(_HOST_SIZE, 50),
    "dgx-h200": _H200 | _network(_HOST_SIZE, 50),
    "dgx-b200": _B200 | _network(_HOST_SIZE, 50),
    "gb200-nvl72": _GB200 | _network(72, 50),
    "mi300x": _MI300X | _network(_HOST_SIZE, 50) | {"peer_bandwidth": 64 * _GIGA},
    "tpu-v4": _tpu(275, 32 * _GIB, 1200, 45, 16) | _CUBES | _network(4096, 6.25) | _host(400, 4),
    "tpu-v5e": _tpu(197, 16 * _GIB, 819, 50, 16, i8=394) | _FLAT | _network(256, 3.125) | _host(192, 4),
    "tpu-v5p": _tpu(459, 95 * _GIB, 2765, 100, 16, i8=918) | _CUBES | _network(8960, 6.25) | _host(448, 4),
    "tpu-v6e": _tpu(918, 32 * _GIB, 1640, 100, 32, i8=1836) | _FLAT | _WIDE | _network(256, 12.5) | _host(720, 4),
    # JAX sees each chip as two devices, so this is half of one.
    "tpu-7x": _tpu(1155, 96 * _GIB, 3700, 50, 16, f8=2300) | _CUBES | _WIDE | _network(2 * 9216, 6.25) | _host(960, 8),
}

_KINDS = {
    "gb200": "gb200-nvl72",
    "b200": "dgx-b200",
    "h200": "dgx-h200",
    "h100": "dgx-h100",
    "a100": "dgx-a100",
    "mi300x": "mi300x",
    "tpuv4lite": None,
    "tpuv4": "tpu-v4",
    "tpuv5lite": "tpu-v5e",
    "tpuv5e": "tpu-v5e",
    "tpuv5": "tpu-v5p",
    "tpuv6": "tpu-v6e",
    "tpu7": "tpu-7x",
}
"""The first of these that is part of a device's kind decides."""


def preset_for(kind: str, hosts: Sequence[Hashable], slices: Sequence[Hashable] = ()) -> str | None:
    """The name of the topology for devices of a kind such as "NVIDIA H100 80GB HBM3" or "TPU v5 lite", if one is known.

    `hosts` and `slices` say where each device is, in the program's order. A slice is a set that fast links join.
    Where those have another size than the preset's, the name says so, as in "dgx-h100:4".
    """
    squeezed = "".join(kind.lower().split())
    name = next((name for word, name in _KINDS.items() if word in squeezed), None)
    if name is None or "rtx" in squeezed:  # An RTX A1000 is no A100.
        return None
    usual, size = PRESET_FIELDS[name]["levels"][0]["devices"], _block_size(slices)
    if size is None and usual == _HOST_SIZE and _block_size(hosts) != 1:  # A process for each GPU tells nothing.
        size = _block_size(hosts)
    return name if size in (None, usual) else f"{name}:{size}"


def platform_of(name: str) -> str | None:
    """JAX's name for the platform of a preset such as "dgx-h100:4". None for the default, and for a file."""
    preset = name.partition(":")[0]
    if preset not in PRESET_FIELDS or preset == "default":
        return None
    return "tpu" if preset.startswith("tpu") else "rocm" if preset == "mi300x" else "cuda"


def _block_size(places: Sequence[Hashable]) -> int | None:
    """The most consecutive devices that are always in one place. None if all are."""
    runs = [len(list(run)) for _, run in itertools.groupby(places)]
    return math.gcd(*runs) if len(runs) > 1 else None
