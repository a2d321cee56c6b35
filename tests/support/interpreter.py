"""Makes Triton's interpreter a fair stand-in for a Hopper GPU."""

import functools

import numpy as np
import torch


def _patch_once_a_launch():
    """The interpreter patches all of `tl` again at each call inside a kernel, which is half of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_lang(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def call(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_lang, call


def _spare_bookkeeping():
    """Types are rebuilt at each operation, and each int32 one is repeated for a check that is off."""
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


def mend():
    """The interpreter keeps bf16 as raw uint16: it truncates on casts, and `dot` multiplies the bits."""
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

    def add_through(self, kind, descriptor, value, indices):
        """It has no reduction through a descriptor. Ours are sums."""
        old = self.create_descriptor_load(descriptor, indices, *[None] * (loads_take - 3))
        total = TensorHandle(widened(old).data.astype(np.float32) + widened(value).data, tl.float32)
        self.create_descriptor_store(descriptor, cast_impl(self, total, value.dtype), indices)

    loads_take = InterpreterBuilder.create_descriptor_load.__code__.co_argcount
    InterpreterBuilder.create_descriptor_reduce = add_through
    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
    _patch_once_a_launch()
    _spare_bookkeeping()
    launch.STAND_IN = launch.Hardware(processors=2, hopper=True)
    np.seterr(all="ignore")  # a GPU does not warn of inf - inf in a lane that is then masked
