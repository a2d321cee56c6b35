"""Inputs for the tests of an LM head with labels."""

import pytest
import torch

from support.table import head_inputs, to

# On Hopper, bf16 computes the loss in the GEMM's epilogue. Other dtypes take a separate pass over the logits.
both_routes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bfloat16", "float32"])


def make(device, dtype, tokens=9, width=32, vocabulary=300):
    return to(head_inputs((tokens,), width, vocabulary), device, dtype)


def on_hopper(device):
    return device.type == "cpu" or torch.cuda.get_device_capability(device)[0] == 9


def with_logits(bias, target, device, dtype):
    """A head whose logits are `bias`, give or take 0.1."""
    inputs = head_inputs((len(target),), 32, len(bias))
    return to(
        {**inputs, "x": 0.05 * inputs["x"], "bias": bias, "target": torch.tensor(target)}, device, dtype
    )


def spike(value, rest=0.0, size=300):
    """Logits that all equal `rest`, except the last, which is `value`."""
    return torch.cat((torch.full((size - 1,), rest), torch.tensor([value])))


EXTREMES = {
    "all -inf but the last": (spike(0.0, -float("inf"), 9000), [8999, 8999]),
    "the label at -inf": (spike(-float("inf")), [299, 4]),
    "logits of 10000": (spike(1e4, -1e4), [299, 0]),
    "a loss of 200": (spike(200.0), [299, 5, -100, 256]),
    "a loss just inside the headroom": (spike(49.0), [1, 299]),
    "a loss just outside it": (spike(51.0), [1, 299]),
    "log-probabilities below -104": (spike(0.0, -120.0), [299, 7]),
}
