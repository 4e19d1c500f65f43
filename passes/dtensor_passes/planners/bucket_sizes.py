"""How large several small collectives may grow when they are combined into one."""

from __future__ import annotations

import math

DEFAULT_BYTES = 256 << 10
NEGLIGIBLE_BYTES = 4096
_SHARE_OF_ARGUMENTS = 1 / 16
_LATENCIES = 8


def most_unsharded(argument_bytes: float) -> float:
    """A gather or a reduce-scatter holds whole tensors, so it gets only a share of the function's arguments' size."""
    return max(NEGLIGIBLE_BYTES, _SHARE_OF_ARGUMENTS * argument_bytes)


def large_enough(size: float, latency: float, moving: float) -> float:
    """The bytes beside which the latency counts for little, if `size` bytes take `moving` seconds beyond it."""
    return size * _LATENCIES * latency / moving if moving > 0 else math.inf
