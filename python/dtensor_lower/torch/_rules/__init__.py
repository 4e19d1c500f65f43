"""How each kernel may be split, and what a rank then computes. A family's module registers its rules."""

from dtensor_lower.torch._rules import arithmetic, attention, convolution, experts, indexing, parts, shapes  # noqa: F401
