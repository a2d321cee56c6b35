"""The one module that uses PyTorch's private APIs. `tests/test_private_apis.py` fails when one goes away."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

T = TypeVar("T")

# The dispatcher. These run in every call of an op, so they are aliases: a wrapper would add CPU overhead.

count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
is_jit_tracing = torch._C._is_tracing
current_device_index = torch._C._accelerator_getDeviceIndex

# Process groups


def process_group_named(name: Any) -> Any:
    """An op's schema has no type for a group, so the group's name travels instead."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


# Modules


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Its forward hooks, forward pre-hooks, backward hooks and backward pre-hooks."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules."""
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_module_call_patched() -> bool:
    return nn.Module.__call__ is not nn.Module._wrapped_call_impl


def has_function_mode() -> bool:
    """Other than the one that a default device brings."""
    modes = map(torch._C._get_function_stack_at, range(count_function_modes()))
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dictionary of children. Reading it spares the CPU overhead of `__getattr__`."""
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


#: The method by which `nn.DataParallel` copies a module for each device.
REPLICATE = "_replicate_for_data_parallel"


def call_instead(module: nn.Module, function: Callable[..., Any]) -> None:
    """Make a call of the module a call of `function`, with no hook."""
    vars(module)["_compiled_call_impl"] = function


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return vars(module).get("_compiled_call_impl") is not None


#: A number that changes with each write to a dictionary.
dictionary_version = torch._C._dynamo.guards.dict_version

# Tensors and autograd

#: The types of tensor that have no arithmetic of their own.
PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)


def saving_is_hooked() -> bool:
    """Whether a checkpoint or an offloader takes what autograd saves. The compiler decides that itself."""
    if torch.compiler.is_compiling():
        return False
    return saving_hooks() is not None


def saving_hooks() -> Any:
    """The innermost pair of those, or None. Each checkpoint has its own."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def saving_can_be_hooked() -> bool:
    """`torch.func` forbids it."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int:
    """How often it, or a view of it, has been changed in place."""
    return tensor._version


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def in_backward() -> bool:
    """Whether autograd's engine is running, as it is when a checkpoint recomputes."""
    return torch._C._current_graph_task_id() != -1


def in_forward_mode() -> bool:
    """Whether a tensor can have a tangent now, as it can inside `dual_level` and `torch.func.jvp`."""
    return forward_ad._current_level >= 0


# The compiler

#: What `untraced` has answered while Dynamo traced, under the names by which the traced code reads it.
_answers = SimpleNamespace()


def untraced(decide: Callable[..., T], module: nn.Module, *constants: Any) -> T:
    """`decide(module, *constants)`, which Dynamo runs instead of tracing it.

    The compiled code is guarded on the answer: before each run it calls `decide` again, on the module of that
    run, and is used only if the answer is equal. So answers compare by value and hold no module or tensor.
    """
    if not torch.compiler.is_dynamo_compiling():
        return decide(module, *constants)
    from torch._dynamo.comptime import comptime

    name = ""
    comptime(_answer_while_tracing)
    return getattr(_answers, name)


def _answer_while_tracing(context: Any) -> None:
    from torch._dynamo.guards import install_guard
    from torch._dynamo.variables import ConstantVariable

    module = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    decide, constants = (context.get_local(name).as_python_constant() for name in ("decide", "constants"))
    answer = decide(module.value, *constants)
    known = vars(_answers)
    name = next((name for name, value in known.items() if value == answer), f"answer_{len(known)}")
    known.setdefault(name, answer)
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    frame.symbolic_locals["name"] = ConstantVariable.create(name)

    def same_answer(builder: Any, guard: Any) -> None:
        # At the root: Dynamo skips the guards on a module whose dictionaries have not changed.
        builder.add_python_lambda_leaf_guard_to_root(
            [f"___same_answer({guard.name})"],
            [f"liger runs {guard.name} as it did when this was compiled"],
            closure_vars={"___same_answer": lambda module: decide(module, *constants) == answer},
        )

    if module.source is not None:
        install_guard(module.source.make_guard(same_answer))


# Launching


def stream_reader() -> Callable[[int], int]:
    """The function that gives the handle of the current stream on a CUDA device."""
    return torch._C._cuda_getCurrentRawStream


# A model's head and its logits


def is_own_linear(function: Any) -> bool:
    """Whether this is PyTorch's `F.linear`, not a patch in its place."""
    return function is torch._C._nn.linear


def call_with_hooks(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """What `module(...)` does, even while `intercept_calls` is in effect."""
    return nn.Module._call_impl(module, *args, **kwargs)


def intercept_calls(module: nn.Module, function: Callable[..., Any] | None) -> None:
    """Make `module(...)` call `function` in place of its hooks and its `forward`. None undoes it."""
    if function is None:
        del vars(module)["_call_impl"]
    else:
        vars(module)["_call_impl"] = function


def takes_keywords(module: nn.Module, hook_id: int) -> bool:
    """Whether this forward hook was registered `with_kwargs`."""
    return (
        hook_id in module._forward_hooks_with_kwargs
        or hook_id in every_module._global_forward_hooks_with_kwargs
    )


def global_hooks() -> tuple[dict[int, Any], ...]:
    """The hooks for all modules, in the order of `hooks_of`."""
    return (
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )


def is_data_parallel_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def is_fsdp1_unit(module: nn.Module) -> bool:
    return hasattr(module, "_fsdp_wrapped_module")


def without_wrappers(module: nn.Module) -> nn.Module:
    """The module inside those of FSDP1 and of `checkpoint_wrapper`, which hand on all arguments."""
    for name in ("_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
        if name in module._modules:
            return without_wrappers(children_of(module)[name])
    return module


def is_under_fsdp(module: nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass is under way, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def local_part(dtensor: Any) -> Tensor:
    return dtensor._local_tensor


def version_if_known(x: Tensor) -> int | None:
    """How often `x` was changed in place; None for an inference tensor, and under the compiler."""
    return None if torch.compiler.is_compiling() or x.is_inference() else x._version


def assert_on_device(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def in_autograd_function() -> bool:
    """`Function.apply` alone switches off both modes of differentiation, outside inference mode."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


def retains_graph() -> bool:
    """The `retain_graph` of the backward pass that is running."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Hides the work in its body from the checkpoints around it, which will not see it in their replay."""
    if not saving_is_hooked():
        yield
        return
    from torch.utils._python_dispatch import _disable_current_modes

    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(False):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with _disable_current_modes():  # a selective checkpoint counts the ops in a dispatch mode
            yield
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)


def tensor_without_memory(
    cls: Any, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype,
    device: torch.device, message: str,
) -> Any:  # fmt: skip
    """An instance of a subclass of `Tensor`. C++ that asks for its memory gets `message`, not null."""
    tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)
    with without_torch_function():
        torch._C._set_storage_data_ptr_access_error_msg(tensor.untyped_storage()._cdata, message)
    return tensor


def without_torch_function() -> Any:
    """A context in which a subclass of `Tensor` goes straight to the dispatcher."""
    return torch._C.DisableTorchFunctionSubclass()


def map_instances(cls: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, with `function` of each instance of `cls` in its nested lists, tuples and dictionaries."""
    return torch.utils._pytree.tree_map_only(cls, function, tree)


def has_no_values(x: Tensor) -> bool:
    return x.is_meta or isinstance(x, FakeTensor)


def never_compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.disable`, which imports Dynamo at the first call instead of now."""
    return torch._disable_dynamo(function)


# Recording and replaying. Any object with a `__torch_dispatch__` is a mode. Each thread has its own stack.

push_dispatch_mode: Callable[[Any], None] = torch._C._push_on_torch_dispatch_stack
dispatch_mode_at = torch._C._get_dispatch_stack_at
without_autocast = torch._C._DisableAutocast
#: Truthy while Dynamo would compile a frame that is entered, as it is after a graph break.
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
#: `(tensor, size, stride, added offset)`: a view that autograd does not know to be one.
untracked_view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
#: `(size, stride, dtype)` on the current device, without the dispatcher. Inductor's code allocates so.
BARE_ALLOCATORS = {
    "cpu": torch._C._dynamo.guards._empty_strided_cpu,  # type: ignore[attr-defined]
    "cuda": torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
}


def pop_dispatch_mode() -> None:
    torch._C._pop_torch_dispatch_stack(None)


def tensor_guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """A check, in C++, that its arguments are like these tensors. It holds none of them.

    It compares types, dispatch keys, dtypes, devices, shapes, strides and `requires_grad`.
    """
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def aliased_arguments(op: Any) -> frozenset[int | str]:
    """The positions and names of the arguments that an op writes to, or returns a view of."""
    aliased = [(i, a.name) for i, a in enumerate(op._schema.arguments) if a.alias_info is not None]
    return frozenset(key for both in aliased for key in both)


def global_settings(device_type: str) -> tuple[Any, ...]:
    """Autocast's dtype or None, then the other settings by which an op may choose what to launch."""
    return (
        torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None,
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_cublas_allow_fp16_accumulation(),
        torch._C._get_deterministic_algorithms(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
    )


# Variable-length attention. The public `varlen_attn` of torch 2.11 hides its backward behind autograd.


def _flash_options(scale: float | None, window: int | None) -> dict[str, Any]:
    return {
        "scale": scale,
        **({} if window is None else {"window_size_left": window, "window_size_right": 0}),
    }


def flash_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float | None, window: int | None, longest: int
) -> list[Tensor]:
    """Causal, without dropout. Gives the result and the scores' log-sum-exp."""
    results = torch.ops.aten._flash_attention_forward.default(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, **_flash_options(scale, window)
    )
    return list(results[:2])


def flash_attention_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, lse: Tensor, bounds: Tensor,
    scale: float | None, window: int | None, longest: int,
) -> list[Tensor]:  # fmt: skip
    unread = q.new_empty(2, dtype=torch.uint64)  # dropout's generator state
    gradients = torch.ops.aten._flash_attention_backward.default(
        dy, q, k, v, y, lse, bounds, bounds, longest, longest, 0.0, True, unread, unread,
        **_flash_options(scale, window),
    )  # fmt: skip
    return list(gradients)


# CUDA graphs

#: `(targets, sources)`. Dense tensors of one dtype are copied in a single launch.
copy_each = torch._foreach_copy_


def borrowed(tensor: Tensor) -> Tensor:
    """A tensor on the same memory that does not keep it allocated."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_watched_by_autograd(tensor: Tensor) -> bool:
    """Whether someone has asked to see its gradient."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward adds to the `.grad` of the leaf that has this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `autograd.grad` is running, and returns the gradient instead
        return False


def has_gradient_hooks(node: Any) -> bool:
    """Whether a leaf, or this node of its, has a hook in Python. Only a new hook's handle shows a node's."""
    if node.variable._backward_hooks or node.variable._post_accumulate_grad_hooks:
        return True
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2


# FP8

scaled_mm = torch._scaled_mm


def watch_for_writes(tensor: Tensor) -> None:
    """Marks its storage as copy-on-write, if the allocator allows it.

    PyTorch takes the mark off when anyone asks for a pointer to write through, which unlike the version
    counter includes `tensor.data += ...`. Nothing shares the storage, so that copies nothing. It misses a
    write through an older pointer, and CUDA's foreach ops and fused optimizers, which ask only to read.
    """
    with suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())


#: Whether the mark of `watch_for_writes` is still there.
is_unwritten: Callable[[Tensor], bool] = torch._C._is_cow_tensor
