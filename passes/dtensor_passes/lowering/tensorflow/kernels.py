"""The element types that TensorFlow's collective kernels accept, and exact ways round the gaps. Pure."""

from __future__ import annotations

import functools
from typing import Literal, NamedTuple


class Number(NamedTuple):
    kind: Literal["bool", "signed", "unsigned", "float"]
    bits: int
    digits: int  # binary digits of precision, without the sign
    exponent_bits: int = 0

    def holds(self, other: Number) -> bool:
        """Whether every value of `other` is a value of this type."""
        signs = self.kind != "unsigned" or other.kind in ("bool", "unsigned")
        return signs and self.digits >= other.digits and self.exponent_bits >= other.exponent_bits


NUMBERS = {
    "i1": Number("bool", 1, 1),
    **{f"i{bits}": Number("signed", bits, bits - 1) for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": Number("unsigned", bits, bits) for bits in (8, 16, 32, 64)},
    "f8E4M3FN": Number("float", 8, 4, 4),
    "f8E5M2": Number("float", 8, 3, 5),
    "bf16": Number("float", 16, 8, 8),
    "f16": Number("float", 16, 11, 5),
    "f32": Number("float", 32, 24, 8),
    "f64": Number("float", 64, 53, 11),
}
COMPONENTS = {"complex<f32>": "f32", "complex<f64>": "f64"}

_TPU_MOVES = "i8 ui8 i16 ui16 bf16 f16 i32 ui32 f32 i64 ui64 f64 complex<f32> complex<f64>"
KERNELS = {
    ("CollectiveReduceV2", "CPU"): "f16 bf16 i32 f32 i64 f64",
    ("CollectiveGatherV2", "CPU"): "f16 i32 f32 i64 f64",
    ("CollectiveAllToAllV2", "CPU"): "f16 bf16 i32 f32 i64 f64",
    ("CollectiveReduceV2", "GPU"): "f16 f32 i64 f64",
    ("CollectiveGatherV2", "GPU"): "f16 f32 i64 f64",
    ("CollectiveAllToAllV2", "GPU"): "f16 f32 i64 f64",
    ("CollectiveReduceScatterV2", "GPU"): "f16 f32 i64 f64",
    ("XlaAllReduce", "TPU"): "bf16 f16 i32 ui32 f32",
    ("XlaReduceScatter", "TPU"): "bf16 f16 i32 ui32 f32",
    ("AllToAll", "TPU"): f"i1 {_TPU_MOVES}",
    ("CollectivePermute", "TPU"): _TPU_MOVES,
}


class Conversion(NamedTuple):
    """One reversible conversion to `element`.

    `components` adds a last dimension for the real and imaginary parts. `flip_sign` toggles the top bit, so that
    unsigned bit patterns compare rightly as signed numbers.
    """

    how: Literal["cast", "bitcast", "components", "flip_sign"]
    element: str


@functools.cache
def carrier(kernel: str, device: str, element: str, reduce_op: str | None = None) -> tuple[Conversion, ...] | None:
    """The steps to the narrowest accepted type in which the kernel gives the same result; None if there is none.

    `reduce_op` is Add, Mul, Min or Max, or None for a kernel that only moves data.
    """
    accepted = KERNELS[kernel, device].split()  # narrowest first
    if element in accepted:
        return ()
    if element in COMPONENTS:
        rest = carrier(kernel, device, COMPONENTS[element], reduce_op) if reduce_op in (None, "Add") else None
        return None if rest is None else (Conversion("components", COMPONENTS[element]), *rest)
    if element not in NUMBERS:
        return None
    number = NUMBERS[element]
    arithmetic = reduce_op in ("Add", "Mul")
    for name in (name for name in accepted if name in NUMBERS):
        other = NUMBERS[name]
        integers = "float" not in (number.kind, other.kind)
        if other.bits == number.bits and element not in ("f8E4M3FN", "f8E5M2"):
            # Sums and products of integers wrap alike with and without a sign.
            if reduce_op is None or (integers and arithmetic):
                return (Conversion("bitcast", name),)
            if integers and number.kind == "unsigned":
                return Conversion("bitcast", name), Conversion("flip_sign", name)
        if arithmetic and integers and other.bits > number.bits:
            return (Conversion("cast", name),)
        if other.holds(number) and not (arithmetic and (number.kind != "float" or other.bits < 32)):
            return (Conversion("cast", name),)
    return None
