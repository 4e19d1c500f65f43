"""From what was captured to a program and its boundary, the same way for planning and for running."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dtensor_lower.torch._placements import Spec
from dtensor_lower.torch._recording.calls import Form
from dtensor_lower.torch._recording.capture import Captured
from dtensor_lower.torch._recording.dispatch import Recorder
from dtensor_lower.torch._recording.program import Program, program_of
from dtensor_lower.torch._structure import tensors_in


class Argument(NamedTuple):
    """Its `spec` is None if the plan is to choose it. `states` counts the optimiser's tensors like it."""

    name: str
    form: Form
    spec: Spec | None
    states: int = 0


class Boundary(NamedTuple):
    """What is settled before planning. The program's arguments are followed by the parameters that it does not use.

    `roots` has the index of each root's output. If they are `expected`, the caller gives gradients to all of these.
    Otherwise they are seldom there, and the plan takes them for constants.
    """

    arguments: Sequence[Argument]
    whole: Sequence[bool]
    updates: Mapping[int, int]
    roots: Mapping[int, int]
    expected: bool


def whole_outputs(
    captured: Captured, model: torch.nn.Module, inputs: Any, has_dtensor_inputs: bool, asked: bool | None
) -> tuple[tuple[bool, ...], bool]:
    """Which outputs are plain tensors, and whether the model returns a loss.

    Beside a loss the other outputs are seldom read, so gathering them is a waste. But what the model keeps is plain,
    and so are outputs that share memory.
    """
    returned = tensors_in(captured.returned).values()
    has_loss = any(not x.ndim and x.is_floating_point() for x in returned)
    are_whole = not has_loss and not has_dtensor_inputs if asked is None else asked
    split = set() if are_whole else {id(x) for x in captured.escaped if x.ndim}
    if split and split.difference(map(id, returned), map(id, tensors_in(inputs).values())):
        split -= set(map(id, tensors_in([vars(module) for module in model.modules()]).values()))
    for base, members in captured.shared:
        if isinstance(base, int):
            split -= {id(captured.escaped[at]) for at in (base, *members)}
    updates = len(captured.outputs) - len(captured.escaped)
    return (*(id(x) not in split for x in captured.escaped), *[False] * updates), has_loss


def step_of(
    captured: Captured,
    recorder: Recorder,
    model: torch.nn.Module,
    optimizer_states: int,
    kinds: tuple[tuple[bool, ...], bool],
    spec_of: Callable[[torch.Tensor], Spec | None],
) -> tuple[Program, Boundary]:
    """`kinds` is what `whole_outputs` gave."""
    outputs, (whole, has_loss) = captured.outputs, kinds
    written = [output.updates for output in outputs if output.updates is not None]
    program = program_of(captured.passes.record._replace(outputs=[output.value for output in outputs]), written)
    names = {id(x): name for name, x in (*model.named_buffers(), *model.named_parameters())}
    tensors = [recorder.arguments[value] for value in program.recorded]
    used = set(map(id, tensors))
    arguments = []
    for at, x in enumerate([*tensors, *(x for x in model.parameters() if id(x) not in used)]):
        is_trained = isinstance(x, torch.nn.Parameter) and at in program.gradients
        form = program.forms[at] if at < len(tensors) else Form.like(x)
        name = names.get(id(x), f"a tensor of shape {list(x.shape)}")
        arguments.append(Argument(name, form, spec_of(x), optimizer_states if is_trained else 0))
    updates = {at: program.recorded.index(one.updates) for at, one in enumerate(outputs) if one.updates is not None}
    roots = {output.root: at for at, output in enumerate(outputs) if output.root is not None}
    return program, Boundary(arguments, whole, updates, roots, not has_loss)
