"""Runs each test on the GPU if there is one, and otherwise on Triton's interpreter."""

import fcntl
import gc
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
GPU = torch.cuda.is_available()
# The tests run in parallel processes. The variable reaches NumPy too, in the workers and in all they start.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

if (ROOT / "packaging").is_dir():
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"
        os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # its C++ compiles faster without vectors

    # The source tree has no `_ops.py`: builds add it.
    spec = importlib.util.spec_from_file_location("liger._ops", ROOT / "packaging" / "_ops.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

    from liger.core import bound, dispatch
    from support import interpreter, sampling
    from support import launches as counted

    if not GPU:
        interpreter.mend()
    counted.install()
else:
    # kernel-builder's `ci-test` has a build and no checkout, and lacks what the other tests import.
    runs = ROOT / "tests" / "publishing" / "test_kernels_ci.py"
    collect_ignore = [path for path in (ROOT / "tests").rglob("*") if path not in (runs, runs.parent)]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run every case without a GPU too")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))
    if GPU or config.getoption("long") or not (ROOT / "packaging").is_dir():
        return
    out = {*sampling.left_out(items), *(item for item in items if item.get_closest_marker("long"))}
    config.hook.pytest_deselected(items=list(out))
    items[:] = [item for item in items if item not in out]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a CUDA device")
    # A full garbage collection takes a second with these libraries imported, and each `Trainer` runs some.
    # Frozen objects are never collected, so not on a GPU, where a tensor in a cycle would keep its memory.
    if not GPU:
        gc.collect()
        gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report their frozen objects as leaks at exit


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    torch.manual_seed(0)
    if (ROOT / "packaging").is_dir():
        bound.forget()  # another test may have recorded bound launches on the other back end
        # Keep verdicts cached across tests. That saves probing, and exposes a cache key that misses an input.
        monkeypatch.setattr(sys.modules["liger.integrations.apply"], "forget_shared", lambda: None)
    if GPU and (ROOT / "packaging").is_dir():
        # The default mapping would download other people's kernels. Kernelizing still resets named layers.
        monkeypatch.setattr("transformers.integrations.hub_kernels._KERNEL_MAPPING_CACHE", {})
    precision = torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.fp32_precision, torch.backends.cuda.matmul.fp32_precision = precision  # `Trainer` sets it
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
    if GPU and torch.cuda.memory_reserved() > 1 << 30:  # the other workers need it
        torch.cuda.empty_cache()


@pytest.fixture
def launches():
    """Counts Triton's launches by `op.kernel`, and those of the row kernel by formula and direction."""
    with counted.counting() as counts:
        yield counts


@pytest.fixture
def own_gemm(monkeypatch, triton_device):
    """Makes projections use our GEMM wherever it fuses away a memory pass, however small they are."""
    from liger.ops.gemm import dense_kernel

    if not dense_kernel.hardware(triton_device).hopper:
        pytest.skip("projections run on our GEMM only on Hopper")
    monkeypatch.setattr(dense_kernel, "is_faster", lambda x, widths, inner, rank, passes: passes > 0)


@pytest.fixture
def built_logits(monkeypatch):
    """A list that gets the head's call each time that lazy logits are materialised."""
    from liger.integrations.head.call import HeadCall

    calls, compute = [], HeadCall.compute
    monkeypatch.setattr(HeadCall, "compute", lambda self, finish: calls.append(self) or compute(self, finish))
    return calls


@pytest.fixture
def triton_device():
    """The device on which the Triton kernels run."""
    return torch.device("cuda" if GPU else "cpu")


@pytest.fixture
def reference_device(monkeypatch):
    """The CPU, with the ops on their PyTorch path."""
    monkeypatch.setattr(dispatch, "_INTERPRET", False)
    return torch.device("cpu")


@pytest.fixture(params=["triton", "reference"])
def device(request, launches):
    """Runs the test on each back end. Then asserts that Triton launched kernels only on its own."""
    yield request.getfixturevalue(f"{request.param}_device")
    if request.param == "reference":
        assert not launches
    elif not request.node.get_closest_marker("no_launch"):
        assert launches


@pytest.fixture
def alone(tmp_path_factory):
    """A lock across pytest's workers, so that only one test at a time takes much of the GPU's memory."""
    with open(tmp_path_factory.getbasetemp().parent / "huge.lock", "w") as lock:
        if GPU:
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()  # before the next one starts


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A folder with the variants that `make build` writes."""
    out = tmp_path_factory.mktemp("build")
    subprocess.run([sys.executable, "-S", ROOT / "packaging" / "build_variants.py", "--out", out], check=True)
    return out


@pytest.fixture
def mesh():
    """A process group of one, on the CPU."""
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()
