"""Divides a module into its transformers models, each of which is kernelized by itself, and the rest."""

from __future__ import annotations

from torch import nn


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "use_kernels")


def outermost_models(module: nn.Module) -> list[nn.Module]:
    """The transformers models in `module` that lie in no other. That may be `module` itself."""
    if is_transformers_model(module):
        return [module]
    return [model for child in module.children() for model in outermost_models(child)]


def _parts_outside_models(module: nn.Module) -> list[nn.Module]:
    """The largest submodules that neither hold a transformers model nor belong to one, as a projector."""
    owned = {inner for owner in outermost_models(module) for inner in owner.modules()}

    def parts(of: nn.Module) -> list[nn.Module]:
        if of in owned:
            return []
        return [part for child in of.children() for part in parts(child)] if outermost_models(of) else [of]

    return list(dict.fromkeys(parts(module)))


def parts_of(model: nn.Module) -> list[nn.Module]:
    """The modules that a request on `model` covers. A transformers model inside it has its own request."""
    return [model] if is_transformers_model(model) else _parts_outside_models(model)
