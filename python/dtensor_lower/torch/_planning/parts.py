"""Writes a stretch of a program out once for each part of its batch.

    y = matmul(x, w)            x0 = x[0::2];  y0 = matmul(x0, w);  total = add_part(loss(y0))
    total = loss(y)      ->     x1 = x[1::2];  y1 = matmul(x1, w);  total = add_part(total, loss(y1))

Parts take the rows in turn, so each has its share of every shard, however the plan splits them. The backward pass is a
call of its own, so its parts compute again what they need of the forward ones.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dtensor_lower.torch._recording.calls import Form, Kernel, own_kernel, replaced
from dtensor_lower.torch._recording.program import ADD_PART, ARRIVED, COTANGENT, PUT_PART, Op, Program
from dtensor_passes.spmd.decide.repeats import ALIKE
from dtensor_passes.spmd.restructure.batch import Cut, Rows
from dtensor_passes.spmd.restructure.memory.nodes import AGAIN
from dtensor_passes.spmd.restructure.memory.parts import PARTS

ORIGIN, IF_ASKED = "$origin", "$if_asked"
"""Two marks. One has the index of the op in the program as it was, or -1. The other is on the ops that join the
gradient at an output, which run only for a caller who asks for that. Each follows the part's `ARRIVED`."""
aten = torch.ops.aten


class Marked(NamedTuple):
    """`marks` has the further attributes of an op's node, by the op's index."""

    program: Program
    marks: Mapping[int, Mapping[str, Any]]


def in_parts(program: Program, cuts: Mapping[int, Cut], size: int, count: int) -> Marked:
    """`cuts` are those of the stretch's ops, by their indices, and its batch has `size` rows.

    The program stays as it is if those ops cannot run together.
    """
    writer = _Writer(program, cuts, size, min(size, count))
    order = writer.order()
    if order is None:
        return Marked(program, {})
    for indices in order:
        writer.stretch(indices) if indices[0] in cuts else writer.copy(indices[0])
    outputs, gradients = [writer.whole[x] for x in program.outputs], program.gradients.items()
    changes: Any = {"outputs": outputs, "gradients": {argument: writer.whole[x] for argument, x in gradients}}
    return Marked(dataclasses.replace(program, forms=writer.forms, ops=writer.ops, **changes), writer.marks)


class _Writer:
    """`whole` has the new number of each value that exists whole."""

    def __init__(self, program: Program, cuts: Mapping[int, Cut], size: int, count: int) -> None:
        self._old, self._cuts, self._size, self._count = program, cuts, size, count
        self.forms, self.ops, self.marks = program.forms[: len(program.recorded)], list[Op](), dict[int, Any]()
        self.whole = {value: value for value in range(len(self.forms))}
        self._makers = {value: index for index in cuts for value in program.ops[index].used}
        self._rows = {x: rows for at, cut in cuts.items() for x, rows in zip(program.ops[at].used, cut.results) if rows}
        self._cotangents = {op.kernel.root: op.used[0] for op in program.ops if op.kernel.name == COTANGENT}
        self._leaving = {*program.outputs, *program.gradients.values()}
        self._leaving.update(value for index in range(len(program.ops)) for value in self._read_whole(index))
        self._number, self._part, self._taken = 0, dict[int, int](), dict[tuple[int, Rows], int]()
        """The part that is being written, the values that it has made, and those that it has taken from whole ones."""
        self._kernels: dict[tuple[int, int, bool], Kernel] = {}

    def order(self) -> list[list[int]] | None:
        """A pass's stretch stands where its last op did, and the ops that use its results come after it."""
        ops, order = self._old.ops, list[list[int]]()
        ends = {ops[index].is_backward: index for index in sorted(self._cuts)}
        members, delayed, unready = list[int](), list[int](), set[int]()
        for index, op in enumerate(ops):
            if index in self._cuts:
                if not unready.isdisjoint(self._read_whole(index)):
                    return None
                members.append(index)
            elif unready.isdisjoint(op.operands + op.after):
                order.append([index])
                continue
            else:
                delayed.append(index)
            unready.update(op.used)
            if index in ends.values():
                order += [members, *([one] for one in delayed)]
                members, delayed, unready = [], [], set()
        return order

    def copy(self, index: int) -> None:
        op = self._old.ops[index]
        self.whole.update(zip(op.used, self._copied(index, op.kernel, [self.whole[x] for x in op.operands], op)))

    def stretch(self, indices: Sequence[int]) -> None:
        ops, totals, arrived = self._old.ops, dict[int, int](), dict[int, int]()
        for number in range(self._count):
            self._number, self._part, self._taken = number, {}, {}
            start = len(self.ops)
            for index in indices:
                self._on_part(index, op := ops[index])
                if op.kernel.name == ARRIVED:
                    self._join(arrived, op.used[0], self.ops[-1].operands[0], op)
                    self.marks[len(self.ops) - 1][IF_ASKED] = True
                for value in filter(self._leaving.__contains__, op.used):
                    self._join(totals, value, self._part[value], op)
            for at in range(start, len(self.ops)):
                self.marks[at] |= {PARTS: self._count, ALIKE: (indices[0], at - start)}
        for value, total in totals.items():
            form, op = self._old.forms[value], ops[self._makers[value]]
            if self.forms[total].dtype != form.dtype:
                given = {"self": self.forms[total], "dtype": form.dtype}
                total = self._add(Kernel(aten._to_copy.default, given, [form.dense()]), [total], op)
            self.whole[value] = self._reshaped(total, form.shape, op)

    def _read_whole(self, index: int) -> list[int]:
        operands = self._old.ops[index].operands
        if index not in self._cuts:
            return list(operands)
        return [x for x, rows in zip(operands, self._cuts[index].operands) if not rows or rows != self._rows.get(x)]

    def _on_part(self, index: int, at: Op) -> None:
        """`at` is the op itself, or one of the backward pass that needs it again."""
        op, cut = self._old.ops[index], self._cuts[index]
        wanted = list(zip(op.operands, cut.operands))
        if op.kernel.name == ARRIVED:  # If the backward pass stops here, the caller's gradient goes on.
            wanted.append((self._cotangents[op.kernel.root], cut.operands[0]))
        operands = [self._get(value, rows, at) for value, rows in wanted]
        # Each pass has kernels of its own, so that the planner does not take them for values that it could keep.
        if (key := (index, self._length, at.is_backward)) not in self._kernels:
            self._kernels[key] = self._resized(op, cut)
        results = self._copied(index, self._kernels[key], operands, op._replace(is_backward=at.is_backward))
        self._part.update(zip(op.used, results))
        if at is not op:
            self.marks[len(self.ops) - 1][AGAIN] = True

    def _resized(self, op: Op, cut: Cut) -> Kernel:
        kernel, of_operands, of_results = op.kernel, iter(cut.operands), iter(cut.results)
        given = replaced(kernel.given, Form, lambda form: self._form(form, next(of_operands)))
        given |= {"given": given["x"]} if kernel.name == ARRIVED else {}
        results = (self._form(x, next(of_results)) if keep else x for x, keep in zip(kernel.results, op.kept))
        return Kernel(kernel.op or kernel.name, given, [form and next(results) for form in kernel.returned])

    def _get(self, value: int, rows: Rows | None, at: Op) -> int:
        if rows is None:
            return self.whole[value]
        if value not in self.whole and value not in self._part:
            self._on_part(self._makers[value], at)
        if value in self._part and rows == self._rows[value]:
            return self._part[value]
        if (value, rows) not in self._taken:
            shape, dim = self._dealt(form := self._old.forms[value], rows, self._size)
            dealt = self._reshaped(self.whole[value], shape, at)
            given = {"self": self.forms[dealt], "dim": dim, "start": self._number, "end": None, "step": self._count}
            part = form.dense(self._dealt(form, rows, self._length)[0])
            taken = self._add(Kernel(aten.slice.Tensor, given, [part]), [dealt], at)
            self._taken[value, rows] = self._reshaped(taken, self._form(form, rows).shape, at)
        return self._taken[value, rows]

    def _join(self, totals: dict[int, int], value: int, part: int, at: Op) -> None:
        """Rows are written into their places. The terms of a sum are added up in at least f32."""
        form, given = self._old.forms[value], dict[str, Any]()
        if rows := self._rows.get(value):
            shape, dim = self._dealt(form, rows, self._size)
            part = self._reshaped(part, self._dealt(form, rows, self._length)[0], at)
            name, total, given = PUT_PART, form.dense(shape), {"dim": dim, "start": self._number, "step": self._count}
        else:
            dtype = torch.promote_types(form.dtype, torch.float32) if form.dtype.is_floating_point else form.dtype
            name, total = ADD_PART, Form(form.shape, (), dtype, form.device).dense()
        operands = [totals[value], part] if value in totals else [part]
        totals[value] = self._add(
            Kernel(name, {"x": [self.forms[x] for x in operands], **given}, [total]), operands, at
        )

    @property
    def _length(self) -> int:
        return len(range(self._number, self._size, self._count))

    def _form(self, form: Form, rows: Rows | None) -> Form:
        if rows is None:
            return form
        shape = [n // self._size * self._length if dim == rows.dim else n for dim, n in enumerate(form.shape)]
        return form.dense(shape, form.order)

    def _dealt(self, form: Form, rows: Rows, length: int) -> tuple[tuple[int, ...], int]:
        """A shape in which `length` rows are a dimension of their own, and that dimension."""
        outer = form.shape[rows.dim] // (self._size * rows.inner)
        before, inner = (*form.shape[: rows.dim], *[outer] * (outer > 1)), [rows.inner] * (rows.inner > 1)
        return (*before, length, *inner, *form.shape[rows.dim + 1 :]), len(before)

    def _reshaped(self, x: int, shape: tuple[int, ...], at: Op) -> int:
        if (form := self.forms[x]).shape == shape:
            return x
        return self._add(own_kernel("reshape", form.dense(shape), operands=(form.dense(),)), [x], at)

    def _add(self, kernel: Kernel, operands: Sequence[int], at: Op) -> int:
        return self._copied(-1, kernel, operands, at._replace(results=(0,), after=()))[0]

    def _copied(self, origin: int, kernel: Kernel, operands: Sequence[int], like: Op) -> list[int]:
        results = list[int | None]()
        for form, keep in zip(kernel.results, like.kept):
            results.append(len(self.forms) if keep else None)
            self.forms += [form] * keep
        after = tuple(known[x] for x in like.after for known in (self.whole, self._part) if x in known)
        self.marks[len(self.ops)] = {ORIGIN: origin}
        self.ops.append(op := like._replace(kernel=kernel, operands=tuple(operands), results=(*results,), after=after))
        return op.used
