"""The examples run from end to end, on small models in a folder."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.models import small, tokenizer

EXAMPLES = Path(__file__).parent.parent / "examples"


def save_model(folder, **changes):
    tokenizer().save_pretrained(folder)
    small("llama", **changes).save_pretrained(folder)
    return folder


@pytest.fixture
def run(built, tmp_path):
    def run(script, *args, launcher=()):
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment.update(LOCAL_KERNELS=f"org/liger={built}", HF_HUB_OFFLINE="1")
        if torch.cuda.is_available():  # there transformers would download Hub kernels of its own
            environment.update(USE_HUB_KERNELS="NO")
        command = [sys.executable, *launcher, EXAMPLES / script, *map(str, args)]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_the_demo_follows_the_stock_curve(run, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Saved on Windows, and too short for every step.\r\n" * 3, encoding="utf-8-sig")
    options = ("--steps", 8, "--length", 16, "--dtype", "float32", "--learning-rate", 3e-3, "--out", tmp_path)
    done = run("finetune.py", "--model", save_model(tmp_path / "model"), "--text", text, *options)
    assert done.returncode == 0, done.stderr
    backend = "Triton (cuda)" if torch.cuda.is_available() else "plain PyTorch (cpu)"
    assert f"liger on {backend}: 2 planned layers, the fused head, no padding" in done.stderr
    runs = json.loads((tmp_path / "demo.json").read_text())["runs"]
    assert runs["liger"]["losses"] == pytest.approx(runs["stock"]["losses"], rel=1e-4)
    assert runs["liger"]["losses"][-1] < runs["liger"]["losses"][0]
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_demo_names_a_text_that_it_cannot_read(run, tmp_path):
    (tmp_path / "text.txt").write_text("text", encoding="utf-16")
    done = run("finetune.py", "--text", tmp_path / "text.txt")
    assert done.returncode == 1
    assert "text.txt is not UTF-8" in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("options", [(), ("--top-k", 16)], ids=["with the teacher", "stored"])
def test_distillation_brings_the_student_closer(options, run, tmp_path):
    teacher, student = save_model(tmp_path / "teacher", hidden_size=48), save_model(tmp_path / "student")
    done = run("distil.py", "--teacher", teacher, "--student", student, "--length", 16, *options)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"held-out KL \w+: (\S+)", done.stdout))
    assert after < before


@pytest.mark.long
def test_tensor_parallel_training_lowers_the_loss(run, tmp_path, monkeypatch):
    if torch.cuda.device_count() == 1:  # two ranks cannot share it
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2".split()
    options = ("--model", save_model(tmp_path), "--steps", 20, "--learning-rate", 1e-2)
    done = run("tensor_parallel.py", *options, launcher=launcher)
    assert done.returncode == 0, done.stderr
    assert "13 swapped, 0 left" in done.stdout
    assert "liger cannot fuse" not in done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert max(losses[-5:]) < losses[0] - 0.5


@pytest.mark.parametrize("script", ["dpo.py", "grpo.py"])
@pytest.mark.long
def test_post_training_takes_its_steps(script, run, tmp_path):
    done = run(script, "--model", save_model(tmp_path / "model"), "--steps", 2)
    assert done.returncode == 0, done.stderr
    assert "2 planned layers, the fused head" in done.stderr
    summary = r"liger on .*|  faster: .*|  liger.report.trainer. has the details"
    assert "liger" not in re.sub(summary, "", done.stderr)
    norms = [float(norm) for norm in re.findall(r"'grad_norm': '?([^,']+)", done.stdout)]
    assert len(norms) == 2
    assert max(norms) > 0


@pytest.mark.gpu
def test_a_captured_step_trains(run, tmp_path):
    options = ("--steps", 40, "--length", 64, "--learning-rate", 1e-2)
    done = run("cuda_graph.py", "--model", save_model(tmp_path / "model"), *options)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert len(set(losses)) > 20
    assert sum(losses[-10:]) / 10 < losses[0] - 0.5
