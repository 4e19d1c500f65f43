"""Random ops.

Most become a `draw`, whose values agree between replicas and differ between shards: each shard has a generator of its
own, seeded by the step, the draw's number and the shard's position. The others are run at once, on whole tensors and
with the generator that the model asked for, so they give the values of one process: single numbers, rare
distributions, and whatever the model has seeded itself.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from dtensor_lower.torch._recording.calls import Form, by_position, name_of, own_kernel

if TYPE_CHECKING:
    from dtensor_lower.torch._recording.dispatch import Recorder

_SAMPLERS: dict[str, tuple[str, dict[str, Any]]] = {
    "rand": ("uniform_", {}),
    "randn": ("normal_", {}),
    "randint": ("random_", {"low": 0, "high": None}),
    "uniform": ("uniform_", {"from": 0, "to": 1}),
    "normal": ("normal_", {"mean": 0, "std": 1}),
    "bernoulli": ("bernoulli_", {"p": 0.5}),
    "exponential": ("exponential_", {"lambd": 1}),
}
"""By the op's name: the method of a tensor that has its distribution, and its parameters with their defaults."""


@torch.library.custom_op("dtensor_lower::draw", mutates_args=())
def draw(
    seed: torch.Tensor,
    place: list[int],
    shape: list[int],
    sampler: str,
    parameters: list[torch.types.Number],
    dtype: torch.dtype,
    device: torch.device,
) -> torch.Tensor:
    """`seed` is on the host, so that reading it does not wait for a device."""
    generator = torch.Generator(device).manual_seed(hash((int(seed), *place)))
    return getattr(torch.empty(shape, dtype=dtype, device=device), sampler)(*parameters, generator=generator)


@draw.register_fake
def _(seed: Any, place: Any, shape: Any, sampler: Any, parameters: Any, dtype: Any, device: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def is_random(op: torch._ops.OpOverload) -> bool:
    """The backward kernels of attention have the tag too, but only repeat a draw."""
    return torch.Tag.nondeterministic_seeded in op.tags and not op._can_decompose() and "backward" not in op._opname


def _state() -> bytes:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.get_rng_state().numpy().tobytes()


class Draws:
    """The random ops of one step. Each moves PyTorch's CPU generator on, whose state thus tells what the model did.

    A state that was met before means that a checkpoint is repeating an op, which then gets its first result. A state
    that no draw led to means that the model has set a seed.
    """

    def __init__(self, recorder: Recorder, earlier: Container[bytes]) -> None:
        self._earlier = earlier
        """For a call from the backward pass: the `states` of the step that it belongs to."""
        self._recorder: Any = weakref.proxy(recorder)  # A cycle would keep the step's tensors for the collector.
        self._states = {_state()}
        self._drawn: dict[tuple[Any, ...], int] = {}
        self.has_drawn = False
        self.seed: torch.Tensor | None = None
        """Of the step, once there is a draw. Ranks that compute one batch must take the first one's."""

    @property
    def states(self) -> set[bytes]:
        """Those at which each shard has drawn its own numbers."""
        return {key[0] for key in self._drawn}

    def draw(self, op: torch._ops.OpOverload, given: dict[str, Any]) -> Any:
        name = name_of(op).removesuffix("_").removesuffix("_like")
        like: Any = given.get("self", given.get("input"))
        if "attention" in name:
            if given.get("dropout_p"):
                raise NotImplementedError("its backward would not find its mask; use scaled_dot_product_attention")
            return NotImplemented
        if name == "native_dropout":
            p = 0 if given["train"] is False else given["p"]
            mask = torch.empty_like(like, dtype=torch.bool).bernoulli_(1 - p)
            return like * mask * (1 / (1 - p) if p < 1 else 0), mask
        if name == "rrelu_with_noise":
            slopes = torch.empty_like(like).uniform_(given.get("lower", 1 / 8), given.get("upper", 1 / 3))
            mean = (given.get("lower", 1 / 8) + given.get("upper", 1 / 3)) / 2
            return like * given["noise"].copy_(torch.where(like > 0, 1, slopes if given.get("training") else mean))
        if name == "normal" and op._overloadname in ("Tensor_float", "float_Tensor", "Tensor_Tensor"):
            mean, deviation = given["mean"], given.get("std", 1)
            noise = torch.empty_like(mean + deviation).normal_(generator=given.get("generator"))
            return mean + deviation * noise
        if name == "bernoulli" and not op._schema.is_mutable:
            given = {"p": like} | given
        self.has_drawn = True
        state, shape = _state(), tuple(given.get("size", ()) if like is None else like.shape)
        is_own = state in self._states and given.get("generator") is None
        if state in self._earlier and not is_own and given.get("generator") is None:
            raise NotImplementedError("it repeats a draw of the forward pass; save that, or use torch.utils.checkpoint")
        sampler, defaults = _SAMPLERS.get(name, ("", {}))
        parameters = [given.get(parameter, default) for parameter, default in defaults.items()]
        are_numbers = name == "bernoulli" or not any(isinstance(x, torch.Tensor) for x in parameters)
        if is_own and sampler and are_numbers and math.prod(shape) > 1 and "out" not in given:
            usual = torch.int64 if name == "randint" else torch.get_default_dtype()
            dtype = given.get("dtype") or (usual if like is None else like.dtype)
            device = given.get("device") or (torch.device("cpu") if like is None else like.device)
            values = self._sharded(state, sampler, parameters, Form(shape, (), dtype, device).dense())
        else:
            values = self._at_once(op, given, state)
        if is_own:
            self._states.add(_state())
        return given.get("out", like).copy_(values) if op._schema.is_mutable else values

    def _sharded(self, state: bytes, sampler: str, parameters: list[Any], form: Form) -> torch.Tensor:
        recorder = self._recorder
        if any(isinstance(x, torch.Tensor) for x in parameters):
            uniform = Form.of(form.shape, form.strides, torch.float32, form.device)
            return (self._sharded(state, "uniform_", [], uniform) < parameters[0]).to(form.dtype)
        number = self._next()
        self.seed = number if self.seed is None else self.seed
        drawn = Form.of(form.shape, form.strides, torch.bool, form.device) if sampler == "bernoulli_" else form
        if (key := (state, sampler, drawn, *parameters)) not in self._drawn:
            seed = recorder.alias_of(self.seed)
            given = {"seed": seed.form, "number": len(self._drawn), "sampler": sampler, "parameters": (*parameters,)}
            self._drawn[key] = recorder.add(own_kernel("draw", drawn, **given), (seed.value,))
        return recorder.tensor(self._drawn[key]).to(form.dtype)

    def _at_once(self, op: torch._ops.OpOverload, given: dict[str, Any], state: bytes) -> torch.Tensor:
        if name_of(op).endswith(("_", "_like")):  # It reads no element of this operand.
            with torch._C._DisableTorchDispatch():
                like = given["self"]
                given = given | {"self": torch.empty(like.shape, dtype=like.dtype, device=like.device)}
        if op._overloadname != "p":
            given = {name: x for name, x in given.items() if name != "p" or x is not given.get("self")}
        drawn = self._recorder.run_now(op, *by_position(op, given))
        if not isinstance(drawn, torch.Tensor):
            raise NotImplementedError("draw from torch.rand or torch.randn instead")
        if _state() == state and given.get("generator") is None:
            self._next()
        with _disable_current_modes():
            drawn = self._recorder.surroundings.of_first(drawn)
        return self._recorder.constant(drawn)

    def _next(self) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            return torch.empty((), dtype=torch.int64, device="cpu").random_()
