"""Variable-length attention, and the sequences that are read from a mask."""

import pytest
import torch

from liger.blocks.packing import Packing
from liger.ops.attention import op as attention


def exact(q, k, v, bounds, window):
    token = torch.arange(len(q), device=q.device)
    sequence, distance = torch.bucketize(token, bounds, right=True), token[:, None] - token
    visible = (sequence[:, None] == sequence) & (distance >= 0) & (distance <= (window or len(q)))
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = (0.3 * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("head_size", [16, 80, 256])
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "offset"])
def test_against_float64(window, head_size, offset):
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    bounds = torch.tensor([0, 1, 131, 131, 150, 150, 150], dtype=torch.int32, device=device)
    packed = 0.5 * torch.randn(150, 8 * head_size + offset, device=device, dtype=dtype)
    xs = packed[:, offset:].unflatten(1, (8, head_size)).split((4, 2, 2), 1)
    dy, settings = torch.randn_like(xs[0]), attention.AttentionSettings(0.3, window, 256)
    assert attention.serves(dy.device, dtype, head_size)
    results = attention.forward(*xs, bounds, settings)
    found = [results[0], *attention.backward(dy, *xs, results, bounds, settings)]

    def in_pytorch(dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in xs]
        y = exact(*leaves, bounds, window)
        return [y, *torch.autograd.grad(y, leaves, dy.to(dtype))]

    for ours, eager, truth in zip(found, in_pytorch(dtype), in_pytorch(torch.float64)):
        assert (ours - truth).norm() <= 1.5 * (eager - truth).norm() + 1e-6 * truth.norm()


ROWS, COLUMNS = torch.arange(6)[:, None], torch.arange(6)
CAUSAL = COLUMNS <= ROWS
MASKS = {
    "no padding": ("111111", CAUSAL, [0, 6], None),
    "on the right": ("111100", CAUSAL, [0, 4], None),
    "on the left": ("001111", CAUSAL, [0, 4], None),
    "a window": ("011111", CAUSAL & (ROWS - COLUMNS < 3), [0, 5], 2),
    "a window that no sequence fills": ("111000", CAUSAL & (ROWS - COLUMNS < 3), [0, 3], None),
    "packed or chunked": ("111110", CAUSAL & (ROWS // 2 == COLUMNS // 2), [0, 2, 4, 5], None),
    "a hole": ("110111", CAUSAL, None, None),
    "a prefix that sees ahead": ("111111", CAUSAL | (COLUMNS < 2), None, None),
    "a first token that all see": ("111111", CAUSAL & ((ROWS - COLUMNS < 2) | (COLUMNS == 0)), None, None),
    "two windows": ("111111", CAUSAL & (ROWS - COLUMNS < torch.where(ROWS < 4, 3, 2)), None, None),
    "a token that sees nothing": ("111111", CAUSAL & (ROWS != 0), None, None),
}


@pytest.mark.parametrize(("real", "pattern", "bounds", "window"), MASKS.values(), ids=MASKS)
def test_the_sequences_of_a_mask(real, pattern, bounds, window):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    real = torch.tensor([[digit == "1" for digit in real]])
    found = Packing(real, device, 8).sequences((pattern & real)[None, None].to(device), device)
    if bounds is None:
        assert found is None
    else:
        assert (found.bounds.unique().tolist(), found.window) == ([*bounds, 8], window)
