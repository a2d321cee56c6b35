"""A plan together with the inputs of one call, ready to run."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from ..blocks import segment
from ..blocks.budget import Keep, Lease
from ..blocks.plan import Plan
from ..blocks.stages import Values
from ..core.graphs import Graphs


class PlanRun(NamedTuple):
    """Unpadding and FP8 each replace the `plan` and the `values` of this before it runs."""

    layer: nn.Module
    plan: Plan
    values: Values  # the arguments and the parameters, by slot; slot 0 is the hidden states
    autocast: torch.dtype | None
    graphs: Graphs | None = None  # if the layer may be replayed from a CUDA graph

    def seeded(self) -> PlanRun:
        """The same with a fresh seed for the adapters' dropout, if they have any."""
        return self._replace(values=self.plan.seeded(self.values))

    def run(self, keeper: Lease | Keep | None = None) -> Any:
        """`keeper` says what to save for backward. It applies only to a plan that is a single segment."""
        if (only := self.plan.only_segment) is None:
            return self.plan.run(self.layer, self.values, self.autocast)
        values = dict(self.values)
        segment.run(only, values, self.autocast, keeper, self.graphs)
        return self.plan.result.get(self.layer, values)
