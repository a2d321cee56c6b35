"""The one module that uses private APIs of `kernels`, the Hub's loader."""

from __future__ import annotations

from torch import nn

#: The attribute in which the loader notes the repository of the layer that it has bound to a module.
REPOSITORY = "_kernel_repo"


def function_layers(module: nn.Module) -> list[nn.Module]:
    """The modules that the loader has made of the tagged functions which this module calls.

    The rotary function of an attention module is one. They are not among the module's children.
    """
    return list(vars(module).get("_kernel_funcs", {}).values())
