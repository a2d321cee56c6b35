"""Runs a program with liger in place of liger-kernel, in its process and in those that it starts.

usage: python -m liger script.py [arguments]
       python -m liger -m module [arguments]
       python -m liger command [arguments]     (such as torchrun, axolotl or bash)
"""

from __future__ import annotations

import os
import runpy
import shutil
import signal
import subprocess
import sys

from .integrations.stand_in import replace_liger_kernel


def _run_script(path: str, arguments: list[str]) -> None:
    # `-m` has put the working directory first, where `python script.py` has the script's folder.
    if sys.path[0] == os.getcwd():
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    sys.argv = [path, *arguments]
    replace_liger_kernel()
    runpy.run_path(path, run_name="__main__")


def _run_command(path: str, arguments: list[str]) -> None:
    """As a child, since the stand-in's folder lasts only as long as this process."""
    replace_liger_kernel()
    with subprocess.Popen([path, *arguments]) as child:
        handlers = {
            signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),  # the terminal tells the child too
            signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: child.terminate()),
        }
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if child.returncode:
        sys.exit(child.returncode if child.returncode > 0 else 128 - child.returncode)  # as a shell does


def _is_python(path: str) -> bool:
    """Whether this is for Python to run. Only a program that is executable can be for something else."""
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "__main__.py"))
    return os.path.isfile(path) and (path.endswith((".py", ".pyz")) or not os.access(path, os.X_OK))


def _run(name: str, arguments: list[str]) -> None:
    if _is_python(name):
        return _run_script(name, arguments)
    beside_python = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", "")))
    path = shutil.which(name, path=beside_python) or shutil.which(os.path.join(os.curdir, name))
    if path is None:
        sys.exit(f"liger: {name!r} is neither a file nor a command\n\n{__doc__}")
    _run_command(path, arguments)


def main(arguments: list[str]) -> None:
    # DeepSpeed's launcher and torch.distributed.launch put this before the script's name.
    has_rank = bool(arguments) and arguments[0].startswith(("--local-rank=", "--local_rank="))
    rank, arguments = arguments[:has_rank], arguments[has_rank:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
    elif len(arguments) > 1 and arguments[0] == "-m":
        sys.argv = [arguments[1], *rank, *arguments[2:]]
        replace_liger_kernel()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments and not arguments[0].startswith("-"):
        _run(arguments[0], [*rank, *arguments[1:]])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
