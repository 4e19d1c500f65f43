"""Times small programs on all devices at once, so that every process gets the same figures."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_LEAST_SECONDS = 0.04
"""A timed run is at least this long, so that starting it counts for little."""
_REPEATS = 3
AXES = ("outer", "joined", "inner")


class Stopwatch:
    """The devices form a mesh of `AXES`. Its axis "joined" has `group_size` devices that are `stride` ids apart."""

    def __init__(self, devices: Sequence[Any], group_size: int = 1, stride: int = 1) -> None:
        self._mesh = jax.sharding.Mesh(np.array(devices).reshape(-1, group_size, stride), AXES)
        self._maximum = self._per_device(lambda x: jax.lax.pmax(x, AXES))

    def seconds(self, step: Callable[[Any], Any], state: Any) -> float:
        """Of one `state = step(state)`, which every device runs in a loop from its own copy of these arrays."""
        loop = self._per_device(lambda trips, state: jax.lax.fori_loop(0, trips[0], lambda _, x: step(x), state))
        state = jax.tree.map(self._on_each, state)

        def run(trips: int) -> float:
            count, start = self._on_each(np.array([trips], np.int32)), time.perf_counter()
            jax.block_until_ready(loop(count, state))
            return self._agreed(time.perf_counter() - start)

        run(1)  # compiles, and connects the devices
        overhead, trips = min(run(0), run(0)), 1
        while (taken := run(trips)) < _LEAST_SECONDS and trips < 1 << 20:
            trips *= 4
        taken = min(taken, *(run(trips) for _ in range(_REPEATS - 1)))
        return max(taken - overhead, taken / 10) / trips

    def _agreed(self, seconds: float) -> float:
        """The longest of all processes' times. They must agree, or they would go on to run different programs."""
        return float(np.asarray(self._maximum(self._on_each(np.array([seconds], np.float32))).addressable_data(0))[0])

    def _per_device(self, function: Callable[..., Any]) -> Any:
        spec = jax.P(AXES)
        return jax.jit(jax.shard_map(function, mesh=self._mesh, in_specs=spec, out_specs=spec, check_vma=False))

    def _on_each(self, array: np.ndarray) -> jax.Array:
        shape = (len(array) * self._mesh.size, *array.shape[1:])
        return jax.make_array_from_callback(shape, jax.NamedSharding(self._mesh, jax.P(AXES)), lambda _: array)
