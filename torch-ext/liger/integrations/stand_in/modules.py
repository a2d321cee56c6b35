"""Makes the modules of `liger_kernel` from the table, as they are imported."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import itertools
import sys
import traceback
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import absent, table


def _path_of(module_name: str) -> str:
    return module_name.partition(".")[2]


def _look_up(module: ModuleType, name: str) -> Any:
    """A module's `__getattr__`. It raises no `ImportError`, which `hasattr` and pickle would not survive."""
    full = f"{module.__name__}.{name}"
    if _path_of(full) in table.PATHS:
        return importlib.import_module(full)
    found = table.made_on_demand(_path_of(module.__name__), name)
    if found is None:
        raise AttributeError(absent.message(full))
    return found


def _is_only_asked() -> bool:
    """Whether our finder was reached from `importlib.util.find_spec`, whose callers expect None."""
    callers = itertools.islice(traceback.walk_stack(inspect.currentframe()), 4)
    return any(frame.f_code is importlib.util.find_spec.__code__ for frame, _ in callers)


class _Importer:
    """Each module is a package. So `from module import name` ends here too, if there is no such name."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{absent.PACKAGE}."):
            return None
        if _path_of(name) not in table.PATHS:
            if _is_only_asked():
                return None
            raise ModuleNotFoundError(absent.message(name))  # given a `name`, `from` would drop the message
        return ModuleSpec(name, self, origin=__file__, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = table.PATHS[_path_of(module.__name__)]
        public = [name for name in names if not name.startswith("_")]
        vars(module).update(names, __all__=public, __getattr__=functools.partial(_look_up, module))


_IMPORTER = _Importer()


def serve(package: ModuleType) -> None:
    """Called by the `liger_kernel/__init__.py` that `install.py` writes."""
    if _IMPORTER not in sys.meta_path:
        sys.meta_path.insert(0, _IMPORTER)
    _IMPORTER.exec_module(package)
