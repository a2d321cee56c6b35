"""Every head with its ignored tokens skipped, over whole tiles and whole chunks of them."""

import math

import pytest
import torch

from liger.core.async_scalar import AsyncScalar
from support.budget import budget
from support.compare import assert_identical, run
from support.table import OPS, RAGGED, to

HEADS = {
    "cross entropy": (OPS["head_skipping"], {}),
    "smoothed": (OPS["head_smoothed"], {}),
    "logp": (OPS["token_logp"], {}),
    "logp, logits kept": (OPS["token_logp"], {"scratch_bytes": None}),
    "statistics": (OPS["token_stats"], {}),
    "log_probs_at": (OPS["log_probs_at"], {}),
    "kl": (OPS["linear_kl_div"], {}),
    "jsd": (OPS["linear_jsd"], {}),
    "top-k": (OPS["topk_kl_div"], {}),
    "adapted": (OPS["head_adapted"], {}),
}


def count_after_waiting(reading, if_arrived=AsyncScalar.if_arrived):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return if_arrived(reading)


@pytest.mark.parametrize(("op", "options"), HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_few_tokens_count(op, options, dtype, device, launches, request, monkeypatch):
    interpreted = device.type == "cpu" and "triton" in request.node.name
    tokens, size = (12, 5) if interpreted else (290, 256)
    inputs = to(op.make((tokens,), 32), device, dtype)
    counted = torch.arange(tokens, device=device) % 4 == 1
    for name in {"target", "labels", "ids"} & inputs.keys():
        inputs[name][~counted] = -100
    ours = op._replace(
        options={**op.options, "skip_ignored": True, "scratch_bytes": budget(inputs, size), **options}
    )
    spoiled = {**inputs, "x": inputs["x"].masked_fill(~counted[:, None], math.nan)}
    expected, counts = ours.check(inputs), []
    for arrived in (lambda _: None, count_after_waiting):
        monkeypatch.setattr(AsyncScalar, "if_arrived", arrived)
        launches.clear()
        torch.use_deterministic_algorithms(True, warn_only=True)  # what is skipped then holds NaN
        try:
            assert_identical(run(ours.ours, spoiled), expected)
        finally:
            torch.use_deterministic_algorithms(False)
        counts.append(launches.total())
    if "triton" in request.node.name:
        assert RAGGED <= launches.keys()
        assert counts[1] < counts[0] or "scratch_bytes" in options


@pytest.mark.gpu
def test_a_reading_is_not_waited_for():
    number = torch.tensor(7, device="cuda")
    count_after_waiting(AsyncScalar(number + 1))  # the first pinned allocation waits
    torch.cuda._sleep(2_000_000_000)
    reading = AsyncScalar(number + 1)
    assert reading.if_arrived() is None
    assert count_after_waiting(reading) == 8
