"""A drop-in replacement for the package `liger_kernel`, for frameworks and scripts that import it by name.

    install.py        puts a stub `liger_kernel` on the import path
    importer.py       creates its submodules as they are imported
    table.py          lists those submodules, and what each name in them is
    absent.py         the error for a name that we do not have
    models.py         liger-kernel's functions that patch a model, on top of `apply`

The other files adapt liger-kernel's signatures to our ops.
"""

from .install import replace_liger_kernel

__all__ = ["replace_liger_kernel"]
