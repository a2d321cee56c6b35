"""The first lines of a replay, which return None unless the call matches the recording."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..torch_private import current_device_index, global_settings, tensor_guard
from .script import Script


def guard_lines(
    script: Script, inputs: Sequence[Tensor | None], device: torch.device, settings: tuple[object, ...]
) -> list[str]:
    """Source that checks the argument `tensors` against `inputs`, and `global_settings` against `settings`.

    It names the i-th tensor `t{i}` and its address `p{i}`. A tensor that is given twice has an address only
    under its first position.
    """
    constant = script.constant
    first_position: dict[int, int] = {}
    unique: dict[int, Tensor] = {}
    mismatches = [f"{constant(global_settings)}({device.type!r}) != {constant(settings)}"]
    for i, tensor in enumerate(inputs):
        if tensor is None:
            mismatches.append(f"t{i} is not None")
        elif (first := first_position.setdefault(id(tensor), i)) != i:
            mismatches.append(f"t{i} is not t{first}")
        else:
            unique[i] = tensor
    names = ", ".join([f"t{i}" for i in unique])
    mismatches.append(f"not {constant(tensor_guard([*unique.values()]))}({names})")
    # Triton specialises a kernel on whether each pointer is a multiple of 16.
    residues = {i: tensor.data_ptr() % 16 for i, tensor in unique.items()}
    aligned = " | ".join([f"(p{i} - {residue})" if residue else f"p{i}" for i, residue in residues.items()])
    lines = [
        f"if len(tensors) != {len(inputs)}: return None",
        f"{', '.join([f't{i}' for i in range(len(inputs))])}, = tensors",
        f"if {' or '.join(mismatches)}: return None",
        *[f"p{i} = t{i}.data_ptr()" for i in unique],
        f"if ({aligned}) & 15: return None",
    ]
    if device.index is not None:  # Triton and the bare allocator work on the current device
        lines += [
            f"if {constant(current_device_index)}() != {device.index}:",
            f" with {constant(torch.accelerator.device_index)}({device.index}): return replay(tensors)",
        ]
    return lines
