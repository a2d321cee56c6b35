"""The builds, the stand-in Hub, and the two people at its ends: a maintainer and a user."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from support.hub import TOKEN, Hub

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def tool():
    """Finds a program that `make tools` installs."""

    def find(name):
        for folder in ("bin", "checkers/bin"):
            if (path := ROOT / ".tools" / folder / name).exists():
                return path
        missing = pytest.fail if os.environ.get("LIGER_REQUIRE_TOOLS") else pytest.skip
        missing(f"needs {name}: run `make tools`")

    return find


@pytest.fixture(scope="session")
def built_by_builder(tool, tmp_path_factory):
    """A folder with what `make release-build` writes."""
    out, script = tmp_path_factory.mktemp("release-build"), ROOT / "packaging" / "run_builder.py"
    subprocess.run([sys.executable, script, tool("kernel-builder"), "--out", out], check=True)
    return out


@pytest.fixture(params=["built", "built_by_builder"])
def each_build(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty Hub. This process and its children know no other, and have an empty cache and no token."""
    home = tmp_path / "hf-home"
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING")) or "KERNELS" in name:
            monkeypatch.delenv(name)
    with Hub() as server:
        for name, value in {"HF_ENDPOINT": server.url, "HF_HOME": home, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, str(value))
        # In this process the library has read the environment already.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "AGENT_HARNESSES_PATH": str(home / "harnesses.json"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server


class Checkout:
    """A maintainer's copy of the project, to edit and to run make in."""

    def __init__(self, path):
        self.path = path
        for name in ("torch-ext", "packaging", "benchmarks"):
            shutil.copytree(ROOT / name, path / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in (
            "Makefile",
            "build.toml",
            "pyproject.toml",
            "CARD.md",
            "README.md",
            "LICENSE",
            ".gitignore",
        ):
            shutil.copy(ROOT / name, path)

    def edit(self, name, old, new):
        text = (self.path / name).read_text(encoding="utf-8")
        assert old in text
        (self.path / name).write_text(text.replace(old, new, 1), encoding="utf-8")

    def make(self, *arguments, token=TOKEN, fails=False):
        """Returns what make printed."""
        # An outer `make test` passes its variables down, and these must not come from the shell either.
        outer = ("MAKEFLAGS", "REPO", "TAG", "DRY_RUN", "TRITON_INTERPRET")
        environment = {name: value for name, value in os.environ.items() if name not in outer}
        done = subprocess.run(
            ["make", "--silent", f"PYTHON={sys.executable}", *arguments],
            cwd=self.path,
            env={**environment, **({"HF_TOKEN": token} if token else {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert bool(done.returncode) == fails, done.stdout
        assert "Traceback" not in done.stdout, done.stdout
        return done.stdout


@pytest.fixture
def checkout(hub, tmp_path):
    return Checkout(tmp_path / "checkout")


@pytest.fixture
def user(hub):
    """Runs a script in a new process, in another folder and outside the interpreter. Returns its output."""

    def run(script, *arguments, **environment):
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        command = [sys.executable, "-c", script, *arguments]
        return subprocess.check_output(command, env={**inherited, **environment}, cwd="/", text=True)

    return run


@pytest.fixture(scope="session")
def trains():
    """Source that takes a step with the module named `liger`, and checks it against plain PyTorch."""
    return """
import torch, torch.nn.functional as F
x, head, labels = torch.randn(2, 8, requires_grad=True), torch.randn(8, 8), torch.tensor([1, 2])
loss = liger.functional.linear_cross_entropy(liger.functional.rms_norm(x), head, labels)
stock = F.cross_entropy(F.linear(F.rms_norm(x, (8,), eps=1e-6), head), labels)
gradients = [torch.autograd.grad(y, x)[0] for y in (loss, stock)]
assert torch.allclose(loss, stock, atol=1e-4) and torch.allclose(*gradients, atol=1e-4)
"""
