"""The gated activation and the down projection as one segment, for an MLP outside a planned layer."""

from __future__ import annotations

from torch import Tensor, nn

from ..core.autograd import autocast_dtype, needs_grad
from ..core.modules import active_global_patch, is_plain_tensor
from ..core.torch_private import has_global_hooks, has_saved_tensors_hooks, untraced
from ..ops.glu.op import promoting_glu
from ..ops.glu.reference import halves
from . import segment
from .projection import describe_linear, linear_tensors
from .segment import Segment, segment_of
from .stages import GatedActivation, Project, Values

# The segment's slots. The projection's tensors start at the last.
_GATE, _UP, _PRODUCT, _RESULT, _WEIGHT = range(5)


def _mlp_segment(down: nn.Module, activation: str, packed: bool, may_project: bool) -> Segment:
    """The activation, followed by the projection if the call of `down` may be skipped."""
    gate, projection = (
        GatedActivation(_GATE, None if packed else _UP, _PRODUCT, activation),
        describe_linear(down),
    )
    if not may_project or isinstance(projection, str) or has_global_hooks() or active_global_patch():
        return segment_of((gate,), (_PRODUCT,))
    tensors = tuple(range(_WEIGHT, _WEIGHT + projection.tensor_count))
    return segment_of((gate, Project(_PRODUCT, (_RESULT,), (projection,), tensors)), (_RESULT,))


def projected_glu(gate: Tensor, up: Tensor | None, activation: str, down: nn.Module) -> Tensor:
    """`down(activation(gate) * up)`. If `down` is a bare `Linear`, backward recomputes the product.

    If `up` is None, `gate` holds both side by side, and backward writes both gradients into one tensor.
    """
    well_formed = (
        gate.shape[-1] % 2 == 0 if up is None else (up.shape, up.device) == (gate.shape, gate.device)
    )
    if not (
        well_formed and needs_grad(gate) and is_plain_tensor(gate) and (up is None or is_plain_tensor(up))
    ):
        return down(promoting_glu(*halves(gate, up), activation))  # type: ignore[call-arg]
    # Under a checkpoint `down` stays outside the segment. The recomputation stops early, before the GEMM of
    # a final `Linear`, but it would have to run the whole of an `autograd.Function`.
    mlp = untraced(_mlp_segment, down, activation, up is None, not has_saved_tensors_hooks())
    values: Values = {_GATE: gate, _UP: up}
    if _RESULT in mlp.outputs:
        values.update(enumerate(linear_tensors(down), _WEIGHT))
    segment.run(mlp, values, autocast_dtype(gate))
    return values[_RESULT] if _RESULT in values else down(values[_PRODUCT])
