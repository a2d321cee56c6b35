"""What to tell someone who asks `liger_kernel` for a name that we lack."""

from __future__ import annotations

import re
from typing import NamedTuple

PACKAGE = "liger_kernel"


class Kind(NamedTuple):
    what: str  # as the table "Not here" of docs/liger-kernel.md calls it
    pattern: str  # of the dotted path
    instead: str


#: The first that matches counts.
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
