"""The state of autograd: which pass is running, saved-tensor hooks, and hooks on gradients."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Which pass is running

#: Whether a `torch.func` transform is running. An alias, because every autograd function of ours calls it.
in_func_transform = torch._C._are_functorch_transforms_active

_LEGACY_VMAP = torch._C._dispatch_key_parse("VmapMode")


def in_batched_backward() -> bool:
    """Whether this backward pass has `is_grads_batched=True`. Its `vmap` is not that of `torch.func`."""
    return torch._C._dispatch_tls_is_dispatch_key_included(_LEGACY_VMAP)


def in_backward() -> bool:
    """Whether the autograd engine is running a backward pass. That includes a checkpoint's recomputation."""
    return torch._C._current_graph_task_id() != -1


def retains_graph() -> bool:
    """The `retain_graph` argument of the backward pass that is running."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def in_forward_ad() -> bool:
    """Whether forward-mode AD is on, so that tensors may have tangents: in `dual_level` or `jvp`."""
    return forward_ad._current_level >= 0


def in_autograd_function() -> bool:
    """Whether the caller runs inside the `forward` of an `autograd.Function`, such as a reentrant checkpoint.

    Apart from inference mode, only `Function.apply` disables both grad mode and forward-mode AD.
    """
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not torch.is_grad_enabled() and not torch._C._is_fwd_grad_enabled()


# Saved-tensor hooks, by which non-reentrant checkpointing and activation offloading work


def current_saved_tensors_hooks() -> Any:
    """The innermost (pack, unpack) pair of saved-tensor hooks, or None. Each checkpoint has its own pair."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def has_saved_tensors_hooks() -> bool:
    """Whether saved-tensor hooks are active. False under `torch.compile`, which decides what to save."""
    if torch.compiler.is_compiling():
        return False
    return current_saved_tensors_hooks() is not None


def allows_saved_tensors_hooks() -> bool:
    """Whether saved-tensor hooks may be installed. `torch.func` forbids them."""
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


@contextmanager
def outside_checkpoints() -> Iterator[None]:
    """Hides its body from the enclosing checkpoints. Use it for work that a recomputation will not repeat."""
    if not has_saved_tensors_hooks():
        yield
        return
    from torch.utils._python_dispatch import _disable_current_modes

    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(False):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        with _disable_current_modes():  # selective checkpointing counts the ops in a dispatch mode
            yield
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)


# Who else sees a gradient


def is_gradient_observed(tensor: Tensor) -> bool:
    """Whether someone has asked for the tensor's gradient, through `retain_grad` or `register_hook`."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass will execute this `AccumulateGrad` node, and so add to `.grad`."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # `autograd.grad` is running, and returns the gradient instead
        return False


def has_gradient_hooks(node: Any) -> bool:
    """Whether this `AccumulateGrad` node, or its parameter, has a Python hook. C++ hooks cannot be seen.

    PyTorch exposes a node's hooks only through the handle of a new hook, so this registers two and removes
    them at once. The answer cannot be cached: each forward pass makes a new node, and a hook may come at any
    time before backward.
    """
    if node.variable._backward_hooks or node.variable._post_accumulate_grad_hooks:
        return True
    with node.register_prehook(print) as before, node.register_hook(print) as after:  # neither is ever called
        return len(before.hooks_dict_ref()) + len(after.hooks_dict_ref()) > 2
