"""Plans for an example of a model's arguments. It records a copy of the model, so that nothing is changed."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dtensor_lower.torch._placements import Spec
from dtensor_lower.torch._planning.gathering import reading, shards_of
from dtensor_lower.torch._planning.kept_plans import StepPlanner
from dtensor_lower.torch._recording.boundary import Boundary, step_of, whole_outputs
from dtensor_lower.torch._recording.capture import Captured, Capturer
from dtensor_lower.torch._recording.dispatch import Recorder
from dtensor_lower.torch._recording.program import Program
from dtensor_lower.torch._recording.undo import Undo
from dtensor_lower.torch._running.transfers import Mover
from dtensor_lower.torch._structure import copied, tensors_in


class Example(NamedTuple):
    """`tensors` are the program's arguments."""

    program: Program
    boundary: Boundary
    captured: Captured
    tensors: list[torch.Tensor]


class _Alone:
    """What the model reads only decides which step is planned. So a tensor whose elements are not at hand is ones."""

    def __init__(self) -> None:
        self._mover = Mover(0, torch.device("cpu"), None)  # type: ignore[arg-type]

    def computed(self, recorder: Recorder, values: Sequence[int]) -> list[torch.Tensor]:
        class Real(defaultdict[int, torch.Tensor]):
            def __missing__(self, value: int) -> torch.Tensor:
                (x,), form = shards_of([recorder.arguments[value]]), recorder.forms[value]
                if not x.is_meta and x.shape == form.shape:
                    return x.to(form.device)
                if x.is_meta and isinstance(recorder.arguments[value], torch.nn.Parameter):
                    raise recorder.error("the model reads a value that depends on weights which are on the meta device")
                return torch.ones(form.shape, dtype=form.dtype, device=form.device)

        executable, tensors = reading(recorder, values, (("x", 1),), self._mover, Real())
        return executable.forward.run(tensors)

    def of_first(self, drawn: torch.Tensor) -> torch.Tensor:
        return drawn


def record_example(
    model: torch.nn.Module,
    inputs: tuple[Sequence[Any], Mapping[str, Any]],
    planner: StepPlanner,
    device: torch.device,
    spec_of: Callable[[torch.Tensor], Spec | None],
) -> Example:
    """The model and its inputs count as being on `device`."""
    recorder, given = Recorder(_Alone()), tensors_in(inputs).values()
    capturer, moved = Capturer(recorder), set(map(id, (*model.parameters(), *model.buffers(), *given)))
    twin = functools.cache(lambda x: capturer.leaf_for(x, device if id(x) in moved or x.is_meta else None))
    copy, twins = copied(model, inputs, twin)
    with Undo() as undo:
        undo.watch(copy, copy.forward)
        captured = capturer.capture(copy.forward, twins[0], twins[1], {})
    kinds = whole_outputs(captured, copy, twins, any(isinstance(x, DTensor) for x in given), planner.whole_outputs)
    program, boundary = step_of(captured, recorder, model, planner.optimizer_states, kinds, spec_of)
    return Example(program, boundary, captured, [recorder.arguments[value] for value in program.recorded])


@contextlib.contextmanager
def device_for(model: torch.nn.Module) -> Iterator[torch.device]:
    """For planning without a mesh: that of the weights, or else the one whose autocast is on."""
    device = next((x.device for x in model.parameters() if not x.is_meta), None)
    if device is not None or not torch.is_autocast_enabled("cuda"):
        yield device or torch.device("cpu")
    elif torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):
            yield torch.device("cpu")
