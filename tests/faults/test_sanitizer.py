"""No kernel touches memory outside its tensors, by `compute-sanitizer`'s memcheck."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from support.fp8 import HAS_FP8
from support.offline import kernels_in_source

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.first,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
SHARES = 4


def watched(*arguments):
    """With the caching allocator off, each tensor is an allocation of its own, with its own bounds."""
    root = Path(__file__).parents[2]
    path = os.pathsep.join([str(root / "tests"), str(root / "torch-ext"), os.environ.get("PYTHONPATH", "")])
    program = (sys.executable, "-m", "support.odd_sizes", *map(str, arguments))
    ours = ("--kernel-name", "regex=^(_[a-z]|over_rows)")
    done = subprocess.run(
        ["compute-sanitizer", "--tool", "memcheck", *ours, *program],
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer does not work in this sandbox")
    return done.stdout


def test_a_read_past_the_end_is_reported():
    assert "Invalid __global__ read" in watched()


def test_nothing_is_reported_at_odd_sizes():
    from liger.core.kernels.launch import hardware

    with ThreadPoolExecutor(SHARES) as threads:
        reports = list(threads.map(watched, range(SHARES), [SHARES] * SHARES))
    launched = set()
    for report in reports:
        assert "ERROR SUMMARY: 0 errors" in report, report[:4000]
        found = re.search("^launched (.*)", report, re.MULTILINE)
        assert found, report[-4000:]
        launched.update(found[1].split())
    assert launched == kernels_in_source(hardware(torch.device("cuda")).hopper, HAS_FP8)
