"""The one module that uses private APIs of accelerate.

`tests/models/test_private_apis_of_libraries.py` fails when one goes away.
"""

from __future__ import annotations

from typing import Any

from torch import nn

#: The Python module that upcasts every output under mixed precision, and moves it under `device_map`.
CONVERTS_OUTPUTS = "accelerate.utils.operations"


def placement_hook(module: nn.Module) -> Any:
    """The hook with which `device_map` wraps the module's `forward`, or None."""
    return vars(module).get("_hf_hook")
