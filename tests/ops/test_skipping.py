"""Every head but cross entropy with its ignored tokens skipped, over whole tiles and whole chunks of them."""

import math

import pytest
import torch

from support.budget import budget
from support.compare import assert_identical, run
from support.table import OPS, RAGGED, to

HEADS = {
    "logp": (OPS["token_logp"], {}),
    "logp, logits kept": (OPS["token_logp"], {"scratch_bytes": None}),
    "statistics": (OPS["token_stats"], {}),
    "log_probs_at": (OPS["log_probs_at"], {}),
    "kl": (OPS["linear_kl_div"], {}),
    "jsd": (OPS["linear_jsd"], {}),
    "top-k": (OPS["topk_kl_div"], {}),
    "adapted": (OPS["head_adapted"], {}),
}


@pytest.mark.parametrize(("op", "options"), HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_few_tokens_count(op, options, dtype, device, launches, request):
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
    torch.use_deterministic_algorithms(True, warn_only=True)  # what is skipped then holds NaN
    try:
        results = run(ours.ours, spoiled)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_identical(results, ours.check(inputs))
    assert "reference" in request.node.name or RAGGED <= launches.keys()
