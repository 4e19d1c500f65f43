"""Lowering to TensorFlow's kernels for CPU, GPU and TPU."""
