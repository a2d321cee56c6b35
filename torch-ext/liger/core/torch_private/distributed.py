"""Process groups, `DTensor`, and the marks that `DataParallel`, DDP and FSDP leave on modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .modules import children_of

#: The name of the method by which `nn.DataParallel` copies a module for each device.
REPLICATE = "_replicate_for_data_parallel"


def process_group_named(name: Any) -> torch.distributed.ProcessGroup:
    """The process group of that name. An op's schema has no type for a group, so ops take its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def local_shard(dtensor: Any) -> Tensor:
    """This rank's shard of a `DTensor`. Unlike `to_local`, it bypasses autograd."""
    return dtensor._local_tensor


def is_data_parallel_replica(module: nn.Module) -> bool:
    return getattr(module, "_is_replica", False)


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The `DistributedDataParallel` whose forward pass is under way, or None."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def is_fsdp1_unit(module: nn.Module) -> bool:
    """Whether the module is a `FullyShardedDataParallel` wrapper."""
    return hasattr(module, "_fsdp_wrapped_module")


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether FSDP manages the module's parameters."""
    return hasattr(module, "_is_fsdp_managed_module")


def without_wrappers(module: nn.Module) -> nn.Module:
    """The module inside any wrappers of FSDP1 and `checkpoint_wrapper`, which pass all arguments through."""
    for name in ("_fsdp_wrapped_module", "_checkpoint_wrapped_module"):
        if name in module._modules:
            return without_wrappers(children_of(module)[name])
    return module
