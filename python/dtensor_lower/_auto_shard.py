"""Chooses a program's shardings."""

from __future__ import annotations

import os
from collections.abc import Mapping

from dtensor_dialect._jaxlib import ir
from dtensor_dialect.quoting import quote
from dtensor_lower._parse import copy_of
from dtensor_lower._pass_manager import PassManager
from dtensor_passes.autoshard.auto_shard import AutoShard
from dtensor_passes.autoshard.options import ShardingPlan
from dtensor_passes.options import with_keywords


def auto_shard(
    program: str | bytes | ir.Module,
    *,
    mesh: Mapping[str, int] | str | None = None,
    memory_budget: int | str | None = None,
    host_budget: int | str | None = None,
    keep: str = "all",
    topology: str | os.PathLike[str] | None = None,
    time_limit: float | None = AutoShard.time_limit,
    mixed_mesh: bool = True,
    split_batch: bool = False,
    batch_axis: str | None = None,
    pipeline: bool = True,
    microbatches: int | None = None,
    schedule: str | None = None,
    random_bits: str = "exact",
) -> ShardingPlan:
    """`--auto-shard` on a copy of the program. The keywords are its options.

    plan = auto_shard(text, mesh={"data": 2, "model": 4}, memory_budget="16GiB")
    print(plan.in_shardings, plan.module)
    """
    if isinstance(mesh, Mapping):
        mesh = ",".join(f"{quote(name)}:{size}" for name, size in mesh.items())
    keywords = {
        "mesh": mesh,
        "memory_budget": memory_budget,
        "host_budget": host_budget,
        "keep": keep,
        "topology": topology,
        "time_limit": time_limit,
        "mixed_mesh": mixed_mesh,
        "split_batch": split_batch,
        "batch_axis": batch_axis,
        "pipeline": pipeline,
        "microbatches": microbatches,
        "schedule": schedule,
        "random_bits": random_bits,
    }
    options = with_keywords(AutoShard, keywords)
    plans: list[ShardingPlan] = []
    manager = PassManager().add(lambda module: plans.append(options.plan(module)), "auto-shard")
    manager.run(copy_of(program))
    return plans[0]
