"""What a user gets from a release on the stand-in Hub."""

import json
import re
import sys
import types
from pathlib import Path

import kernels
import pytest
import torch
from huggingface_hub import constants
from kernels._internals.cli import main


def load(**which):
    return kernels.get_kernel("org/liger", trust_remote_code=True, **which)


@pytest.fixture
def release(hub, checkout, built):
    checkout.make("publish", "REPO=org/liger", f"BUILD={built}")
    return hub.repositories["org/liger"]


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the `kernels` command. Returns its output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kernels", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


def pretend(backend, patch):
    """Make torch look as the loader expects its build for `backend` to look."""
    for name, version in {"cuda": "13.0", "rocm": "7.0.0", "xpu": "20250301"}.items():
        patch.setattr(torch.version, name, version if backend == name else None, raising=False)
    patch.setattr(torch.version, "hip", torch.version.rocm)
    patch.setattr(torch.backends.mps, "is_available", lambda: backend == "metal")
    if backend == "cann":
        patch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
        ascend = types.SimpleNamespace(get_cann_version=lambda: "8.2")
        patch.setitem(sys.modules, "torch_npu.utils.collect_env", ascend)


def test_a_new_user_loads_by_version_compiles_nothing_and_trains(hub, checkout, each_build, user, trains):
    checkout.make("publish", "REPO=org/liger", f"BUILD={each_build}")
    script = f"""
import os, sys, torch
before = set(sys.modules)
import kernels
liger = kernels.get_kernel("org/liger", version=1, trust_remote_code=True)
assert liger.__file__.startswith(os.environ["HF_HOME"])
compilers = {{"triton", "torch._dynamo", "torch._inductor", liger.__name__ + ".kernels"}}
assert not {{*compilers, "transformers"}} & (set(sys.modules) - before)
assert not torch.cuda.is_initialized()
{trains}
assert not {{"transformers", liger.__name__ + ".kernels"}} & set(sys.modules)
"""
    user(script)
    assert len({*re.findall(r"torch-\w+", " ".join(hub.requests))}) == 1  # no other variant is fetched


def test_offline_the_cache_serves(hub, release, monkeypatch, trains):
    kernels.install_kernel("org/liger", version=1, trust_remote_code=True)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    exec(trains, {"liger": load(version=1)})
    assert not hub.requests


def test_the_loader_picks_the_variant_of_each_back_end(hub, checkout, each_build):
    checkout.make("publish", "REPO=org/liger", f"BUILD={each_build}")
    for backend in ("cann", "cpu", "cuda", "metal", "rocm", "xpu"):
        with pytest.MonkeyPatch.context() as patch:
            pretend(backend, patch)
            variant = kernels.install_kernel("org/liger", version=1, trust_remote_code=True)
        assert variant.name == f"torch-{backend}"
        assert kernels.Metadata.read_from_file(variant / "metadata.json").id.startswith(f"_liger_{backend}_")


def test_a_lock_and_a_revision_outlast_the_next_release(hub, release, checkout, command, tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.kernels.dependencies]\n"org/liger" = 1\n')
    with pytest.raises(ValueError, match="not from a trusted publisher"):
        command("lock", tmp_path)
    hub.trusted.add("org")
    command("lock", tmp_path)
    first = release.resolve("v1")

    checkout.edit("torch-ext/liger/__init__.py", "__all__", "NEWER = True\n__all__")
    checkout.make("build", "publish", "REPO=org/liger")
    locked = kernels.get_locked_kernel("org/liger", lockfile=tmp_path / "kernels.lock")
    assert load(version=1).NEWER
    assert not hasattr(locked, "NEWER")
    assert load(revision=first) is locked


def test_a_changed_file_fails_its_digest(release):
    files = release.files("v1")
    changed = {path: content + b"\n" for path, content in files.items() if path.endswith("/ops/norm/op.py")}
    release.commit("v1", {**files, **changed})
    with pytest.raises(RuntimeError, match=r"(?s)do not match the digest.*ops/norm/op\.py"):
        load(version=1)


def test_kernels_info_describes_the_release(release, command):
    info = json.loads(command("info", "org/liger", "--json"))
    assert (info["name"], info["version"], info["license"]) == ("liger", 1, "Apache-2.0")


def test_the_cards_usage_runs(hub, checkout, built):
    """Under another id than build.toml's, as a fork or the real organisation publishes it."""
    checkout.make("publish", "REPO=team/fast", f"BUILD={built}")
    card = hub.repositories["team/fast"].files("main")["README.md"].decode()
    assert card.startswith("---\nlibrary_name: kernels\nlicense: apache-2.0\n")
    assert not re.search(r"org/liger|\{[{%]", card)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", card, re.DOTALL):
        exec(block, names)
    assert names["x"].grad.any()
    assert all(parameter.grad.any() for parameter in names["model"].parameters())
    assert Path(names["folder"], "benchmarks", "benchmark.py").is_file()


@pytest.mark.long
def test_kernels_benchmark_runs_the_releases_benchmarks(release, user):
    script = """
import sys, torch
from huggingface_hub import snapshot_download
from kernels._internals.cli import main
if not torch.cuda.is_available():
    torch.version.cuda = None  # the command takes its device from torch's build
folder = snapshot_download("org/liger", repo_type="kernel", revision="v1")
sys.argv = ["kernels", "benchmark", folder, "--iterations", "2", "--warmup", "0", "--json"]
main()
"""
    output = user(script)
    results = json.loads(output[output.index("{") :])["results"]
    expected = ("LinearCrossEntropy", "RMSNorm", "Rotary", "SwiGLU")
    assert {r["workload"]: r["verified"] for r in results} == {f"{name}.step": True for name in expected}
