"""Runs a Python program with liger in place of liger-kernel, in its process and in those that it starts.

usage: python -m liger script.py [arguments]
       python -m liger -m module [arguments]
       python -m liger command [arguments]     (a Python program on the PATH, such as torchrun)
"""

from __future__ import annotations

import os
import runpy
import shutil
import sys

from .integrations.stand_in import replace_liger_kernel


def _run_script(name: str, arguments: list[str]) -> None:
    is_runnable = os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py"))
    beside_python = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", "")))
    path = name if is_runnable else shutil.which(name, path=beside_python)
    if path is None:
        sys.exit(f"liger: {name!r} is neither a file nor a command\n\n{__doc__}")
    if (
        sys.path[0] == os.getcwd()
    ):  # from `-m`. As in `python script.py`, the script's folder is there instead.
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    sys.argv = [path, *arguments]
    replace_liger_kernel()
    runpy.run_path(path, run_name="__main__")


def main(arguments: list[str]) -> None:
    # DeepSpeed's launcher and torch.distributed.launch put this before the script's name.
    rank = (
        [arguments.pop(0)]
        if arguments and arguments[0].startswith(("--local-rank=", "--local_rank="))
        else []
    )
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
    elif len(arguments) > 1 and arguments[0] == "-m":
        sys.argv = [arguments[1], *rank, *arguments[2:]]
        replace_liger_kernel()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments and not arguments[0].startswith("-"):
        _run_script(arguments[0], [*rank, *arguments[1:]])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(sys.argv[1:])
