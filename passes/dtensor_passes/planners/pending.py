"""Which work may be done on the parts of a pending sum, before they are added.

The invariant: finishing a sum later may change the order in which its terms are added, and nothing else. So an op may
run on the parts only if each element of its result is then still a sum of the very same terms, among which there may be
any number of the sum's identity. That identity is what a device holds where it has nothing to contribute, as for the
rows of a table that another device fetches.

    t[i]           row + -0.0          the row, even where it holds +0.0 or -0.0
    -t[i]          -row + +0.0         wrong: +0.0 where the row's negation is -0.0
    (a + b) * c    a * c + b * c       wrong: may overflow, or flush to zero, where the product does not
"""

from __future__ import annotations

import enum

from .dtypes import Dtype


class Operation(enum.Enum):
    MOVE = "copies, drops and rearranges elements, or puts the identity in their place"
    ADD = "also adds elements to each other"
    SCALE = "also negates elements, or multiplies them"


def commutes_with_sum(operation: Operation, dtype: Dtype) -> bool:
    """Whether an op on elements of this type keeps the invariant."""
    if dtype.is_integer:  # Arithmetic that wraps around is exact.
        return True
    if operation is Operation.SCALE or not dtype.has_zero:
        return False
    # A tiny float rounds so coarsely that the order of its terms decides the sum.
    return operation is Operation.MOVE or dtype.kind != "float" or dtype.bits >= 16
