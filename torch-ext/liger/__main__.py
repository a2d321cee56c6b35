"""Runs a program with liger in place of liger-kernel, in its process and in those that it starts.

usage: python -m liger script.py [arguments]
       python -m liger -m module [arguments]
       python -m liger command [arguments]     (such as torchrun, axolotl or bash)
"""

from __future__ import annotations

import os
import shutil
import signal
import sys

from .integrations.stand_in.install import replace_in_new_processes


def _python_command() -> list[str]:
    """This interpreter, followed by the options that came before `-m liger` on its command line."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if options and not options[-1].startswith("-"):  # the module's name, unless it is joined to `-m`
        options.pop()
    last = options.pop().partition("m")[0] if options else "-"  # what was joined to `-m`: `-u`, from `-um`
    return [sys.executable, *options, *([] if last == "-" else [last])]


def _is_python_script(path: str) -> bool:
    """Whether this interpreter should run `path`. Any other executable file names its own interpreter."""
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "__main__.py"))
    return os.path.isfile(path) and (path.endswith((".py", ".pyz")) or not os.access(path, os.X_OK))


def _program_command(name: str) -> list[str]:
    """The command that runs a script, or a program beside this interpreter, on `PATH`, or in this folder."""
    if _is_python_script(name):
        return [*_python_command(), name]
    search_path = os.pathsep.join((os.path.dirname(sys.executable), os.environ.get("PATH", "")))
    path = shutil.which(name, path=search_path) or shutil.which(os.path.join(os.curdir, name))
    if path is None:
        sys.exit(f"liger: {name!r} is neither a file nor a command\n\n{__doc__}")
    return [path]


def command_for(arguments: list[str]) -> list[str]:
    """The command line to execute for the arguments of `python -m liger`. Exits if they name no program."""
    # DeepSpeed's launcher and torch.distributed.launch put this before the script's name.
    has_rank = bool(arguments) and arguments[0].startswith(("--local-rank=", "--local_rank="))
    rank, arguments = arguments[:has_rank], arguments[has_rank:]
    if len(arguments) > 1 and arguments[0] == "-m":
        return [*_python_command(), *arguments[:2], *rank, *arguments[2:]]
    if arguments and not arguments[0].startswith("-"):
        return [*_program_command(arguments[0]), *rank, *arguments[1:]]
    sys.exit(__doc__)


def main(arguments: list[str]) -> None:
    """Replace this process with the program. It starts as it would without us, with torch not imported."""
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if sys.flags.ignore_environment:
        sys.exit("liger: -E and -I ignore PYTHONPATH. Call liger.replace_liger_kernel() in the script.")
    command = command_for(arguments)
    replace_in_new_processes()
    if hasattr(signal, "SIGPIPE"):  # Python ignores this signal, and the program would inherit that
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        sys.exit(f"liger: cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
