"""`make build` writes what kernel-builder writes, and the loader takes either."""

import ast
import importlib.util
import inspect
import json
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

ROOT = Path(__file__).parents[2]
BACKENDS = ["cann", "cpu", "cuda", "metal", "rocm", "xpu"]
GENERATED = ("_ops.py", "liger/__init__.py")  # the builder has its own text for these


def test_a_variant_for_each_back_end(each_build):
    assert sorted(path.name for path in each_build.glob("torch-*")) == [f"torch-{name}" for name in BACKENDS]
    for backend in BACKENDS:
        metadata = json.loads((each_build / f"torch-{backend}" / "metadata.json").read_text())
        assert (metadata["name"], metadata["version"], metadata["backend"]) == ("liger", 1, {"type": backend})
        assert "ops/norm/kernel.py" in metadata["digest"]["files"]


def test_build_toml_has_the_edition_that_the_nix_builder_requires(capfd):
    """The loader shares the builder's parser, which warns of any other edition."""
    from kernels._rust import Build

    Build.open(ROOT)
    assert capfd.readouterr().err == ""


def test_the_released_builder_still_refuses_an_edition(tool):
    """Once it does not, `run_builder.without_edition` can go. `built_by_builder` is the build without."""
    done = subprocess.run([tool("kernel-builder"), "check-config", ROOT], capture_output=True, text=True)
    assert "unknown field `edition`" in done.stderr


def test_make_build_gives_the_builders_layout_and_metadata(built, built_by_builder):
    def comparable(path):
        if path.name != "metadata.json":
            return None if path.as_posix().endswith(GENERATED) else path.read_bytes()
        metadata = json.loads(path.read_text())
        metadata["id"] = metadata["id"].rpartition("_")[0]  # the rest tells builds apart
        metadata["digest"]["files"].update(dict.fromkeys(GENERATED))
        return metadata

    ours, theirs = (
        {p.relative_to(build): comparable(p) for p in build.rglob("*") if p.is_file() and p.suffix != ".pyc"}
        for build in (built, built_by_builder)
    )
    assert ours.keys() == theirs.keys()
    assert [path for path in ours if ours[path] != theirs[path]] == []


def test_two_builds_train_side_by_side(built, built_by_builder, triton_device, launches):
    builds = [kernels.get_local_kernel(build) for build in (built, built_by_builder)]
    assert len({build._ops.add_op_namespace_prefix("op") for build in builds}) == 2
    x = torch.randn(3, 32, device=triton_device, requires_grad=True)
    ours = x
    with torch.device(triton_device):  # under a mode the calls go through the registered ops
        for build in builds:
            ours = build.functional.rms_norm(ours).exp()
    stock = formulas.rms_norm(formulas.rms_norm(x).exp()).exp()
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), x) for y in (ours, stock)), rtol=1e-4, atol=1e-4
    )
    assert launches["norm._forward"] == 2


def test_a_loaded_build_trains_a_model(each_build, triton_device, launches):
    loaded = kernels.get_local_kernel(each_build)
    assert loaded.__all__ == liger.__all__
    stock, model = pair("llama", triton_device)
    loaded.apply(model)
    assert_same_step(step(model), step(stock))
    assert count_launches(model, launches) == (5, 2, 2, 1)


def test_a_layer_loads_by_its_name(each_build, triton_device, launches):
    repository = kernels.LocalLayerRepository(each_build, layer_name="LigerRMSNorm")
    norm = pair("llama", triton_device)[0].model.norm
    with kernels.use_kernel_mapping({"RMSNorm": {triton_device.type: repository}}, inherit_mapping=False):
        kernels.kernelize(norm, mode=kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE, use_fallback=False)
    x = torch.randn(3, 32, device=triton_device)
    torch.testing.assert_close(norm(x), formulas.rms_norm(x, norm.weight, norm.variance_epsilon))
    assert launches == {"norm._forward": 1}


@pytest.mark.parametrize(
    "name", [n for n in liger.layers.__all__ if inspect.isclass(getattr(liger.layers, n))]
)
def test_each_layer_passes_the_loaders_checks(name, each_build):
    """No constructor, no other members, and fit for training under compile. `tests/models` has the hosts."""

    @kernels.use_kernel_forward_from_hub(name)
    class Host(torch.nn.Module):
        forward = getattr(liger.layers, name).forward

    repository = kernels.LocalLayerRepository(each_build, layer_name=name)
    mode = kernels.Mode.TRAINING | kernels.Mode.TORCH_COMPILE
    with kernels.use_kernel_mapping({name: {"cpu": repository}}, inherit_mapping=False):
        host = kernels.kernelize(Host(), mode=mode, device="cpu", use_fallback=False)
    assert host.forward.__func__ is repository.load().forward is not Host.forward


def test_the_cpu_variant_needs_no_triton(each_build, user, trains):
    script = f"""
import pathlib, sys
sys.modules["triton"] = None
import kernels
liger = kernels.get_local_kernel(pathlib.Path(sys.argv[1]), backend="cpu")
assert "torch-cpu" in liger.__file__
{trains}
"""
    user(script, each_build)


def test_an_old_loader_can_import_a_variant(built, trains):
    """It looks only in the folder that is named after the package."""
    spec = importlib.util.spec_from_file_location(
        "liger_of_old", built / "torch-cpu" / "liger" / "__init__.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert module.__all__ == liger.__all__
    exec(trains, {"liger": module})


def test_kernels_ci_runs_on_what_the_builders_ci_test_provides(built_by_builder, user, tmp_path):
    shutil.copytree(ROOT / "tests", tmp_path / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "build.toml", tmp_path)
    script = """
import sys, pytest
sys.modules.update(dict.fromkeys(["transformers", "accelerate", "peft", "liger_kernel", "matplotlib"]))
sys.exit(pytest.main([sys.argv[1], "-m", "kernels_ci", "-p", "no:cacheprovider"]))
"""
    build = {
        "PYTHONPATH": str(built_by_builder / "torch-cpu"),
        "LOCAL_KERNELS": f"org/liger={built_by_builder}",
    }
    assert " passed" in user(script, tmp_path / "tests", **build)


def test_the_package_keeps_the_loaders_rules():
    """Python 3.9's syntax, and no import of itself by name: the loader gives it another."""
    for path in Path(liger.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                assert not any(alias.name.split(".")[0] == "liger" for alias in node.names), path
            elif isinstance(node, ast.ImportFrom):
                assert node.level or node.module.split(".")[0] != "liger", path
