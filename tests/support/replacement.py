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


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "liger_kernel"}


@contextlib.contextmanager
def without_liger_kernel():
    """As if it had not been imported. Whatever replaces it meanwhile is undone."""
    real, was_available = _take_modules(), vars(import_utils).get("_liger_kernel_available")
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
        _take_modules()
        sys.modules.update(real)
        models.functions_by_model_type.cache_clear()


@contextlib.contextmanager
def replaced():
    with without_liger_kernel():
        liger.replace_liger_kernel()
        yield
