"""The harness of the trainer benchmarks, on tiny models. No test here depends on a measured time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.trainer.longest import last_that_fits
from benchmarks.trainer.runs import ROWS
from benchmarks.trainer.table import check


def test_each_suite_writes_its_figures(built, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment.update(LOCAL_KERNELS=f"org/liger={built}", HF_HUB_OFFLINE="1")
    options = "--tiny --suites trainer trainer-cold trainer-curve --rows lora:stock,ours --steps 2".split()
    command = [sys.executable, "-m", "benchmarks", *options, "--out", tmp_path / "bench.json"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parent.parent, check=True)
    figures = json.loads((tmp_path / "bench.json").read_text())
    for suite, figure in (("trainer", "ms"), ("trainer-cold", "seconds"), ("trainer-curve", "mean_gap")):
        (row,) = figures[suite].values()
        assert figure in row["ours"], row["ours"]
        assert "unpad" in row["ours"]["ran"]
    assert (tmp_path / "trainer.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("loss", "counts"), [(2.001, True), (2.1, False), (float("nan"), False)])
def test_a_time_counts_only_with_the_references_losses(loss, counts):
    figures = {"losses": [loss], "gradient_norms": [1.0], "unchecked": {"ms": 1.0}}
    check(ROWS["lora"], figures, {"losses": [2.0], "gradient_norms": [1.0]})
    assert ("ms" in figures, "error" in figures) == (counts, not counts)


@pytest.mark.parametrize("guess", [0, 5, 17, 18, 99])
def test_the_search_for_the_longest_sequence(guess):
    assert last_that_fits(lambda n: n <= 17, guess, known=4, most=40) == 17
