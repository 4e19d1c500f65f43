"""The `spmd-partition` pass."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from dtensor_dialect._jaxlib import ir

from ..emit.stablehlo import HloOps
from ..options import ByteSize
from ..planners.cost import model_for
from ..planners.topology import TimeModel, Topology
from .materialize.engine import Engine, Observer
from .materialize.program import Entry, close_function, open_function, read_entries, replace_functions
from .materialize.unruled import Unruled
from .materialize.windowed import WindowedEinsum
from .read.annotations import BUDGETED
from .read.prepare import Prepared, prepare
from .rules import RuleBook

_SHARE_LIMIT = ByteSize(1 << 30)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The graph only grows, so Python's cycle collector would scan it again and again and find nothing."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@dataclass(frozen=True)
class SpmdPartition:
    """Turns a program with global shapes and sharding annotations into the program that each device runs.

        %0 = stablehlo.dot %a, %b : (tensor<8x16xf32>, tensor<16x4xf32>) -> tensor<8x4xf32>

    with the contracted dimension sharded on "x", of 2 devices, becomes

        %0 = stablehlo.dot %a, %b : (tensor<8x8xf32>, tensor<8x4xf32>) -> tensor<8x4xf32>
        %1 = "dtensor.all_reduce"(%0) {axes = ["x"], reduce_op = "Add", ...}

    num-partitions: the number of devices; by default what the module says.
    strict: an op that has no rule is an error, instead of being replicated with a warning.
    backend: prices plans by XLA's collectives, or by TensorFlow's kernels for this type of device.
    topology: a preset or a JSON file; plans then minimise time instead of bytes.
    share-limit: how many bytes of gathered values a device may keep for later ops.
    halo-side: which operand of a convolution is exchanged where both are split along a window.
    random-bits: per-shard splits every rng_bit_generator, whose values then depend on the sharding.
    windowed-threshold: a gather into a dot, or a reduce-scatter out of one, of this many bytes or more
        becomes a loop of permutes and partial dots. By default 256MiB, unless padding would add 2% to the work.
    windowed-unroll: that loop takes two steps a trip.
    windowed-bidirectional: that loop sends data both ways around the ring.
    windowed-only-if-faster: that loop is used only where the topology predicts that it is faster.
    """

    num_partitions: int | None = None
    strict: bool = False
    backend: Literal["stablehlo", "cpu", "gpu", "tpu"] = "stablehlo"
    topology: str | None = None
    share_limit: ByteSize = _SHARE_LIMIT
    halo_side: Literal["lhs", "rhs"] = "lhs"
    windowed_threshold: ByteSize | None = None
    windowed_unroll: bool = False
    windowed_bidirectional: bool = False
    windowed_only_if_faster: bool = False
    random_bits: Literal["exact", "per-shard"] = "exact"

    def run(self, module: ir.Module) -> None:
        self.partition(module)

    def partition(self, module: ir.Module, observer: Observer | None = None) -> None:
        """Like `run`. The observer is told of each op once its per-device form is built."""
        with module.operation.location, _collector_paused():
            prepared = prepare(module, self.num_partitions)
            functions = []
            for entry in self.read(prepared):
                function, block = open_function(entry)
                engine = self.engine(prepared, block, observer)
                engine.run(entry.body)
                results = entry.body.results
                returned = engine.get_all(results, [value.sharding for value in results], entry.node)
                close_function(function, entry, results, returned)
                functions.append(function)
            replace_functions(module, prepared, functions)

    def read(self, prepared: Prepared) -> list[Entry]:
        return read_entries(prepared, RuleBook(self.halo_side, self.random_bits))

    def engine(self, prepared: Prepared, block: ir.Block, observer: Observer | None = None) -> Engine:
        b = HloOps(prepared.annotations.mesh, block, block.owner.location)
        clock = TimeModel(topology=Topology.load(self.topology), mesh=b.mesh)
        windowed = WindowedEinsum(
            self.windowed_threshold,
            self.windowed_unroll,
            self.windowed_bidirectional,
            clock if self.windowed_only_if_faster else None,
        )
        return Engine(
            b,
            prepared.annotations,
            clock if self.topology else model_for(self.backend),
            0 if BUDGETED in prepared.module.attributes else self.share_limit,
            Unruled(self.strict),
            windowed,
            observer,
        )
