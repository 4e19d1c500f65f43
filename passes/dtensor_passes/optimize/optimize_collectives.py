"""The pass."""

from __future__ import annotations

from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.reader import is_tf_spelled

from ..lowering.calls import functions_around
from ..lowering.tensorflow.device_ids import add_device_ids
from ..options import ByteSize
from .chains import fuse_chains
from .combine import combine_small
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

    Independent collectives on the same groups are combined up to `combine-bytes` in all; 0 turns that off.
    """

    combine_bytes: ByteSize = ByteSize(256 << 10)  # noqa: RUF009

    def run(self, module: ir.Module) -> None:
        program = CollectiveProgram(module)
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
        combine_small(program, self.combine_bytes)
