"""`liger.replace_liger_kernel()` for one test, in a process that may have imported the real package."""

import contextlib
import os
import sys
import tempfile
from unittest import mock

from transformers.utils import import_utils

import liger
from liger.integrations import entry_points
from liger.integrations.stand_in import models

_CACHE = tempfile.TemporaryDirectory()


def _pop_modules():
    """Removes liger-kernel's modules from `sys.modules`, and returns them."""
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "liger_kernel"}


@contextlib.contextmanager
def without_liger_kernel():
    """Hides the real liger-kernel's imported modules. On exit, undoes any replacement and restores them."""
    real, was_available = _pop_modules(), vars(import_utils).get("_liger_kernel_available")
    try:
        with (
            mock.patch.dict(os.environ, XDG_CACHE_HOME=_CACHE.name),
            mock.patch.object(sys, "path", list(sys.path)),
            mock.patch.object(sys, "meta_path", list(sys.meta_path)),
            mock.patch.object(entry_points, "_awaited", {}),
            mock.patch.object(import_utils, "_liger_kernel_available", was_available, create=True),
        ):
            yield
    finally:
        _pop_modules()
        sys.modules.update(real)
        models.functions_by_model_type.cache_clear()


@contextlib.contextmanager
def replaced():
    with without_liger_kernel():
        liger.replace_liger_kernel()
        yield
