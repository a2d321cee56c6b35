"""Unwraps `DTensor` arguments to local tensors, and declares their gradients' placements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: object) -> bool:
    """A duck-typed test, which avoids importing `torch.distributed.tensor`."""
    return hasattr(value, "placements")


def _check_same_mesh(name: str, value: Any, other_name: str, other: Any) -> None:
    if not is_dtensor(value) or value.device_mesh != other.device_mesh:
        raise TypeError(
            f"{other_name} is a DTensor with placements {other.placements}, "
            f"expected {name} to be a DTensor on the same mesh"
        )


def run_on_shards(
    function: Callable[..., Any], rows: dict[str, Any], vectors: dict[str, Any], whole: bool
) -> Any:
    """Runs a row-wise op, `function(*rows, *vectors)`, on each rank's shard, and wraps its results again.

    Both dictionaries hold `DTensor`s by argument name. `rows` have one shape, and all get the placements of
    the first, with two changes: partial sums are all-reduced, and if the op needs `whole` rows, the last
    dimension is all-gathered. `vectors` are parameters that every row uses, and may be None. They are
    replicated, and their gradients are partial sums wherever the rows are sharded.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    first, x = next(iter(rows.items()))
    for name, value in (*rows.items(), *vectors.items()):
        if value is not None:
            _check_same_mesh(name, value, first, x)
    mesh = x.device_mesh
    placements = [
        Replicate() if p.is_partial() or (whole and p.is_shard(x.dim() - 1)) else p for p in x.placements
    ]
    grad_placements = [p if p.is_replicate() else Partial() for p in placements]
    result = function(
        *(t.redistribute(placements=placements).to_local() for t in rows.values()),
        *(
            None
            if v is None
            else v.redistribute(placements=[Replicate()] * mesh.ndim).to_local(
                grad_placements=grad_placements
            )
            for v in vectors.values()
        ),
    )
    strides = torch.empty(x.shape, device="meta").stride()

    def as_dtensor(y: Tensor) -> Tensor:
        return DTensor.from_local(
            y.contiguous(), mesh, placements, run_check=False, shape=x.shape, stride=strides
        )

    return tuple(map(as_dtensor, result)) if isinstance(result, tuple) else as_dtensor(result)


def is_vocab_parallel(value: Any, dim: int) -> bool:
    """Whether `value` is vocabulary-parallel: a `DTensor` on a 1-D mesh that is sharded along `dim`."""
    return is_dtensor(value) and len(value.placements) == 1 and value.placements[0].is_shard(dim)


def local_vocabulary_shard(name: str, value: Any, dim: int) -> tuple[Tensor, str]:
    """This rank's shard of a `DTensor` whose vocabulary is dimension `dim`, and its process group's name."""
    if not is_vocab_parallel(value, dim):
        raise TypeError(
            f"{name} is a DTensor with placements {value.placements}, "
            f"expected a local tensor, or (Shard(dim={dim}),) to split the vocabulary"
        )
    ranks, vocabulary = value.device_mesh.size(), value.shape[dim]
    if (ranks - 1) * -(-vocabulary // ranks) >= vocabulary:
        raise ValueError(f"{name} has a vocabulary of {vocabulary}, which leaves one of {ranks} ranks empty")
    return value.to_local(), value.device_mesh.get_group().group_name


def local_head_shards(x: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor | None, str]:
    """Unwraps the arguments of a vocabulary-parallel head. Backward sums dX over the ranks.

    Returns all of x, this rank's shards of the weight and of the bias, and the process group's name.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    shard, group = local_vocabulary_shard("weight", weight, 0)
    if bias is not None:
        _check_same_mesh("bias", bias, "weight", weight)
        bias = bias.redistribute(placements=weight.placements).to_local()
    if isinstance(x, Tensor) and not is_dtensor(x):
        x = DTensor.from_local(x, weight.device_mesh, [Replicate()], run_check=False)
    _check_same_mesh("x", x, "weight", weight)
    return x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()]), shard, bias, group


def all_gathered(value: Any) -> Any:
    """All-gathers a small argument, such as the labels, if it is a `DTensor`."""
    return value.full_tensor() if is_dtensor(value) else value
