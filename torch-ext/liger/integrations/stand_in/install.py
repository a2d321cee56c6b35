"""Writes a stub package `liger_kernel` and its metadata to a folder, and puts that first on the import path.

An import hook would reach only this process. Frameworks start their workers as new interpreters, which
inherit `PYTHONPATH`, and they read the package's version from its metadata before they import it. The folder
is in the user's cache and is never removed, because a worker may outlive its parent or run on another node.
"""

from __future__ import annotations

import hashlib
import importlib
import os
import sys
import tempfile
import uuid
import warnings
from importlib.machinery import PathFinder
from pathlib import Path

from ..transformers_private import forget_that_liger_kernel_was_missing
from .absent import PACKAGE

#: The release of liger-kernel whose interface the stand-in has.
VERSION = "0.8.7+standin"

_OUR_PACKAGE = __name__.rsplit(".", 3)[0]  # the loader imports each build under a name of its own
_METADATA = f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {VERSION}\nSummary: liger in its place\n"
_STUB_SOURCE = '''\
"""liger in place of liger-kernel. Written by liger.replace_liger_kernel()."""
__version__, __stand_in__ = {version!r}, {ours!r}


def _serve():
    import importlib, importlib.util, pathlib, sys

    if __stand_in__ not in sys.modules:  # in a new process, which may not have it on its path
        file = pathlib.Path({file!r})
        if file.with_name("metadata.json").exists():  # a build, which the loader has to know of
            importlib.import_module("kernels").get_local_kernel(file.parents[1])
        else:
            spec = importlib.util.spec_from_file_location(__stand_in__, file)
            sys.modules[__stand_in__] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[__stand_in__])
    importlib.import_module({modules!r}).serve(sys.modules[__name__])


_serve()
'''


def _stub_files() -> dict[str, str]:
    """The text of each file in the folder, by its relative path."""
    file, modules = os.path.abspath(str(sys.modules[_OUR_PACKAGE].__file__)), f"{__package__}.importer"
    return {
        f"{PACKAGE}/__init__.py": _STUB_SOURCE.format(
            version=VERSION, ours=_OUR_PACKAGE, file=file, modules=modules
        ),
        f"{PACKAGE}-{VERSION}.dist-info/METADATA": _METADATA,
        f"{PACKAGE}-{VERSION}.dist-info/top_level.txt": f"{PACKAGE}\n",
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    """Write the files that are missing, each atomically."""
    for name, text in files.items():
        file = folder / name
        if not file.is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_name(uuid.uuid4().hex)  # other ranks write and read the same files meanwhile
            draft.write_text(text, encoding="utf-8")
            draft.replace(file)


def _stub_folder() -> str:
    """Create the folder if necessary. Its name is a hash of its files, so each copy of liger has its own."""
    files = _stub_files()
    name = f"stand-in-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "liger", name).absolute()
        _write(folder, files)
    except (OSError, RuntimeError):  # a container may have no home, or one that is read-only
        folder = Path(tempfile.mkdtemp(prefix="liger-stand-in-"))
        _write(folder, files)
    return str(folder)


def replace_in_new_processes() -> str:
    """Put the stub's folder first in `PYTHONPATH`, and return it."""
    folder = _stub_folder()
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != folder]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others] if any(others) else [folder])
    return folder


def _warn_if_trl_found_none() -> None:
    """TRL checks for liger-kernel once, when it is imported."""
    checks = sys.modules.get("trl.import_utils")
    if checks is not None and not getattr(checks, "is_liger_kernel_available", lambda: True)():
        warnings.warn(
            "TRL found no liger-kernel when it was imported, and will refuse its Liger losses. Call "
            "liger.replace_liger_kernel() before importing TRL, or start the script with `python -m liger`.",
            stacklevel=3,
        )


def replace_liger_kernel() -> None:
    """Make `import liger_kernel` give our code, in this process and in those that it starts.

    liger-kernel need not be installed. If it has been imported already, this raises a `RuntimeError`.
    A second call does nothing.
    """
    loaded = sys.modules.get(PACKAGE)
    if loaded is not None:
        if vars(loaded).get("__stand_in__") == _OUR_PACKAGE:
            return
        raise RuntimeError(
            f"{PACKAGE} has already been imported, from {vars(loaded).get('__file__')}. Call "
            "liger.replace_liger_kernel() before importing anything that uses it, or start the script "
            "with `python -m liger script.py`."
        )
    sys.modules.pop(PACKAGE, None)  # an entry of None would block the import
    # Scripts assume that `sys.path[0]` is their own folder, so it stays first unless it shadows the stub.
    position = 0 if PathFinder.find_spec(PACKAGE, sys.path[:1]) else 1
    sys.path.insert(position, replace_in_new_processes())
    importlib.import_module(PACKAGE)
    forget_that_liger_kernel_was_missing()
    _warn_if_trl_found_none()
