"""The rules, one module for each family of ops."""

from . import (
    contraction,
    convolution,
    custom,
    dynamic,
    elementwise,
    indexing,
    manual,
    reduce,
    reshape,
    sort,
    splice,
    window,
)
from .book import RuleBook, has_rule

__all__ = [
    "RuleBook",
    "contraction",
    "convolution",
    "custom",
    "dynamic",
    "elementwise",
    "has_rule",
    "indexing",
    "manual",
    "reduce",
    "reshape",
    "sort",
    "splice",
    "window",
]
