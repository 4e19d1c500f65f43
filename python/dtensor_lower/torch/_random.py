"""Random ops, as draws whose values agree between replicas and differ between shards.

Each shard of a draw has a generator of its own, seeded by the step, the draw's number and the shard's position.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from dtensor_lower.torch._calls import DRAW, AtenValue, name_of

_FACTORIES = ("rand", "randn", "randint", "randperm")


class FusedDropout(Exception):
    """An attention kernel draws its own mask. Its backward would find the same mask only if it were split alike."""


@torch.library.custom_op("dtensor_lower::draw", mutates_args=())
def draw(
    seed: torch.Tensor, positions: list[torch.Tensor], number: int, normal: bool, device: torch.device
) -> torch.Tensor:
    """Uniform or normal values. `positions` has the indices of the shard along each dimension of the whole."""
    corner = [int(indices[0]) for indices in positions if len(indices)]
    generator = torch.Generator(device).manual_seed(hash((int(seed), number, *corner)))
    sample = torch.randn if normal else torch.rand
    return sample([len(indices) for indices in positions], generator=generator, dtype=torch.float32, device=device)


@draw.register_fake
def _(seed: Any, positions: list[Any], number: int, normal: bool, device: torch.device) -> torch.Tensor:
    return torch.empty([len(indices) for indices in positions], dtype=torch.float32, device=device)


def is_never_true(condition: AtenValue) -> bool:
    """Whether it is `torch.rand([]) < 0`, by which many models decide to skip a layer even if they are to skip none."""
    call = condition.call
    if call is None or call.op is not torch.ops.aten.lt.Scalar or call.get("other") > 0:
        return False
    while call is not None and call.name in ("lt", "clone", "_to_copy"):
        call = call.operands[0].call
    return call is not None and call.name == DRAW and not call.get("normal")


class Draws:
    """Replaces the random ops of one trace. It numbers them in the seed of PyTorch's CPU generator.

    Activation checkpointing winds that generator back before it repeats an op. The op then finds its first result, and
    takes that: a second draw might be split in another way, and so differ.
    """

    def __init__(self, seed: torch.Tensor) -> None:
        self._seed = seed
        self._drawn: dict[tuple[Any, ...], torch.Tensor] = {}

    def replaces(self, op: torch._ops.OpOverload, given: dict[str, Any]) -> bool:
        if "attention" in name_of(op) and given.get("dropout_p"):
            raise FusedDropout
        return "attention" not in name_of(op) and not op._can_decompose()

    def draw(self, op: torch._ops.OpOverload, given: dict[str, Any]) -> Any:
        name = name_of(op).removesuffix("_").removesuffix("_like")
        like = given.get("self", given.get("input"))
        if given.get("generator") is not None:
            raise NotImplementedError("it has a generator of its own")
        if like is None and name not in _FACTORIES:
            raise NotImplementedError("draw from torch.rand or torch.randn instead")
        shape = like.shape if like is not None else given["size"] if "size" in given else [given["n"]]
        device = given.get("device") or (torch.device("cpu") if like is None else like.device)
        usual = torch.int64 if name in ("randint", "randperm") else torch.get_default_dtype()
        dtype = given.get("dtype") or (usual if like is None else like.dtype)

        def sample(finish: Callable[[torch.Tensor], torch.Tensor], normal: bool = False) -> torch.Tensor:
            number = torch.default_generator.initial_seed()
            torch.default_generator.manual_seed(number + 1)
            if (key := (number, op, *shape)) not in self._drawn:
                positions = [torch.arange(size, device="cpu") for size in shape]
                self._drawn[key] = finish(draw(self._seed, positions, number, normal, device))
            return self._drawn[key]

        if name == "native_dropout":
            p = 0 if given["train"] is False else given["p"]
            mask = sample(lambda x: x >= p)
            return given["input"] * mask * (1 / (1 - p) if p < 1 else 0), mask.clone()
        if name == "bernoulli":
            given = {"p": 0.5 if op._schema.is_mutable else like} | given
        values = _distributed(name, given, sample)
        return given["self"].copy_(values) if op._schema.is_mutable else values.to(dtype, copy=True)


def _distributed(name: str, given: dict[str, Any], sample: Callable[..., torch.Tensor]) -> torch.Tensor:
    """Values with the distribution of the op that has this name."""
    match name:
        case "bernoulli":
            return sample(lambda x: x < given["p"])
        case "rand":
            return sample(lambda x: x)
        case "uniform":
            low, high = given.get("from", 0), given.get("to", 1)
            return sample(lambda x: low + x * (high - low))
        case "randn" | "normal":
            return sample(lambda x: given.get("mean", 0) + x * given.get("std", 1), normal=True)
        case "exponential":
            return sample(lambda x: -torch.log1p(-x) / given.get("lambd", 1))
        case "randint":
            low, high = given.get("low", 0), given["high"]
            return sample(lambda x: low + (x.double() * (high - low)).long())
        case "randperm":
            return sample(torch.argsort)
    raise NotImplementedError("draw from torch.rand or torch.randn instead")
