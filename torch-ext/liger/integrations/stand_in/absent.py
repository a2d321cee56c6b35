"""The error messages for names of `liger_kernel` that the stand-in lacks. Each names an alternative."""

from __future__ import annotations

import re
from typing import NamedTuple

PACKAGE = "liger_kernel"


class Kind(NamedTuple):
    """A group of missing names that have the same alternative."""

    what: str  # the words that the manual's table of missing names uses too
    pattern: str  # a regex that is searched for in the dotted path
    instead: str  # what to use in its place


#: A path belongs to the first kind that matches it. The last matches every path.
KINDS = (
    Kind("kernels for integers", r"int8int2", "torchao or bitsandbytes"),
    Kind(
        "other stacks and back ends",
        r"\.(megatron|backends|triton|cute\w*|cutile|testing|moe)\b|ExpertParallel|^liger_kernel\.functional",
        "liger.functional, which picks its kernel by the device",
    ),
    Kind(
        "patches for one family",
        r"\.transformers\.(model|monkey_patch)\.",
        "liger.apply(model), which needs no code for a family",
    ),
    Kind(
        "trainers and their helpers",
        r"\.transformers\.(trainer|fsdp)\b",
        "TRL's trainers with liger.apply(trainer)",
    ),
    Kind(
        "base classes and helpers of the chunked losses",
        r"\.chunked_loss\.",
        "liger.functional.token_stats, and write the loss in PyTorch over its log-probabilities",
    ),
    Kind(
        "kernels, launchers and other internals",
        "",
        "the differentiable functions of liger.functional, or the modules of liger.nn",
    ),
)


def kind_of(path: str) -> Kind:
    return next(kind for kind in KINDS if re.search(kind.pattern, path, re.IGNORECASE))


def message(path: str) -> str:
    kind = kind_of(path)
    return (
        f"liger stands in for liger-kernel here, and lacks {path}: it has none of its {kind.what}. "
        f"Use {kind.instead}."
    )
