"""Stands in for the package `liger_kernel`, for frameworks and scripts that import it by name.

`install.py` puts the name on the import path, `modules.py` makes a module for each row of `table.py`, and the
other files adapt liger-kernel's calls to our ops and to `apply`.
"""

from .install import replace_liger_kernel

__all__ = ["replace_liger_kernel"]
