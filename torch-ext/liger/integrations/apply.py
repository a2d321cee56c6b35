"""`apply` and `revert`: walk a model, and swap what is recognised."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from numbers import Real
from typing import Any, Literal, NamedTuple

from torch import nn

from ..blocks.budget import Budget
from ..core import checks
from ..recognition import attention, formulas, gated_norm, glu, hyper_connection, layer, norm
from ..recognition.specimen import COULD_NOT_RUN, updates_in_place
from ..recognition.verdict import forget_shared
from . import experts, head, original, planned, planning, swaps, trainers, trl
from . import fp8 as eight_bits
from . import unpad as packing
from .checkpointing import ACTIVATION_BYTES, SHARE, Share
from .head.state import FUSED
from .report import DECIDED, Entry, Report, report_of

_OFF = "switched off"

#: An op, and why it was left.
Decision = tuple[str, "str | None"]


def _swap(module: nn.Module, on: bool, found: Any, forward: Any) -> str | None:
    """Give the module `forward`, or return why not. `found` is a string if it is not recognised."""
    if not on:
        return _OFF
    if isinstance(found, str):
        return found
    if swaps.foreign_forward(module):
        return "its forward has been replaced"
    swaps.put_forward(module, forward)
    return None


def _visit(module: nn.Module, switches: _Switches) -> Iterator[Decision]:
    """Swap what can be swapped in this one module."""
    on = switches.on
    if experts.is_candidate(module):
        found = experts.prepare(module)
        by_name = experts.is_chosen_by_name(module) and not isinstance(found, str)
        yield "experts", None if by_name else _swap(module, on["experts"], found, experts.forward)
    elif known := next(
        (k for k in (formulas, gated_norm, hyper_connection, norm, glu) if k.is_candidate(module)), None
    ):
        found = known.recipe_of(module)
        op, forward = (
            known.op_of(module, found),
            glu.tiled_forward if known is glu and on["tiled_mlp"] else known.forward,
        )
        yield op, _swap(module, on[op], found, forward)
    elif head.is_candidate(module):
        fused, plain = on[FUSED], on["cross_entropy"]
        reasons = head.swap(module, fused, plain, switches.for_head)
        yield FUSED, reasons[0] if fused else switches.why_head_is_off
        yield "cross_entropy", reasons[1] if plain else _OFF
    elif attention.rotary_functions(module):
        yield "rope", _swap(module, on["rope"], attention.recipe_of(module), attention.forward)
    elif (missed := _missed(module)) is not None:
        yield missed


def _missed(module: nn.Module) -> Decision | None:
    """What users would expect us to reach, and no op of ours computes."""
    name = type(module).__name__
    if name.endswith("Experts") and any(p.dim() == 3 for p in module.parameters(recurse=False)):
        reason = "it does not go through transformers' ExpertsInterface"
        return None if experts.is_in_dense_block(module) else ("experts", reason)
    if any(word in name for word in ("DeltaNet", "Mamba", "LinearAttention")) and hasattr(module, "conv1d"):
        return "fusions", "we have no kernel for its scan, so it runs as transformers has it"
    return None


def _layers(model: nn.Module) -> list[nn.Module]:
    """Those in the lists of a decoder or a tower, and the model itself if it is a single layer."""
    lists = [module for module in model.modules() if isinstance(module, (nn.ModuleList, nn.Sequential))]
    candidates = dict.fromkeys([model, *(item for items in lists for item in items if item is not None)])
    return [
        m
        for m in candidates
        if DECIDED not in vars(m) and not isinstance(m, nn.Sequential) and layer.is_candidate(m)
    ]


def _plan_layers(model: nn.Module, switches: _Switches) -> None:
    """After all other swaps, on which a plan builds. Layers that are alike are tried once."""
    foreseen: dict[Any, Any] = {}
    on = switches.on["fusions"]
    for module in _layers(model):
        kind = planning.kind_of(module) if on else None
        if on and kind not in foreseen:
            foreseen[kind] = planning.foreseen(module)
        found = foreseen.get(kind, _OFF)
        reason = _swap(module, on, found, planned.forward)
        if reason is not None and reason.startswith(COULD_NOT_RUN):  # perhaps only without its real arguments
            reason = (
                _swap(module, on, None, planned.forward) or "only its first call can tell: see liger.report"
            )
        vars(module)[DECIDED] = {"fusions": reason}
        for part in found.parts if reason is None else ():
            if part.reason is not None:
                vars(module.get_submodule(part.path)).setdefault(DECIDED, {}).setdefault(part.op, part.reason)
        if switches.fp8:
            eight_bits.switch_on(module, found, switches.fp8 == "force", switches.on[eight_bits.COPIES])
    if switches.fp8 and not foreseen:
        vars(model).setdefault(DECIDED, {})[eight_bits.FP8] = "it has no planned layers"


def _protect_inputs(model: nn.Module) -> None:
    """Our norm's backward reads its input, where the model's own may have kept a copy in fp32."""
    for module in model.modules():
        norms = [child for child in module.children() if swaps.swap_of(child) is norm.forward]
        if norms and updates_in_place(type(module).forward):
            for child in norms:
                vars(child)[norm.COPIES_INPUT] = True


class _Switches(NamedTuple):
    on: dict[str, bool]  # those that are True or False
    for_head: dict[str, Any]
    unpad: bool | None
    any_loss: bool
    activation_bytes: float | str | None
    cuda_graphs: bool | None
    fp8: bool | str
    why_head_is_off: str = _OFF


def _pack_batches(model: nn.Module, switches: _Switches, trainer: Any) -> None:
    """For a model alone, what a trainer gets where it is right is off."""
    chosen = {"unpad": switches.unpad, "cuda_graphs": switches.cuda_graphs}
    chosen = {op: bool(value) if trainer is None else value for op, value in chosen.items()}
    wanted = [op for op, value in chosen.items() if value is not False]
    decoders = [module for module in model.modules() if packing.is_candidate(module)] if wanted else []
    for decoder in decoders:
        reason = packing.swap(decoder, planned.forward, *chosen.values(), trainer)  # type: ignore[call-arg]
        vars(decoder).setdefault(DECIDED, {}).update(dict.fromkeys(wanted, reason))
    if wanted and not decoders:
        reason = "it has no decoder of transformers' with a list of layers"
        vars(model).setdefault(DECIDED, {}).update(dict.fromkeys(wanted, reason))


def _serve_any_loss(model: nn.Module, switches: _Switches, trainer: Any) -> None:
    reasons = head.serve_any_loss(model, switches.for_head)
    if trainer is None and not reasons and not any(map(head.is_candidate, model.modules())):
        reasons = {model: "it has no Linear that is as wide as the vocabulary of one of its embeddings"}
    for module, reason in reasons.items():
        vars(module).setdefault(DECIDED, {})[FUSED] = reason


def _share_budget(model: nn.Module, activation_bytes: Any) -> None:
    """Among the planned layers of the largest list, which is the decoder's."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    largest = max(lists, key=lambda items: sum(p.numel() for p in items.parameters()), default=())
    layers = [m for m in largest if getattr(swaps.own_forward(m), "swap", None) is planned.forward]
    budget = Budget(None if activation_bytes == "auto" else activation_bytes)
    for position, module in enumerate(layers):
        vars(module)[SHARE] = Share(budget, len(layers) - position)
        vars(module)[DECIDED][ACTIVATION_BYTES] = None
    if not layers:
        vars(model).setdefault(DECIDED, {})[ACTIVATION_BYTES] = "it has no planned layers"


def _apply(model: nn.Module, switches: _Switches, trainer: Any, trained: bool = True) -> Report:
    _strip(model)
    for module in model.modules():
        if trainer is not None and switches.on[FUSED] and head.is_candidate(module):
            vars(module)[trl.UNDER_TRAINER] = True
        if decided := dict(_visit(module, switches)):
            vars(module)[DECIDED] = decided
    if switches.any_loss and switches.on[FUSED]:
        _serve_any_loss(model, switches, trainer)
    _protect_inputs(model)
    _plan_layers(model, switches)
    _pack_batches(model, switches, trainer)
    if trained and switches.activation_bytes is not None:
        _share_budget(model, switches.activation_bytes)
    swaps.hold(model)
    original.watch(model)
    return report_of(
        model,
        (
            Entry(op, name, type(module).__name__, reason)
            for name, module in model.named_modules()
            for op, reason in vars(module).get(DECIDED, {}).items()
        ),
    )


def _check_target(model: Any) -> None:
    if not isinstance(model, nn.Module) and not trainers.is_trainer(model):
        raise TypeError(
            f"model is a {type(model).__name__}, expected a torch.nn.Module or a transformers Trainer"
        )


def _checked(given: dict[str, Any], for_trainer: bool) -> _Switches:
    for_head = {name: given.pop(name) for name in ("scratch_bytes", "skip_ignored")}
    others = [given.pop(name) for name in ("unpad", "any_loss", "activation_bytes", "cuda_graphs", "fp8")]
    switches = _Switches(given, for_head, *others)
    for name, value in switches.on.items():
        checks.one_of(name, value, (True, False))
    if for_head["scratch_bytes"] is not None:
        checks.number("scratch_bytes", for_head["scratch_bytes"], 1)
    checks.one_of("skip_ignored", for_head["skip_ignored"], (None, True, False))
    checks.one_of("unpad", switches.unpad, (None, True, False))
    checks.one_of("any_loss", switches.any_loss, (None, True, False))
    checks.one_of("cuda_graphs", switches.cuda_graphs, (None, True, False))
    checks.one_of("fp8", switches.fp8, (True, False, "force"))
    if switches.fp8 and not switches.on["fusions"]:
        raise ValueError(f"fp8 is {switches.fp8!r} but fusions is False: only planned layers run in FP8")
    budget = switches.activation_bytes
    is_size = isinstance(budget, Real) and not isinstance(budget, bool) and 0 <= float(budget) <= math.inf
    if not (is_size or budget is None or (isinstance(budget, str) and budget == "auto")):
        raise ValueError(f'activation_bytes is {budget!r}, expected a number of bytes, "auto" or None')
    unpad, graphs = (None if v is None else bool(v) for v in (switches.unpad, switches.cuda_graphs))
    any_loss = for_trainer if switches.any_loss is None else bool(switches.any_loss)
    return switches._replace(unpad=unpad, any_loss=any_loss, cuda_graphs=graphs)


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
    """Put our ops into a model, or into all models of a trainer, wherever they compute what the model does.

    No other model changes, and no `state_dict` does. A second call replaces the first.
    `cross_entropy` serves the loss whenever real logits exist, as in evaluation.
    `fusions` plans each layer: its swapped ops, projections, adapters and checkpointing then run as one.
    `tiled_mlp` makes the swapped MLPs keep only their input, at the price of recomputing.
    `scratch_bytes` and `skip_ignored` are those of `linear_cross_entropy`, for the fused head.
    `unpad` skips padded tokens, and `cuda_graphs` replays each layer. By default both are off for a model,
    and on for a trainer wherever they are right and pay.
    `any_loss` fuses the head with losses other than the stock causal one. By default it is off for a model,
    and on for a trainer.
    `activation_bytes` is how much the checkpointed layers may keep, so as not to recompute it.
    `fp8` runs the planned layers' projections in FP8 where that is faster. "force" does so wherever their
    shapes fit, and emulates it on a CPU. `fp8_copies` keeps FP8 copies of the weights that do not change.
    """
    given = dict(locals())
    _check_target(given.pop("model"))
    switches = _checked(given, for_trainer=not isinstance(model, nn.Module))
    if fp8:
        for each in [model] if isinstance(model, nn.Module) else trainers.models_of(model):
            eight_bits.check_devices(each, fp8 == "force")
    forget_shared()
    if isinstance(model, nn.Module):
        return _apply(model, switches, None)
    if fp8:
        eight_bits.warn_of_precomputed_reference(model)
    trainers.release(model)
    if fused_linear_cross_entropy and (reason := trainers.serve_head(model)) is not None:
        unfused = {**switches.on, FUSED: False}
        switches = switches._replace(on=unfused, why_head_is_off=reason)
    to_trained = functools.partial(_apply, switches=switches, trainer=model)
    trainers.serve(model, to_trained)
    head.serve_trainers_loss(model, switches.any_loss and switches.on[FUSED])
    trained, *others = trainers.models_of(model)
    for other in others:
        _apply(other, switches, model, trained=False)
    return to_trained(trained)


def _strip(model: nn.Module) -> None:
    packing.release_graphs(model)
    original.forget(model)
    for module in model.modules():
        swaps.strip(module)


def is_applied(module: nn.Module) -> bool:
    """Whether `apply` has decided on this one module, and not on behalf of `kernelize`."""
    return swaps.BY_NAME not in vars(module) and (DECIDED in vars(module) or swaps.is_held(module))


def _revert(model: nn.Module) -> None:
    """A model that was kernelized stays so."""
    if any(swaps.BY_NAME in vars(m) for m in model.modules()) and not any(map(is_applied, model.modules())):
        return
    _strip(model)
    for module in model.modules():
        if (request := vars(module).get(swaps.KERNELIZED)) is not None:
            request.resume(module)


def revert(model: Any) -> None:
    """Undo `apply`, for a model or a trainer. One that it has not seen stays as it is."""
    _check_target(model)
    if isinstance(model, nn.Module):
        return _revert(model)
    trainers.release(model)
    for held in trainers.models_of(model):
        _revert(held)
