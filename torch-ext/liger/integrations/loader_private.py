"""The one module that uses private APIs of `kernels`, the Hub's loader."""

from __future__ import annotations

from torch import nn

#: Where a module keeps the repository of the layer that the loader has bound to it.
REPOSITORY = "_kernel_repo"


def function_layers(module: nn.Module) -> list[nn.Module]:
    """The layers into which the loader has turned the tagged functions that this module calls."""
    return list(vars(module).get("_kernel_funcs", {}).values())
