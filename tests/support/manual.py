"""Reads the manual's fenced code blocks. As a script, it runs the Python blocks of the given pages."""

import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM
from transformers.utils import kernel_config

from support import models
from support.hub import TOKEN, Hub

ROOT = Path(__file__).parents[2]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

#: For each model that the manual loads from the Hub, the type and config of the tiny model that replaces it.
STAND_INS = {
    "HuggingFaceTB/SmolLM2-135M": ("llama", {"initializer_range": 0.02}),
    "allenai/OLMoE-1B-7B-0924": ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
}


class Block(NamedTuple):
    language: str
    text: str
    line: int  # of the opening fence


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [Block(*found.groups(), text.count("\n", 0, found.start()) + 1) for found in FENCED.finditer(text)]


def save_stand_ins(folder):
    """transformers prefers a local folder to a Hub name, so a script run in `folder` loads these models."""
    for name, (model_type, changes) in STAND_INS.items():
        models.small(model_type, **changes).save_pretrained(folder / name)
        models.tokenizer().save_pretrained(folder / name)


def functions_behind(loss):
    """The Python modules that define the `autograd.Function`s in the graph of `loss`."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {node._forward_cls.__module__ for node in seen if hasattr(node, "_forward_cls")}


def check_model(model):
    """Asserts that the model runs on our ops, and gives the loss of a stock model with the same weights."""
    config = {**model.config.to_dict(), "experts_implementation": "eager"}
    stock = AutoModelForCausalLM.from_config(type(model.config).from_dict(config))
    stock.load_state_dict(model.state_dict())
    ours, theirs = (each.train()(**models.batch("cpu"), use_cache=False).loss for each in (model, stock))
    assert any("liger" in name for name in functions_behind(ours)), "the model does not run on our ops"
    assert not functions_behind(theirs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def run(page):
    """Runs a page as one script. A `text` block after a snippet must match its output, numbers aside."""
    names, found = {"__name__": "__main__"}, blocks(page)
    for block, following in zip(found, [*found[1:], None]):
        if block.language != "python":
            continue
        print(f"{page.name}:{block.line}", flush=True)
        code = compile("\n" * block.line + block.text, str(page), "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, names)
        if following and following.language == "text":
            real, shown = (re.sub(r" +\d+", " 0", text) for text in (printed.getvalue(), following.text))
            assert real == shown, printed.getvalue()
        if "model" in code.co_names:
            check_model(names["model"])


def run_as_a_user(pages, built, folder):
    """Runs the pages on the CPU in a new process, with the package installed and published to a mock Hub."""
    shutil.copytree(ROOT / "torch-ext" / "liger", folder / "liger")
    shutil.copy(ROOT / "packaging" / "_ops.py", folder / "liger")
    save_stand_ins(folder)
    environment = {
        **{
            name: value
            for name, value in os.environ.items()
            if not re.match("HF_|HUGGING|TRITON|.*KERNELS", name)
        },
        "CUDA_VISIBLE_DEVICES": "",
        "XDG_CACHE_HOME": str(folder / "cache"),
        "HF_HOME": str(folder / "hf-home"),
        "HF_TOKEN": TOKEN,
        "PYTHONPATH": str(ROOT / "tests"),
        "no_proxy": "127.0.0.1",
    }
    with Hub() as hub:
        options = {"env": {**environment, "HF_ENDPOINT": hub.url}, "cwd": folder, "text": True}
        publish = [sys.executable, ROOT / "packaging" / "publish.py", "org/liger", "--build", built]
        subprocess.run(publish, check=True, **options)
        command = [sys.executable, "-W", "error:liger", "-m", "support.manual", *pages]
        done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    assert len(done.stdout.splitlines()) == sum(page.read_text("utf-8").count("```py") for page in pages) > 0


if __name__ == "__main__":
    kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES.append("cpu")  # a `KernelConfig` is for accelerators
    torch.manual_seed(0)
    for path in sys.argv[1:]:
        run(Path(path))
