"""Monkeypatches Triton's interpreter to round and launch like a Hopper GPU, and to run faster."""

import ctypes
import functools
import inspect
from types import SimpleNamespace

import numpy as np
import torch

from support.launches import kernel_arguments


def _patch_once_a_launch():
    """Patches `tl` once per launch. The interpreter does so at each nested call, for half of its time."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def namespaces(function):
        """The Triton namespaces that the function's module imports, which are all that a patch changes."""
        return frozenset(x for x in function.__globals__.values() if x is tl or x is tl.core)

    def patch_lang(function):
        if namespaces(function) not in patched:
            patched.add(namespaces(function))
            return patch(function)

    def call(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_lang, call


def _skip_bookkeeping():
    """Caches the types that each operation rebuilds, and skips the disabled int32 overflow check."""
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    build, built = tl.block_type.__init__, {}

    def block_type(self, element, shape):
        key = (element.name, *shape)
        if key not in built:
            build(self, element, shape)
            built[key] = dict(vars(self))
        vars(self).update(built[key])

    tl.block_type.__init__ = block_type
    numpy_dtype = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda t: np.dtype(np.uint64) if t.scalar.is_ptr() else numpy_dtype(t.scalar)
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *_: None


def launch_wrapper(launch, **changes):
    """Triton's own Python wrapper, around a stand-in for its compiled launcher."""
    from triton.backends.nvidia.driver import CudaLauncher

    wrapper = object.__new__(CudaLauncher)
    vars(wrapper).update(
        launch=launch, num_ctas=1, launch_cooperative_grid="cooperative", launch_pdl="pdl",
        global_scratch_size=0, global_scratch_align=1, profile_scratch_size=0, profile_scratch_align=1,
        arg_annotations="annotations", kernel_signature="signature", gsan_enabled=False,
    )  # fmt: skip
    vars(wrapper).update(changes)
    return wrapper


class _FakeCompiledKernel:
    """A fake of the compiled kernel that a launch returns on NVIDIA.

    Its `launch` takes raw addresses, and asserts that the arguments suit the specialisation that was
    compiled.
    """

    function, packed_metadata = "function", "metadata"
    metadata = SimpleNamespace(target=SimpleNamespace(backend="cuda"))

    def __init__(self, kernel, interpret, arguments):
        self.kernel, self.interpret = kernel, interpret
        self.dtypes = [x.dtype if isinstance(x, torch.Tensor) else None for x in arguments]
        self.compiled_for = self.facts(arguments)

    @property
    def run(self):
        return launch_wrapper(self.launch)

    def facts(self, arguments):
        """The properties of the arguments on which Triton specialises a kernel."""

        def fact(x, name):
            if isinstance(x, tuple):
                return [fact(inner, name) for inner in x]
            if isinstance(x, torch.Tensor):
                return x.dtype, x.data_ptr() % 16 == 0
            if hasattr(x, "block_shape"):
                return x.base.dtype, list(x.block_shape)
            if type(x) is int and name not in (self.kernel.kwargs.get("do_not_specialize") or ()):
                return x == 1, x % 16 == 0
            return type(x) if isinstance(x, (int, float)) else x

        return [
            x if "constexpr" in str(parameter.annotation) else fact(x, name)
            for x, (name, parameter) in zip(arguments, _parameters(self.kernel.fn), strict=True)
        ]

    def launch(self, *given):
        (x, y, z, stream, function), arguments = given[:5], kernel_arguments(given)
        assert (stream, function) == ("stream", self.function)
        arguments = [x if dtype is None else _tensor_at(x, dtype) for x, dtype in zip(arguments, self.dtypes)]
        assert self.facts(arguments) == self.compiled_for, "this kernel was compiled for other arguments"
        self.interpret(self.kernel, *arguments, grid=(x, y, z), warmup=False)


@functools.cache
def _parameters(function):
    return list(inspect.signature(function).parameters.items())


def _tensor_at(address, dtype):
    """A tensor that starts at a raw address, for the interpreter to use as a pointer."""
    if address == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype=dtype)


def _return_compiled_kernels():
    """Makes interpreted launches return a fake compiled kernel, so that tests use the launch cache too."""
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(kernel, *arguments, **options):
        interpret(kernel, *arguments, **options)
        is_ours = "enable_fp_fusion" in options and len(arguments) == len(kernel.arg_names)
        return _FakeCompiledKernel(kernel, interpret, arguments) if is_ours else None

    InterpretedFunction.run = run
    torch._C._cuda_getCurrentRawStream = lambda index: "stream"


def mend():
    """Installs all the patches, and corrects the interpreter's bf16 and FP8 arithmetic.

    It stores bf16 as raw uint16, so its casts truncate and its `dot` multiplies the bit patterns.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from liger.core.kernels import launch

    cast, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_impl(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return cast(self, widened(source), dtype)
        narrow = torch.from_numpy(np.array(widened(source).data, dtype=np.float32)).bfloat16()
        return TensorHandle(narrow.view(torch.uint16).numpy(), tl.bfloat16)

    def convert(self, source, dtype, rounding):
        """The interpreter misrounds FP8. This saturates and keeps NaN, as a GPU does."""
        if source.dtype.scalar == tl.float8e4nv:
            wide = torch.from_numpy(np.array(source.data)).view(torch.float8_e4m3fn).float()
            return cast_impl(self, TensorHandle(wide.numpy(), tl.float32), dtype)
        if dtype.scalar != tl.float8e4nv:
            return fp_to_fp(self, source, dtype, rounding)
        wide = torch.from_numpy(np.array(widened(source).data, dtype=np.float32)).clamp(-448, 448)
        return TensorHandle(wide.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), tl.float8e4nv)

    def descriptor_add(self, kind, descriptor, value, indices):
        """A TMA reduction, which the interpreter lacks. Our kernels use only addition."""
        old = self.create_descriptor_load(descriptor, indices, *[None] * (loads_take - 3))
        total = TensorHandle(widened(old).data.astype(np.float32) + widened(value).data, tl.float32)
        self.create_descriptor_store(descriptor, cast_impl(self, total, value.dtype), indices)

    loads_take = InterpreterBuilder.create_descriptor_load.__code__.co_argcount
    InterpreterBuilder.create_descriptor_reduce = descriptor_add
    InterpreterBuilder.cast_impl = cast_impl
    fp_to_fp, InterpreterBuilder.create_fp_to_fp = InterpreterBuilder.create_fp_to_fp, convert
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    _patch_once_a_launch()
    _skip_bookkeeping()
    _return_compiled_kernels()
    launch.CPU_HARDWARE = launch.Hardware(processors=2, hopper=True, tma=True)
    np.seterr(all="ignore")  # a GPU does not warn of inf - inf in a lane that is then masked
