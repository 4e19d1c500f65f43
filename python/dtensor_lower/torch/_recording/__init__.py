"""Runs a model's Python code on lazy tensors (`capture`, `dispatch`), and makes a `program` of the calls."""
