"""Every kernel compiles for each GPU that we name, and fits it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.offline import WITH_FP8, kernels_in_source

SHARED_MEMORY = {
    "sm80": 99 << 10,
    "sm89": 99 << 10,
    "sm90": 227 << 10,
    "sm100": 99 << 10,
    "sm120": 99 << 10,
    "gfx942": 64 << 10,
}  # the family's least


def offline(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parent / "support" / "offline.py"
    done = subprocess.run(
        [sys.executable, script, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Warning" not in done.stderr or "lengths" in arguments  # transformers has some of its own
    return json.loads(done.stdout)


@pytest.mark.long
def test_a_new_length_compiles_nothing_after_the_first_few(built):
    assert offline(built, "sm90", "lengths") == 0


@pytest.mark.parametrize(
    ("target", "scope"),
    [
        ("sm90", "each kernel"),
        *(pytest.param(name, "variants", marks=pytest.mark.long) for name in SHARED_MEMORY),
    ],
)
@pytest.mark.first
def test_kernels_compile_and_fit(target, scope, built):
    compiled = offline(built, target, scope)
    assert {facts["kernel"] for facts in compiled} == kernels_in_source(target == "sm90", target in WITH_FP8)
    for facts in compiled:
        assert facts["shared"] <= SHARED_MEMORY[target], facts
        assert facts["warps"] <= 16, facts
        if facts["kernel"] == "_logits_gemm" and facts["warps"] == 4:
            assert facts["shared"] <= 113 << 10, facts  # two programs share a processor
        if "instructions" in facts and scope == "each kernel":  # all in bf16
            assert re.search(r"wgmma\.mma_async|mma\.sync", " ".join(facts["instructions"])), facts
        assert facts["spilled"] <= 256, facts  # bytes a thread: a few registers, never a tile


#: How each card's GEMMs load their operands, and multiply them.
INSTRUCTIONS = {
    "sm80": (r"cp\.async\.cg", r"mma\.sync"),
    "sm89": (r"cp\.async\.cg", r"mma\.sync"),
    "sm120": (r"cp\.async\.bulk\.tensor", r"mma\.sync"),
    "gfx942": (r"(buffer|global)_load_dwordx4", "v_mfma"),
}


@pytest.mark.parametrize("target", INSTRUCTIONS)
def test_gemms_use_wide_loads_and_tensor_cores(target, built):
    compiled = offline(built, target, "gemms")
    assert [facts["kernel"] for facts in compiled] == ["_grouped_gemm", "_grouped_outer"] * 2
    for facts in compiled:
        found = " ".join(facts["instructions"])
        assert all(re.search(pattern, found) for pattern in INSTRUCTIONS[target]), facts
        assert not re.search(r"ld\.global\S*\.b16|load_u?short", found), facts
        assert facts["shared"] <= SHARED_MEMORY[target], facts
        assert facts["spilled"] <= 256, facts
    for facts in compiled[:3]:  # the last one reads its result, to add to it
        assert not re.search(r"ld\.global\S*\.v4", " ".join(facts["instructions"])), facts


@pytest.mark.parametrize(
    "target",
    [name if name == "sm80" else pytest.param(name, marks=pytest.mark.long) for name in INSTRUCTIONS],
)
def test_low_rank_gemms_use_wide_loads_and_tensor_cores(target, built):
    """Their loads are the same on every card, so one card stands for the others in a short run."""
    gemms = [facts for facts in offline(built, target, "low rank") if "instructions" in facts]
    assert {facts["kernel"] for facts in gemms} == {"_contract", "_expand"}
    for facts in gemms:
        found = " ".join(facts["instructions"])
        assert re.search(r"cp\.async\.cg|ld\.global\S*\.v4|load_dwordx4", found), facts
        assert re.search(INSTRUCTIONS[target][1], found), facts
        assert facts["shared"] <= SHARED_MEMORY[target], facts
