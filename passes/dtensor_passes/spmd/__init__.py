"""The SPMD partitioner: it reads a program into a graph, propagates shardings, and emits the per-device program."""
