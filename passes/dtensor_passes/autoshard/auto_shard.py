"""The `auto-shard` pass."""

from __future__ import annotations

from dataclasses import dataclass

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.errors import remark

from .options import ShardingOptions, ShardingPlan


@dataclass(frozen=True)
class AutoShard(ShardingOptions):
    """Chooses the shardings that make a step fastest, and writes them as Shardy annotations.

        %0 = stablehlo.dot %x, %w : (tensor<512x64xf32>, tensor<64x64xf32>) -> tensor<512x64xf32>

    becomes, with mesh=data:8 and with annotations on the function's arguments and results,

        %0 = stablehlo.dot %x, %w {sdy.sharding = #sdy.sharding_per_value<[<@mesh, [{"data"}, {}]>]>} : ...

    mesh: axes such as data:2,model:4, or auto:N to choose the shape too; by default the module's.
    memory-budget: the most bytes that a device may hold at once. Under it the search also chooses what is kept or
        computed again, and parts of the batch, as --spmd-partition does.
    host-budget: the most bytes of kept values that a device may put on its host, as for --spmd-partition.
    keep: which of the input's annotations bind.
    topology: a preset or a JSON file that gives the speeds of devices and links.
    time-limit: seconds after which the best plan so far is taken. Without it no clock enters the plan.
    mixed-mesh: one dimension may be split along several axes.
    split-batch: a batched dot always splits its batch dimensions.
    batch-axis: dots and convolutions split the batch along this axis.
    pipeline: a loop over stacked layers may become a pipeline.
    microbatches: how many go through a pipeline; by default the search chooses.
    schedule: a pipeline's schedule, as for --spmd-partition; by default the search chooses.
    random-bits: how random draws may be split, as for --spmd-partition.
    """

    def run(self, module: ir.Module) -> None:
        remark(module.operation.location, str(self.plan(module)))

    def plan(self, module: ir.Module) -> ShardingPlan:
        """Like `run`, but returns the figures instead of reporting them."""
        from ..spmd.graph import collector_paused  # `dtensor-opt --help` imports every pass.
        from .program import plan_module

        with module.operation.location, collector_paused():
            return plan_module(module, self)
