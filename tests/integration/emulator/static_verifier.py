"""Passes an emulated launch to SentryWard, a static verifier that checks every schedule independently of dsv4."""

import json
import re
import tempfile
from pathlib import Path

from dsv4.emulator import tensor_map
from dsv4.emulator.shared import CHUNK_BYTES

_PARAMETER_LOAD = re.compile(r"ld\.param(?:\.v(\d))?\.[a-z](\d+)\s[^\[]*\[\w+_param_(\d+)(?:\+(\d+))?\]")


def describe_launch(ptx, launch, tensors):
    """SentryWard's input: the launch's shape, and which parameters are numbers, pointers or tensor maps."""

    def find_tensor(address):
        for name, tensor in tensors.items():
            if 0 <= (offset := address - tensor.data_ptr()) < tensor.nbytes:
                return name, offset
        return None, 0

    declarations, arguments, maps = [], [], []
    for index, data in enumerate(launch.parameters):
        name, offset = find_tensor(int.from_bytes(data[:8], "little"))
        if name and len(data) == 128:
            declarations.append({"parameter": index, "type": "tensor_map", "object": name})
            maps.append({"parameter": index, "object": name, "base_byte_offset": offset, **_describe_map(data)})
    fields = {
        (int(index), int(offset or 0) + i * int(bits) // 8): int(bits)
        for count, bits, index, offset in _PARAMETER_LOAD.findall(ptx)
        for i in range(int(count or 1))
    }
    for (index, offset), bits in fields.items():
        value, location = (
            int.from_bytes(launch.parameters[index][offset:][: bits // 8], "little"),
            {"parameter": index, "offset": offset},
        )
        if name := find_tensor(value)[0]:
            declarations.append(location | {"type": "pointer", "space": "global", "object": name})
        else:
            arguments.append(location | {"type": f"u{bits}", "value": value})
    shape = {"grid_dim": launch.grid, "block_dim": launch.block, "cluster_dim": launch.cluster}
    return {
        "schema": "spverify.kernel-input/v1",
        "entry": launch.kernel,
        "launch": shape | {"dynamic_shared_bytes": launch.shared_bytes},
        "declarations": declarations,
        "arguments": arguments,
        "tma_descriptors": maps,
    }


def _describe_map(data):
    descriptor = tensor_map.decode_descriptor(data[: tensor_map.DESCRIPTOR_BYTES])
    return {
        "element_type": descriptor.ptx_type.replace("u4", "16u4_align8b"),
        "rank": len(descriptor.box),
        "global_shape": descriptor.extents,
        "box_shape": descriptor.box,
        "global_strides_bytes": descriptor.strides,
        "element_strides": [1] * len(descriptor.box),
        "swizzle": "none" if descriptor.swizzle_bytes == CHUNK_BYTES else f"{descriptor.swizzle_bytes}B",
        "interleave": "none",
        "oob_fill": "zero",
    }


def verify_launch(ptx, launch, tensors):
    """SentryWard's report. `tensors` names the contiguous tensors that the launch was given."""
    import sentryward

    with tempfile.TemporaryDirectory() as directory:
        kernel, description = Path(directory, "kernel.ptx"), Path(directory, "input.json")
        kernel.write_text(ptx.replace(".collector::a::discard", ""))  # the default, which it cannot read
        description.write_text(json.dumps(describe_launch(ptx, launch, tensors)))
        return sentryward.verify(str(kernel), input=str(description), timeout_seconds=120, memory_limit_mib=4000)
