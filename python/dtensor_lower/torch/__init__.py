"""Shards an unmodified PyTorch model.

    plan = dtensor_lower.torch.auto_shard(model, kwargs=batch, mesh=device_mesh, memory_budget="70GiB")
    model = plan.apply(model)
    model(**batch).loss.backward()

A step is traced to ATen calls (`_trace`), written as StableHLO (`_export`), and planned and partitioned like any other
program (`_planner`). Each rank turns the per-device module into FX graphs (`_per_device`, `_schedule`) and runs them
in place of the model's `forward` (`_executable`, `_forward`).
"""

from dtensor_lower.torch._plan import ModelPlan, auto_shard
from dtensor_lower.torch._rules import register_rule

__all__ = ["ModelPlan", "auto_shard", "register_rule"]
