"""`liger.report` and the `Report` that `apply` returns: what was swapped, what really ran, and why not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core import activity
from ..core.dispatch import uses_triton
from . import swaps
from .loader_private import function_layers

#: The attribute that holds `apply`'s decisions for a module: by op, why it was left, or None if swapped.
DECIDED = "_liger_decided"
#: Ops that share one swap, and so one entry. A module that has changed since `apply` may now run the other.
_SAME_SWAP = {"layer_norm": "rms_norm", "geglu": "swiglu"}


class Entry(NamedTuple):
    op: str  # the switch that governs it
    name: str  # the module's name in the model; empty for the model itself
    kind: str  # the module's class
    reason: str | None  # why it was left; None if it was swapped


@dataclass(frozen=True)
class Report:
    """One entry for each module that looked like one of our ops. Print it for a summary."""

    backend: str
    swapped: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __str__(self) -> str:
        lines = [f"liger on {self.backend}: {len(self.swapped)} swapped, {len(self.left)} left"]
        groups = Counter((entry.op, entry.kind, entry.reason) for entry in self.swapped + self.left)
        width = max((len(op) for op, _, _ in groups), default=0)
        for (op, kind, reason), count in groups.items():
            verb, why = ("swapped", "") if reason is None else ("left", f": {reason}")
            lines.append(f"  {verb:7} {op:{width}} {count:4} x {kind}{why}")
        return "\n".join(lines)

    __repr__ = __str__


def decisions_of(module: nn.Module) -> dict[str, str | None]:
    """The module's `DECIDED` dictionary, which this creates if it has none."""
    return vars(module).setdefault(DECIDED, {})


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")


def report_of(model: nn.Module, entries: Iterable[Entry]) -> Report:
    """Sort the entries into a `Report`, under the back end of the model's first parameter."""
    device, entries = next(model.parameters(), torch.empty(0)).device, list(entries)
    if not uses_triton(device):
        backend = f"plain PyTorch ({device.type})"
    else:
        backend = "Triton's interpreter (cpu)" if device.type == "cpu" else f"Triton ({device.type})"
    return Report(
        backend,
        tuple(e for e in entries if e.reason is None),
        tuple(e for e in entries if e.reason is not None),
    )


def _recorded_outcomes(model: nn.Module) -> Iterator[tuple[nn.Module, str, activity.Outcome]]:
    """Each module's outcomes, including those of a RoPE layer from the Hub's loader.

    That layer is no child: the loader stores it in a dictionary of the attention module.
    """
    for module in model.modules():
        for owner in (module, *function_layers(module)):
            for op, outcome in activity.outcomes_of(owner).items():
                yield module, op, outcome


def report(model_or_trainer: Any) -> Report:
    """What ran on our ops in the model's last step, as `swapped`, and why the rest did not, as `left`.

    A step is all the calls up to a backward pass. An evaluation since then does not count, unless there has
    been no training. For a trainer, the report is on its `model`.
    """
    model = model_or_trainer
    model = model if isinstance(model, nn.Module) else getattr(model, "model", model)
    check_model(model)
    recorded = list(_recorded_outcomes(model))
    # The step to report on: the latest of training, or else the latest of evaluation.
    last = max(((outcome.training, outcome.step) for _, _, outcome in recorded), default=None)
    ran: dict[nn.Module, dict[str, tuple[str, str | None]]] = {}  # by swap: the op that ran, and the reason
    for module, op, outcome in recorded:
        if (outcome.training, outcome.step) == last:
            ran.setdefault(module, {})[_SAME_SWAP.get(op, op)] = op, outcome.reason
            by_path = dict(module.named_modules()) if outcome.parts else {}
            for part in outcome.parts:
                child = by_path.get(part.path, module)
                ran.setdefault(child, {})[_SAME_SWAP.get(part.op, part.op)] = part.op, part.reason

    idle = "it has not run yet" if last is None else "it was not called in the last step"
    entries = []
    for name, module in model.named_modules():
        decided = vars(module).get(DECIDED, {}).items()
        unused = swaps.why_lost(module) or idle
        found = {_SAME_SWAP.get(op, op): (op, reason or unused) for op, reason in decided}
        found |= ran.get(module, {})
        entries += [Entry(op, name, type(module).__name__, reason) for op, reason in found.values()]
    return report_of(model, entries)
