"""Checks that the installed transformers and `kernels` work together."""

from __future__ import annotations

import sys


def version_conflict() -> str | None:
    """A message if transformers rejects the installed `kernels`. It then silently gives no layer a name."""
    from transformers.utils import import_utils

    if import_utils.is_kernels_available() or not hasattr(import_utils, "KERNELS_MAX_VERSION"):
        return None
    installed = getattr(sys.modules.get("kernels"), "__version__", None)
    return (
        f"transformers ignores {f'kernels {installed}' if installed else 'this installation of kernels'}, "
        f"so its layers have no names. Install 'kernels>={import_utils.KERNELS_MIN_VERSION},"
        f"<{import_utils.KERNELS_MAX_VERSION}', or call liger.apply(model), which needs no names."
    )


def check_versions() -> None:
    """Raise an `ImportError` unless a transformers model can be kernelized."""
    import transformers

    if not hasattr(transformers.PreTrainedModel, "set_use_kernels"):
        raise ImportError(
            f"transformers {transformers.__version__} keeps no kernels of one model's own. "
            "Upgrade it, or call liger.apply(model)."
        )
    if conflict := version_conflict():
        raise ImportError(conflict)
