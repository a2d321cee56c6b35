"""`liger.apply` and `liger.revert`: walk a model, and swap in our `forward` wherever a module is recognised.

`_apply_to_model` lists the passes. Each stores its decisions on the modules, under `DECIDED`, from where the
report collects them. `apply` only installs the swaps: each call checks again that they are still right.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

from torch import nn

from ..blocks.budget import Budget
from ..recognition import attention, formulas, gated_norm, glu, hyper_connection, layer_plans, norm
from ..recognition.bytecode import updates_in_place
from ..recognition.layer_plans import LayerPlan
from ..recognition.sandbox import COULD_NOT_RUN
from ..recognition.verdict import forget_shared
from . import experts, head, liger_kernel_conflict, plan_selection, planned_layer, swaps, trainers, trl
from . import fp8 as fp8_layers
from . import unpad as unpadding
from .apply_options import SWITCHED_OFF, ApplyOptions, parse_options
from .checkpointing import ACTIVATION_BYTES, SHARE, BudgetShare
from .head.state import FUSED
from .report import DECIDED, Entry, Report, decisions_of, report_of

#: The recognisers of single ops. The first whose `is_candidate` accepts a module decides on it.
_RECOGNISERS = (formulas, gated_norm, hyper_connection, norm, glu)
_NO_PLANNED_LAYERS = "it has no planned layers"


class _Decision(NamedTuple):
    op: str  # the switch that governs it
    reason: str | None  # why the module was left as it is; None if it was swapped


def _swap_forward(
    module: nn.Module, enabled: bool, recipe: object, forward: Callable[..., Any]
) -> str | None:
    """Give the module our `forward`, or return why not. A string as `recipe` is why it was not recognised."""
    if not enabled:
        return SWITCHED_OFF
    if isinstance(recipe, str):
        return recipe
    if swaps.has_foreign_forward(module):
        return "its forward has been replaced"
    swaps.put_forward(module, forward)
    return None


def _swap_single_module(module: nn.Module, options: ApplyOptions) -> Iterator[_Decision]:
    """Swap this module if it is experts, a norm, an activation, an MLP, a model with a head, or attention."""
    enabled = options.enabled
    if experts.is_candidate(module):
        recipe = experts.prepare(module)
        if experts.is_chosen_by_name(module) and not isinstance(recipe, str):
            yield _Decision("experts", None)  # transformers calls our back end already
        else:
            yield _Decision("experts", _swap_forward(module, enabled["experts"], recipe, experts.forward))
    elif recogniser := next((r for r in _RECOGNISERS if r.is_candidate(module)), None):
        recipe = recogniser.recipe_of(module)
        op = recogniser.op_of(module, recipe)
        forward = glu.tiled_forward if recogniser is glu and enabled["tiled_mlp"] else recogniser.forward
        yield _Decision(op, _swap_forward(module, enabled[op], recipe, forward))
    elif head.is_candidate(module):
        fused, plain = enabled[FUSED], enabled["cross_entropy"]
        why_not_fused, why_not_plain = head.swap(module, fused, plain, options.head_options)
        yield _Decision(FUSED, why_not_fused if fused else options.why_head_is_off)
        yield _Decision("cross_entropy", why_not_plain if plain else SWITCHED_OFF)
    elif attention.rotary_functions(module):
        patched = attention.recipe_of(module)
        yield _Decision("rope", _swap_forward(module, enabled["rope"], patched, attention.forward))
    elif (unsupported := _unsupported(module)) is not None:
        yield unsupported


def _unsupported(module: nn.Module) -> _Decision | None:
    """An entry in the report for a module that users would expect us to speed up, and that no op covers."""
    name = type(module).__name__
    if name.endswith("Experts") and any(p.dim() == 3 for p in module.parameters(recurse=False)):
        reason = "it does not go through transformers' ExpertsInterface"
        return None if experts.is_in_dense_block(module) else _Decision("experts", reason)
    if any(word in name for word in ("DeltaNet", "Mamba", "LinearAttention")) and hasattr(module, "conv1d"):
        return _Decision("fusions", "we have no kernel for its scan, so it runs as transformers has it")
    return None


def _candidate_layers(model: nn.Module) -> list[nn.Module]:
    """The layers in the lists of a decoder or a vision tower, or the model itself if it is a single layer."""
    lists = [module for module in model.modules() if isinstance(module, (nn.ModuleList, nn.Sequential))]
    candidates = dict.fromkeys([model, *(item for items in lists for item in items if item is not None)])
    return [
        m
        for m in candidates
        if DECIDED not in vars(m) and not isinstance(m, nn.Sequential) and layer_plans.is_candidate(m)
    ]


def _swap_layer(layer: nn.Module, enabled: bool, predicted: LayerPlan | str) -> None:
    """Make this a planned layer, unless the trace on made-up arguments has shown that it cannot be one."""
    reason = _swap_forward(layer, enabled, predicted, planned_layer.forward)
    if reason is not None and reason.startswith(COULD_NOT_RUN):  # it may well run on its real arguments
        reason = _swap_forward(layer, enabled, None, planned_layer.forward)
        reason = reason or "only its first call can tell: see liger.report"
    vars(layer)[DECIDED] = {"fusions": reason}


def _plan_layers(model: nn.Module, options: ApplyOptions) -> None:
    """Swap the layers. Their plans build on their children's swaps, so those must be in place."""
    predictions: dict[tuple[Hashable, ...], LayerPlan | str] = {}  # layers of equal structure are traced once
    enabled = options.enabled["fusions"]
    for layer in _candidate_layers(model):
        predicted: LayerPlan | str = SWITCHED_OFF
        if enabled:
            if (structure := plan_selection.structure_of(layer)) not in predictions:
                predictions[structure] = plan_selection.predict_plan(layer)
            predicted = predictions[structure]
        _swap_layer(layer, enabled, predicted)
        if options.fp8:
            fp8_layers.switch_on(layer, predicted, options.fp8 == "force", options.enabled[fp8_layers.COPIES])
    if options.fp8 and not predictions:
        decisions_of(model)[fp8_layers.FP8] = _NO_PLANNED_LAYERS


def _protect_norm_inputs(model: nn.Module) -> None:
    """Make a swapped norm clone its input if its parent may overwrite that, as with `residual += branch`.

    Our norm saves its input for backward. The model's own may save an fp32 copy, and so survive the write.
    """
    for module in model.modules():
        norms = [child for child in module.children() if swaps.swap_of(child) is norm.forward]
        if norms and updates_in_place(type(module).forward):
            for child in norms:
                vars(child)[norm.COPIES_INPUT] = True


def _swap_decoders(model: nn.Module, options: ApplyOptions, trainer: Any) -> None:
    """Set up `unpad` and `cuda_graphs`. Without a trainer, their default of None means off."""
    switches = {"unpad": options.unpad, "cuda_graphs": options.cuda_graphs}
    if trainer is None:
        switches = {name: bool(value) for name, value in switches.items()}
    wanted = [name for name, value in switches.items() if value is not False]
    if not wanted:
        return
    decoders = [module for module in model.modules() if unpadding.is_candidate(module)]
    for decoder in decoders:
        reason = unpadding.swap(
            decoder, planned_layer.forward, switches["unpad"], switches["cuda_graphs"], trainer
        )
        decisions_of(decoder).update(dict.fromkeys(wanted, reason))
    if not decoders:
        reason = "it has no decoder of transformers' with a list of layers"
        decisions_of(model).update(dict.fromkeys(wanted, reason))


def _swap_heads_for_any_loss(model: nn.Module, options: ApplyOptions, trainer: Any) -> None:
    reasons = head.enable_any_loss(model, options.head_options)
    if trainer is None and not reasons and not any(map(head.is_candidate, model.modules())):
        reasons = {model: "it has no Linear that is as wide as the vocabulary of one of its embeddings"}
    for module, reason in reasons.items():
        decisions_of(module)[FUSED] = reason


def _share_budget(model: nn.Module, activation_bytes: float | str) -> None:
    """Give one activation budget to the planned layers of the largest list, which is the decoder's."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    largest = max(lists, key=lambda items: sum(p.numel() for p in items.parameters()), default=())
    layers = [m for m in largest if swaps.installed_swap(m) is planned_layer.forward]
    budget = Budget(None if isinstance(activation_bytes, str) else activation_bytes)  # the string is "auto"
    for position, layer in enumerate(layers):
        vars(layer)[SHARE] = BudgetShare(budget, len(layers) - position)
        decisions_of(layer)[ACTIVATION_BYTES] = None
    if not layers:
        decisions_of(model)[ACTIVATION_BYTES] = _NO_PLANNED_LAYERS


def _apply_to_model(model: nn.Module, options: ApplyOptions, trainer: Any, trained: bool = True) -> Report:
    """`trainer` may be None. `trained` is False for its other models, such as a reference or a teacher."""
    _remove_swaps(model)
    for module in model.modules():
        if trainer is not None and options.enabled[FUSED] and head.is_candidate(module):
            vars(module)[trl.UNDER_TRAINER] = True
        if decided := dict(_swap_single_module(module, options)):
            vars(module)[DECIDED] = decided
    if options.any_loss and options.enabled[FUSED]:
        _swap_heads_for_any_loss(model, options, trainer)
    _protect_norm_inputs(model)
    _plan_layers(model, options)
    _swap_decoders(model, options, trainer)
    if trained and options.activation_bytes is not None:
        _share_budget(model, options.activation_bytes)
    swaps.protect_from_kernelize(model)
    liger_kernel_conflict.watch(model)
    entries = (
        Entry(op, name, type(module).__name__, reason)
        for name, module in model.named_modules()
        for op, reason in vars(module).get(DECIDED, {}).items()
    )
    return report_of(model, entries)


def _check_target(model: object) -> None:
    if not isinstance(model, nn.Module) and not trainers.is_trainer(model):
        raise TypeError(
            f"model is a {type(model).__name__}, expected a torch.nn.Module or a transformers Trainer"
        )


def apply(
    model: Any,
    *,
    rms_norm: bool = True,
    layer_norm: bool = True,
    rope: bool = True,
    swiglu: bool = True,
    geglu: bool = True,
    cross_entropy: bool = True,
    fused_linear_cross_entropy: bool = True,
    experts: bool = True,
    group_norm: bool = True,
    poly_norm: bool = True,
    dyt: bool = True,
    relu_squared: bool = True,
    hyper_connections: bool = True,
    fusions: bool = True,
    tiled_mlp: bool = False,
    scratch_bytes: int | None = None,
    skip_ignored: bool | None = None,
    unpad: bool | None = None,
    any_loss: bool | None = None,
    activation_bytes: float | Literal["auto"] | None = None,
    cuda_graphs: bool | None = None,
    fp8: bool | Literal["force"] = False,
    fp8_copies: bool = True,
) -> Report:
    """Run a model, or all models of a trainer, on our ops wherever those compute what the model's code does.

    The swaps go on this model's own modules: other models keep their `forward`, and every `state_dict` keeps
    its keys. A second call replaces the first. Returns what was swapped, and why the rest was left.

    Each op has a switch of its name. The others:

    - `fused_linear_cross_entropy` computes the head and the loss together, without storing all logits.
      `scratch_bytes` and `skip_ignored` go to `linear_cross_entropy` for that.
    - `cross_entropy` computes the loss whenever real logits exist, as in evaluation.
    - `any_loss` fuses the head with losses other than the stock causal one. By default it is off for a model,
      and on for a trainer.
    - `fusions` plans each layer: its swapped ops, projections, adapters and checkpointing then run as one.
    - `tiled_mlp` makes the swapped MLPs save only their input, and recompute the rest in backward.
    - `unpad` skips the padding tokens, and `cuda_graphs` replays each layer from a CUDA graph. By default
      both are off for a model, and on for a trainer wherever they are right and faster.
    - `activation_bytes` is how much the checkpointed layers may save, so as not to recompute it.
    - `fp8` runs the planned layers' projections in FP8 where that is faster. "force" does so wherever their
      shapes fit, and emulates FP8 on a CPU. `fp8_copies` caches FP8 copies of the weights that do not change.
    """
    keywords = dict(locals())
    _check_target(keywords.pop("model"))
    options = parse_options(keywords, for_trainer=not isinstance(model, nn.Module))
    if fp8:
        for each in [model] if isinstance(model, nn.Module) else trainers.models_of(model):
            fp8_layers.check_devices(each, fp8 == "force")
    forget_shared()
    if isinstance(model, nn.Module):
        return _apply_to_model(model, options, None)

    trainer = model
    if fp8:
        fp8_layers.warn_of_precomputed_reference(trainer)
    trainers.detach(trainer)
    if fused_linear_cross_entropy and (reason := trainers.replace_trl_head(trainer)) is not None:
        options = options._replace(enabled={**options.enabled, FUSED: False}, why_head_is_off=reason)
    apply_to_trained = functools.partial(_apply_to_model, options=options, trainer=trainer)
    trainers.attach(trainer, apply_to_trained)
    head.prepare_trainer_loss(trainer, options.any_loss and options.enabled[FUSED])
    trained, *others = trainers.models_of(trainer)
    for other in others:
        _apply_to_model(other, options, trainer, trained=False)
    return apply_to_trained(trained)


def _remove_swaps(model: nn.Module) -> None:
    unpadding.release_graphs(model)
    liger_kernel_conflict.forget(model)
    for module in model.modules():
        swaps.strip(module)


def is_applied(module: nn.Module) -> bool:
    """Whether the user's own `apply`, and not one that `kernelize` ran, has decided on this one module."""
    return swaps.BY_NAME not in vars(module) and (
        DECIDED in vars(module) or swaps.is_protected_from_kernelize(module)
    )


def _revert_model(model: nn.Module) -> None:
    """Undo `apply` only. If the model was also given to `kernelize`, that takes effect again."""
    if any(swaps.BY_NAME in vars(m) for m in model.modules()) and not any(map(is_applied, model.modules())):
        return
    _remove_swaps(model)
    for module in model.modules():
        if (request := vars(module).get(swaps.KERNELIZED)) is not None:
            request.resume(module)


def revert(model: Any) -> None:
    """Undo `apply` on a model or a trainer. Does nothing if `apply` was never called on it."""
    _check_target(model)
    if isinstance(model, nn.Module):
        return _revert_model(model)
    trainers.detach(model)
    for each in trainers.models_of(model):
        _revert_model(each)
