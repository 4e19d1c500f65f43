"""Writes a plan that was made before into the module of a function that JAX has lowered in the plan's shardings."""

from __future__ import annotations

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import dtensor_lower
from dtensor_dialect._jaxlib import ir
from dtensor_dialect.edit import edited_signature, replace_op
from dtensor_dialect.errors import Error
from dtensor_dialect.walk import all_ops
from dtensor_passes.spmd.read.annotations import HLO, SDY

if TYPE_CHECKING:
    from dtensor_lower.jax._ports import Port
    from dtensor_passes.spmd.record import PlanRecord


@dataclass(frozen=True)
class Recorded:
    """`text` is the JSON of a `PlanRecord`. As text, all of it counts in a fingerprint."""

    text: str
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    annotated: tuple[bool, ...]
    """For each argument, whether its example had a sharding."""
    platform: str | None = None
    """The one that JAX has lowered the function for, such as "cuda"."""

    @property
    def record(self) -> PlanRecord:
        from dtensor_passes.spmd.record import PlanRecord  # Programs without a plan need not load it.

        return PlanRecord.from_json(json.loads(self.text))

    def write_into(self, module: ir.Module, platform: str | None = None) -> None:
        """Raises an `Error` that names the first difference, if the module is not the one that was planned.

        `platform` is that of the module's devices, if it has any.
        """
        from dtensor_passes.autoshard.program import apply_record

        def follow(module: ir.Module) -> None:
            with module.operation.location:
                plan = apply_record(module, self.record)
            for port, spec in zip(self.arguments + self.results, plan.in_shardings + plan.out_shardings):
                if spec is None or port.spec + ((),) * (len(spec) - len(port.spec)) != spec:
                    raise Error(f"the plan lists {port.name} with {port.spec}, but its choices give it {spec}")

        try:
            dtensor_lower.PassManager().add(follow, "apply-plan").run(module)
        except Error as error:
            if None in (platform, self.platform) or platform == self.platform:
                raise
            cause = f"The plan was made for {self.platform}, and JAX lowers some ops in another way for {platform}"
            raise Error(f"{error.message}. {cause}, such as random numbers", error.location) from None


def make_plannable(module: ir.Module, annotated: Sequence[bool]) -> None:
    """Leaves to the plan the shardings of the results, and those of the arguments that are not `annotated`.

    It also drops the converts that change nothing. JAX writes those for a Python number, but not for an array.
    """
    for op in all_ops(module):
        if op.name == "stablehlo.convert" and op.result.type == op.operands[0].type and not len(op.attributes):
            replace_op(op, op.operands)
    main = ir.SymbolTable(module.operation)["main"].operation
    for key, kept in (("arg_attrs", annotated), ("res_attrs", ())):
        with edited_signature(main, key) as listed:
            for attributes, is_kept in itertools.zip_longest(listed, kept[: len(listed)]):
                if not is_kept:
                    attributes.pop(SDY, None)
                    if HLO in attributes:  # In XLA's form, what has no annotation is replicated.
                        attributes[HLO] = ir.StringAttr.get("{unknown}")
