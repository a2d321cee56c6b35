"""`DTensor` arguments as local tensors, with the placements that their gradients have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_dtensor(value: Any) -> bool:
    return hasattr(value, "placements")


def _on_mesh_of(name: str, value: Any, other_name: str, other: Any) -> None:
    if not is_dtensor(value) or value.device_mesh != other.device_mesh:
        raise TypeError(
            f"{other_name} is a DTensor with placements {other.placements}, "
            f"expected {name} to be a DTensor on the same mesh"
        )


def by_rows(function: Callable[..., Any], rows: dict[str, Any], vectors: dict[str, Any], whole: bool) -> Any:
    """`function(*rows, *vectors)` on each rank's part, for an op that works on each row independently.

    `rows` share one shape, and the first one's placements decide. Partial sums are added up first,
    and the last dimension is gathered if the op needs it `whole`. `vectors` are the same for each row.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    first, x = next(iter(rows.items()))
    for name, value in (*rows.items(), *vectors.items()):
        if value is not None:
            _on_mesh_of(name, value, first, x)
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

    def as_dtensor(y: Tensor) -> Any:
        return DTensor.from_local(
            y.contiguous(), mesh, placements, run_check=False, shape=x.shape, stride=strides
        )

    return tuple(map(as_dtensor, result)) if isinstance(result, tuple) else as_dtensor(result)


def splits_vocabulary(value: Any, dim: int) -> bool:
    return is_dtensor(value) and len(value.placements) == 1 and value.placements[0].is_shard(dim)


def vocabulary_part(name: str, value: Any, dim: int) -> tuple[Tensor, str]:
    """This rank's part of a `DTensor` whose vocabulary is the dimension `dim`, and its group's name."""
    if not splits_vocabulary(value, dim):
        raise TypeError(
            f"{name} is a DTensor with placements {value.placements}, "
            f"expected a local tensor, or (Shard(dim={dim}),) to split the vocabulary"
        )
    ranks, vocabulary = value.device_mesh.size(), value.shape[dim]
    if (ranks - 1) * -(-vocabulary // ranks) >= vocabulary:
        raise ValueError(f"{name} has a vocabulary of {vocabulary}, which leaves one of {ranks} ranks empty")
    return value.to_local(), value.device_mesh.get_group().group_name


def split_head(x: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor, Tensor | None, str]:
    """All the tokens, this rank's rows of the head, and its group's name. Backward sums dX over the ranks."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    part, group = vocabulary_part("weight", weight, 0)
    if bias is not None:
        _on_mesh_of("bias", bias, "weight", weight)
        bias = bias.redistribute(placements=weight.placements).to_local()
    if isinstance(x, Tensor) and not is_dtensor(x):
        x = DTensor.from_local(x, weight.device_mesh, [Replicate()], run_check=False)
    _on_mesh_of("x", x, "weight", weight)
    return x.redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()]), part, bias, group


def in_full(value: Any) -> Any:
    """A small argument, such as the labels, as a tensor that every rank holds in full."""
    return value.full_tensor() if is_dtensor(value) else value
