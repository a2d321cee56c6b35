"""The one module that uses Triton's private APIs. `tests/test_launch.py` fails when one goes away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton import knobs

#: The releases that launch as `Launcher` says, and specialise on no more than `launch_often` looks at.
KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")


class Launcher(NamedTuple):
    """`run(x, y, z, stream, *handles, *arguments)` launches a compiled kernel. Tensors may be addresses."""

    run: Callable[..., None]
    handles: tuple[Any, ...]
    kernel: Any  # Triton unloads a compiled kernel when the last reference to it goes
    takes_tuple: bool = False  # whether the arguments go in as one tuple instead


def launcher_of(compiled: Any) -> Launcher | None:
    """Given what a launch has returned. None unless that is for NVIDIA, by a release that we know."""
    release = ".".join(triton.__version__.split(".")[:2])
    if compiled is None or release not in KNOWN_RELEASES or compiled.metadata.target.backend != "cuda":
        return None
    wrapper, metadata = compiled.run, (compiled.packed_metadata, None, None, None)  # and no hooks
    # Unless it has scratch memory to allocate or a sanitiser to serve, Triton's wrapper only adds constants.
    if release in ("3.6", "3.9") and not (wrapper.global_scratch_size or wrapper.profile_scratch_size):
        function, scratch = (
            (compiled.function, wrapper.launch_cooperative_grid, wrapper.launch_pdl),
            (None, None),
        )
        if release == "3.6":
            return Launcher(wrapper.launch, (*function, *scratch, *metadata), compiled)
        if not wrapper.gsan_enabled:
            handles = (*function, *metadata, *scratch, wrapper.arg_annotations, wrapper.kernel_signature)
            return Launcher(wrapper.launch, handles, compiled, takes_tuple=True)
    return Launcher(wrapper, (compiled.function, *metadata), compiled)


def has_launch_hooks() -> bool:
    """Whether a profiler has hooks in Triton, which a `Launcher` would not call."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
