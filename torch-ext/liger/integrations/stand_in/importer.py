"""The import hook that creates each submodule of `liger_kernel` from `table.py`, when it is imported."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import itertools
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import absent, table


def _path_in_table(module_name: str) -> str:
    """The module's name without the leading "liger_kernel."."""
    return module_name.partition(".")[2]


def _module_getattr(module: ModuleType, name: str) -> object:
    """A stand-in module's `__getattr__`. It raises `AttributeError`, which `hasattr` and pickle expect."""
    full = f"{module.__name__}.{name}"
    if _path_in_table(full) in table.PATHS:
        return importlib.import_module(full)
    found = table.made_on_demand(_path_in_table(module.__name__), name)
    if found is None:
        raise AttributeError(absent.message(full))
    return found


def _is_called_by_find_spec() -> bool:
    """Whether `importlib.util.find_spec` is asking. Its callers expect None for a missing module."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 4)
    return any(frame.f_code is importlib.util.find_spec.__code__ for frame, _ in callers)


class _Importer:
    """The finder and loader. It marks every module as a package.

    So `from module import missing_name` tries to import a submodule, and gets our message from `find_spec`.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(f"{absent.PACKAGE}."):
            return None
        if _path_in_table(name) not in table.PATHS:
            if _is_called_by_find_spec():
                return None
            # No `name=`: with it, `from package import name` would swallow this error and its message.
            raise ModuleNotFoundError(absent.message(name))
        return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = table.PATHS[_path_in_table(module.__name__)]
        public = [name for name in names if not name.startswith("_")]
        vars(module).update(names, __all__=public, __getattr__=functools.partial(_module_getattr, module))


_IMPORTER = _Importer()


def serve(package: ModuleType) -> None:
    """Install the hook and fill in `package`. The stub `liger_kernel/__init__.py` calls this."""
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    _IMPORTER.exec_module(package)
