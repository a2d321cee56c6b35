"""The only code that uses PyTorch's private APIs. `tests/test_private_apis.py` fails when one goes away.

Each file wraps the private names of one part of PyTorch. The rest of the package imports them from here.
"""

# ruff: noqa: F401

from .attention import flash_attention_backward, flash_attention_forward
from .autograd import (
    allows_saved_tensors_hooks,
    current_saved_tensors_hooks,
    has_gradient_hooks,
    has_saved_tensors_hooks,
    in_autograd_function,
    in_backward,
    in_batched_backward,
    in_forward_ad,
    in_func_transform,
    is_gradient_observed,
    outside_checkpoints,
    retains_graph,
    will_accumulate,
)
from .dispatcher import (
    aliased_arguments,
    count_dispatch_modes,
    count_function_modes,
    current_device_index,
    dispatch_mode_at,
    global_settings,
    has_function_mode,
    is_jit_tracing,
    is_make_fx_tracing,
    is_unpatched_linear,
    pop_dispatch_mode,
    push_dispatch_mode,
    stream_reader,
    unpatched_linear,
    without_autocast,
    without_torch_function,
)
from .distributed import (
    REPLICATE,
    is_data_parallel_replica,
    is_fsdp1_unit,
    is_under_fsdp,
    local_shard,
    process_group_named,
    running_ddp,
    without_wrappers,
)
from .dynamo import dictionary_version, dynamo_callback, never_compiled, tensor_guard, untraced
from .modules import (
    buffers_of,
    call_with_hooks,
    children_of,
    global_hooks,
    has_forward_pre_hooks,
    has_global_hooks,
    hook_takes_kwargs,
    hooks_of,
    intercept_calls,
    is_compiled,
    is_module_call_patched,
    parameters_of,
    redirect_calls,
)
from .tensors import (
    BARE_ALLOCATORS,
    PLAIN_TENSORS,
    assert_on_device,
    base_of,
    copy_each,
    is_meta_or_fake,
    is_unwritten,
    map_instances,
    non_owning_alias,
    scaled_mm,
    tensor_without_memory,
    untracked_view,
    version_if_known,
    version_of,
    watch_for_writes,
)
