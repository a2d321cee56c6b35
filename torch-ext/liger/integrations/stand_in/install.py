"""Puts a folder with a `liger_kernel` and its metadata at the front of the import path.

An import hook would serve this process alone. Frameworks start their workers as new interpreters, which
inherit `PYTHONPATH`, and they look up the package's version before they import it.
"""

from __future__ import annotations

import atexit
import importlib
import os
import shutil
import sys
import tempfile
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


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child runs its parent's exit handlers too
        shutil.rmtree(folder, ignore_errors=True)


def _new_folder() -> str:
    folder = Path(tempfile.mkdtemp(prefix="liger-stand-in-"))
    atexit.register(_remove, folder, os.getpid())
    file, modules = os.path.abspath(str(sys.modules[_OURS].__file__)), f"{__package__}.modules"
    files = {
        f"{PACKAGE}/__init__.py": _SOURCE.format(version=VERSION, ours=_OURS, file=file, modules=modules),
        f"{PACKAGE}-{VERSION}.dist-info/METADATA": _METADATA,
        f"{PACKAGE}-{VERSION}.dist-info/top_level.txt": f"{PACKAGE}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return str(folder)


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
    folder = _new_folder()
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
    importlib.import_module(PACKAGE)
    forget_that_liger_kernel_was_missing()
