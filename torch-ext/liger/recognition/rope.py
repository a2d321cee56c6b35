"""Recognises a rotary function: how it pairs features, reads its tables and casts its result."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops.rope import rope
from ..reference import rope as reference
from . import probe

_FEATURES = 32


class Recipe(NamedTuple):
    interleaved: bool
    half_width: bool
    first_half: bool  # the tables come at full width, and only their first half is read
    casts_back: bool  # the result has the dtype of q, not the promoted one

    def tables(self, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if not self.first_half:
            return cos, sin
        half = cos.shape[-1] // 2
        return cos[..., :half], sin[..., :half]

    def run(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        """The recognised function, on our op."""
        q_out, k_out = rope(
            q, k, *self.tables(cos, sin),
            unsqueeze_dim=unsqueeze_dim, interleaved=self.interleaved, half_width=self.half_width,
        )  # fmt: skip
        return (q_out.to(q.dtype), k_out.to(k.dtype)) if self.casts_back else (q_out, k_out)


_RECIPES = [
    Recipe(interleaved, half_width, first_half, casts_back)
    for (half_width, first_half), interleaved, casts_back in itertools.product(
        ((False, False), (True, False), (True, True)), (False, True), (False, True)
    )
]


def recognise(function: Callable[..., Any]) -> Recipe | str:
    """`function` may be the module into which `kernels` turns a tagged function."""
    if isinstance(function, nn.Module):
        function = probe.specimen(function).forward
    options = list(inspect.signature(function).parameters.values())[4:]
    if [(option.name, option.default) for option in options] not in ([], [("unsqueeze_dim", 1)]):
        return "its arguments are not (q, k, cos, sin, unsqueeze_dim=1)"
    return probe.isolated(lambda generator: _probe(function, generator))


def _ours(recipe: Recipe, qk: list[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
    tables = recipe.tables(cos, sin)
    return [reference.rope(x, *tables, recipe.interleaved, recipe.half_width) for x in qk]


def _probe(function: Callable[..., Any], generator: torch.Generator) -> Recipe | str:
    qk = [probe.noise(generator, 2, heads, 5, _FEATURES).requires_grad_() for heads in (4, 2)]
    narrow = [x.detach().bfloat16() for x in qk]
    recipes, ran = _RECIPES, False
    for width in (_FEATURES, _FEATURES // 2, _FEATURES // 4):
        cos, sin = (probe.noise(generator, 2, 5, width) for _ in range(2))
        try:
            expected = probe.behaviour(function(*qk, cos, sin), qk)
        except RuntimeError:  # most functions take tables of one width only
            continue
        ran = True
        dtype = function(*narrow, cos, sin)[0].dtype
        recipes = [
            recipe
            for recipe in recipes
            if recipe.casts_back == (dtype == torch.bfloat16)
            and width * (2 if recipe.half_width and not recipe.first_half else 1) <= _FEATURES
            and probe.agree(expected, probe.behaviour(_ours(recipe, qk, cos, sin), qk))
        ]
    return recipes[0] if ran and recipes else "it computes a rotation that we do not have"
