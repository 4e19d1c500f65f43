"""The flags of TensorFlow's own `dtensor-opt`, as presets of the passes in `lowering` and `optimize`."""
