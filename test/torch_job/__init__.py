"""The checks of the PyTorch door that need real ranks. Each module adds its own to `kit.CHECKS`."""

from torch_job import (  # noqa: F401
    backward_code,
    budgets,
    checkpoints,
    forward_code,
    hugging_face,
    like_ddp,
    meshes,
    outside,
    training,
)
