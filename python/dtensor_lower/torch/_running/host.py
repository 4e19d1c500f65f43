"""Copies a shard to the host's pinned memory, or back, on a stream beside the one that computes.

Both tensors are allocated while the computing stream is current, and PyTorch's allocator hands their memory to that
stream's next kernel as soon as they are freed. So a copy holds on to both until that stream has been told to wait for
it. This takes the place of `record_stream`, under which memory is freed at a time that no plan can foresee.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One serves both directions, so a copy back follows the copy out."""
    return torch.cpu.Stream() if device.type == "cpu" else torch.get_device_module(device).Stream(device)


class HostCopy:
    """Of a tensor of `device`. It starts once all that the computing stream has been given so far is done."""

    _done: Any = None

    def __init__(self, device: torch.device, to_host: bool, source: Tensor) -> None:
        streams, side = torch.get_device_module(device), _side_stream(device)
        place: Any = {"device": "cpu", "pin_memory": device.type != "cpu"} if to_host else {"device": device}
        self._source, self._target = source, torch.empty_like(source, **place)
        self._main = streams.current_stream(device)
        side.wait_stream(self._main)
        with streams.stream(side):
            self._target.copy_(source, non_blocking=True)
        self._done = side.record_event()
        if to_host and self._done and torch._C._autograd._top_saved_tensors_default_hooks(False):
            self._done.synchronize()  # The caller's hook for saved tensors may read it on the host.

    def wait(self) -> list[Tensor]:
        """Later kernels may read the copy, and may overwrite the source. The host does not wait."""
        if self._done is not None:
            self._main.wait_event(self._done)
            self._done = None
        return [self._target]

    def __del__(self) -> None:
        """A step may fail while the copy is under way."""
        if self._done is not None:
            self.wait()
