"""The remembered launch, and the private APIs of Triton that it rests on."""

import gc
import inspect
import weakref
from types import SimpleNamespace

import pytest
import torch
import triton
from triton import knobs

from liger import functional
from liger.core.kernels import launch, triton_private
from support.compare import assert_identical
from support.interpreter import launch_wrapper


@pytest.fixture
def through_triton(monkeypatch):
    """Weak references to what each launch returned that was not remembered."""
    stock, returned = launch.launch, []

    def noted(*arguments, **options):
        compiled = stock(*arguments, **options)
        returned.append(weakref.ref(compiled))
        return compiled

    monkeypatch.setattr(launch, "launch", noted)
    monkeypatch.setattr(launch, "_compiled", {})
    return returned


def check_swiglu(device, offset=0, dtype=torch.float32):
    gate, up = torch.randn(2 * 64 + offset, device=device).to(dtype)[offset:].view(2, 64)
    torch.testing.assert_close(functional.swiglu(gate, up), torch.nn.functional.silu(gate) * up)


def test_a_repeated_launch_skips_triton_and_is_counted(triton_device, launches, through_triton):
    for _ in range(3):
        check_swiglu(triton_device)
    assert (len(through_triton), launches["glu._glu"]) == (1, 3)


def test_another_alignment_or_dtype_goes_through_triton(triton_device, through_triton):
    for options in ({}, {"offset": 1}, {"dtype": torch.bfloat16}) * 2:
        check_swiglu(triton_device, **options)
    assert len(through_triton) == 3


def test_a_norm_over_a_new_number_of_rows_skips_triton(triton_device, through_triton):
    weight = torch.randn(64, device=triton_device)
    for rows in (1, 16, 37):
        x = torch.randn(rows, 64, device=triton_device)
        expected = torch.nn.functional.rms_norm(x, (64,), weight, 1e-6)
        torch.testing.assert_close(functional.rms_norm(x, weight), expected)
    assert len(through_triton) == 1


@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.bfloat16])
def test_one_launch_sums_the_gradients_of_a_weight_and_its_bias(bias_dtype, triton_device, launches):
    x, dy = torch.randn(2, 9, 40, device=triton_device)
    weight = torch.randn(40, device=triton_device, requires_grad=True)
    bias = torch.zeros_like(weight, dtype=bias_dtype, requires_grad=True)
    found = torch.autograd.grad(functional.layer_norm(x, weight, bias), (weight, bias), dy)
    expected = (dy * torch.nn.functional.layer_norm(x, (40,))).sum(0), dy.sum(0).to(bias_dtype)
    torch.testing.assert_close(found, expected)
    assert launches["tiles._sum_rows"] == 1


def test_the_compiled_kernel_is_kept_alive(triton_device, through_triton):
    check_swiglu(triton_device)
    gc.collect()
    assert [launcher.kernel for launcher, _ in launch._compiled.values()] == [through_triton[0]()]


def test_an_unknown_triton_launches_normally(triton_device, through_triton, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    for _ in range(2):
        check_swiglu(triton_device)
    assert len(through_triton) == 2


@pytest.mark.parametrize("hook", ["launch_enter_hook", "launch_exit_hook"])
def test_a_profilers_hook_sees_every_launch(hook, triton_device, through_triton, monkeypatch):
    x = torch.randn(64, device=triton_device)
    expected = functional.swiglu(x, x)
    monkeypatch.setattr(getattr(knobs.runtime, hook), "calls", [lambda metadata: None])
    assert_identical(functional.swiglu(x, x), expected)
    assert len(through_triton) == 2


def test_this_triton_launches_as_we_do():
    """On a new release, read its launcher and what it specialises on before adding it to the known ones."""
    from triton.compiler import CompiledKernel
    from triton.runtime import JITFunction

    assert ".".join(triton.__version__.split(".")[:2]) in triton_private.KNOWN_RELEASES
    call = (
        "kernel.run(grid_0, grid_1, grid_2, stream, kernel.function, kernel.packed_metadata, "
        "launch_metadata, knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook, "
        "*bound_args.values()) return kernel"
    )
    assert call in " ".join(inspect.getsource(JITFunction.run).split())
    assert "self.metadata.target" in inspect.getsource(CompiledKernel.__init__)
    assert not triton_private.has_launch_hooks()


def compiled_with(wrapper):
    metadata = SimpleNamespace(target=SimpleNamespace(backend="cuda"))
    return SimpleNamespace(run=wrapper, function="function", packed_metadata="metadata", metadata=metadata)


def test_the_compiled_launcher_gets_from_us_what_it_gets_from_tritons_wrapper(monkeypatch):
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=None))
    calls, arguments = [], (16, None, (1, 2))
    wrapper = launch_wrapper(lambda *given: calls.append(given))
    wrapper(1, 2, 3, "stream", "function", "metadata", None, None, None, *arguments)
    ours = triton_private.launcher_of(compiled_with(wrapper))
    ours.run(1, 2, 3, "stream", *ours.handles, *((arguments,) if ours.takes_tuple else arguments))
    assert ours.run is wrapper.launch or not triton.__version__.startswith(("3.6.", "3.9."))
    assert calls[0] == calls[1]


@pytest.mark.parametrize("need", ["global_scratch_size", "profile_scratch_size", "gsan_enabled"])
def test_a_kernel_that_needs_tritons_wrapper_keeps_it(need, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    compiled = compiled_with(launch_wrapper(None, **{need: 1}))
    expected = (compiled.run, ("function", "metadata", None, None, None), compiled, False)
    assert triton_private.launcher_of(compiled) == expected


def test_only_nvidias_launcher_is_known():
    on_amd = SimpleNamespace(metadata=SimpleNamespace(target=SimpleNamespace(backend="hip")))
    assert triton_private.launcher_of(on_amd) is None
