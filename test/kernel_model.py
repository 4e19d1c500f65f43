"""A model of TensorFlow's GPU and TPU collective kernels, for machines that have neither.

Local ops run on real TensorFlow. Each collective is one NumPy function of all devices' operands, which checks the
kernel's element types, its shapes and its keys.
"""

import functools

import numpy as np

from collective_cases import reduce
from dtensor_lower.runtime.tensorflow import apply_op, tf
from dtensor_passes.lowering.tensorflow.kernels import KERNELS


def _host_groups(operands, seen):
    """Devices meet if their keys are equal, and stand in a ring whose order the program cannot foresee."""
    groups = {}
    for device, (_, size, group_key, instance_key) in sorted(operands.items()):
        groups.setdefault((int(size), int(group_key), int(instance_key)), []).append(device)
    for (size, group_key, instance_key), members in groups.items():
        assert len(members) == size
        assert seen.setdefault(group_key, members) == members, "a group key stays bound to its devices"
        assert seen.setdefault((group_key, instance_key), groups) is groups, "an instance key is used once"
    return [np.random.default_rng(key).permutation(members).tolist() for (_, key, _), members in groups.items()]


def _kernel(name, attributes, ids, seen, operands):
    """From each device's operands to its result. On TPU, replica r is the device ids[r]."""
    data = {device: values[0] for device, values in operands.items()}
    first = operands[ids[0]]
    assert first[0].size, "kernels fail on empty tensors"
    if name == "CollectivePermute":
        sources = {ids[target]: ids[source] for source, target in first[1]}
        return {device: data[sources[device]] if device in sources else np.zeros_like(first[0]) for device in ids}
    on_host, results = name.endswith("V2"), {}
    for group in _host_groups(operands, seen) if on_host else [[ids[replica] for replica in row] for row in first[1]]:
        parts = [data[device] for device in group]
        for rank, device in enumerate(group):
            if "Reduce" in name:
                total = reduce("Mean" if attributes.get("final_op") == "Div" else attributes["merge"], parts)
                scatter = "Scatter" in name
                results[device] = np.split(total, len(group), 0 if on_host else first[2])[rank] if scatter else total
            elif "Gather" in name:
                results[device] = np.concatenate(parts)
            else:
                assert len(group) == (len(first[0]) if on_host else attributes["split_count"])
                blocks = [np.split(part, len(group), attributes.get("split_dimension", 0))[rank] for part in parts]
                results[device] = np.concatenate(blocks, attributes.get("concat_dimension", 0))
    return results


def _update(whole, block, starts):
    whole = whole.copy()
    whole[tuple(slice(start, start + size) for start, size in zip(starts, block.shape))] = block
    return whole


def _build(op, device_type, ids, seen, operands):
    name = op.name.removeprefix("tf.")
    if name == "XlaDynamicUpdateSlice":
        assert device_type == "TPU"
        return {d: [tf.numpy_function(_update, values, values[0].dtype)] for d, values in operands.items()}
    if not any(name == kernel for kernel, _ in KERNELS):
        return {device: apply_op(op, values) for device, values in operands.items()}
    assert str(op.operands[0].type.element_type) in KERNELS[name, device_type].split(), op
    attributes = {key: attribute.value for key, attribute in op.attributes.items() if key != "_layout"}
    attributes["merge"] = attributes.get("merge_op") or attributes.get("reduce_op")
    assert attributes["merge"] in (None, "Add", "Mul", "Min", "Max", "Mean")
    assert name != "CollectiveReduceScatterV2" or attributes["communication_hint"] == "nccl"
    kernel, count = functools.partial(_kernel, name, attributes, ids, seen), len(op.operands)

    def on_all_devices(*flat):
        results = kernel({d: [*map(np.asarray, flat[i * count : (i + 1) * count])] for i, d in enumerate(ids)})
        return [results[device] for device in ids]

    flat = [value for device in ids for value in operands[device]]
    results = tf.numpy_function(on_all_devices, flat, [flat[0].dtype] * len(ids))
    return {device: [result] for device, result in zip(ids, results)}


def run_modelled(module, device_type, ids, inputs):
    """Runs a lowered function without regions; `ids` is the mesh's. Inputs and results are by device id."""
    block, seen = module.body.operations[0].regions[0].blocks[0], {}
    *body, terminator = (view.operation for view in block)
    with tf.Graph().as_default():
        values = {d: dict(zip(block.arguments, map(tf.constant, [np.int32(d), *inputs[d]]), strict=True)) for d in ids}
        for op in body:
            operands = {device: [values[device][operand] for operand in op.operands] for device in ids}
            for device, results in _build(op, device_type, ids, seen, operands).items():
                values[device].update(zip(op.results, results))
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.compat.v1.Session(config=config) as session:
            results = session.run({d: [values[d][operand] for operand in terminator.operands] for d in ids})
    return {device: [*map(np.asarray, arrays)] for device, arrays in results.items()}
