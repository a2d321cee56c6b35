"""Applies liger through `kernels`, the Hub's *loader*, which binds layers to modules by layer name.

`apply` finds out what each module computes, which gives the module a name. The loader picks the layer for
that name, and the module is then swapped to that layer as `apply` would swap it. So a training step runs the
same code either way.

    api.py              the public functions
    request.py          what `kernelize` leaves on a model, and how it is undone
    binding.py          runs the loader, and reconciles its layers with the swaps
    layer_names.py      the table of names, and mappings for the loader
    loader_patches.py   temporary changes to modules during the loader's pass
    model_parts.py      finds the transformers models inside a module
    versions.py         checks the versions of transformers and `kernels`
"""

from .api import kernel_config, kernel_mapping, kernelize

__all__ = ["kernel_config", "kernel_mapping", "kernelize"]
