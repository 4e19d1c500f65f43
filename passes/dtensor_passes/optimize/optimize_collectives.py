"""The pass."""

from __future__ import annotations

from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.reader import is_tf_spelled

from ..analysis.calls import functions_around
from ..emit.merged import SCHEDULED
from ..lowering.tensorflow.device_ids import add_device_ids
from ..machine.topology import Topology
from ..options import ByteSize
from ..planners.bucket_sizes import DEFAULT_BYTES
from .chains import fuse_chains
from .combine import Limits, combine_small, split_large
from .loops import sink_accumulations
from .program import CollectiveProgram
from .redundant import remove_dead, share_duplicates
from .sums import merge_sums


@dataclass(frozen=True)
class OptimizeCollectives:
    """Fuses, merges and drops collectives. It never raises the bytes moved.

        %0 = all_reduce(%a) over x
        %1 = all_reduce(%b) over x               %0 = add(%a, %b)
        %2 = add(%0, %1)                   ->    %1 = reduce_scatter(%0) over x
        %3 = all_scatter(%2) over x

    combine-bytes: independent collectives on the same groups are combined up to this size; 0 turns that off.
        By default what --spmd-partition has combined stays as it is. In other programs the topology decides, and
        without one it is 256KiB.
    topology: a preset or a JSON file.
    """

    combine_bytes: ByteSize | None = None
    topology: str | None = None

    def run(self, module: ir.Module) -> None:
        topology, program = Topology.load(self.topology), CollectiveProgram(module)
        # A function has the device id for as long as it has a `tf.DTensor*` op, so say so before those go.
        if len(program.dialects) > 1:
            add_device_ids(module, functions_around(s.op for s in program.sites.values() if is_tf_spelled(s.op)))
        remove_dead(program)
        share_duplicates(program)
        merge_sums(program)
        if sink_accumulations(program):
            merge_sums(program)
        if fuse_chains(program):
            share_duplicates(program)
            remove_dead(program)
        if self.combine_bytes is not None:
            split_large(program, self.combine_bytes)
            combine_small(program, Limits(self.combine_bytes))
        elif SCHEDULED not in module.operation.attributes:
            combine_small(program, Limits(DEFAULT_BYTES, topology if topology.is_machine else None))
