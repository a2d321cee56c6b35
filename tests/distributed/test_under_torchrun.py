import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
GPUS = min(torch.cuda.device_count(), 2)


def torchrun(ranks, *arguments, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*command, f"--nproc-per-node={ranks}", *arguments],
        env={**os.environ, **environment}, capture_output=True, text=True, timeout=900,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(
    ("ranks", "environment"),
    [
        pytest.param(2, {"CUDA_VISIBLE_DEVICES": ""}, id="two processes on the CPU"),
        pytest.param(GPUS, {}, id="one or two GPUs", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.first
def test_the_ops_and_the_engines(ranks, environment, request):
    files = (HERE / "ops.py", HERE / "engines.py")
    # Where a GPU runs the kernels, the interpreter need not work.
    chosen = ("-k", "not triton") if GPUS and environment else ()
    chosen += ("--long",) if request.config.getoption("long") else ()
    output = torchrun(ranks, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *chosen, *files, **environment)
    assert output.count(" passed") == ranks


@pytest.mark.gpu
@pytest.mark.first
def test_two_ranks_that_may_share_a_gpu():
    tests = [
        f"{HERE / 'engines.py'}::test_{name}"
        for name in ("ranks_whose_padding_differs", "trainer_under_accelerate")
    ]
    assert torchrun(2, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests).count(" passed") == 2
