"""Makes a program of a record: without dead or repeated calls, and with the many spellings of a few ops made one."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
from collections import Counter
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dtensor_lower.torch._recording.calls import Call, Form, Kernel, SourceLine, own_kernel
from dtensor_lower.torch._recording.flags import Flags

SAME_ELEMENTS = ("clone", "detach", "alias", "lift_fresh_copy")
RESHAPES = ("view", "_unsafe_view", "view_copy", "_reshape_alias", "squeeze", "unsqueeze", "as_strided")
FILLS = {
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero", "_efficientzerotensor"), 0),
    **dict.fromkeys(("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "empty_permuted"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "fill": "value",
    "scalar_tensor": "s",
}
"""The ops that fill a tensor with one number: that number, or the argument that gives it."""

COTANGENT, ARRIVED = "cotangent", "arrived"
"""Two kernels about an output. One is the gradient that the caller gives it. The other is the whole gradient that
arrives at it, which includes those from the outputs that were computed from it."""
CALLBACKS = HOOK, FUNCTION = "hook", "function"
"""The kernels that call the model's Python code in the backward pass."""
ADD_PART, PUT_PART = "add_part", "put_part"
"""The kernels that join the results of the parts of a batch: terms of a sum, and rows."""
_HALVES = (torch.float16, torch.bfloat16)


class Op(NamedTuple):
    """A result that nothing uses is None. A fill in the backward pass counts as a gradient only `after` these are.

    `region` and `flags` are those of its call.
    """

    kernel: Kernel
    operands: tuple[int, ...]
    results: tuple[int | None, ...]
    source: SourceLine
    is_backward: bool
    after: tuple[int, ...] = ()
    region: int = 0
    flags: Flags | None = None

    @property
    def used(self) -> list[int]:
        return [value for value in self.results if value is not None]

    @property
    def kept(self) -> tuple[bool, ...]:
        return tuple([value is not None for value in self.results])


class Record(NamedTuple):
    """The calls from `backward` on are those of the backward pass. `gradients` go by the argument's value."""

    forms: Sequence[Form]
    calls: Sequence[Call]
    sources: Sequence[SourceLine]
    backward: int
    outputs: Sequence[int]
    gradients: Mapping[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The first values are the arguments, in the order of their use. `recorded` has their numbers in the record."""

    forms: list[Form]
    recorded: list[int]
    ops: list[Op]
    outputs: list[int]
    gradients: dict[int, int]

    @functools.cached_property
    def digest(self) -> int:
        """Equal on ranks that compute the same."""
        ops = [(op.kernel.text, op.operands, op.results) for op in self.ops]
        return digest_of((ops, self.forms[: len(self.recorded)], self.outputs, self.gradients))

    @functools.cached_property
    def names(self) -> list[Hashable]:
        """Of the ops. Most stay the same if the model takes a slightly other path."""
        counts, names = Counter[Hashable](), list[Hashable]()
        for op in self.ops:
            counts[key := (op.kernel.name, op.source.line, op.is_backward)] += 1
            names.append((*key, counts[key]))
        return names

    @functools.cached_property
    def activation_bytes(self) -> int:
        """Of all that the forward pass makes. It tells how the memory of a step grows with its sizes."""
        weights = self.forms_of(range(len(self.recorded)))
        return sum(self.forms[x].nbytes for op in self.ops if not op.is_backward for x in op.used if x not in weights)

    def forms_of(self, arguments: Container[int]) -> dict[int, int]:
        """The indices of the forward ops that only cast or rearrange one of these arguments, by their result."""
        found: dict[int, int] = {}
        for index, op in enumerate(self.ops):
            is_light = op.kernel.name in ("_to_copy", "reshape", "permute") and not op.is_backward
            if is_light and (op.operands[0] in arguments or op.operands[0] in found):
                found[op.used[0]] = index
        return found

    def recomputing(self, again: Sequence[Op]) -> Program:
        """In which the backward pass repeats these forward ops, each just before it first needs a result."""
        makers, new = {x: op for op in again for x in op.used}, dict[Any, int]()
        forms, ops = list(self.forms), list[Op]()
        for op in self.ops:
            repeated, wanted = dict[int, Op](), list(op.operands) if op.is_backward else []
            while wanted:
                if (maker := makers.get(x := wanted.pop())) and x not in new and maker.used[0] not in repeated:
                    repeated[maker.used[0]] = maker
                    wanted += maker.operands
            for _, maker in sorted(repeated.items()):
                new.update(zip(maker.used, itertools.count(len(forms))))
                forms += [forms[x] for x in maker.used]
                ops.append(_renumbered(maker, new)._replace(is_backward=True))
            ops.append(_renumbered(op, new) if op.is_backward else op)
        return dataclasses.replace(self, forms=forms, ops=ops)

    @functools.cached_property
    def narrow_gradients(self) -> set[int]:
        """The values of 16 bits that are only rearranged, added and widened to give a wider gradient."""
        users = Counter([*self.outputs, *(value for op in self.ops for value in op.operands)])
        reached = {value for value in self.gradients.values() if self.forms[value].dtype not in _HALVES}
        for op in reversed(self.ops):
            if op.results[0] in reached and op.kernel.name in ("_to_copy", "reshape", "permute", "add", ADD_PART):
                reached.update(value for value in op.operands if users[value] == 1)
        return {value for value in reached if self.forms[value].dtype in _HALVES}

    @functools.cached_property
    def sources_of_gradients(self) -> dict[int, set[int]]:
        """For each output, by its root's number, those that it was computed from with no other in between."""
        reach: dict[int | None, int] = {}
        found: dict[int, set[int]] = {}
        for op in (op for op in self.ops if op.is_backward):
            bits = functools.reduce(int.__or__, [reach.get(value, 0) for value in op.operands + op.after], 0)
            if op.kernel.name in (COTANGENT, ARRIVED):
                root = op.kernel.root
                for other in range(bits.bit_length()):
                    if bits >> other & 1 and other != root:
                        found.setdefault(other, set()).add(root)
                bits = 1 << root
            reach.update(dict.fromkeys(op.results, bits))
        return found


def digest_of(described: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(described).encode()).digest()[:7])


def order_of(kernel: Kernel) -> list[int]:
    """Of the dimensions, after a kernel that transposes."""
    order = list(range(rank := kernel.operands[0].rank))
    if kernel.name == "permute":
        return [dim % rank for dim in kernel.get("dims")]
    if rank > 1:
        i, j = (0, 1) if kernel.name == "t" else (kernel.get("dim0"), kernel.get("dim1"))
        order[i], order[j] = order[j], order[i]
    return order


def program_of(record: Record, written: Sequence[int] = ()) -> Program:
    """The `written` arguments stay, even if nothing reads them."""
    writer, values = _Writer(record.forms), dict[int, int]()
    for index, (call, source) in enumerate(zip(record.calls, record.sources)):
        writer.is_backward, writer.call = index >= record.backward, call
        values.update(zip(call.results, writer.write(call.kernel, [values.get(x, x) for x in call.operands], source)))
    gradients = {argument: values.get(x, x) for argument, x in record.gradients.items()}
    program = writer.program([values.get(x, x) for x in record.outputs], gradients, written)
    return program.recomputing(again) if (again := _dropped_by_checkpoints(program)) else program


def _dropped_by_checkpoints(program: Program) -> list[Op]:
    """The ops whose results stay inside their checkpoint. A draw is kept."""
    forward = [op for op in program.ops if not op.is_backward]
    regions = {x: op.region for op in forward if op.region and op.kernel.name != "draw" for x in op.used}
    leaving = {x for op in forward for x in op.operands if regions.get(x) != op.region}.union(program.outputs)
    return [op for op in forward if op.used[0] in regions and not leaving.issuperset(op.used)] if regions else []


def _renumbered(op: Op, new: Mapping[Any, int]) -> Op:
    operands, results = (tuple([new.get(x, x) for x in side]) for side in (op.operands, op.results))
    return op._replace(operands=operands, results=results)  # type: ignore[arg-type]


class _Writer:
    """New values are numbered after those of the record. Chains of reshapes or transposes fold."""

    call: Call
    """The one that is being written."""

    def __init__(self, forms: Sequence[Form]) -> None:
        self.is_backward, self._forms = False, list(forms)
        self._known: dict[Hashable, Op] = {}
        self._makers: dict[int, Op] = {}

    def write(self, kernel: Kernel, operands: list[int], source: SourceLine) -> Sequence[int]:
        name, result = kernel.name, kernel.results[0] if kernel.results else None
        if result is None:
            return ()
        if name in SAME_ELEMENTS or (name == ARRIVED and operands[0] == operands[1]):
            return operands[:1]
        if name == ARRIVED:
            return self._add(own_kernel(name, result, x=result, root=kernel.root), operands[:1], source)
        if name in FILLS:
            number = kernel.get(way) if isinstance(way := FILLS[name], str) else way
            fill = own_kernel("full", _dense(result), value=number, text=repr(number))
            return self._add(fill, (), source, tuple(operands) if self.is_backward else ())
        form = kernel.operands[0] if operands else None
        is_same_kind = form is not None and (form.dtype, form.device) == (result.dtype, result.device)
        if form and name == "_to_copy" and is_same_kind:
            return operands
        if form and is_same_kind and (name in RESHAPES or (name in ("expand", "slice") and form.shape == result.shape)):
            x = maker.operands[0] if (maker := self._made_by(operands[0], "reshape")) else operands[0]
            return [x] if self._forms[x].shape == result.shape else self._own("reshape", [x], result, source)
        if name in ("t", "transpose", "permute"):
            x, order = self._transposed(operands[0], order_of(kernel))
            return [x] if list(order) == sorted(order) else self._own("permute", [x], result, source, dims=order)
        if name in ("mm", "bmm") and len(kernel.given) == 2:
            (a, of_a), (b, of_b) = (self._transposed(x, range(result.rank)) for x in operands)
            return self._own("matmul", [a, b], result, source, orders=(of_a, of_b))
        return self._add(kernel, operands, source)

    def _made_by(self, x: int, name: str) -> Op | None:
        return op if (op := self._makers.get(x)) and op.kernel.name == name else None

    def _transposed(self, x: int, order: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        if maker := self._made_by(x, "permute"):
            return maker.operands[0], tuple(maker.kernel.given["dims"][dim] for dim in order)
        return x, tuple(order)

    def _own(self, name: str, operands: list[int], result: Form, source: SourceLine, **given: Hashable) -> list[int]:
        forms = tuple(_dense(self._forms[x]) for x in operands)
        return self._add(own_kernel(name, _dense(result), operands=forms, **given), operands, source)

    def _add(
        self, kernel: Kernel, operands: Sequence[int], source: SourceLine, after: tuple[int, ...] = ()
    ) -> list[int]:
        key = kernel, self.is_backward, after, self.call.flags, *operands
        if (op := self._known.get(key)) is None:
            results = tuple(range(len(self._forms), len(self._forms) + len(kernel.results)))
            of_call = self.call.region, self.call.flags
            op = self._known[key] = Op(kernel, tuple(operands), results, source, self.is_backward, after, *of_call)
            self._forms += kernel.results
            self._makers.update(dict.fromkeys(results, op))
        return op.used

    def program(self, outputs: list[int], gradients: dict[int, int], written: Sequence[int]) -> Program:
        needed, ops = {*outputs, *gradients, *gradients.values(), *written}, []
        for op in reversed(self._known.values()):
            if not needed.isdisjoint(op.results):
                ops.append(op)
                needed.update(op.operands, op.after)
        ops.reverse()
        in_use = dict.fromkeys([*(x for op in ops for x in op.operands), *outputs, *written, *sorted(needed)])
        recorded = [x for x in in_use if x not in self._makers]
        order = recorded + [x for op in ops for x in op.used if x in needed]
        new: dict[Any, int] = {x: number for number, x in enumerate(order)}
        for index, (kernel, operands, results, source, is_backward, after, region, flags) in enumerate(ops):
            operands, after = tuple([new[x] for x in operands]), after and tuple([new[x] for x in after])
            results = tuple([new.get(x) for x in results])
            ops[index] = Op(kernel, operands, results, source, is_backward, after, region, flags)
        by_argument = {new[argument]: new[gradients[argument]] for argument in sorted(gradients, key=new.__getitem__)}
        return Program([self._forms[x] for x in order], recorded, ops, [new[x] for x in outputs], by_argument)


@functools.lru_cache(1 << 12)
def _dense(form: Form) -> Form:
    return form.dense()
