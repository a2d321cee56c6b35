"""Each way of getting the package gives one that trains."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import kernels
import pytest
import torch

import liger
from support import formulas
from support.models import assert_same_step, count_launches, pair, step

ROOT = Path(__file__).parent.parent

TRAINS = """
import torch
x = torch.ones(2, 8, requires_grad=True)
loss = liger.functional.linear_cross_entropy(liger.functional.rms_norm(x), torch.eye(8), torch.tensor([1, 2]))
loss.backward()
assert abs(loss.item() - 2.0794) < 1e-3 and x.grad.any()
"""


def python(script, *args, **environment):
    """Runs in another folder and outside the interpreter, as a user's process does."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run(
        [sys.executable, "-c", script, *args], env={**inherited, **environment}, cwd="/", check=True
    )


def test_a_variant_for_each_back_end(built):
    for backend in ("cpu", "cuda", "rocm", "xpu"):
        metadata = json.loads((built / f"torch-{backend}" / "metadata.json").read_text())
        assert (metadata["name"], metadata["version"], metadata["backend"]) == ("liger", 1, {"type": backend})
        assert (built / f"torch-{backend}" / "kernels" / "norm.py").is_file()


def test_a_loaded_build_trains_a_model(built, triton_device, launches):
    loaded = kernels.get_local_kernel(built)
    assert loaded.__all__ == liger.__all__
    stock, model = pair("llama", triton_device)
    loaded.apply(model)
    assert_same_step(step(model), step(stock))
    assert count_launches(model, launches) == (5, 2, 2, 1)


def test_a_layer_loads_by_its_name(built, triton_device, launches):
    repository = kernels.LocalLayerRepository(built, layer_name="LigerRMSNorm")
    norm = pair("llama", triton_device)[0].model.norm
    with kernels.use_kernel_mapping({"RMSNorm": {triton_device.type: repository}}, inherit_mapping=False):
        kernels.kernelize(norm, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, use_fallback=False)
    x = torch.randn(3, 32, device=triton_device)
    torch.testing.assert_close(norm(x), formulas.rms_norm(x, norm.weight, norm.variance_epsilon))
    assert launches == {"norm._forward": 1}


def test_get_kernel_by_name_imports_neither_triton_kernels_nor_transformers(built):
    script = f"""
import sys
from kernels import get_kernel
liger = get_kernel("org/liger", version=1)
{TRAINS}
assert "transformers" not in sys.modules and liger.__name__ + ".kernels" not in sys.modules
"""
    python(script, LOCAL_KERNELS=f"org/liger={built}", HF_HUB_OFFLINE="1")


def test_the_cpu_variant_needs_no_triton(built):
    script = f"""
import pathlib, sys
sys.modules["triton"] = None
import kernels
liger = kernels.get_local_kernel(pathlib.Path(sys.argv[1]), backend="cpu")
assert "torch-cpu" in liger.__file__
{TRAINS}
"""
    python(script, built)


@pytest.mark.parametrize("source", ["checkout", "wheel", "git"])
def test_pip_install(source, tmp_path):
    pytest.importorskip("hatchling")
    checkout = tmp_path / "checkout"
    for name in ("torch-ext", "packaging"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, checkout)

    def pip(*args):
        options = ("--quiet", "--no-deps", "--no-index", "--no-build-isolation")
        subprocess.run([sys.executable, "-m", "pip", *args, *options], check=True)

    what = checkout
    if source == "wheel":
        pip("wheel", checkout, "--wheel-dir", tmp_path)
        (what,) = tmp_path.glob("liger-*.whl")
    elif source == "git":
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "test")):
            subprocess.run(["git", *identity, *command], cwd=checkout, check=True)
        what = f"git+{checkout.as_uri()}"
    pip("install", what, "--target", tmp_path / "site")
    python(f"import liger\nassert '/site/' in liger.__file__\n{TRAINS}", PYTHONPATH=str(tmp_path / "site"))


def test_the_package_keeps_the_loaders_rules():
    """Python 3.9's syntax, and no import of itself by name: the loader gives it another."""
    for path in Path(liger.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                assert not any(alias.name.split(".")[0] == "liger" for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level or node.module.split(".")[0] != "liger", path
