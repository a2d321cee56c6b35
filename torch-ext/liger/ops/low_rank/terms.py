"""Ops that add only the adapters' terms, to the results of big GEMMs that ran elsewhere: in FP8."""

from __future__ import annotations

import torch
from torch import Tensor

from ...core.autograd import dense_like
from ...core.registry import op
from .op import Adapters, expand, input_terms
from .reference import Expansion


def _new_outputs(
    first: Tensor,
    others: list[Tensor],
    thins: list[Tensor],
    b: list[Tensor | None],
    residual: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, list[Tensor]]:
    return dense_like(first, dtype), [dense_like(base, dtype) for base in others]


@op("low_rank_plus_outputs", _new_outputs)
def plus_outputs(
    first: Tensor,
    others: list[Tensor],
    thins: list[Tensor],
    b: list[Tensor | None],
    residual: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, list[Tensor]]:
    """Each member's x Wᵀ + S Bᵀ + residual, where `first` and `others` are the members' x Wᵀ.

    `thins` has an S for each member with an adapter, and no entry for the others.
    """
    outputs = _new_outputs(first, others, thins, b, residual, dtype)
    jobs: list[Expansion] = []
    for y, base, up in zip((outputs[0], *outputs[1]), (first, *others), b):
        if up is None:
            y.copy_(base)
        else:
            jobs.append(Expansion(y, thins[len(jobs)], up, None, base, residual))
    expand(jobs, True)
    return outputs


def _new_input_gradient(dx: Tensor, *_: object) -> Tensor:
    return dense_like(dx)


@op("low_rank_plus_input_gradient", _new_input_gradient)
def plus_input_gradient(
    dx: Tensor, thins: list[Tensor | None], a: list[Tensor | None], adapters: Adapters
) -> Tensor:
    """dx + Σ (dS A) ∘ M over the members."""
    out = dense_like(dx)
    expand(input_terms(out, thins, a, adapters, dx), False)
    return out
