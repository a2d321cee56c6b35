"""Linear projections that share an input, without their modules: plain or in 4 bits, with or without LoRA.

| File | Job |
|---|---|
| `description.py` | a projection's shapes and options, as a hashable value |
| `linear.py` | reads that description and the parameters out of an `nn.Linear` |
| `operands.py` | turns a group's flat list of parameters into the operands of its GEMMs |
| `phases.py` | the forward pass, and the two phases of backward |
"""

# ruff: noqa: F401

from .description import Adapter, Group, Projection, Quantization, has_adapter, weight_positions
from .linear import describe_linear, linear_tensors, why_must_be_called
from .operands import adapters_of, new_seed
from .phases import forward, input_gradient, needs_input, parameter_gradients
