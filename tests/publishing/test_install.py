"""Each way of installing the package with pip gives one that runs the README's example."""

import os
import re
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytest.importorskip("hatchling")

ROOT = Path(__file__).parents[2]
SHOW_LOSSES = "for entry in trainer.state.log_history[:3]: print('\\nloss', entry['loss'])"


def pip(*arguments, python=sys.executable):
    options = ("--quiet", "--no-index", "--no-build-isolation")
    subprocess.run([python, "-m", "pip", *arguments, *options], check=True)


@pytest.fixture
def wheel(checkout, tmp_path):
    pip("wheel", checkout.path, "--no-deps", "--wheel-dir", tmp_path)
    (path,) = tmp_path.glob("liger-*.whl")
    return path.as_uri()


@pytest.fixture
def git(checkout):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "test")):
        subprocess.run(["git", *identity, *command], cwd=checkout.path, check=True)
    return f"git+file://localhost{checkout.path}"  # without a host, pip 23 takes it for a path after "name @"


def new_environment(folder):
    """Its interpreter. It borrows our dependencies, which pip checks against those that liger declares."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")
    return folder / "bin" / "python"


def sources(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("liger/**/*.py")}


def test_a_checkout_a_wheel_and_git_install_the_sources(checkout, wheel, git, tmp_path):
    expected = {
        **sources(ROOT / "torch-ext"),
        Path("liger/_ops.py"): (ROOT / "packaging/_ops.py").read_bytes(),
    }
    for name, source in {"folder": checkout.path, "wheel": wheel, "git": git}.items():
        pip("install", source, "--no-deps", "--no-compile", "--target", tmp_path / name)
        assert sources(tmp_path / name) == expected, name


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_a_newcomer_trains_a_model(source, request, tmp_path):
    from support import manual

    python = new_environment(tmp_path / "environment")
    pip("install", f"liger[transformers] @ {request.getfixturevalue(source)}", "--no-compile", python=python)
    assert list(tmp_path.glob("environment/lib/*/site-packages/liger/__init__.py"))

    manual.save_stand_ins(tmp_path / "empty")
    example = next(block.text for block in manual.blocks(ROOT / "README.md") if block.language == "python")
    ours = ("TRITON_INTERPRET", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in ours}
    printed = subprocess.check_output(
        [python, "-W", "error:liger", "-c", example + SHOW_LOSSES],
        env=environment,
        cwd=tmp_path / "empty",
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert re.search(r"liger on .*: 2 planned layers, the fused head, no padding", printed)
    assert "  left (" not in printed
    first, second, third = map(float, re.findall(r"^loss (\S+)", printed, re.MULTILINE))
    assert first > second > third
