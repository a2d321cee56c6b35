"""Puts a folder with a `liger_kernel` and its metadata at the front of the import path.

An import hook would serve this process alone. Frameworks start their workers as new interpreters, which
inherit `PYTHONPATH`, and they look up the package's version before they import it. The folder is in the
user's cache and stays there, since a worker may outlive its parent, or run on another node.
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

#: The release whose interface we serve.
VERSION = "0.8.7+standin"

_OURS = __name__.rsplit(".", 3)[0]  # the loader imports each build under a name of its own
_METADATA = f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {VERSION}\nSummary: liger in its place\n"
_SOURCE = '''\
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


def _files() -> dict[str, str]:
    file, modules = os.path.abspath(str(sys.modules[_OURS].__file__)), f"{__package__}.modules"
    return {
        f"{PACKAGE}/__init__.py": _SOURCE.format(version=VERSION, ours=_OURS, file=file, modules=modules),
        f"{PACKAGE}-{VERSION}.dist-info/METADATA": _METADATA,
        f"{PACKAGE}-{VERSION}.dist-info/top_level.txt": f"{PACKAGE}\n",
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        file = folder / name
        if not file.is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_name(uuid.uuid4().hex)  # other ranks write and read the same files meanwhile
            draft.write_text(text, encoding="utf-8")
            draft.replace(file)


def _folder() -> str:
    """Named after what it holds, so each installed copy of liger has one."""
    files = _files()
    name = f"stand-in-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}"
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "liger", name).absolute()
        _write(folder, files)
    except (OSError, RuntimeError):  # a container may have no home, or one that is read-only
        folder = Path(tempfile.mkdtemp(prefix="liger-stand-in-"))
        _write(folder, files)
    return str(folder)


def replace_in_new_processes() -> str:
    """Returns the folder that is now first in `PYTHONPATH`."""
    folder = _folder()
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != folder]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *others] if any(others) else [folder])
    return folder


def _warn_if_trl_has_looked() -> None:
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
        if vars(loaded).get("__stand_in__") == _OURS:
            return
        raise RuntimeError(
            f"{PACKAGE} has already been imported, from {vars(loaded).get('__file__')}. Call "
            "liger.replace_liger_kernel() before importing anything that uses it, or start the script "
            "with `python -m liger script.py`."
        )
    sys.modules.pop(PACKAGE, None)  # an entry of None would block the import
    # Scripts take the first entry for their own folder, so it stays first unless it would hide ours.
    position = 0 if PathFinder.find_spec(PACKAGE, sys.path[:1]) else 1
    sys.path.insert(position, replace_in_new_processes())
    importlib.import_module(PACKAGE)
    forget_that_liger_kernel_was_missing()
    _warn_if_trl_has_looked()
