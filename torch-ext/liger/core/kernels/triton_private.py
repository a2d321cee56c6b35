"""The one module that uses Triton's private APIs. `tests/test_launch.py` fails when one goes away."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from triton import knobs

#: The releases whose launch convention `Launcher` follows, and which specialise a kernel on nothing beyond
#: the cache key of `launch_cached`. Under any other release, every launch goes through Triton.
KNOWN_RELEASES = ("3.6", "3.7", "3.8", "3.9")


class Launcher(NamedTuple):
    """A compiled kernel that can be launched without Triton's argument binding and specialisation.

    The call is `run(x, y, z, stream, *handles, *arguments)`, where x, y and z are the grid. A tensor
    argument may be given as its address.
    """

    run: Callable[..., None]
    handles: tuple[Any, ...]  # the CUDA function, its metadata and other constants of each launch
    kernel: Any  # Triton unloads a compiled kernel when the last reference to it goes
    takes_tuple: bool = False  # whether `run` takes the kernel's arguments as one tuple, not unpacked


def launcher_of(compiled: Any) -> Launcher | None:
    """The launcher of what `kernel[grid](...)` has returned. None except on NVIDIA, in a known release."""
    release = ".".join(triton.__version__.split(".")[:2])
    if compiled is None or release not in KNOWN_RELEASES or compiled.metadata.target.backend != "cuda":
        return None
    wrapper, metadata = compiled.run, (compiled.packed_metadata, None, None, None)  # None for the hooks
    # Triton's Python wrapper only adds constants to the call of the C launcher, so we skip it too, unless it
    # has to allocate scratch memory or Triton's global sanitiser (gsan) is on.
    if release in ("3.6", "3.9") and not (wrapper.global_scratch_size or wrapper.profile_scratch_size):
        function = (compiled.function, wrapper.launch_cooperative_grid, wrapper.launch_pdl)
        scratch = (None, None)
        if release == "3.6":
            return Launcher(wrapper.launch, (*function, *scratch, *metadata), compiled)
        if not wrapper.gsan_enabled:
            handles = (*function, *metadata, *scratch, wrapper.arg_annotations, wrapper.kernel_signature)
            return Launcher(wrapper.launch, handles, compiled, takes_tuple=True)
    return Launcher(wrapper, (compiled.function, *metadata), compiled)


def has_launch_hooks() -> bool:
    """Whether a profiler has installed launch hooks in Triton. A `Launcher` would bypass them."""
    enter, leave = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(enter, "calls", enter) or getattr(leave, "calls", leave))
