"""What `import liger_kernel` gives, here and in the processes that a program starts."""

import importlib
import importlib.metadata
import importlib.util
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from packaging.version import Version
from transformers.utils import import_utils

import liger
from liger import __main__ as launcher
from liger.integrations.stand_in import absent, models, table
from support import differences
from support.replacement import replaced, without_liger_kernel

GUIDE = (Path(__file__).parents[2] / "docs" / "liger-kernel.md").read_text(encoding="utf-8")


def test_it_is_never_implicit():
    with without_liger_kernel():
        assert "stand-in" not in importlib.util.find_spec("liger_kernel").origin
        liger.replace_liger_kernel()
        path = list(sys.path)
        liger.replace_liger_kernel()
        assert sys.path == path
        from liger_kernel.transformers import LigerRMSNorm

        assert LigerRMSNorm is liger.nn.LigerRMSNorm


def test_it_refuses_to_follow_the_real_package():
    with without_liger_kernel():
        importlib.import_module("liger_kernel")
        path = list(sys.path)
        with pytest.raises(RuntimeError, match=r"already been imported.*python -m liger"):
            liger.replace_liger_kernel()
        assert sys.path == path


def test_it_passes_the_checks_of_the_package_and_its_version(monkeypatch):
    check = import_utils.is_liger_kernel_available
    check.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(import_utils, "_is_package_available", lambda *_, **__: (False, "N/A"))
        assert not check()
    with replaced():
        import liger_kernel

        assert check()
        assert importlib.import_module("trl.import_utils").is_liger_kernel_available()
        assert importlib.metadata.version("liger-kernel") == liger_kernel.__version__
        served = Version(liger_kernel.__version__)
    assert served.local
    assert served.public == importlib.metadata.version("liger-kernel")


def test_each_path_and_name_is_one_of_liger_kernels():
    """But for packages, which here have all the names of their modules."""
    home = Path(importlib.util.find_spec("liger_kernel").origin).parent
    for path, names in table.PATHS.items():
        file = home.joinpath(*path.split("."))
        if not file.is_dir():
            assert names.keys() <= set(re.findall(r"\w+", file.with_suffix(".py").read_text("utf-8"))), path
    with replaced():
        for path, names in table.PATHS.items():
            module = importlib.import_module(f"liger_kernel.{path}".rstrip("."))
            assert all(getattr(module, name) is value for name, value in names.items())


def test_each_of_its_classes_is_here_or_in_the_guide():
    real = importlib.metadata.distribution("liger_kernel")
    lacking = set()
    for package in ("ops", "transformers", "chunked_loss"):
        for file in Path(real.locate_file(f"liger_kernel/{package}")).glob("*.py"):
            for name in re.findall(r"^class (Liger\w+)", file.read_text("utf-8"), re.MULTILINE):
                if name not in table.PATHS.get(f"{package}.{file.stem}", ()):
                    lacking.add(absent.kind_of(f"liger_kernel.{package}.{file.stem}.{name}"))
    assert lacking
    assert absent.KINDS[-1] not in lacking  # which takes whatever is left
    assert [kind.what for kind in absent.KINDS if f"| {kind.what} |" not in GUIDE] == []


def test_each_known_failure_of_liger_kernels_tests_has_a_row_in_the_guide():
    assert [row for row in differences.ROWS if f"\n| {row} |" not in GUIDE] == []
    case = "test/transformers/test_jsd.py::test_correctness[dtype0]"
    assert differences.row_of(case, differences.ONLY_THE_DTYPE) == "losses"
    assert differences.row_of(case, "AssertionError: Number of mismatched elements: 1") is None


@pytest.mark.parametrize(
    ("statement", "instead"),
    [
        ("import liger_kernel.ops.experimental.mm_int8int2", "torchao"),
        ("from liger_kernel.ops.rms_norm import rms_norm_forward", "liger.functional"),
        ("from liger_kernel.transformers.model.llama import lce_forward", "liger.apply"),
        ("import liger_kernel.megatron", "liger.functional"),
    ],
)
def test_a_name_that_we_lack_says_what_to_use(statement, instead, stand_in):
    with pytest.raises(ImportError, match=rf"liger stands in .* lacks liger_kernel\..* Use .*{instead}"):
        exec(statement)


def test_its_modules_behave_as_any_do(stand_in):
    import liger_kernel

    module = liger_kernel.transformers.functional  # without an import of its own
    assert not hasattr(module, "liger_no_such_op")
    assert getattr(module, "__wrapped__", None) is None
    assert pkgutil.resolve_name("liger_kernel.ops.swiglu:LigerSiLUMulFunction").apply
    assert pickle.loads(pickle.dumps(liger_kernel.transformers.LigerRMSNorm(4))).weight.shape == (4,)
    names = {}
    exec("from liger_kernel.chunked_loss import *", names)
    assert names["LigerFusedLinearDPOLoss"] is liger.nn.LigerFusedLinearDPOLoss
    module.liger_swiglu = None  # a framework's patch stays out of `liger`
    assert liger.nn.functional.liger_swiglu is not None


def test_its_functions_and_classes_behave_as_any_do(stand_in):
    names = {}
    exec("from liger_kernel.transformers import *; from liger_kernel.chunked_loss import *", names)
    for name in ("apply_liger_kernel_to_llama", "LigerSiLUMulFunction", "LigerFusedLinearDPOFunction"):
        assert pickle.loads(pickle.dumps(names[name])) is names[name]
    assert importlib.util.find_spec("liger_kernel.transformers.fsdp") is None
    assert importlib.util.find_spec("liger_kernel.transformers.rope") is not None
    with pytest.raises(TypeError, match="Mine overrides forward, which liger's LigerSiLUMulFunction never"):
        type("Mine", (names["LigerSiLUMulFunction"],), {"forward": None})


def test_its_families_are_liger_kernels():
    theirs = importlib.import_module("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN
    assert {function.__name__ for function in theirs.values()} == {
        f"apply_liger_kernel_to_{family}" for family in models.FAMILIES
    }


@pytest.mark.parametrize("has_cache", [True, False], ids=["in the cache", "without a cache"])
def test_its_folder(has_cache, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    cache.mkdir() if has_cache else cache.touch()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with without_liger_kernel():
        os.environ["XDG_CACHE_HOME"], first = str(cache), sys.path[0]
        liger.replace_liger_kernel()
        assert sys.path[:2] == [first, os.environ["PYTHONPATH"].split(os.pathsep)[0]]
        assert Path(sys.path[1]).parent == (cache / "liger" if has_cache else tmp_path)


def test_a_warning_if_an_older_trl_has_found_no_package(monkeypatch):
    monkeypatch.setattr(importlib.import_module("trl.import_utils"), "is_liger_kernel_available", bool)
    with without_liger_kernel(), pytest.warns(UserWarning, match="before importing TRL"):
        liger.replace_liger_kernel()


@pytest.mark.parametrize(
    ("typed", "run"),
    [
        ("-m liger train.py --help -m", "python train.py --help -m"),
        ("-u -W error -m liger -m train x", "python -u -W error -m train x"),
        ("-Bum liger train.py", "python -Bu train.py"),
        ("-mliger train.py", "python train.py"),
        ("-m liger --local_rank=1 train.py x", "python train.py --local_rank=1 x"),
        ("-u -m liger train.sh x", "./train.sh x"),
        ("-m liger a-command x", "bin/a-command x"),
    ],
)
def test_the_launchers_forms(typed, run, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    for name in ("train.py", "train.sh", "bin/a-command"):
        (tmp_path / name).touch(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "bin")
    arguments = typed.partition("liger")[2].split()
    monkeypatch.setattr(sys, "orig_argv", ["python", *typed.split()])
    monkeypatch.setattr(sys, "argv", ["__main__.py", *arguments])
    assert launcher.command_for(arguments) == [sys.executable if w == "python" else w for w in run.split()]


@pytest.mark.parametrize("arguments", [[], ["-m"], ["--fast", "train.py"], ["no-such-script.py"]])
def test_the_launcher_explains_itself(arguments):
    with pytest.raises(SystemExit, match="usage: python -m liger"):
        launcher.main(arguments)


WORKER = """
import importlib.metadata, multiprocessing, os, sys
import beside

def show(who):
    version = importlib.metadata.version("liger-kernel")
    from liger_kernel.transformers import LigerRMSNorm
    print(who, version, LigerRMSNorm.__module__, flush=True)

if __name__ == "__main__":
    assert "torch" not in sys.modules and sys.path[0] == os.path.dirname(__file__)
    show("script")
    worker = multiprocessing.get_context("spawn").Process(target=show, args=["spawned"])
    worker.start()
    worker.join()
    sys.exit(int(sys.argv[1]))
"""
TORCHRUN = ["torch.distributed.run", "--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
TORCHRUN += ["--local-addr=127.0.0.1"]
ACCELERATE = ["accelerate.commands.launch", "--cpu", "--num_processes=1"]


@pytest.mark.parametrize(
    ("start", "status"),
    [
        pytest.param(["liger"], 3, id="alone"),
        pytest.param(["liger", "-m", *TORCHRUN], 0, id="around torchrun", marks=pytest.mark.long),
        pytest.param([*TORCHRUN, "-m", "liger"], 0, id="under torchrun", marks=pytest.mark.long),
        pytest.param(["liger", "-m", *ACCELERATE], 0, id="around accelerate", marks=pytest.mark.long),
        pytest.param([*ACCELERATE, "-m", "liger"], 0, id="under accelerate", marks=pytest.mark.long),
    ],
)
def test_the_launcher_reaches_new_processes(start, status, built, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text(WORKER)
    (tmp_path / "project" / "beside.py").touch()
    done = subprocess.run(
        [sys.executable, "-m", *start, "project/train.py", str(status)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(built / "torch-cpu"), "XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    assert done.stdout.splitlines() == [f"{who} 0.8.7+standin liger.nn.norm" for who in ("script", "spawned")]
    assert len(list(tmp_path.glob("liger/stand-in-*"))) == 1  # for a process that starts later


@pytest.mark.long
def test_a_build_from_the_loader_reaches_a_child_that_loads_it_too(built, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    load = f"import kernels, pathlib; liger = kernels.get_local_kernel(pathlib.Path({str(built)!r}))\n"
    child = (
        "import torch; from liger_kernel.transformers import LigerRMSNorm\n"
        f"{load}liger.replace_liger_kernel()\n"
        "assert 'liger_kernel' not in LigerRMSNorm.__module__\n"
        "for kind in (LigerRMSNorm, liger.nn.LigerRMSNorm): print(kind(2, 0)(torch.full((2,), 3.0)).tolist())"
    )
    parent = f"{load}liger.replace_liger_kernel()\nimport subprocess, sys\n"
    parent += f"subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    printed = subprocess.check_output([sys.executable, "-c", parent], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["[1.0, 1.0]"] * 2
